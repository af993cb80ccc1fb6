"""From a conversation and its tools to a prompt, as the model was trained to read one."""
