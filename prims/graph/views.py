"""Views: the operations that move no data wherever strides can express them. Each is defined on indices alone."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from prims import symbolic
from prims.errors import InvalidArguments
from prims.memory import MemoryDesc


@dataclass(frozen=True)
class View:
    """dst = some of src's elements, under other indices."""

    kind: ClassVar[str]

    def of(self, desc: MemoryDesc) -> MemoryDesc | None:
        """The view of a tensor with this layout, in the same buffer, or None if that takes a copy."""
        try:
            return self._of(desc)
        except InvalidArguments:
            return None

    def hint(self, desc: MemoryDesc) -> MemoryDesc:
        """`of`, or else the view of a row-major copy."""
        return self.of(desc) or self._of(MemoryDesc(desc.dims, desc.dtype))

    def inverse(self, source_dims: tuple[int, ...]) -> "View | None":
        """The view that gives the source back, if this one has each of its elements exactly once."""
        return None

    def __symbolic__(self) -> tuple[Callable[..., Any], tuple]:
        return type(self), tuple(self.__dict__.values())

    def _of(self, desc: MemoryDesc) -> MemoryDesc:
        raise NotImplementedError


@dataclass(frozen=True)
class Reshape(View):
    """The same elements in row-major order, under other dims."""

    kind = "reshape"
    dims: tuple[int, ...]

    def inverse(self, source_dims: tuple[int, ...]) -> View:
        return Reshape(source_dims)

    def _of(self, desc: MemoryDesc) -> MemoryDesc:
        return desc.reshape(self.dims)


@dataclass(frozen=True)
class Permute(View):
    """Axis i is the source's axis `axes[i]`."""

    kind = "transpose"
    axes: tuple[int, ...]

    def inverse(self, source_dims: tuple[int, ...]) -> View:
        return Permute(tuple(map(self.axes.index, range(len(self.axes)))))

    def _of(self, desc: MemoryDesc) -> MemoryDesc:
        return desc.permute(self.axes) if self.axes else desc


@dataclass(frozen=True)
class Slice(View):
    """The indices in one range for each axis."""

    kind = "slice"
    ranges: tuple[range, ...]

    @staticmethod
    def along(dims: Sequence[int], axis: int, start: int, size: int) -> "Slice":
        """`size` indices of one axis, and all of the others."""
        return Slice(tuple([span(start, start + size) if i == axis else span(0, n) for i, n in enumerate(dims)]))

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple([max(0, -((each.start - each.stop) // each.step)) for each in self.ranges])

    def _of(self, desc: MemoryDesc) -> MemoryDesc:
        if 0 in (dims := self.dims):
            return MemoryDesc(dims, desc.dtype)
        if desc.blocks and all(each.step == 1 for each in self.ranges):
            return desc.submemory(dims, [each.start for each in self.ranges])
        axes = list(zip(self.ranges, _plain_strides(desc), strict=True))
        offset = desc.offset + sum(each.start * stride for each, stride in axes)
        return MemoryDesc(dims, desc.dtype, strides=[each.step * stride for each, stride in axes], offset=offset)


@dataclass(frozen=True)
class Broadcast(View):
    """Repeats along new leading axes and along those of size 1."""

    kind = "broadcast"
    dims: tuple[int, ...]

    def _of(self, desc: MemoryDesc) -> MemoryDesc:
        desc = desc.expand_rank(len(self.dims))
        strides = [stride if size > 1 else 0 for size, stride in zip(desc.dims, _plain_strides(desc), strict=True)]
        return MemoryDesc(self.dims, desc.dtype, strides=strides, offset=desc.offset)


@dataclass(frozen=True)
class Strided(View):
    """Any strides over a source with one axis, as an array has them over its allocation."""

    kind = "strided"
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def _of(self, desc: MemoryDesc) -> MemoryDesc:
        (step,) = _plain_strides(desc)
        strides = [stride * step for stride in self.strides]
        return MemoryDesc(self.dims, desc.dtype, strides=strides, offset=desc.offset + self.offset * step)


class _SymbolicRange(NamedTuple):
    start: int
    stop: int
    step: int

    def __symbolic__(self) -> tuple[Callable[..., Any], tuple]:
        return range, tuple(self)


def span(start: int, stop: int, step: int = 1) -> Any:
    """A range for a `Slice`. Unlike `range`, it keeps a size symbolic."""
    return (_SymbolicRange if any(map(symbolic.is_symbolic, (start, stop, step))) else range)(start, stop, step)


def view_through(views: Iterable[View], desc: MemoryDesc) -> MemoryDesc | None:
    """Each view of the one before, or None if one takes a copy."""
    for view in views:
        if (seen := view.of(desc)) is None:
            return None
        desc = seen
    return desc


def at_origin(desc: MemoryDesc) -> MemoryDesc:
    """Without its offset, which is part of an argument's address. A 4-bit tensor keeps its half of a byte."""
    return _with_offset(desc, desc.offset * desc.dtype.bits % 8 // desc.dtype.bits)


def anchored(desc: MemoryDesc) -> MemoryDesc:
    """With an offset that covers its negative strides, so that none of its views has a negative one."""
    lead = 0 if desc.is_any else -desc.reach[0]
    return _with_offset(desc, at_origin(desc).offset + lead + lead % 2)


def _with_offset(desc: MemoryDesc, offset: int) -> MemoryDesc:
    if offset == desc.offset:
        return desc
    return MemoryDesc(desc.dims, desc.dtype, desc.tag if desc.blocks else None, strides=desc.strides, offset=offset)


def _plain_strides(desc: MemoryDesc) -> tuple[int, ...]:
    if desc.blocks:
        raise InvalidArguments(f"{desc} is blocked")
    return desc.strides
