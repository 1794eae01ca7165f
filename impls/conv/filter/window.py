"""A filter as "conv/filter/window.cuh" sees it, and the catch-all."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy

import prims
from prims import codegen
from prims.codegen import longs
from prims.kinds.window import BORDERS

from ...common.catch_all import CatchAll, launch_per_output


class Sliding(NamedTuple):
    """Tap k of output o reads `source` at o + k - before, on every axis."""

    problem: codegen.Problem
    source: str
    weights: codegen.Piece  # at the source's rank
    taps: Sequence[int]
    before: Sequence[int]
    acc: codegen.Type
    acc_bytes: int
    has_real_taps: bool  # beside complex accumulators
    flips: bool
    mode: str = "constant"
    fill: complex = 0
    is_sparse: bool = False
    wraps: bool = False
    channel_axis: int | None = None  # along which the weights differ

    @staticmethod
    def of(op: prims.Filter, attr: prims.Attr) -> "Sliding":
        problem, real = codegen.Problem(op, attr), op.real_dtype()
        acc, acc_bytes = real.name, real.itemsize
        if op.is_modular:  # a truth value needs the whole sum
            acc, acc_bytes = ("u32", 4) if op.dst.dtype.is_integer and op.dst.dtype.bits <= 32 else ("u64", 8)
        return Sliding(
            problem,
            "src",
            problem.input("weights"),
            op.weights.dims,
            [low for low, _ in op.padding],
            codegen.Type(acc),
            acc_bytes,
            real.is_complex and not op.weights.dtype.is_complex,
            op.flip,
            op.mode,
            op.fill,
            op.sparse,
            not op.dst.dtype.is_float,
        )

    @property
    def src(self) -> prims.MemoryDesc:
        return self.problem.descs[self.source]

    @property
    def dst(self) -> prims.MemoryDesc:
        return self.problem.descs[self.problem.op.result]

    @property
    def filtered_axes(self) -> list[int]:
        return [axis for axis, taps in enumerate(self.taps) if taps > 1]

    def constants(self) -> dict[str, codegen.Constant]:
        return {
            "Acc": self.acc,
            "Tap": codegen.Type("Component<Acc>" if self.has_real_taps else "Acc"),
            "kBorder": BORDERS.index(self.mode),
            "kFiltered": sum([1 << axis for axis in self.filtered_axes]),
            "kFlips": self.flips,
            "kIsSparse": self.is_sparse,
            "kWraps": self.wraps,
        }

    def parameters(self, outputs: codegen.Piece) -> dict[str, codegen.Parameter]:
        fill = numpy.array([self.fill.real, self.fill.imag], numpy.float64)
        return {
            "Src": self.problem.input(self.source),
            "Weights": self.weights,
            "Epilogue": self.problem.epilogue(),
            "Outputs": outputs,
            "window": prims.Struct((longs([*self.src.dims, *self.taps, *self.before]), fill)),
        }


class FilterCatchAll(CatchAll):
    name = "generic:filter"
    kind = "filter"

    def init(self, op: prims.Filter, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        window = Sliding.of(op, attr)
        parameters, constants = window.parameters(codegen.space(window.dst)), window.constants()
        launch = launch_per_output("conv/filter/catch_all.cu", "filter", window.dst, target, parameters, **constants)
        return prims.Plan([launch], window.problem.descs)
