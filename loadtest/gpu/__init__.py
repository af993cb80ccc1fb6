"""Checks and speed on a GPU, with random weights of published models' shapes and no network."""
