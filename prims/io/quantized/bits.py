"""Integers of up to 8 bits, packed along the last axis from the lowest bit up, and the weights that they make."""

import numpy
from numpy.typing import NDArray

from prims.io.quantized.stored import Layer
from prims.io.quantized.weights import QuantizedWeights, from_rows
from prims.io.reordering import join_nibbles, split_nibbles
from prims.memory import Memory, dtypes


def unpack(words: NDArray, width: int, count: int) -> NDArray[numpy.uint8]:
    """The first `count` integers of each row, unsigned."""
    raw = numpy.ascontiguousarray(words).view(numpy.uint8)
    if width == 8:
        return raw[..., :count]
    if width == 4:
        return split_nibbles(raw)[..., :count]
    digits = numpy.unpackbits(raw, -1, count * width, "little").reshape(*raw.shape[:-1], count, width)
    return numpy.packbits(digits, -1, "little")[..., 0]


def integer_weights(
    layer: Layer, rows: NDArray, width: int, groups: NDArray, scales: NDArray, zero_points: NDArray
) -> QuantizedWeights:
    """`rows` has the unsigned values of each output. Input k takes row `groups[k]` of `scales` and `zero_points`.

    Kernels want groups to be runs of one length. So the inputs are sorted by group, and unequal runs are cut up.
    """
    k, count = len(groups), scales.shape[-2]
    is_valid = groups.dtype.kind in "iu" and groups.min() >= 0 and groups.max() < count
    layer.require(is_valid, f"its g_idx runs from {groups.min()} to {groups.max()}, but it has {count} groups")
    order = None if (groups[:-1] <= groups[1:]).all() else numpy.argsort(groups, kind="stable").astype(numpy.int32)
    taken = numpy.sort(groups)[:: numpy.gcd.reduce(numpy.bincount(groups.astype(numpy.intp)))]
    bits = 4 if width <= 4 and k % 2 == 0 else 8
    rows = rows.view(numpy.uint8)
    if order is not None or (width, k) != (bits, 8 * rows.shape[-1] // bits):
        rows = unpack(rows, width, k)
        rows = rows if order is None else rows.take(order, -1)
        rows = join_nibbles(rows) if bits == 4 else rows
    parts = Memory.of(scales.take(taken, -2)), None, None, None if order is None else Memory.of(order)
    if (zero_points == 1 << bits - 1).all():  # as signed values they need no zero point
        signs = numpy.uint8(0x88 if bits == 4 else 0x80)
        return QuantizedWeights(from_rows(rows ^ signs, dtypes.as_dtype(f"s{bits}")), *parts)
    zero_points = zero_points.take(taken, -2).astype(numpy.uint8 if zero_points.max() < 256 else numpy.int32)
    weights = QuantizedWeights(from_rows(rows, dtypes.as_dtype(f"u{bits}")), *parts)
    return weights._replace(zero_points=Memory.of(zero_points))
