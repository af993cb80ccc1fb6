"""Sends a row's scans to a model that can see, and keeps them from one that can't."""
