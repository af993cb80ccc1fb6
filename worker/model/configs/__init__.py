"""Reads a model's config, and tells from it alone whether the worker can run the model."""
