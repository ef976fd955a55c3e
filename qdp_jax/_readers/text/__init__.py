"""Delimited text: its first lines (`records`), its `layout`, its `cells`, and `numbers`."""
