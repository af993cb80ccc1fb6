"""Scores answers against labels."""
