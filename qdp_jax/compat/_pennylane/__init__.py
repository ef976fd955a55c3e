"""All that knows PennyLane: the presets' encodings, and the device, which imports it."""
