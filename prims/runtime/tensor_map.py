"""Tensor maps: how Hopper's copy engine (TMA) is told about a tensor."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from prims.runtime import cuda_driver

BYTES, ALIGNMENT = 128, 64
ADDRESS_ALIGNMENT = 16  # of the tensor, and of each of its strides

_ELEMENT_TYPES = {1: 0, 2: 1, 4: 2}  # by size: unsigned integers, since a copy does not interpret its data
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_L2_PROMOTION_128B = 2


class Window(NamedTuple):
    """The im2col part of a map: the box that a filter's first tap sweeps. One entry per spatial axis, W first."""

    lower: tuple[int, ...]  # its start, relative to the image's
    upper: tuple[int, ...]  # its end, relative to the image's
    strides: tuple[int, ...]


class MapLayout(NamedTuple):
    """Everything in a tensor map but the address. Axes are listed innermost first, and the first has stride 1."""

    itemsize: int
    dims: tuple[int, ...]
    byte_strides: tuple[int, ...]  # of every axis but the first
    box: tuple[int, ...]  # the tile that one copy moves; with a window, (channels, pixels)
    swizzle_bytes: int = 128
    window: Window | None = None


class MapEncoder:
    """Turns an address into the 128 bytes of a map. Only the first one pays for a full encoding."""

    def __init__(self, layout: MapLayout) -> None:
        self._layout, self._lock, self._is_encoded = layout, threading.Lock(), False
        self._storage = ctypes.create_string_buffer(BYTES + ALIGNMENT)
        self._map = (ctypes.c_char * BYTES).from_buffer(self._storage, -ctypes.addressof(self._storage) % ALIGNMENT)
        self._address = ctypes.c_void_p()
        self._replace_address = cuda_driver.driver().cuTensorMapReplaceAddress

    def __call__(self, address: int, device: int) -> bytes:
        with self._lock:
            self._address.value = address
            if not self._is_encoded or self._replace_address(self._map, self._address):
                self._encode(device)
            return self._map.raw

    def _encode(self, device: int) -> None:
        status = self._call_driver()
        if status == cuda_driver.INVALID_CONTEXT:  # a new thread has none
            from prims.memory.libraries import import_cupy

            cuda = import_cupy().cuda
            with cuda.Device(device):
                cuda.runtime.setDevice(device)
                status = self._call_driver()
        if status:
            cuda_driver.check(status, f"encoding {self._layout}")

        # Drivers up to 13.1 set bit 21 of the second word for tensors under 128 KiB, and CUTLASS clears it.
        itemsize, dims, byte_strides, *_ = self._layout
        span = dims[0] * itemsize + sum([(n - 1) * stride for n, stride in zip(dims[1:], byte_strides, strict=True)])
        if span < 128 * 1024 and cuda_driver.version() <= 13010:
            (ctypes.c_uint64 * 2).from_buffer(self._map)[1] &= ~(1 << 21)
        self._is_encoded = True

    def _call_driver(self) -> int:
        itemsize, dims, byte_strides, box, swizzle_bytes, window = self._layout
        tensor = (self._map, _ELEMENT_TYPES[itemsize], len(dims), self._address)
        extents = (_array(ctypes.c_uint64, dims), _array(ctypes.c_uint64, byte_strides))
        modes = (0, _SWIZZLES[swizzle_bytes], _L2_PROMOTION_128B, 0)  # no interleave; zeros out of bounds
        if window is None:
            tile = (_array(ctypes.c_uint32, box), _array(ctypes.c_uint32, (1,) * len(dims)))
            return cuda_driver.driver().cuTensorMapEncodeTiled(*tensor, *extents, *tile, *modes)
        corners = (_array(ctypes.c_int32, window.lower), _array(ctypes.c_int32, window.upper))
        steps = _array(ctypes.c_uint32, (1, *window.strides, 1))
        return cuda_driver.driver().cuTensorMapEncodeIm2col(*tensor, *extents, *corners, *box, steps, *modes)


def _array(element: Any, values: Sequence[int]) -> ctypes.Array:
    return (element * len(values))(*values)
