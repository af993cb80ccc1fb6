"""Translates a constraint to our own notation, and compiles that for a backend."""
