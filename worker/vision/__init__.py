"""From a prompt's images to their embeddings: the vision tower, its queue and its cache."""
