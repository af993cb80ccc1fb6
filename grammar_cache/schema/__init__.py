"""Reads a JSON Schema, and splits the values that it allows into cases of one JSON type each."""
