"""Engines, targets, compilers, and the back ends that launch kernels."""
