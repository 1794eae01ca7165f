"""Kernels that run several operations together."""
