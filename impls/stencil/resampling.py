"""Resampling in every pass: a gather stencil for any ratio, an unrolled and a separable one."""

import math
from collections.abc import Iterator

import numpy

import prims
from prims import codegen

from ..common.catch_all import CatchAll
from ..common.instanced import Instanced
from ..common.integers import ceil_div, divisors, ints
from .gather import Divisor, Gather, GatherElements, GatherVectors, gathered, vector_arguments
from .grid import launch_per_tile
from .register_tile import Period, RegisterTile, Stencil, Unrolled, axes

_MAX_PERIOD = 8
# Measured on an H100. Six blocks leave a thread 64 registers.
_BLOCKS, _BLOCKS_PER_SM = (128, 160), 6
_TILE_BYTES = 18 * 1024  # doubled where rows shrink, since a tile then has few outputs
_MAX_SHARED_BYTES = 48 * 1024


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


class ResamplingUnrolled(Unrolled):
    """By a ratio of small numbers, on register tiles."""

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


class ResamplingSeparable(Instanced):
    """Linear, through shared memory, channels-first and by any ratio, a few whole rows at a time."""

    name = "generic:resampling_rows"
    kind = "resampling"
    attrs = CatchAll.attrs

    def instances(self, op: prims.Resampling, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        problem = codegen.Problem(op, attr)
        input, output = problem.descs[op.input], problem.descs[op.result]
        prims.require(op.alg == "linear", "{} has too few taps to gain from two steps", op.alg)
        prims.require(output.ndim > 3, "one spatial axis needs no second step")
        prims.require(output.is_plain and output.axis_order[-1] != 1, "{} is not channels-first", output)
        widths, column_bytes = (input.dims[-1], output.dims[-1]), op.real_dtype().itemsize * input.dims[-1]
        lengths = [n for n in (8, 4) if n * column_bytes <= _MAX_SHARED_BYTES and n < 2 * output.dims[1]]
        prims.require(output.dims[1] > 2, "{} channels would leave most of a vector empty", output.dims[1])
        prims.require(lengths, "a row of {} elements does not fit shared memory", widths[0])
        budget = _TILE_BYTES * (2 if widths[0] > widths[1] else 1)
        for length in lengths:
            height, threads = _tile(widths, output.dims[-2], max(1, budget // (length * column_bytes)))
            parameters, constants = vector_arguments(describe, op, problem, length)
            parameters["block"] = ints([*divisors(*widths), height])
            constants |= {"kMaxThreads": max(_BLOCKS), "kBlocksPerSm": _BLOCKS_PER_SM}
            tile = [1, length, *[1] * (output.ndim - 4), height, widths[1]]
            launch = launch_per_tile("resampling_separable", output, tile, target, parameters, constants, threads, 1)
            launch = launch._replace(shared_bytes=height * length * column_bytes)
            yield prims.Plan([launch], problem.descs, name=f"{length}_channels")

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for prop in ("forward_inference", "backward_data"):
            yield prims.Resampling(prims.MemoryDesc((8, 64, 33, 33), "f16"), "linear", 65, prop=prop), prims.Attr()


def _tile(widths: tuple[int, int], rows: int, max_height: int) -> tuple[int, int]:
    """The height of a block's tile and its threads, such that the fewest idle in its two steps."""
    heights, threads = numpy.ix_(numpy.arange(1, min(rows, max_height, 64) + 1), numpy.array(_BLOCKS))
    turns = 0.5 + sum(ceil_div(heights * width, threads) for width in widths)  # starting a block takes half of one
    costs = turns * threads * ceil_div(numpy.array(rows), heights)
    height, block = numpy.unravel_index(costs.argmin(), costs.shape)
    return int(height) + 1, _BLOCKS[block]
