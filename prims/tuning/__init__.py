"""Timing primitives, and choosing the fastest."""

from prims.tuning.tuner import Tuning, tune
from prims.tuning.workers import precompile

__all__ = ["Tuning", "precompile", "tune"]
