"""Unrolled resampling by a ratio of small numbers, on register tiles."""

import math
from collections.abc import Iterator

import prims
from prims import codegen

from .register_tile import Period, RegisterTile, Stencil, Unrolled, axes

_MAX_PERIOD = 8


class ResamplingUnrolled(Unrolled):
    name = "generic:resampling_patches"
    kind = "resampling"

    def stencil(self, op: prims.Resampling, problem: codegen.Problem) -> Stencil:
        prims.require(op.coordinates == "half_pixel", "{} coordinates are not symmetric in a period", op.coordinates)
        periods = []
        for before, after in _ratios(op):
            prims.require(max(before, after) <= _MAX_PERIOD, "{}:{} is not a ratio of small numbers", before, after)
            pairs = [(i, o) for o in range(-after, 2 * after) for i in _reads(op.alg, before, after, o)]
            if op.is_forward:
                outputs, step, reads = after, before, [i for i, o in pairs if 0 <= o < after]
            else:
                outputs, step, reads = before, after, [o for i, o in pairs if 0 <= i < before]
            periods.append(Period(outputs, step, range(min(reads), max(reads) + 1)))
        return Stencil(problem, {op.input: periods}, is_mirrored=True)

    def arguments(
        self, op: prims.Resampling, tile: RegisterTile
    ) -> tuple[dict[str, codegen.Parameter], dict[str, codegen.Constant]]:
        before, after = map(axes, zip(*_ratios(op), strict=True))
        return {"Input": tile.loader(op.input)}, {"Before": before, "After": after, "kLinear": op.alg == "linear"}

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for alg, tag in (("nearest", "nhwc"), ("linear", "nchw")):
            src = prims.MemoryDesc((8, 64, 32, 32), "f16", tag)
            for prop in ("forward_inference", "backward_data"):
                yield prims.Resampling(src, alg, 64, prop=prop), prims.Attr()


def _ratios(op: prims.Resampling) -> list[tuple[int, int]]:
    """The sizes of src and dst on every axis, in lowest terms."""
    return [(i // math.gcd(i, o), o // math.gcd(i, o)) for i, o in zip(op.src.dims, op.dst.dims, strict=True)]


def _reads(alg: str, before: int, after: int, o: int) -> list[int]:
    """The elements of src that element o of dst reads, on an axis without ends."""
    centre, unit = (2 * o + 1) * before, 2 * after
    return [centre // unit] if alg == "nearest" else [(centre - after) // unit, -((after - centre) // unit)]
