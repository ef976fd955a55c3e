"""The pure encoders, and the description of each encoding."""
