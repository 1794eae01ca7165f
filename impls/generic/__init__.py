"""Kernels for any CUDA or ROCm GPU, with 32 or 64 lanes."""
