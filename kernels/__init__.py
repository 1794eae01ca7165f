"""The CUDA and HIP sources, as package data."""
