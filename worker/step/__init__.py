"""One step of the engine: schedule, run a forward pass, and choose the next tokens."""
