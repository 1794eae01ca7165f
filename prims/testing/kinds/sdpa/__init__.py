"""Attention: its rule, random problems and hard cases."""

from prims.testing.kinds.sdpa import problems, rule

__all__ = ["problems", "rule"]
