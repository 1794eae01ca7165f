"""Symbolic sizes: running a planner once, and replaying its arithmetic for other sizes.

A `Size` acts as the number that it holds, and records what is computed from it. A comparison records a guard. So does
every other use of the value itself (an index, a hash, a line of source), which pins the size. A recorded path therefore
holds for exactly those inputs that pass its guards, whatever the planner does with them.
"""

from prims.symbolic.trace import Deferred, Size, Trace, Untraceable, guarded, is_symbolic, is_tracing, pure
from prims.symbolic.tree import Tree

__all__ = ["Deferred", "Size", "Trace", "Tree", "Untraceable", "guarded", "is_symbolic", "is_tracing", "pure"]
