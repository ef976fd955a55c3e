"""What every other part builds on: the row primitive, back ends, checks and memory."""
