"""Speculative decoding with no draft model: proposes tokens for a forward pass to verify."""
