"""Indexes what may be quoted from a source text. The masks and the final check share these."""
