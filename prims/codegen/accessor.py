"""The types of "common/tensor.cuh" and "common/space.cuh", spelled from descriptors."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy

from prims.codegen.pieces import Piece, type_name
from prims.dispatch.plan import Arg, Number, Scratch, Struct, words
from prims.memory import DType, MemoryDesc
from prims.memory.tags import Block

ABSENT = Piece("Absent", Struct(()))


class Runs(NamedTuple):
    """A kernel works on `length` neighbours along `axis` at a time, starting at multiples of `length`."""

    axis: int
    length: int
    # For an input that is a vector, the axis along which it lies becomes a constant, so that unrolled code can share
    # its loads. The price is another kernel when a size of 1 turns a matrix into a vector.
    fixes_vectors: bool = False
    batch_axes: int = 0  # leading axes whose index stays the same for that code, so that a batch of vectors is one too


def tensor(
    place: str | Arg | Scratch,
    desc: MemoryDesc,
    runs: Runs | None = None,
    groups: Mapping[int, int] | None = None,
    is_output: bool = False,
) -> Piece:
    """The accessor of an argument, or of a tensor in the scratchpad.

    Size-1 axes broadcast, except that an output can address their padding. With `groups`, that many indices of an
    axis share each element.
    """
    place = Arg(place) if isinstance(place, str) else place
    grouped = tuple([(axis, size) for axis, size in groups.items() if size > 1]) if groups else ()
    storage = ""
    if runs is not None and runs.length > 1:
        if desc.dims[runs.axis] == 1:
            storage = "kUniform"
        elif runs.axis not in dict(grouped) and holds_vectors(desc, runs):
            storage = "kVector"
            if isinstance(place, Arg):
                place = Arg(place.name, max(place.align, min(16, runs.length * desc.dtype.itemsize)), place.offset)
        else:
            storage = "kStrided"

    sizes = tuple([size if size < 2 else 2 for size in desc.dims])
    text, reads = _tensor_type(desc.dtype, sizes, desc.blocks, grouped, runs, storage, is_output)
    strides = [stride if n > 1 else 0 for stride, n in zip(desc.strides, desc.outer_dims, strict=True)]
    return Piece(text, Struct((place, longs([desc.offset % 2, *(strides or [0])]))), reads=reads)


@functools.lru_cache(maxsize=1024)
def _tensor_type(
    dtype: DType,
    sizes: tuple[int, ...],
    blocks: tuple[Block, ...],
    groups: tuple[tuple[int, int], ...],
    runs: Runs | None,
    storage: str,
    is_output: bool,
) -> tuple[str, tuple[frozenset[int]]]:
    """An accessor's type and `reads`. They are written once for all `sizes` above 1, which come here as 2."""
    spelled = [f"Block<{axis}, 1, {size}, 0>" for axis, size in groups]
    for position, (axis, size) in enumerate(blocks):
        if sizes[axis] == 1 and not is_output:
            continue
        inner = blocks[position + 1 :]
        divisor = math.prod([block.size for block in inner if block.axis == axis])
        spelled.append(f"Block<{axis}, {divisor}, {size}, {math.prod([block.size for block in inner])}>")

    how = [str(runs.axis), storage] if runs and storage else []
    varying = frozenset([axis for axis, size in enumerate(sizes) if size > 1])
    if runs is not None and runs.fixes_vectors and len(varying - set(range(runs.batch_axes))) <= 1 and not is_output:
        how = [*(how or ("0", "kUniform")), hex(sum([1 << axis for axis in varying]))]
    arguments = ", ".join([type_name(dtype), str(len(sizes)), f"Runs<{', '.join(how)}>", *spelled])
    return f"Tensor<{arguments}>", (varying,)


def single(name: str, desc: MemoryDesc) -> Piece:
    """A scale or zero point with one value, which may arrive as a number."""
    return Piece(f"Single<{type_name(desc.dtype)}>", Struct((tensor(name, desc.reshape(())).value, Number(name))))


def space(desc: MemoryDesc, dims: Sequence[int] = (), padded_dims: Sequence[int] = ()) -> Piece:
    """The indices of `desc`, padding included, numbered so that neighbouring threads touch neighbouring memory.

    `dims` and `padded_dims` give a part of it, which is numbered in the same order.
    """
    dims, padded_dims = dims or desc.dims, padded_dims or desc.padded_dims
    order = [*dict.fromkeys([block.axis for block in reversed(desc.blocks)] + list(reversed(desc.axis_order)))]
    fields = longs([*(dims or [1]), *(padded_dims or [1]), math.prod(padded_dims)])
    return Piece(f"Space<{', '.join(map(str, order))}>", fields, ("common/space.cuh",))


def holds_vectors(desc: MemoryDesc, runs: Runs) -> bool:
    """Whether every run is whole, contiguous and aligned, given an aligned first element."""
    axis, length = runs.axis, runs.length
    if desc.dtype.bits < 8 or desc.dims[axis] % length:
        return False
    if desc.blocks:
        is_contiguous = desc.blocks[-1].axis == axis and desc.blocks[-1].size % length == 0
    else:
        is_contiguous = desc.strides[axis] == 1
    itemsize = desc.dtype.itemsize
    for other, (stride, size) in enumerate(zip(desc.strides, desc.outer_dims, strict=True)):
        if size > 1 and (desc.blocks or other != axis) and stride * itemsize % min(16, length * itemsize):
            return False
    return is_contiguous


def divisor(size: int) -> tuple[int, int, int]:
    """The members of a `Divisor` in "common/divisor.cuh", as signed 32-bit words. A size of 0 counts as 1."""
    size = max(size, 1)
    shift = (size - 1).bit_length()
    magic = (((1 << shift) - size) << 32) // size + 1
    return size, magic - (magic >> 31 << 32), shift


def longs(values: Sequence[int]) -> numpy.ndarray:
    """Consecutive i64 members of a struct."""
    return words(values, numpy.int64)
