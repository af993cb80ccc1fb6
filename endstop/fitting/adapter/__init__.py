"""Plans the steps of a LoRA adapter, and trains it."""
