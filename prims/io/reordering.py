"""A cache-blocked reorder of host bytes, so that temporaries are small and a transposition stays in the cache."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy
from numpy.typing import NDArray

from prims.errors import InvalidArguments
from prims.io.casting import cast_into
from prims.io.entry import Bytes, Entry, Piece
from prims.io.streaming import spans
from prims.memory import MemoryDesc, dtypes, host

_BOX_SIZE = 1 << 16  # elements, where casts or 4-bit offsets need 8-byte temporaries; a mere copy takes 4 times as many
_SLAB_SIZE = 1 << 22  # elements, at most
# NumPy copies these fastest.
_CARRIERS = {4: dtypes.u4, 8: dtypes.u8, 16: dtypes.f16, 32: dtypes.s32, 64: dtypes.f64, 128: dtypes.c128}

Box: TypeAlias = tuple[slice, ...]


def reordered(entry: Entry, dst: MemoryDesc, allow_loss: bool = False) -> Entry:
    """`entry` in another layout or type. A mere copy or cast goes piece by piece."""
    src = entry.desc
    assert src is not None

    def cast_piece(read: Piece) -> Bytes:
        count = (raw := read()).size // src.dtype.itemsize
        return reorder(raw, MemoryDesc((count,), src.dtype), MemoryDesc((count,), dst.dtype), allow_loss)

    new = Entry.of(entry.name, dst, lambda: reorder(entry.fetch(), src, dst, allow_loss))
    if src == dst:
        new = replace(new, span=entry.span, pieces=entry.pieces)
    elif src.is_dense and src.dtype.bits > 4 and src.with_dtype(dst.dtype) == dst:
        new = replace(new, pieces=lambda: (functools.partial(cast_piece, read) for _, read in spans(entry)))
    return replace(new, file=entry.file, quantization=entry.quantization)


def reorder(raw: Bytes, src: MemoryDesc, dst: MemoryDesc, allow_loss: bool = False) -> Bytes:
    """The bytes of the gapless `dst`, from those of `src.byte_reach`."""
    if src == dst:
        return raw
    if src.dtype != dst.dtype and (src.dtype.is_complex or dst.dtype.is_complex):
        raise InvalidArguments(f"a complex type changes only its layout here: cast {src.dtype} with prims.ops.reorder")
    result = (numpy.zeros if dst.dtype.bits == 4 else numpy.empty)(dst.nbytes, numpy.uint8)
    if dst.size == 0:
        return result
    if src.ndim == 0:  # NumPy would make scalars of its arrays
        src, dst = src.expand_rank(1), dst.expand_rank(1)
    if src.dtype == dst.dtype:
        src, dst = (desc.with_dtype(_CARRIERS[desc.dtype.bits]) for desc in (src, dst))
    if src.dtype == dst.dtype == dtypes.u4 and (slabs := _slabs(src, dst)):
        _reorder_slabs(raw, result, src, dst, *slabs)
        return result
    source, target = _boxed(raw, src), _boxed(result, dst)
    for box in _boxes(src, dst):
        values = source[box]
        if src.dtype == dst.dtype:
            target[box] = values
        elif isinstance(target, numpy.ndarray):
            cast_into(target[box], values, src.dtype, dst.dtype, allow_loss)
        else:
            cast_into(new := numpy.empty(values.shape, dst.dtype.numpy), values, src.dtype, dst.dtype, allow_loss)
            target[box] = new
    return result


def _slabs(src: MemoryDesc, dst: MemoryDesc) -> tuple[int, int] | None:
    """The outermost axis and a step along it, if small cuts give one run of whole bytes on each side, as in packing."""
    axis = dst.tag.order[0]
    unit = 2 * math.lcm(src.block_size(axis), dst.block_size(axis))
    size = unit * dst.size // dst.dims[axis]
    is_run = src.tag.order[0] == axis and src == src.with_format(src.tag) and size <= _SLAB_SIZE
    return (axis, unit * max(1, 4 * _BOX_SIZE // size)) if is_run else None


def _reorder_slabs(raw: Bytes, result: Bytes, src: MemoryDesc, dst: MemoryDesc, axis: int, step: int) -> None:
    """4-bit values move as bytes, which is much faster than finding each nibble."""
    for start in range(0, dst.dims[axis], step):
        dims = [min(step, size - start) if each == axis else size for each, size in enumerate(dst.dims)]
        old, new = (MemoryDesc(dims, dtypes.u8, desc.tag) for desc in (src, dst))
        first, place = (start // desc.block_size(axis) * desc.strides[axis] // 2 for desc in (src, dst))
        moved = reorder(split_nibbles(raw[first : first + (old.nbytes + 1) // 2])[: old.nbytes], old, new)
        result[place : place + (new.nbytes + 1) // 2] = join_nibbles(numpy.pad(moved, (0, new.nbytes % 2)))


def split_nibbles(raw: Bytes) -> Bytes:
    """A byte for each half of a byte, along the last axis."""
    wide = raw.astype("<u2", order="C")
    return ((wide | wide << 4) & 0x0F0F).view(numpy.uint8)


def join_nibbles(values: Bytes) -> Bytes:
    pairs = numpy.ascontiguousarray(values).view("<u2")
    return (pairs | pairs >> 4).astype(numpy.uint8)


def _boxes(src: MemoryDesc, dst: MemoryDesc) -> Iterator[Box]:
    """Boxes of whole blocks. The axis that spans the most on its denser side is halved, which keeps runs long."""
    axes = range(src.ndim)
    units = [math.lcm(src.block_size(axis), dst.block_size(axis)) for axis in axes]
    steps = [min(abs(desc.strides[axis]) / desc.block_size(axis) for desc in (src, dst)) for axis in axes]
    sizes = list(src.dims)
    limit = 4 * _BOX_SIZE if src.dtype == dst.dtype and src.dtype.bits > 4 else _BOX_SIZE
    while math.prod(sizes) > limit and (divisible := [axis for axis in axes if sizes[axis] > units[axis]]):
        axis = max(divisible, key=lambda axis: sizes[axis] * steps[axis])
        sizes[axis] = -(-sizes[axis] // (2 * units[axis])) * units[axis]
    cuts = [
        [slice(start, min(start + size, whole)) for start in range(0, whole, size)]
        for whole, size in zip(src.dims, sizes, strict=True)
    ]
    return itertools.product(*cuts)


class _Blocked:
    """A blocked tensor, indexed by boxes of whole blocks."""

    def __init__(self, raw: Bytes, desc: MemoryDesc) -> None:
        self._raw, self._desc = raw, desc

    def __getitem__(self, box: Box) -> NDArray:
        return host.read(*self._part(box))

    def __setitem__(self, box: Box, values: NDArray) -> None:
        host.write(*self._part(box), values)

    def _part(self, box: Box) -> tuple[Bytes, MemoryDesc]:
        whole = self._desc
        part = whole.submemory([cut.stop - cut.start for cut in box], [cut.start for cut in box])
        origin = (part.offset - whole.offset) * whole.dtype.itemsize - whole.byte_reach[0]
        return self._raw[origin + part.byte_reach[0] : origin + part.byte_reach[1]], part


class _Nibbles:
    """A 4-bit tensor, indexed by boxes. `host` would unpack all that a box reaches across, up to the whole tensor."""

    def __init__(self, raw: Bytes, desc: MemoryDesc) -> None:
        self._raw, self._desc = raw, desc

    def __getitem__(self, box: Box) -> NDArray:
        byte, shift = self._locate(box)
        return host.from_high_nibbles(self._raw[byte] >> shift << 4, self._desc.dtype)

    def __setitem__(self, box: Box, values: NDArray) -> None:
        """The box must hold zeros. Adding lets the two halves of a byte arrive in any order."""
        byte, shift = self._locate(box)
        numpy.add.at(self._raw, byte.ravel(), ((values.view(numpy.uint8) & 15) << shift).ravel())

    def _locate(self, box: Box) -> tuple[NDArray, NDArray]:
        first = self._desc.offset % 2 - 2 * self._desc.byte_reach[0]
        nibble = first + host.offsets(self._desc, [numpy.arange(cut.start, cut.stop) for cut in box])
        return nibble >> 1, (nibble.astype(numpy.uint8) & 1) << 2


def _boxed(raw: Bytes, desc: MemoryDesc) -> NDArray | _Blocked | _Nibbles:
    if desc.dtype.bits == 4:
        return _Nibbles(raw, desc)
    return _Blocked(raw, desc) if desc.blocks else host.read(raw, desc)
