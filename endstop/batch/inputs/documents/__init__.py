"""Reads documents, scans and photos: those in a folder, and those that cells name."""
