"""The Numba kernels. A change to any file in this folder recompiles all of them."""
