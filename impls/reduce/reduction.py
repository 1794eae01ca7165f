"""Split reductions over any axes: blocks share a long row, and a second launch combines them in a fixed order."""

import functools
from collections.abc import Collection, Iterator

import prims
from prims import codegen
from prims.kinds.reduce.reduction import NORMS
from prims.memory import dtypes

from ..common.padding import padded_axes
from .catch_all import norm, plain, total_type
from .launch import Kernel, Operand
from .planner import Planner, RowReduction


class Reduction(RowReduction):
    name = "generic:reduction_lines"
    kind = "reduction"
    takes_padding = True

    def add_passes(self, op: prims.Reduction, planner: Planner) -> None:
        attr = planner.problem.attr
        total = total_type(op, attr)
        if total == dtypes.s64 and op.alg == "mean":  # the quotient has the sum's type
            is_exact = op.sum_length << op.src.dtype.bits <= 2**53 and not attr.zero_points
            prims.require(is_exact, "the sum of so many integers, or of their zero points, might not be exact in f64")
            total = op.real_dtype() if op.sum_length << op.src.dtype.bits <= 2**24 else dtypes.f64
        src, dst = planner.argument("src"), planner.argument("dst")
        assert src and dst
        planner.real, planner.is_wide = (total, False) if isinstance(total, prims.DType) else (dtypes.f64, True)
        dst = dst.viewed(lambda desc: desc.reshape(_with_reduced_axes(op, desc.dims)))
        if src.desc.blocks:
            src, dst = (each.viewed(functools.partial(_with_padding, op, attr, src.desc)) for each in (src, dst))
        if op.alg in NORMS:
            online_sum(planner, norm(op, planner.real), src, None, dst, op.axis)
        else:
            split_reduction(planner, op.alg, src, None, dst, op.axis, op.sum_length)
        planner.zero_padding("dst")

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for alg, axes in (("max", (0, 2, 3)), ("norm_lp_sum", None)):
            yield prims.Reduction(prims.MemoryDesc((64, 256, 7, 7), "f16"), alg, axes), prims.Attr()


def split_reduction(
    planner: Planner,
    alg: str,
    src: Operand,
    factor: Operand | None,
    dst: Operand,
    axes: Collection[int],
    count: int = 1,
) -> None:
    """Adds the passes that reduce `src`, or its product with `factor`. A mean divides by `count`."""
    length = {"length": codegen.longs([count])}
    kernel = Kernel("reduction", {"Src": src, "Factor": factor}, {"Dst": dst}, axes, length, plain(alg))
    planner.statistics(kernel, {"Dst": "Src"})


def online_sum(
    planner: Planner, alg: codegen.Piece, src: Operand, bounds: Operand | None, dst: Operand, axes: Collection[int]
) -> None:
    """Adds the passes of "reduce/online_sum.cu"."""
    inputs, outputs = {"Src": src, "Weights": None}, {"Bounds": bounds, "Dst": dst}
    kernel = Kernel("online_sum", inputs, outputs, axes, {"Algorithm": alg})
    planner.statistics(kernel, {"Bounds": "Src", "Dst": "Weights"})


def _with_padding(
    op: prims.Reduction, attr: prims.Attr, src: prims.MemoryDesc, desc: prims.MemoryDesc
) -> prims.MemoryDesc:
    """`desc` as if the zeros that pad the last of src's several blocks were elements."""
    dims = list(desc.dims)
    for axis in padded_axes(src):
        if src.outer_dims[axis] > 1 and dims[axis] > 1:
            adds_nothing = op.alg in ("sum", "mean", *NORMS) and "src" not in attr.zero_points
            prims.require(adds_nothing or axis not in op.axis, "the padding of src would enter its {}", op.alg)
            dims[axis] = src.padded_dims[axis]
            prims.require(dims[axis] == desc.padded_dims[axis], "{} lacks the padding of src", desc)
    return prims.MemoryDesc(dims, desc.dtype, desc.tag if desc.blocks else None, strides=desc.strides)


def _with_reduced_axes(op: prims.Reduction, dims: tuple[int, ...]) -> list[int]:
    sizes = dict(zip(op.kept_axes, dims, strict=True))
    return [sizes.get(axis, 1) for axis in range(op.src.ndim)]
