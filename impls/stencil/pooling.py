"""Pooling in every pass: a gather stencil for any window, on elements or vectors of channels, and an unrolled one."""

import math
from collections.abc import Callable, Iterator

import prims
from prims import codegen
from prims.codegen import ABSENT

from ..common.integers import ceil_div, ints
from .gather import Divisor, Gather, GatherElements, GatherVectors, gathered
from .grid import LIMIT
from .register_tile import Period, RegisterTile, Stencil, Unrolled, axes

_MAX_TAPS = 64


def describe(op: prims.Pooling, problem: codegen.Problem, runs: codegen.Runs | None, divisor: Divisor) -> Gather:
    box: list[int] = []
    for axis, counted in enumerate(op.counted_ranges):
        box += [op.kernel[axis], op.padding[axis][0], *divisor(op.stride[axis]), *divisor(op.dilation[axis])]
        box += [op.src.dims[2 + axis], op.dst.dims[2 + axis], *counted]
    workspace = _workspace(op, runs, lambda name: gathered(problem, name, runs))
    inputs = {"Input": gathered(problem, op.input, runs), "Workspace": workspace}
    return Gather(inputs, box, _largest_position(op), {"kMax": op.alg == "max"})


def _workspace(op: prims.Pooling, runs: codegen.Runs | None, load: Callable[[str], codegen.Piece]) -> codegen.Piece:
    if op.workspace is None:
        return ABSENT
    return codegen.tensor("workspace", op.workspace, runs, is_output=True) if op.is_forward else load("workspace")


def _largest_position(op: prims.Pooling) -> int:
    """A bound on every position and distance along a spatial axis."""
    axes = zip(op.src.dims[2:], op.padding, op.extents, op.stride, op.dilation, strict=True)
    return max(size + sum(padding) + sum(steps) for size, padding, *steps in axes)


class Pooling(GatherElements):
    name = "generic:pooling"
    kind = "pooling"
    describe = describe


class PoolingVectors(GatherVectors):
    name = "generic:pooling_runs"
    kind = "pooling"
    describe = describe

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for alg in ("max", "avg_exclude_padding"):
            for prop, tag in (("forward_training", "nhwc"), ("backward_data", "nchw")):
                yield prims.Pooling(prims.MemoryDesc((8, 64, 40, 40), "f16", tag), alg, 13, prop=prop), prims.Attr()


class PoolingUnrolled(Unrolled):
    """Over a small window, on register tiles."""

    name = "generic:pooling_patches"
    kind = "pooling"

    def stencil(self, op: prims.Pooling, problem: codegen.Problem) -> Stencil:
        prims.require(math.prod(op.kernel) <= _MAX_TAPS, "the window {} has over {} taps", op.kernel, _MAX_TAPS)
        prims.require(_largest_position(op) < LIMIT // 2, "it counts in 32 bits, but the image is {}", op.src.dims[2:])
        periods = [Period(), Period()]
        for axis, (extent, stride, (low, high)) in enumerate(zip(op.extents, op.stride, op.padding, strict=True)):
            if op.is_forward:
                periods.append(Period(1, stride, range(-low, extent - low)))
                meets_image = max(low, high) < extent and op.dilation[axis] <= op.src.dims[2 + axis]
                prims.require(meets_image or op.alg != "max", "a window may have no tap inside the image")
            else:
                periods.append(Period(stride, 1, range(-((extent - 1 - low) // stride), ceil_div(low, stride) + 1)))
        names = [row.name for row in op.table() if not row.is_output]
        return Stencil(problem, dict.fromkeys(names, periods))

    def arguments(
        self, op: prims.Pooling, tile: RegisterTile
    ) -> tuple[dict[str, codegen.Parameter], dict[str, codegen.Constant]]:
        workspace = _workspace(op, tile.runs, tile.loader)
        counted = [end for each in ((0, 0), (0, 0), *op.counted_ranges) for end in each]
        return {"Input": tile.loader(op.input), "Workspace": workspace, "counted": ints(counted)}, {
            "Taps": axes((1, 1, *op.kernel)),
            "Strides": axes((1, 1, *op.stride)),
            "Dilations": axes((1, 1, *op.dilation)),
            "Lows": axes((0, 0, *(low for low, _ in op.padding))),
            "kMax": op.alg == "max",
        }

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for alg, tag in (("max", "nhwc"), ("avg_exclude_padding", "nchw")):
            src = prims.MemoryDesc((8, 64, 56, 56), "f16", tag)
            for prop in ("forward_training", "backward_data"):
                yield prims.Pooling(src, alg, 3, stride=2, padding=1, prop=prop), prims.Attr()
