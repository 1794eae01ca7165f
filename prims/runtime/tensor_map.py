"""TMA tensor maps (CUtensorMap), tiled and im2col."""

import ctypes
import functools
import threading
from typing import Any, NamedTuple

from prims.memory.libraries import HOST, import_cupy
from prims.runtime import cuda_driver

BYTES, ALIGNMENT = 128, 64
ADDRESS_ALIGNMENT = 16  # of the tensor, and of each of its strides

_ELEMENT_TYPES = {1: 0, 2: 1, 4: 2}  # by size: unsigned integers, since a copy does not interpret its data
_TF32 = 11
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_L2_PROMOTION_128B = 2


class Window(NamedTuple):
    """The im2col part of a map: the bounding box of a filter's first tap. One entry per spatial axis, W first."""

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
    rounds_to_tf32: bool = False  # f32 values, as they are loaded
    backing_bytes: int | None = None  # the tensor's own extent, where its axes span more


class MapEncoder:
    """Turns an address into the 128 bytes of a map. Only the first one pays for a full encoding."""

    __slots__ = ("_last", "_layout")

    def __init__(self, layout: MapLayout) -> None:
        self._layout, self._last = layout, (0, b"")

    def __call__(self, address: int, device: int) -> bytes:
        if device == HOST:
            from prims.runtime import emulator_maps

            return emulator_maps.encode(self._layout, address)
        last_address, encoded = self._last
        if address != last_address:
            with (driver := _driver_encoder()).lock:
                driver.address.value = address
                if encoded:
                    driver.map.raw = encoded
                if not encoded or driver.replace_address(driver.map, driver.address):
                    driver.encode(self._layout, device)
                self._last = address, (encoded := driver.map.raw)
        return encoded


encoder_for = functools.lru_cache(maxsize=1024)(MapEncoder)  # a layer's weights keep their map when its batch changes


class _DriverEncoder:
    """One set of arguments for the driver's encoders, since building ctypes objects takes longer than the calls."""

    def __init__(self) -> None:
        self.lock, self.address = threading.Lock(), ctypes.c_void_p()
        storage = ctypes.create_string_buffer(BYTES + ALIGNMENT)
        self.map = (ctypes.c_char * BYTES).from_buffer(storage, -ctypes.addressof(storage) % ALIGNMENT)
        self.replace_address = cuda_driver.driver().cuTensorMapReplaceAddress
        self._current_device = import_cupy().cuda.runtime.getDevice
        self._words = (ctypes.c_uint64 * 2).from_buffer(self.map)
        arrays: list[Any] = [(item * 5)() for item in [ctypes.c_uint64] * 2 + [ctypes.c_int32] * 4]
        self._dims, self._strides, self._box, self._lower, self._upper, self._steps = arrays
        self._ones = (ctypes.c_int32 * 5)(1, 1, 1, 1, 1)

    def encode(self, layout: MapLayout, device: int) -> None:
        # The current device may be one that has no tensor maps, and a new thread has no context.
        if self._current_device() != device or self._call_driver(layout):
            with cuda_driver.context_of(device):
                cuda_driver.check(self._call_driver(layout), f"encoding {layout}")

        # For what is out of bounds, TMA reads from the base or, with bit 21 of the second word, from the 128 KiB
        # after it. The driver sets that by the axes, and up to 13.1 wrongly for some, as CUTLASS notes.
        span = layout.dims[0] * layout.itemsize
        for size, stride in zip(layout.dims[1:], layout.byte_strides, strict=True):
            span += (size - 1) * stride
        if (layout.backing_bytes or span) < 128 * 1024 and (layout.backing_bytes or cuda_driver.version() <= 13010):
            self._words[1] &= ~(1 << 21)

    def _call_driver(self, layout: MapLayout) -> int:
        itemsize, dims, byte_strides, box, swizzle_bytes, window, rounds_to_tf32, _ = layout
        rank = len(dims)
        self._dims[:rank], self._strides[: rank - 1] = dims, byte_strides
        element = _TF32 if rounds_to_tf32 else _ELEMENT_TYPES[itemsize]
        tensor = (self.map, element, rank, self.address, self._dims, self._strides)
        modes = (0, _SWIZZLES[swizzle_bytes], _L2_PROMOTION_128B, 0)  # no interleave; zeros out of bounds
        if window is None:
            self._box[:rank] = box
            return cuda_driver.driver().cuTensorMapEncodeTiled(*tensor, self._box, self._ones, *modes)
        self._lower[: rank - 2], self._upper[: rank - 2] = window.lower, window.upper
        self._steps[:rank] = (1, *window.strides, 1)
        corners = (self._lower, self._upper)
        return cuda_driver.driver().cuTensorMapEncodeIm2col(*tensor, *corners, *box, self._steps, *modes)


_driver_encoder = functools.cache(_DriverEncoder)
