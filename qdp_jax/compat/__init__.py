"""Faces for other libraries. Importing a public module here does not import its peer."""
