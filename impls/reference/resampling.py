"""The reference resampling: one axis after another."""

import numpy
from numpy.typing import NDArray

import prims

from .base import Arguments, Reference


class Resampling(Reference):
    name = "reference:resampling"
    kind = "resampling"

    def compute(self, op: prims.Resampling, args: Arguments) -> dict[str, NDArray]:
        values = args.load(op.input)
        for axis in range(2, values.ndim):
            rows, taps = values.swapaxes(0, axis), _taps(op, axis)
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


def _taps(op: prims.Resampling, axis: int) -> list[tuple[NDArray, NDArray]]:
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
