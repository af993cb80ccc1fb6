"""Linear layers and experts, over weights in any storage."""
