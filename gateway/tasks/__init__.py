"""Serves fitted tasks: what a task holds, the chat that it makes, and its whole reply."""
