"""Tensors in `.safetensors` and `.npy` files, in any layout and type."""

from prims.io.conversion import Request, convert
from prims.io.memories import load, save

__all__ = ["Request", "convert", "load", "save"]
