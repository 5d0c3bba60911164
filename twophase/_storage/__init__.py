"""Saved files: the schema of the current format, and how values are written in it."""
