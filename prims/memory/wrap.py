"""`as_memory`: naming the layout of an array whose axes are in physical order."""

import math
import re
from collections.abc import Iterable
from typing import Any

from prims.errors import InvalidArguments
from prims.memory.desc import MemoryDesc, integers
from prims.memory.dtypes import DTypeLike, as_dtype
from prims.memory.libraries import as_bits
from prims.memory.memory import Memory
from prims.memory.tags import ALPHABETS, Block, Tag, parse_tag


def as_memory(array: Any, tag: str, *, dims: Iterable[int] | None = None, dtype: DTypeLike = None) -> Memory:
    """Wraps, without a copy, an array whose axes are those of `tag`: the outer ones in order, then the blocks.

    `tag` may also be one of Composable Kernel's grouped names, such as "gndhwc" or "gkzyxc"; the groups then merge
    into the channel axis. `dims` gives the logical size where blocks are padded. `dtype` reinterprets the bits, as
    for fp8 kept in u8; under a 4-bit type, each byte of the last axis is two elements.
    """
    source = Memory.of(array if dtype is None else as_bits(array))
    shape, strides = list(source.desc.dims), list(source.desc.strides)
    element = source.desc.dtype if dtype is None else as_dtype(dtype)
    if not isinstance(tag, str) or source.desc.blocks:
        raise InvalidArguments(f"as_memory takes a plain array and a tag, not {source.desc} and {tag!r}")
    if element.bits == 4 and source.desc.dtype.bits == 8 and shape and (strides[-1] == 1 or shape[-1] == 1):
        shape, strides = [*shape[:-1], 2 * shape[-1]], [*(2 * stride for stride in strides[:-1]), 1]
    elif element.bits != source.desc.dtype.bits:
        raise InvalidArguments(f"cannot reinterpret {source.desc} as {element}: the element sizes differ")

    letters = tag.strip().lower()
    if any(sorted(letters) == sorted("g" + alphabet) for alphabet in ALPHABETS if {"c", "k"} & set(alphabet)):
        _require_rank(tag, len(letters), shape)
        parsed, shape, strides = _merge_groups(letters, shape, strides)
    else:
        parsed = parse_tag(tag, None if any(map(str.isdigit, tag)) else len(shape))
        sizes = [int(size) for size in re.findall("[0-9]+", tag)]
        _require_rank(tag, len(parsed.order) + len(sizes), shape)
        for axis, size in reversed(list(enumerate(sizes, len(parsed.order)))):
            if size == shape[axis] == 1:  # a block of one is no block
                del shape[axis], strides[axis]
    return source.reinterpret(_describe(parsed, shape, strides, dims, element))


def _require_rank(tag: str, rank: int, shape: list[int]) -> None:
    if len(shape) != rank:
        raise InvalidArguments(f"an array in format {tag!r} has {rank} axes, but this one has shape {tuple(shape)}")


def _merge_groups(letters: str, shape: list[int], strides: list[int]) -> tuple[Tag, list[int], list[int]]:
    """Folds the group axis into the channels: as one axis if the two are contiguous, else as that axis's blocks."""
    letter = "k" if "k" in letters else "c"
    group, channel = letters.index("g"), letters.index(letter)
    if shape[group] == 1 or strides[group] == shape[channel] * strides[channel]:
        shape[channel] *= shape[group]
        del shape[group], strides[group]
        return parse_tag(letters.replace("g", "")), shape, strides
    size, stride = shape.pop(channel), strides.pop(channel)
    order = parse_tag(letters.replace(letter, "").replace("g", letter)).order
    if size == 1:
        return Tag(order), shape, strides
    return Tag(order, (Block(order[group - (channel < group)], size),)), [*shape, size], [*strides, stride]


def _describe(tag: Tag, shape: list[int], strides: list[int], dims: Iterable[int] | None, dtype: Any) -> MemoryDesc:
    rank = len(tag.order)
    sizes = [block.size for block in tag.blocks]
    if shape[rank:] != sizes or strides[rank:] != [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]:
        raise InvalidArguments(
            f"format {tag} needs the last axes to be a contiguous tile of shape {tuple(sizes)}, but the array has "
            f"shape {tuple(shape)} and strides {tuple(strides)}"
        )
    position = [tag.order.index(axis) for axis in range(rank)]
    outer_dims = tuple(shape[i] for i in position)
    padded = tuple(n * math.prod(b.size for b in tag.blocks if b.axis == axis) for axis, n in enumerate(outer_dims))
    dims = padded if dims is None else integers("dims", dims)
    if dtype.bits == 4 and not tag.blocks and len(dims) == rank and dims[tag.order[-1]] == shape[-1] - 1:
        outer_dims = tuple(n - (axis == tag.order[-1]) for axis, n in enumerate(outer_dims))  # half a byte is spare
    if len(dims) != rank or MemoryDesc(dims, dtype, tag).outer_dims != outer_dims:
        raise InvalidArguments(f"dims {dims} in format {tag} do not fill an array of shape {tuple(shape)}")
    strided = MemoryDesc(dims, dtype, tag if tag.blocks else None, strides=[strides[i] for i in position])
    return strided.with_format(tag) if strided.matches(tag) else strided
