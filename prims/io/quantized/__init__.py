"""Quantized weights: the object that `matmul` takes, the ways in which checkpoints store it, and making it."""
