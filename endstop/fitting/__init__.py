"""Fits a task to labelled rows."""
