"""Reads llama.cpp's GGUF files as a model of transformers: the header, the config and tensors."""
