"""Measurements of /v1/decisions: how often it is right, and how quick it is."""
