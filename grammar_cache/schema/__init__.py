"""Reads a JSON Schema, and sorts the values that it allows into cases."""
