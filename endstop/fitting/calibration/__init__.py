"""Learns from held-out values what a confidence means, and which values need review."""
