"""`MemoryDesc`: the shape, type and layout of a tensor."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, Self

from prims.errors import InvalidArguments
from prims.memory.derived import derived
from prims.memory.dtypes import DType, DTypeLike, as_dtype
from prims.memory.tags import MAX_RANK, Block, Tag, parse_tag
from prims.symbolic import Size, is_tracing

Dims = tuple[int, ...]
Form = tuple[DType, tuple[Block, ...], bool, Dims | None, int]

_INTEGERS = (int, Size)
_ROW_MAJOR = [Tag(tuple(range(rank))) for rank in range(MAX_RANK + 1)]


class MemoryDesc:
    """A frozen description of a tensor. `dims` is always in logical order (N, C, H, W), whatever the layout.

    `format` is a tag, or "any" to let an implementation choose; the default is row-major. `strides` gives a plain
    layout directly. Strides and `offset` count elements, and the stride of a blocked axis steps one whole block.
    """

    dims: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]
    blocks: tuple[Block, ...]  # the inner blocks, outermost first
    outer_dims: tuple[int, ...]  # how many strides each axis takes: its size over its blocks, rounded up
    offset: int
    is_any: bool
    form: Form  # all that it says but its dims, strides and offset
    _order: tuple[int, ...] | None  # the tag's axis order, which only matters to how size-1 dims are shown

    def __init__(
        self,
        dims: Iterable[int],
        dtype: DTypeLike,
        format: str | Tag | None = None,
        *,
        strides: Iterable[int] | None = None,
        offset: int = 0,
    ) -> None:
        dims = integers("dims", dims)
        offset = offset if type(offset) is int else integers("offset", (offset,))[0]
        if len(dims) > MAX_RANK:
            raise InvalidArguments(f"dims {dims} has {len(dims)} axes, but the most is {MAX_RANK}")
        if offset < 0 or _has_negative(dims):
            raise InvalidArguments(f"dims {dims} and offset {offset} must not be negative")
        if not (format is None or isinstance(format, (str, Tag))):
            raise InvalidArguments(f"format must be a tag such as 'nhwc', not {format!r}")

        is_any = isinstance(format, str) and format.strip().lower() == "any"
        if is_any and (offset or strides is not None):
            raise InvalidArguments("format 'any' cannot have strides or an offset")
        tag = _ROW_MAJOR[len(dims)] if is_any or format is None else parse_tag(format, len(dims))
        order, outer_dims = None, _outer_dims(dims, tag.blocks) if tag.blocks else dims
        if strides is None:
            order, strides = tag.order, _dense_strides(outer_dims, *tag)
        else:
            strides = integers("strides", strides)
            if format is not None and not tag.blocks:
                raise InvalidArguments(f"give format ({format!r}) or strides ({strides}), not both")
            if len(strides) != len(dims):
                raise InvalidArguments(f"strides {strides} must have one entry for each of dims {dims}")

        self._assign(dims, strides, offset, (as_dtype(dtype), tag.blocks, is_any, order, len(dims)), outer_dims)

    def _assign(self, dims: Dims, strides: Dims, offset: int, form: Form, outer_dims: Dims | None = None) -> Self:
        fields = self.__dict__
        fields["dtype"], fields["blocks"], fields["is_any"], fields["_order"], _ = fields["form"] = form
        fields["dims"], fields["strides"], fields["offset"] = dims, strides, offset
        fields["outer_dims"] = outer_dims or _outer_dims(dims, form[1])
        return self

    # Queries

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @derived
    def size(self) -> int:
        """The number of logical elements."""
        return math.prod(self.dims)

    @property
    def tile_size(self) -> int:
        """The number of elements in one tile of inner blocks."""
        return math.prod([block.size for block in self.blocks]) if self.blocks else 1

    @derived
    def padded_dims(self) -> tuple[int, ...]:
        """`dims`, each rounded up to its blocks. The positions that this adds hold zeros."""
        return tuple(n * self.block_size(axis) for axis, n in enumerate(self.outer_dims)) if self.blocks else self.dims

    @property
    def is_plain(self) -> bool:
        """Strides alone describe it: no blocks, and not `any`."""
        return not (self.blocks or self.is_any)

    @derived
    def is_dense(self) -> bool:
        """Its elements fill one run of memory, in some order, with no gap, repeat or padding."""
        return not self.is_any and self.padded_dims == self.dims and (self._order is not None or self._is_packed())

    @property
    def nbytes(self) -> int:
        """The size of a buffer that holds it, offset, gaps and padding included. 0 for `any`."""
        return 0 if self.is_any or 0 in self.dims else -(-(self.offset + self.reach[1]) * self.dtype.bits // 8)

    @property
    def is_small(self) -> bool:
        """A quick proof, for most gapless tensors, that no count of theirs comes near 2**63."""
        return self._order is not None and not self.blocks and not self.offset and 0 < math.prod(self.dims) < 2**59

    @derived
    def reach(self) -> tuple[int, int]:
        """The half-open range of elements that it touches, counted from the element at index 0."""
        if 0 in self.dims:
            return 0, 0
        low, high = 0, self.tile_size
        for n, stride in zip(self.outer_dims, self.strides, strict=True):
            if stride < 0:
                low += (n - 1) * stride
            else:
                high += (n - 1) * stride
        return low, high

    @derived
    def byte_reach(self) -> tuple[int, int]:
        """`reach` in bytes, counted from the byte that holds the element at index 0."""
        (low, high), bits = self.reach, self.dtype.bits
        start = self.offset * bits % 8 if high else 0
        return (start + low * bits) // 8, -(-(start + high * bits) // 8)

    @derived
    def may_overlap_itself(self) -> bool:
        """Two indices might share an element, as under a stride of 0. Such a tensor cannot be an output."""
        span = self.tile_size
        for stride, n in sorted([(abs(s), n) for s, n in zip(self.strides, self.outer_dims, strict=True) if n > 1]):
            if stride < span:
                return 0 not in self.dims
            span += (n - 1) * stride
        return False

    @derived
    def axis_order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost. Equal descriptors give equal orders.

        An axis whose stride says nothing (size 1, or broadcast) goes beside its logical neighbour, so that a tensor
        which is both channels-first and channels-last counts as channels-first.
        """
        if self._order is not None and 1 not in self.outer_dims and 0 not in self.dims:
            return self._order
        strides = (0,) * len(self.dims) if 0 in self.dims else self._used_strides
        return _axis_order.__wrapped__(strides) if is_tracing() else _axis_order(strides)

    @property
    def tag(self) -> Tag:
        """Its axis order and blocks. `str(desc.tag)` spells them with a, b, c."""
        return Tag(self.axis_order if self._order is None else self._order, self.blocks)

    def block_size(self, axis: int) -> int:
        """The product of the inner blocks of `axis`."""
        return _block_size(self.blocks, axis)

    def matches(self, format: str | Tag) -> bool:
        """Whether it has the layout that `format` gives, at any offset."""
        return self == MemoryDesc(self.dims, self.dtype, format, offset=self.offset)

    # Related descriptors

    def like(self, dims: Iterable[int] | None = None, dtype: DTypeLike = None) -> "MemoryDesc":
        """A gapless descriptor with the same axis order and blocks (or `any`), and other `dims` or another `dtype`."""
        dims, dtype = self.dims if dims is None else integers("dims", dims), self.dtype if dtype is None else dtype
        order = self.axis_order
        if self.is_any or self.blocks or len(dims) != len(order) or _has_negative(dims):
            return MemoryDesc(dims, dtype, "any" if self.is_any else Tag(order, self.blocks))
        return _assembled(dims, _dense_strides(dims, order), 0, (as_dtype(dtype), (), False, order, len(dims)))

    def with_format(self, format: str | Tag) -> "MemoryDesc":
        """The same dims and type in another layout."""
        return MemoryDesc(self.dims, self.dtype, format)

    def with_dtype(self, dtype: DTypeLike) -> "MemoryDesc":
        """The same layout, gaps and offset included, with another element type."""
        if dtype is self.dtype:
            return self
        if self.is_any:
            return self.like(dtype=dtype)
        return MemoryDesc(self.dims, dtype, self.tag if self.blocks else None, strides=self.strides, offset=self.offset)

    def with_sizes(self, sizes: Iterator[int]) -> "MemoryDesc":
        """The same form with the next dims, strides and offset. Unchecked."""
        dims, strides = (tuple([next(sizes) for _ in self.dims]) for _ in range(2))
        return _assembled(dims, strides, next(sizes), self.form)

    # Views: other descriptors of the same buffer

    def permute(self, *axes: int | Sequence[int]) -> "MemoryDesc":
        """Axis i of the result is axis `axes[i]` of this one, as in `numpy.transpose`."""
        given = _unpack("axes", axes) if axes else tuple(reversed(range(self.ndim)))
        order = [axis + self.ndim if axis < 0 else axis for axis in given]
        if sorted(order) != list(range(self.ndim)):
            raise InvalidArguments(f"axes {given} is not a permutation of the axes of dims {self.dims}")
        dims = [self.dims[axis] for axis in order]
        if self.is_any:
            return self.like(dims)
        blocks = [Block(order.index(axis), size) for axis, size in self.blocks]
        return self._view(dims, [self.strides[axis] for axis in order], blocks, self.offset)

    def submemory(self, dims: Iterable[int], offsets: Iterable[int]) -> "MemoryDesc":
        """The box of size `dims` that starts at index `offsets`."""
        dims, offsets = integers("dims", dims), integers("offsets", offsets)
        self._require_layout("take a submemory of")
        if not len(dims) == len(offsets) == self.ndim:
            raise InvalidArguments(f"dims {dims} and offsets {offsets} must match the rank of dims {self.dims}")
        offset = self.offset
        for axis, (size, start, whole) in enumerate(zip(dims, offsets, self.dims, strict=True)):
            block = self.block_size(axis)
            if start < 0 or size < 0 or start + size > whole:
                raise InvalidArguments(f"axis {axis}: {size} elements from {start} do not fit in {whole}")
            # A view that ended inside a block would take its neighbours for padding, and zero them.
            if start % block or (size % block and start + size != whole):
                raise InvalidArguments(f"axis {axis}: {size} elements from {start} cut through blocks of {block}")
            offset += start // block * self.strides[axis]
        return self._view(dims, self.strides, self.blocks, offset)

    def reshape(self, *dims: int | Sequence[int]) -> "MemoryDesc":
        """The same elements under other dims, one of which may be -1. Raises if that would need a copy."""
        from prims.memory.reshape import infer_dims, reshape_layout

        new_dims = infer_dims(_unpack("dims", dims), self.dims)
        if self.is_any or 0 in new_dims:
            return MemoryDesc(new_dims, self.dtype, "any" if self.is_any else None)
        layout = reshape_layout(self.dims, self.strides, self.blocks, new_dims)
        if layout is None:
            raise InvalidArguments(f"{self} cannot be reshaped to {new_dims} without a copy: reorder it first")
        return self._view(new_dims, *layout, self.offset)

    def expand_rank(self, rank: int) -> "MemoryDesc":
        """Adds leading size-1 dims, as broadcasting does."""
        extra = rank - self.ndim
        if extra <= 0:
            return self
        if self.is_any:
            return self.like((1,) * extra + self.dims)
        blocks = [Block(axis + extra, size) for axis, size in self.blocks]
        return self._view((1,) * extra + self.dims, (0,) * extra + self.strides, blocks, self.offset)

    # Text

    @staticmethod
    def parse(text: str) -> "MemoryDesc":
        """Reads what `str` writes: `8x64x56x56:f16:nhwc`, `3x8:u8:strides=1024,1:offset=4`, `scalar:f32`."""
        shape, _, rest = str(text).strip().partition(":")
        dtype, *extras = rest.split(":")
        options = {key or "format": value for key, _, value in (extra.rpartition("=") for extra in extras)}
        is_repeated = len(options) < len(extras)
        try:
            dims = () if shape == "scalar" else [int(size) for size in shape.split("x")]
            strides = [int(stride) for stride in options.pop("strides").split(",")] if "strides" in options else None
            offset = int(options.pop("offset", 0))
        except ValueError:
            dims = None
        if dims is None or not dtype or is_repeated or options.keys() - {"format"}:
            raise InvalidArguments(f"{text!r} is not a tensor: write dims, type and tag, as in '8x64x56x56:f16:nhwc'")
        return MemoryDesc(dims, dtype, options.get("format"), strides=strides, offset=offset)

    def __str__(self) -> str:
        tag, strides = self._spelling()
        parts = ["x".join(map(str, self.dims)) or "scalar", self.dtype.name, tag]
        parts.append("strides=" + ",".join(map(str, strides)) if strides else None)
        parts.append(f"offset={self.offset}" if self.offset else None)
        return ":".join(part for part in parts if part)

    def __repr__(self) -> str:
        tag, strides = self._spelling()
        parts = [self.dims, repr(self.dtype.name), tag and repr(tag), strides and f"{strides=}"]
        parts.append(f"offset={self.offset}" if self.offset else None)
        return f"MemoryDesc({', '.join(str(part) for part in parts if part is not None)})"

    def __eq__(self, other: object) -> bool:
        return (self is other or self._key == other._key) if isinstance(other, MemoryDesc) else NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple:
        return MemoryDesc.parse, (str(self),)

    def __symbolic__(self) -> tuple[Callable[..., "MemoryDesc"], tuple]:
        return _assembled, (self.dims, self.strides, self.offset, self.form)

    @derived
    def _used_strides(self) -> Dims:
        """0 on an axis that takes no step."""
        return tuple([s if n > 1 else 0 for s, n in zip(self.strides, self.outer_dims, strict=False)])

    @derived
    def _key(self) -> tuple:
        shape = self.dims, self.dtype.name, self.is_any
        return shape if 0 in self.dims else (*shape, self._used_strides, self.blocks, self.offset)

    @derived
    def _hash(self) -> int:
        return hash(self._key)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a MemoryDesc is frozen: make a new one")

    def _spelling(self) -> tuple[str | None, tuple[int, ...] | None]:
        """The tag and the strides that rebuild it, each only where it is needed."""
        if self.is_any:
            return "any", None
        if self._is_packed():
            return str(self.tag) or None, None
        return str(self.tag) if self.blocks else None, self.strides

    def _is_packed(self) -> bool:
        span = self.tile_size
        for stride, n in sorted([(s, n) for s, n in zip(self.strides, self.outer_dims, strict=True) if n > 1]):
            if stride != span:
                return 0 in self.dims
            span *= n
        return True

    def _view(self, dims: Sequence[int], strides: Sequence[int], blocks: Sequence[Block], offset: int) -> "MemoryDesc":
        tag = Tag(tuple(range(len(dims))), tuple(blocks)) if blocks else None
        return MemoryDesc(dims, self.dtype, tag, strides=strides, offset=offset)

    def _require_layout(self, action: str) -> None:
        if self.is_any:
            raise InvalidArguments(f"cannot {action} {self}: it has no layout yet")


def integers(name: str, values: Any) -> tuple[int, ...]:
    """`values` as a tuple of Python integers, or an error that names the argument."""
    try:
        return tuple([value if type(value) in _INTEGERS else operator.index(value) for value in values])
    except TypeError:
        raise InvalidArguments(f"{name} must be a sequence of integers, not {values!r}") from None


def _has_negative(dims: Dims) -> bool:
    """`min` is quicker, but on symbolic sizes it would guard how they compare with each other."""
    return any(size < 0 for size in dims) if is_tracing() else bool(dims) and min(dims) < 0


def _assembled(dims: Dims, strides: Dims, offset: int, form: Form) -> MemoryDesc:
    return object.__new__(MemoryDesc)._assign(dims, strides, offset, form)


def _outer_dims(dims: Dims, blocks: Sequence[Block]) -> Dims:
    return tuple([-(-size // _block_size(blocks, axis)) for axis, size in enumerate(dims)]) if blocks else dims


def _unpack(name: str, values: tuple) -> tuple[int, ...]:
    return integers(name, values[0] if len(values) == 1 and isinstance(values[0], Iterable) else values)


@functools.lru_cache(maxsize=1024)
def _axis_order(strides: tuple[int, ...]) -> tuple[int, ...]:
    ordered = [axis for axis, stride in enumerate(strides) if stride]
    order = sorted(ordered, key=lambda axis: -abs(strides[axis]))
    for axis in range(len(strides)):
        if axis in ordered:
            continue
        later = [other for other in ordered if other > axis]
        if len(later) == len(ordered):
            order.insert(axis, axis)
        else:
            order.insert(order.index(later[0]) if later else order.index(axis - 1) + 1, axis)
    return tuple(order)


def _block_size(blocks: Iterable[Block], axis: int) -> int:
    return math.prod([block.size for block in blocks if block.axis == axis])


def _dense_strides(outer_dims: Dims, order: Dims, blocks: Sequence[Block] = ()) -> Dims:
    strides = [0] * len(outer_dims)
    step = math.prod([block.size for block in blocks]) if blocks else 1
    for axis in reversed(order):
        strides[axis] = step
        step *= outer_dims[axis] or 1
    return tuple(strides)
