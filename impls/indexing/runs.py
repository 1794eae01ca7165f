"""The loops of "indexing/runs.cuh", and the accessor of indices."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import prims
from prims import codegen

from ..common.catch_all import BLOCK, grid_size
from ..common.hardware import VECTOR_BYTES
from ..common.integers import ceil_div, divisors, ints
from ..common.row_loop import innermost_axis

_HEADERS = ("indexing/runs.cuh",)
_MIN_VECTOR_BYTES = 8  # shorter accesses do not keep up with memory, one at a time
_ROWS_IN_FLIGHT = 8


class Loop(NamedTuple):
    """Over one tensor, in runs of `length` along `axis`."""

    space: codegen.Piece
    grid: int
    axis: int = 0
    length: int = 1
    early_start: bool = False

    def runs(self, axis: int | None) -> codegen.Runs | None:
        """For a tensor that has the runs along that axis of its own, or along none."""
        return codegen.Runs(axis, self.length) if axis is not None and self.length > 1 else None

    def launch(
        self, file: str, entry: str, parameters: Mapping[str, codegen.Parameter], **constants: codegen.Constant
    ) -> prims.Launch:
        constants |= {"kRun": self.length}
        return codegen.launch(file, entry, self.grid, BLOCK, parameters, constants, early_start=self.early_start)


LoopOver = Callable[[prims.MemoryDesc], Loop]


def any_layout(target: prims.Target) -> LoopOver:
    """The catch-alls' grid-stride loop."""
    return lambda desc: Loop(
        codegen.space(desc)._replace(headers=_HEADERS), grid_size(math.prod(desc.padded_dims), target)
    )


def in_runs(
    problem: codegen.Problem, target: prims.Target, has_vectors: bool, is_kept: Callable[[int], bool]
) -> LoopOver:
    """A thread for each run, along an axis that `is_kept`: one that the operation neither indexes nor pads.

    That is the innermost, if it holds vectors. Otherwise neighbouring threads move neighbouring elements, and a run
    lies across rows, so that its elements share one index computation and are in flight together.
    """
    itemsize = max([desc.dtype.itemsize for name, desc in problem.op.tensors().items() if name != "indices"])

    def loop(desc: prims.MemoryDesc) -> Loop:
        prims.require(desc.ndim and not desc.blocks, "it loops over plain tensors with axes, not over {}", desc)

        def longest(axis: int, length: int) -> int:
            while desc.dims[axis] % length:
                length //= 2
            return length if is_kept(axis) else 1

        axis = innermost_axis(desc) or 0
        order = [axis, *[other for other in reversed(desc.axis_order) if other != axis]]
        length = longest(axis, VECTOR_BYTES // itemsize) if has_vectors else 1
        if length * itemsize < _MIN_VECTOR_BYTES:
            for other in order[1:]:
                if (across := longest(other, _ROWS_IN_FLIGHT)) > length:
                    axis, length = other, across
        count = desc.size // length
        prims.require(count < 2**31, "it counts in 32 bits, but has {} runs", count)
        sizes = divisors(*[desc.dims[each] // (length if each == axis else 1) for each in order])
        text = f"RunSpace<{', '.join(map(str, [length, axis, *order]))}>"
        space = codegen.Piece(text, ints([*sizes, count]), _HEADERS)
        return Loop(space, ceil_div(count, BLOCK), axis, length, target.starts_early)

    return loop


def index_tensor(problem: codegen.Problem) -> codegen.Piece:
    op = problem.op
    assert isinstance(op, prims.Gather | prims.Scatter)
    return indices_of("indices", problem.descs["indices"], op.axis, op.axis_size, isinstance(op, prims.Gather))


def indices_of(name: str, desc: prims.MemoryDesc, axis: int, axis_size: int, wraps: bool) -> codegen.Piece:
    values = codegen.tensor(name, desc)
    value = prims.Struct((values.value, codegen.longs([*(desc.dims or [1]), desc.size, axis_size])))
    text = f"IndexTensor<{values.type}, {desc.ndim}, {axis}, {str(wraps).lower()}>"
    return codegen.Piece(text, value, ("indexing/indices.cuh",))
