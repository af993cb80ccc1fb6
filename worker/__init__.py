"""Tokens out of a model: scheduling, KV pages, the forward pass and masked sampling."""
