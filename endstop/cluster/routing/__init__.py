"""How a gateway finds a worker with the right model, calls it, and gets its events back."""
