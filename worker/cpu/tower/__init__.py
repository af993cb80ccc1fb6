"""A vision tower on the CPU, in 16-bit integers. Only a model that reads images imports this."""
