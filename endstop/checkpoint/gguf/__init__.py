"""What a GGUF file holds beside its weights, and how one is found on the hub."""
