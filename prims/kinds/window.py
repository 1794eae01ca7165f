"""The geometry of a window that slides over the spatial axes."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy
from numpy.typing import NDArray

from prims.errors import InvalidArguments
from prims.kinds.frozen import integer, plain

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]

BORDERS = ("constant", "reflect", "replicate", "circular", "symmetric")  # what may lie beyond the ends of an axis
_NUMPY_BORDERS: dict[str, Any] = {"replicate": "edge", "circular": "wrap"}


def per_axis(name: str, value: Any, count: int) -> tuple[int, ...]:
    """A stride or dilation for each of `count` axes."""
    values = tuple([integer(name, item) for item in _repeat(name, value, count)])
    if name == "dilation" and 0 in values:
        raise InvalidArguments(f"dilation is {value}, but 1 is the dense filter here (oneDNN counts from 0): add 1")
    if min(values) < 1:
        raise InvalidArguments(f"{name} must be positive, not {value}")
    return values


def padding_pairs(
    padding: Any, sizes: Sequence[int], extents: Sequence[int], strides: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    """(low, high) for each axis. "same" gives ceil(size / stride) outputs, with the odd element on the high side.

    "full" gives every window that meets the input.
    """
    if isinstance(padding, str):
        if padding.lower() == "full":
            return tuple([(extent - 1, extent - 1) for extent in extents])
        if padding.lower() not in ("same", "valid"):
            raise InvalidArguments(f"padding must be numbers, 'full', 'same' or 'valid', not {padding!r}")
        totals = [max(0, (-(-n // s) - 1) * s + e - n) for n, e, s in zip(sizes, extents, strides, strict=True)]
        return tuple((t // 2, t - t // 2) if padding.lower() == "same" else (0, 0) for t in totals)

    pairs = []
    for axis, (item, stride) in enumerate(zip(_repeat("padding", padding, len(sizes)), strides, strict=True)):
        pair = tuple([integer("padding", n) for n in (item if isinstance(item, Iterable) else (item, item))])
        if len(pair) != 2 or pair[0] < 0 or pair[1] <= -stride:
            raise InvalidArguments(
                f"padding {item} on spatial axis {axis} must be n or (low, high), with low >= 0 and high > -stride "
                f"(the stride is {stride})"
            )
        pairs.append((pair[0], pair[1]))
    return tuple(pairs)


def output_sizes(
    sizes: Sequence[int], extents: Sequence[int], strides: Sequence[int], padding: Sequence[tuple[int, int]]
) -> list[int]:
    """How many positions a window of `extents` elements has on each axis."""
    outputs = []
    for axis, (size, extent, stride, (low, high)) in enumerate(zip(sizes, extents, strides, padding, strict=True)):
        if size and size + low + high < extent:
            raise InvalidArguments(
                f"spatial axis {axis}: the window spans {extent} elements, but the input has only {size}, with "
                f"padding ({low}, {high})"
            )
        outputs.append(max(0, (size + low + high - extent) // stride + 1))
    return outputs


def border_indices(border: str, size: int, low: int, high: int) -> NDArray:
    """For each element of a padded axis, the index that it repeats. `border` is not "constant"."""
    return numpy.pad(numpy.arange(size), (low, high), _NUMPY_BORDERS.get(border, border))


def is_within_one_image(border: str, sizes: Sequence[int], padding: Sequence[tuple[int, int]]) -> bool:
    """Whether one reflection, or one turn, takes every element of the border to the input."""
    if border in ("constant", "replicate"):
        return True
    pairs = zip(sizes, padding, strict=True)
    return all(max(pair) <= max(0, size - (border == "reflect")) for size, pair in pairs)


def _repeat(name: str, value: Any, count: int) -> Sequence[Any]:
    value = plain(value)
    values = list(map(plain, value)) if isinstance(value, Iterable) else [value]
    if len(values) not in (1, count):
        raise InvalidArguments(f"{name} {value} has {len(values)} entries, but there are {count} spatial axes")
    return values * count if len(values) == 1 else values
