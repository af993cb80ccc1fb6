"""Lowers the cases of a JSON Schema to a grammar. `values.py` is the way in."""
