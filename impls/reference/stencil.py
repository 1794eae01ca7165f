"""The references of pooling, resampling and local response normalization."""

import functools
from collections.abc import Iterator

import numpy
from numpy.typing import NDArray

import prims

from .base import Arguments, Reference
from .conv import Box, taps_inside


class Pooling(Reference):
    """One step over all the windows for each tap."""

    name = "reference:pooling"

    def compute(self, op: prims.Pooling, args: Arguments) -> dict[str, NDArray]:
        if not op.is_forward:
            winners = args.stored("workspace") if op.alg == "max" else None
            return {"diff_src": _backward(op, args.load("diff_dst"), winners)}
        if op.alg != "max":
            return {"dst": _mean(op, args.load("src"))}
        dst, winners = _max(op, args.load("src"))
        return {"dst": dst} if op.workspace is None else {"dst": dst, "workspace": winners}


def _max(op: prims.Pooling, src: NDArray) -> tuple[NDArray, NDArray]:
    """The first maximum wins, and NaN is above every number. A window with no tap in the image has -inf and tap 0."""
    dst, winners = numpy.full(op.dst.dims, -numpy.inf, src.dtype), numpy.full(op.dst.dims, -1, numpy.int32)
    for number, pixels, windows in _taps(op):
        wins = (winners[windows] < 0) | ~((src[pixels] <= dst[windows]) | (dst[windows] != dst[windows]))
        numpy.copyto(dst[windows], src[pixels], where=wins)
        winners[windows][wins] = number
    return dst, winners.clip(0)


def _mean(op: prims.Pooling, src: NDArray) -> NDArray:
    sums = numpy.zeros(op.dst.dims)
    for _, pixels, windows in _taps(op):
        sums[windows] += src[pixels]
    return sums / _divisors(op)


def _backward(op: prims.Pooling, diff_dst: NDArray, winners: NDArray | None) -> NDArray:
    diff_src = numpy.zeros(op.src.dims, diff_dst.dtype)
    shares = diff_dst / _divisors(op) if winners is None else diff_dst
    for number, pixels, windows in _taps(op):
        receives = True if winners is None else winners[windows] == number
        diff_src[pixels] += numpy.where(receives, shares[windows], 0)
    return diff_src


def _divisors(op: prims.Pooling) -> NDArray:
    """How many taps of each window count. Dilation can leave none, and the mean of nothing is 0."""
    counts = []
    for axis, (start, stop) in enumerate(op.counted_ranges):
        starts = numpy.arange(op.dst.dims[2 + axis]) * op.stride[axis] - op.padding[axis][0]
        positions = starts[:, None] + numpy.arange(op.kernel[axis]) * op.dilation[axis]
        counts.append(((start <= positions) & (positions < stop)).sum(1))
    return functools.reduce(numpy.multiply.outer, counts).clip(1)


def _taps(op: prims.Pooling) -> Iterator[tuple[int, Box, Box]]:
    return taps_inside(op, op.kernel, op.src.dims[2:], op.dst.dims[2:])


class Resampling(Reference):
    """One axis after another."""

    name = "reference:resampling"

    def compute(self, op: prims.Resampling, args: Arguments) -> dict[str, NDArray]:
        values = args.load(op.input)
        for axis in range(2, values.ndim):
            rows, taps = values.swapaxes(0, axis), _weighted_taps(op, axis)
            shape = (-1, *[1] * (values.ndim - 1))
            if op.is_forward:
                first, *others = [rows[positions] * weights.reshape(shape) for positions, weights in taps]
                result = sum(others, first)
            else:
                result = numpy.zeros((op.src.dims[axis], *rows.shape[1:]), values.dtype)
                for positions, weights in taps:
                    numpy.add.at(result, positions, rows * weights.reshape(shape))
            values = result.swapaxes(0, axis)
        return {op.result: values}


def _weighted_taps(op: prims.Resampling, axis: int) -> list[tuple[NDArray, NDArray]]:
    """For each tap, the position in src that every element of dst reads, and its weight.

    Coordinates count in units of 1 / (2 * after), which makes them whole numbers.
    """
    before, after, origin = op.scalings[axis - 2]
    unit, centres = 2 * after, 2 * numpy.arange(op.dst.dims[axis]) * before + origin
    if op.alg == "nearest":
        return [(centres // unit, numpy.ones_like(centres))]
    floor, fraction = numpy.divmod((centres - after).clip(0, (op.src.dims[axis] - 1) * unit), unit)
    # Where floor and ceiling coincide each takes half, since a weight of 0 would turn an infinity into NaN.
    share = numpy.where(fraction, fraction, after)
    return [(floor, (unit - share) / unit), (floor + (fraction > 0), share / unit)]


class Lrn(Reference):
    name = "reference:lrn"

    def compute(self, op: prims.Lrn, args: Arguments) -> dict[str, NDArray]:
        x = args.load("src")
        base = op.k + op.coefficient * _window_sums(op, x * x)
        factor, valid = base**-op.beta, 1 + 0 * base  # an overflow gives NaN, not 0
        if op.is_forward:
            return {"dst": x * factor * valid}
        direct = args.load("diff_dst") * factor
        return {"diff_src": direct * valid - 2 * op.coefficient * op.beta * x * _window_sums(op, direct * x / base)}


def _window_sums(op: prims.Lrn, values: NDArray) -> NDArray:
    for axis in op.axes:
        rows = values.swapaxes(0, axis)
        sums = numpy.array(rows)
        for distance in range(1, min(op.radius + 1, len(rows))):
            sums[distance:] += rows[:-distance]
            sums[:-distance] += rows[distance:]
        values = sums.swapaxes(0, axis)
    return values
