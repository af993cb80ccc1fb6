"""The tuned CPU path: Numba kernels over packed weights and pages that are read in place."""
