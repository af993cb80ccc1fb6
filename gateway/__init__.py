"""HTTP in, HTTP out: request shapes, normalising, prompts, checking and replies."""
