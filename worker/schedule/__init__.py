"""Decides which tokens each forward pass computes, and their KV pages and recurrent slots."""
