"""Delimited text: where its table lies (`layout`), its cells (`cells`), and `numbers`."""
