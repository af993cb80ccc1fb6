"""The tuned path for NVIDIA GPUs: Triton kernels, replayed as CUDA graphs."""
