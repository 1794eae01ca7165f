"""`TmaOperand`: A or B as a TMA tensor map, and its loader."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import prims
from prims import codegen
from prims.memory.tags import Block, Tag
from prims.runtime.tensor_map import ADDRESS_ALIGNMENT, MapLayout

from ...common.integers import ceil_div, ints
from .mma_types import ROW_BYTES, MmaConfig

INDEX_LIMIT = 2**31 - 1024  # coordinates are 32-bit, and a tile may hang over an edge
_FAR, _WRAP = 2**30, 2**33  # their product, in 16-bit elements, is 2^64 bytes

Axis = tuple[int, int]
"""A size and a stride, in elements."""

Loader = Callable[[int, bool], codegen.Piece]
"""Given a tile's M or N and whether it is multicast, a type of "gemm/sm90/tma_loaders.cuh" and its value."""


class TmaOperand(NamedTuple):
    """`mn` is M for A and N for B. Batch axes are listed innermost first."""

    place: prims.Arg | prims.Scratch
    mn: Axis
    k: Axis
    batch: Sequence[Axis] = ()
    is_packed: bool = False  # it has the layout that `packed` gives, whatever the strides above say
    is_gathered: bool = False  # it passes through registers, so it may be MN-major in tf32

    @staticmethod
    def of(
        place: prims.Arg | prims.Scratch, desc: prims.MemoryDesc, k_axis: int, is_packed: bool = False
    ) -> "TmaOperand":
        """A plain tensor whose axis -1 or -2 is K. A batch axis of size 1 is broadcast."""
        last, second_last, *batch = axes_of(desc)
        return TmaOperand(place, *((second_last, last) if k_axis == -1 else (last, second_last)), batch, is_packed)

    def major(self, mma: MmaConfig) -> str | None:
        """Which axis is innermost, "k" or "mn", or None if it cannot be loaded as it is."""
        if self.is_packed or is_mappable([self.k, self.mn, *self.batch], mma.itemsize):
            return "k"
        can_transpose = (mma.can_transpose or self.is_gathered) and is_mappable(
            [self.mn, self.k, *self.batch], mma.itemsize
        )
        return "mn" if can_transpose else None

    def loader(self, mma: MmaConfig, batch_sizes: Sequence[int]) -> Loader:
        """`batch_sizes` are those of the result."""
        is_k_major, size = self.major(mma) == "k", mma.itemsize
        mask = sum([1 << axis for axis, (count, _) in enumerate(self.batch) if count > 1]) if self.batch else 0

        def loader(extent: int, multicast: bool) -> codegen.Piece:
            box = mma.tile_k, extent // 2 if multicast else extent
            if self.is_packed:
                k_tiles = ceil_div(self.k[0], box[0]), self.mn[0] * box[0]
                layout = map_layout([(box[0], 1), (self.mn[0], box[0]), k_tiles], box, size)
                return codegen.Piece(f"PackedLoader<{extent}, {multicast:d}>", prims.TensorMap(self.place, layout))
            if is_k_major:
                layout = map_layout([self.k, self.mn, *self.batch], box, size)
            else:
                width = min(strip_width(extent), mma.tile_k)
                layout = map_layout([self.mn, self.k, *self.batch], (width, mma.tile_k), size)
            value = prims.Struct((prims.TensorMap(self.place, layout), ints(batch_sizes or [1])))
            return codegen.Piece(
                f"MatrixLoader<{extent}, {multicast:d}, {is_k_major:d}, {len(self.batch)}, {mask}>", value
            )

        return loader


def by_components(loader: Loader, mma: MmaConfig, side: int) -> Loader:
    """The loader of `mma`'s first or second operand, which for bf16x6 loads all the terms of a k-tile."""
    if not mma.components:
        return loader
    components, count = (0x012, 3) if mma.reuses_halo and side == 0 else (mma.components[side], mma.terms)

    def wrapped(extent: int, multicast: bool) -> codegen.Piece:
        piece = loader(extent, multicast)
        return piece._replace(type=f"ComponentLoader<{piece.type}, {components:#x}, {count}>")

    return wrapped


def packed(weights: prims.MemoryDesc) -> prims.MemoryDesc:
    """Weights [K, N] as [k-tile, N, k], where a k-tile is 128 bytes: `Ab128a` for fp8."""
    return weights.with_format(
        Tag(tuple(range(weights.ndim)), (Block(weights.ndim - 2, 8 * ROW_BYTES // weights.dtype.bits),))
    )


def axes_of(desc: prims.MemoryDesc) -> list[Axis]:
    """The last axis first."""
    return [*zip(desc.dims, desc.strides, strict=True)][::-1]


def merged(axes: Sequence[Axis]) -> Axis | None:
    """Axes, innermost first, as one, if their elements are evenly spaced."""
    count, step = 1, 0
    for size, stride in axes:
        if size > 1 and count > 1 and stride != count * step:
            return None
        count, step = count * size, stride if count == 1 else step
    return count, step


def strip_width(extent: int) -> int:
    """The widest swizzle, in 16-bit elements, that divides a tile's side."""
    return 64 if extent % 64 == 0 else 32 if extent % 32 == 0 else 16


def is_mappable(axes: Sequence[Axis], itemsize: int) -> bool:
    """Whether TMA can address these axes: the first contiguous, the others a multiple of 16 bytes apart."""
    for size, stride in axes[1:]:
        if size > 1 and not (0 < stride * itemsize < 2**40 and stride * itemsize % ADDRESS_ALIGNMENT == 0):
            return False
    return (axes[0][0] == 1 or axes[0][1] == 1) and max(axes)[0] < INDEX_LIMIT


def clipping_axes(rows: int, stride: int) -> list[Axis]:
    """Three axes for 16-bit rows, such that the box at (2^30 - n, 2^30, end) has only the n rows before `end`.

    TMA clips at the end of the first, and the second takes its 2^30 rows off again by wrapping around. A map that
    began before its tensor would need no such axis, but TMA reads at a map's base for whatever is out of bounds.
    """
    prims.require(stride < _WRAP, "rows are {} elements apart, too far for a tensor map that clips them", stride)
    return [(_FAR, stride), (_FAR + 1, _WRAP - stride), (rows + 1, stride)]


def map_layout(axes: Sequence[Axis], box: Sequence[int], itemsize: int) -> MapLayout:
    """A tensor map whose swizzle is as wide as its box. The box is 1 on the axes that it leaves out.

    Elements of 4 bytes are rounded to tf32 as they load.
    """
    dims, byte_strides = [axes[0][0]], []
    for size, stride in axes[1:]:
        dims.append(size)
        byte_strides.append(itemsize * stride if size > 1 else ADDRESS_ALIGNMENT)
    box = (*box, *[1] * (len(axes) - len(box)))
    return MapLayout(itemsize, tuple(dims), tuple(byte_strides), box, itemsize * box[0], None, itemsize == 4)
