"""Other libraries' encodings, with their conventions. No module here imports its peer."""
