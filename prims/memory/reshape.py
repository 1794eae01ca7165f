"""Reshaping a layout without moving data."""

import math
from itertools import takewhile

from prims.errors import InvalidArguments
from prims.memory.tags import Block


def infer_dims(new: tuple[int, ...], old: tuple[int, ...]) -> tuple[int, ...]:
    """`new` with its -1 filled in, so that it has as many elements as `old`."""
    size, known = math.prod(old), math.prod(n for n in new if n != -1)
    dims = tuple(size // known if n == -1 else n for n in new) if new.count(-1) == 1 and known else new
    if math.prod(dims) != size or min(dims, default=0) < 0:
        raise InvalidArguments(f"cannot reshape dims {old} ({size} elements) to {new}")
    return dims


def reshape_layout(
    dims: tuple[int, ...], strides: tuple[int, ...], blocks: tuple[Block, ...], new_dims: tuple[int, ...]
) -> tuple[list[int], list[Block]] | None:
    """The strides and blocks that show a non-empty tensor as `new_dims`, or None if there are none.

    Old and new axes are matched in runs of equal product. A run of old axes must be contiguous to be merged. A
    blocked axis stands alone, and may be split only where its blocks stay whole in the last new axis.
    """
    block_of = {axis: math.prod(b.size for b in blocks if b.axis == axis) for axis, _ in blocks}
    old = list(range(len(dims)))
    new = list(range(len(new_dims)))
    new_strides, moved = [0] * len(new_dims), {}
    while old:
        merged, split = [old.pop(0)], list[int]()
        if dims[merged[0]] == 1 and merged[0] not in block_of:
            # It takes a new axis of size 1 if the blocked ones can spare it, so that their blocks stay in place.
            needed = sum(axis in block_of for axis in takewhile(lambda axis: dims[axis] == 1, old))
            if len(list(takewhile(lambda axis: new_dims[axis] == 1, new))) > needed:
                new.pop(0)
            continue
        while not split or math.prod(dims[a] for a in merged) != math.prod(new_dims[a] for a in split):
            if split and math.prod(dims[a] for a in merged) < math.prod(new_dims[a] for a in split):
                inner = old.pop(0)
                if dims[inner] == 1 and inner not in block_of:
                    continue
                if merged[-1] in block_of or inner in block_of or strides[merged[-1]] != strides[inner] * dims[inner]:
                    return None
                merged.append(inner)
            elif new:
                split.append(new.pop(0))
            else:
                return None

        block = block_of.get(merged[-1], 1)
        if new_dims[split[-1]] % block and new_dims[split[-1]] != dims[merged[-1]]:
            return None
        moved[merged[-1]] = split[-1]
        step = strides[merged[-1]]
        for axis in reversed(split):
            new_strides[axis] = step
            step *= -(-new_dims[axis] // block)
            block = 1
    return new_strides, [Block(moved[axis], size) for axis, size in blocks]
