"""Filling and searching large buffers where they are, since moving them would take far longer than any kernel.

A screen only ever clears a buffer of suspicion. Whatever it flags goes to the host, which says what is wrong.
"""

import struct

import numpy
from numpy.typing import NDArray

from prims.memory import Memory, MemoryDesc, dtypes
from prims.memory.libraries import default_library
from prims.runtime.backend import LaunchShape, Region
from prims.runtime.engine import Engine
from prims.runtime.source import KernelSource
from prims.testing.sampling import LazyTensor

SOURCE = KernelSource('#include "testing/screening.cuh"')

_MIN_BYTES = {"gpu": 2**20}  # by engine: below this, a copy to the host is as quick
_THREADS, _MAX_BLOCKS = 256, 4096


def is_worthwhile(desc: MemoryDesc, engine: Engine) -> bool:
    return desc.nbytes >= _MIN_BYTES.get(engine.kind, float("inf")) and not desc.dtype.is_complex


class Screen:
    """The kernels of testing/screening.cuh, on the current stream. Every `Memory` here is dense."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._library = engine, default_library(engine.device)

    def allocate(self, size: int) -> Memory:
        return Memory.allocate(MemoryDesc((size,), dtypes.u8), self._library, self._engine.device)

    def upload(self, values: NDArray) -> Memory:
        return Memory.of(numpy.ascontiguousarray(values).reshape(-1).view(numpy.uint8)).to(self._engine.device)

    def repeat(self, data: Memory, pattern: Memory) -> None:
        self._launch("repeat", data.desc.size, data, pattern, pattern.desc.size)

    def differs(self, runs: list[tuple[Memory, Memory]]) -> bool:
        """Whether any of these bytes are not what `repeat` would make of their pattern."""
        flag = self.upload(numpy.zeros(1, numpy.uint8))
        for data, pattern in runs:
            self._launch("differs", data.desc.size, data, pattern, pattern.desc.size, flag)
        return bool(flag.host_bytes()[0])

    def holds(self, data: Memory, mask: int, bits: int) -> bool:
        flag = self.upload(numpy.zeros(1, numpy.uint8))
        self._launch("holds", data.desc.size, data, data.desc.dtype.itemsize, mask, bits, flag)
        return bool(flag.host_bytes()[0])

    def take(self, data: Memory, offsets: NDArray[numpy.int64]) -> NDArray:
        dtype, listed = data.desc.dtype, self.upload(offsets)
        taken = self.allocate(offsets.size * dtype.itemsize)
        self._launch("take", offsets.size, data, dtype.itemsize, listed, taken)
        return taken.host_bytes().view(dtype.numpy).reshape(offsets.shape)

    def _launch(self, entry: str, count: int, *arguments: Memory | int) -> None:
        words = [count, *(value.address if isinstance(value, Memory) else value for value in arguments)]
        memories = [value for value in arguments if isinstance(value, Memory)]
        regions = [Region(entry, each.address, each.address + each.desc.byte_reach[1], True) for each in memories]
        grid = (min(count // (16 * _THREADS) + 1, _MAX_BLOCKS), 1, 1)
        shape = LaunchShape(grid, (_THREADS, 1, 1), 0, tuple(range(0, 8 * len(words), 8)), 8 * len(words))
        stream = self._library.current_stream(self._engine.device)
        self._engine.load(SOURCE, entry).launcher(shape)(struct.pack(f"={len(words)}Q", *words), stream, regions)


class Resident(LazyTensor):
    """An output that is still on its device."""

    def __init__(self, memory: Memory, screen: Screen) -> None:
        super().__init__(memory.desc)
        self._memory, self._screen = memory, screen

    def take(self, offsets: NDArray[numpy.int64]) -> NDArray:
        return self._screen.take(self._memory, offsets)

    def raw(self) -> NDArray[numpy.uint8]:
        return self._memory.host_bytes()

    def holds(self, byte: int) -> bool:
        """Whether an element consists of nothing but that byte."""
        width = self.desc.dtype.itemsize
        return self._screen.holds(self._memory, 2 ** (8 * width) - 1, int.from_bytes(bytes([byte]) * width))

    def equals(self, other: object) -> bool:
        """Whether another output of the same layout is on the device too, and has the same bytes."""
        if not isinstance(other, Resident):
            return False
        as_bytes = MemoryDesc((self.desc.nbytes,), dtypes.u8)
        return not self._screen.differs([(self._memory.reinterpret(as_bytes), other._memory.reinterpret(as_bytes))])

    def is_finite(self) -> bool:
        """For a float type. One with no infinity has a single NaN of each sign, or just one."""
        dtype = self.desc.dtype
        if dtype.name.endswith("fnuz"):
            return not self.holds(0x80)
        bits = 0x7F if dtype == dtypes.f8_e4m3 else int(numpy.array(numpy.inf, dtype.numpy).view(f"u{dtype.itemsize}"))
        return not self._screen.holds(self._memory, bits, bits)
