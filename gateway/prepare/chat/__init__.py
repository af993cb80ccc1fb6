"""Renders a conversation and its tools as the prompt that the model was trained on."""
