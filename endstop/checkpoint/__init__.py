"""Finds a model's files, and reads all of them but the weights."""
