"""Matmul on the multistage tensor-core GEMM: mma.sync, MFMA or WMMA."""

from collections.abc import Iterator, Mapping

import prims
from prims import MemoryDesc, codegen

from ..zero_points import compensate
from .contraction import Contraction, OperandView, OutputLayout, OutputMode, Phase, output_layout
from .examples import Example, operand_types
from .layout import Mode, Operand, axis_mode, chain, linear
from .planner import ContractionImpl

_ORDERS = (("ab", "ba"), ("ba", "ab"), ("ab", "ab"), ("ba", "ba"))


class Matmul(ContractionImpl):
    name = "mma:matmul"
    kind = "matmul"

    def contraction(self, op: prims.Matmul, attr: prims.Attr, target: prims.Target) -> Contraction:
        return matmul_contraction(op, attr, target)

    def examples(self, target: prims.Target) -> Iterator[Example]:
        """Most are large, so that every tile suits them."""
        for a, b, attr in operand_types(target):
            for first, second in _ORDERS[: {"f16": 4, "bf16": 1}.get(a, 2)]:
                op = prims.Matmul(MemoryDesc((8192, 256), a, first), MemoryDesc((256, 8192), b, second))
                yield op.replace(dst=op.dst.with_format("ab")), attr
        yield prims.Matmul(MemoryDesc((40, 4096), "f16"), MemoryDesc((4096, 40), "f16", "ba")), prims.Attr()  # split-K
        yield prims.Matmul(MemoryDesc((33, 77), "f16"), MemoryDesc((77, 35), "f16")), prims.Attr()  # odd pitches
        zero_points = prims.Attr(zero_points={"src": prims.ZeroPoint(), "weights": prims.ZeroPoint((1,), dtype="s8")})
        yield prims.Matmul(MemoryDesc((40, 256), "s8"), MemoryDesc((256, 40), "s8")), zero_points


def matmul_contraction(
    op: prims.Matmul, attr: prims.Attr, target: prims.Target, preferred: Mapping[str, MemoryDesc] | None = None
) -> Contraction:
    """Batch axes along which the weights broadcast join the rows, so that short matrices still fill a tile."""
    (problem, sums, sums_bytes), dims = compensate(codegen.Problem(op, attr, preferred), target), op.dst.dims
    rank = len(dims)
    src, weights = problem.descs["src"].expand_rank(rank), problem.descs["weights"].expand_rank(rank)
    leading = range(rank - 3, -1, -1)
    rows = [rank - 2, *[axis for axis in leading if weights.dims[axis] == 1]]
    columns, batches = [rank - 1], [axis for axis in leading if weights.dims[axis] > 1]

    def operand(name: str, desc: MemoryDesc, axes: list[int], k_axis: int) -> Operand:
        modes = {str(i): axis_mode(desc, i) if desc.dims[i] == dims[i] else linear(dims[i], 0) for i in axes}
        return Operand(prims.Arg(name), desc.dtype, modes | {"k": axis_mode(desc, k_axis)}, "k")

    def index(side: Operand, axes: list[int]) -> Mode:
        return chain([side.modes[str(axis)] for axis in axes])

    def output(axes: list[int]) -> OutputLayout:
        return output_layout(*[OutputMode(axis, dims[axis]) for axis in axes])

    def describe(a: Operand, b: Operand) -> list[Phase]:
        view_a = OperandView(index(a, batches), index(a, rows), chain([a.modes["k"]]))
        view_b = OperandView(index(b, batches), index(b, columns), chain([b.modes["k"]]))
        return [Phase(view_a, view_b, output(batches), output(rows), output(columns), (0,) * rank)]

    a = operand("src", src, rows + batches, rank - 1)
    b = operand("weights", weights, columns + batches, rank - 2)
    return Contraction(problem, "dst", a, b, describe, prologue=sums, prologue_bytes=sums_bytes)
