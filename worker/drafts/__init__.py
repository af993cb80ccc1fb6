"""Guesses at the next tokens, which one pass verifies. They change the speed and nothing else."""
