"""Reading and writing any layout in host memory, with NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy
from numpy.typing import ArrayLike, NDArray

from prims.memory.desc import MemoryDesc
from prims.memory.dtypes import DType


class _Address:
    """Presents memory at a known address to NumPy, and keeps its owner alive."""

    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


def array_at(
    address: int, shape: tuple[int, ...], byte_strides: tuple[int, ...], dtype: numpy.dtype, owner: object = None
) -> NDArray:
    """An array over the memory at `address`."""
    if 0 in shape:
        return numpy.empty(shape, dtype)
    interface = {"version": 3, "data": (address, False), "shape": shape, "strides": byte_strides}
    return numpy.asarray(_Address(owner, interface | {"typestr": f"|V{dtype.itemsize}"})).view(dtype)


def physical_axes(desc: MemoryDesc) -> list[tuple[int, int, int]]:
    """(logical axis, size, stride) of each axis of the physical array: the outer ones in order, then the blocks."""
    axes = [(axis, desc.outer_dims[axis], desc.strides[axis]) for axis in desc.tag.order]
    stride = desc.tile_size
    for axis, size in desc.blocks:
        stride //= size
        axes.append((axis, size, stride))
    return axes


def offsets(desc: MemoryDesc, indices: Sequence[ArrayLike]) -> NDArray[numpy.int64]:
    """How many elements from the first one each combination of `indices` lies. There are some for each axis."""
    remaining = [numpy.asarray(each, numpy.int64) for each in indices]
    by_axis = [numpy.zeros_like(each) for each in remaining]
    for axis, size, stride in reversed(physical_axes(desc)):
        remaining[axis], digits = numpy.divmod(remaining[axis], size)
        by_axis[axis] += digits * stride
    return numpy.asarray(sum(numpy.ix_(*by_axis)))


def read(raw: NDArray[numpy.uint8], desc: MemoryDesc) -> NDArray:
    """The values in logical order, from the bytes of `desc.byte_reach`. A view where strides can express that."""
    if desc.size == 0:
        return numpy.empty(desc.dims, desc.dtype.numpy)
    padded = _split_view(_unpack(raw, desc), desc).reshape(desc.padded_dims)
    return padded[tuple(slice(n) for n in desc.dims)] if desc.blocks else padded


def write(raw: NDArray[numpy.uint8], desc: MemoryDesc, values: NDArray) -> None:
    """Stores `values` in the bytes of `desc.byte_reach`. Padding becomes zero, and gaps stay as they are."""
    if desc.size == 0:
        return
    if desc.padded_dims != desc.dims:
        padded = numpy.zeros(desc.padded_dims, values.dtype)
        padded[tuple(slice(n) for n in desc.dims)] = values
        values = padded
    elements = _unpack(raw, desc)
    view = _split_view(elements, desc)
    view[...] = values.reshape(view.shape)
    if desc.dtype.bits == 4:
        nibbles = elements.view(numpy.uint8) & 15
        raw[:] = nibbles[0::2] | nibbles[1::2] << 4


def from_high_nibbles(raw: NDArray[numpy.uint8], dtype: DType) -> NDArray:
    """The 4-bit values in the upper halves of these bytes. An arithmetic shift extends the sign of s4."""
    return (raw >> 4).view(dtype.numpy) if dtype.is_float else raw.view(dtype.numpy) >> 4


def shares_bytes(a: MemoryDesc, a_address: int, b: MemoryDesc, b_address: int) -> bool:
    """Whether two tensors have a byte in common. Interleaved views, such as two halves of each row, have none."""
    if 4 in (a.dtype.bits, b.dtype.bits):
        (a_low, a_high), (b_low, b_high) = a.byte_reach, b.byte_reach
        return a_address + a_low < b_address + b_high and b_address + b_low < a_address + a_high
    try:  # NumPy solves this from addresses and strides alone, so it works for device memory too
        return bool(numpy.shares_memory(_at(a_address, a), _at(b_address, b), max_work=100_000))  # type: ignore
    except numpy.exceptions.TooHardError:
        return True


def _at(address: int, desc: MemoryDesc, owner: object = None, by_logical_axis: bool = False) -> NDArray:
    axes = physical_axes(desc)
    if by_logical_axis:
        axes.sort(key=lambda axis: axis[0])
    strides = tuple(stride * desc.dtype.itemsize for _, _, stride in axes)
    return array_at(address, tuple(size for _, size, _ in axes), strides, desc.dtype.numpy, owner)


def _split_view(elements: NDArray, desc: MemoryDesc) -> NDArray:
    """The physical axes regrouped by logical axis, so that a reshape merges each with its blocks."""
    first = -desc.reach[0] if desc.dtype.bits > 4 else desc.offset % 2 - 2 * desc.byte_reach[0]
    return _at(elements.ctypes.data + first * desc.dtype.itemsize, desc, elements, by_logical_axis=True)


def _unpack(raw: NDArray[numpy.uint8], desc: MemoryDesc) -> NDArray:
    """`raw` itself, or for a 4-bit type a copy with one byte for each value."""
    if desc.dtype.bits != 4:
        return raw
    return from_high_nibbles(numpy.stack([raw << 4, raw], axis=-1).reshape(-1), desc.dtype)
