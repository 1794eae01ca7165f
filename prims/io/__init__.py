"""Checkpoints and files of tensors, in any layout and type."""

from prims.io.checkpoint import Checkpoint
from prims.io.memories import load, save
from prims.io.quantized.weights import QuantizedWeights

__all__ = ["Checkpoint", "QuantizedWeights", "load", "save"]
