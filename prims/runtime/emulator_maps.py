"""Tensor maps for the emulator: the driver's rules for them, and an encoding that needs no driver."""

import math
import struct
from collections.abc import Iterator, Sequence

from prims.errors import EngineError
from prims.runtime.tensor_map import ADDRESS_ALIGNMENT, BYTES, MapLayout, Window

_MAP = struct.Struct("=Q5Q5II5h3h3h3h4B")  # `TensorMap` of kernels/emulator/sm90_tma.h
_MAGIC = 0x70616D74
_MAX_BOX_BYTES = 228 * 1024  # an SM's shared memory


def encode(layout: MapLayout, address: int) -> bytes:
    """Raises `EngineError` where cuTensorMapEncodeTiled or cuTensorMapEncodeIm2col would fail."""
    for holds, rule in _rules(layout, address):
        if not holds:
            raise EngineError(f"encoding {layout} failed: {rule}")
    window = layout.window or Window((), (), ())
    return _MAP.pack(
        address,
        *_padded((layout.itemsize, *layout.byte_strides), 5),
        *_padded([size - 1 for size in layout.dims], 5),
        _MAGIC,
        *_padded(layout.box, 5),
        *(value for values in window for value in _padded(values, 3)),
        *(len(layout.dims), layout.swizzle_bytes, layout.window is not None, layout.rounds_to_tf32),
    ).ljust(BYTES, b"\0")


def _padded(values: Sequence[int], length: int) -> list[int]:
    return [*values, *[0] * (length - len(values))]


def _rules(layout: MapLayout, address: int) -> Iterator[tuple[bool, str]]:
    """Whether each rule holds, and the rule. One may assume those before it."""
    itemsize, dims, strides, box, swizzle, window, rounds_to_tf32, _ = layout
    yield address % ADDRESS_ALIGNMENT == 0, f"the address must be a multiple of {ADDRESS_ALIGNMENT}"
    yield itemsize in ((4,) if rounds_to_tf32 else (1, 2, 4)), "an element has 1, 2 or 4 bytes, and tf32 has 4"
    yield (3 if window else 1) <= len(dims) <= 5, "a tensor has 1 to 5 axes, and at least 3 for im2col"
    yield len(strides) == len(dims) - 1, "every axis but the first has a stride"
    yield all(1 <= size <= 2**32 for size in dims), "a size must lie between 1 and 2^32"
    yield all(0 <= stride < 2**40 and stride % 16 == 0 for stride in strides), "a stride is a multiple of 16 below 2^40"
    limits = (256, 1024) if window else (256,) * len(dims)
    fits = len(box) == len(limits) and all(1 <= size <= limit for size, limit in zip(box, limits, strict=True))
    yield fits, f"the box must lie between 1 and {limits}"
    yield math.prod(box) * itemsize <= _MAX_BOX_BYTES, "the box must fit in shared memory"
    yield box[0] * itemsize % 16 == 0, "a row of the box must be a multiple of 16 bytes"
    yield swizzle in (0, 32, 64, 128), "the swizzle has 0, 32, 64 or 128 bytes"
    yield not swizzle or box[0] * itemsize <= swizzle, "a row of the box must not be wider than the swizzle"
    if window:
        yield all(len(values) == len(dims) - 2 for values in window), "the window has one entry for each spatial axis"
        limit = 2 ** (16 // (len(dims) - 2) - 1)
        corners = (*window.lower, *window.upper)
        yield all(-limit <= corner < limit for corner in corners), f"a corner must lie between {-limit} and {limit - 1}"
        yield all(1 <= stride <= 8 for stride in window.strides), "a traversal stride must lie between 1 and 8"
        extents = (size + up - low for size, low, up in zip(dims[1:-1], window.lower, window.upper, strict=True))
        yield all(extent > 0 for extent in extents), "the bounding box must not be empty"
