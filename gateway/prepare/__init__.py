"""Reads a request body into what a worker needs: sampling, a constraint and the prompt."""
