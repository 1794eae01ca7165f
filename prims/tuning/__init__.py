"""Timing primitives, and choosing the fastest."""

from prims.tuning.tuner import Tuning, tune

__all__ = ["Tuning", "tune"]
