"""/v1/decisions: probabilities for many questions about one input."""
