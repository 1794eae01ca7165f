"""Kinds that run as other primitives, on views of their arguments, and so on the tuned kernels of every family."""
