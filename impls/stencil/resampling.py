"""Resampling by any ratio as a gather stencil, in every pass: on vectors of channels, and as the catch-all."""

from collections.abc import Iterator

import prims
from prims import codegen

from .gather import Divisor, Gather, GatherElements, GatherVectors, gathered


def describe(op: prims.Resampling, problem: codegen.Problem, runs: codegen.Runs | None, divisor: Divisor) -> Gather:
    axes = list(zip(op.src.dims[2:], op.sizes, strict=True))
    box: list[int] = []
    for (before, after, origin), sizes in zip(op.scalings, axes, strict=True):
        box += [*divisor(2 * before), *divisor(2 * after), origin, *sizes]
    largest = max((before + 2) * (after + 1) for before, after in axes)
    return Gather({"Input": gathered(problem, op.input, runs)}, box, largest, {"kLinear": op.alg == "linear"})


class Resampling(GatherElements):
    name = "generic:resampling"
    kind = "resampling"
    describe = describe


class ResamplingVectors(GatherVectors):
    name = "generic:resampling_runs"
    kind = "resampling"
    describe = describe

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for alg in ("nearest", "linear"):
            for prop, tag in (("forward_inference", "nhwc"), ("backward_data", "nchw")):
                yield prims.Resampling(prims.MemoryDesc((8, 64, 33, 33), "f16", tag), alg, 65, prop=prop), prims.Attr()
