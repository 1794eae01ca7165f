"""Where the axes of a tensor lie in a group's index space, whatever reshapes and transposes lie between them.

The space is one range of numbers, and an axis is some *digits* of a number in a mixed radix. A reshape regroups
digits and may split one, so it changes no other tensor's place. In the end, the places at which any digit starts or
ends cut the range into the axes of the fused operation.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import prims


class Digit(NamedTuple):
    """`number // unit % size`."""

    unit: int
    size: int


Axis = tuple[Digit, ...]
"""Outermost first. It has none where the tensor has size 1, or does not vary."""

Placement = tuple[Axis, ...]


def joined(axes: Iterable[Iterable[Digit]]) -> Axis:
    """The axis that these make when they are flattened, in the fewest digits."""
    found: list[Digit] = []
    for digit in itertools.chain(*axes):
        if found and found[-1].unit == digit.unit * digit.size:
            found[-1] = Digit(digit.unit, digit.size * found[-1].size)
        elif digit.size > 1:
            found.append(digit)
    return tuple(found)


def size_of(axis: Iterable[Digit]) -> int:
    return math.prod([digit.size for digit in axis])


def reshaped(axes: Iterable[Axis], dims: Sequence[int]) -> Placement:
    """The same digits as axes of these sizes. Declines if one would have to end inside a digit that it cannot split."""
    rest, placement = list(reversed(joined(axes))), []
    prims.require(
        size_of(rest) == math.prod(dims), "it needs {} elements where the group has {}", math.prod(dims), size_of(rest)
    )
    for size in dims:
        axis = []
        while size > 1:
            unit, whole = rest.pop()
            taken = min(size, whole)
            prims.require(max(size, whole) % taken == 0, "dims {} do not nest with the group's", tuple(dims))
            axis.append(Digit(unit * whole // taken, taken))
            rest += [Digit(unit, whole // taken)] * (taken < whole)
            size //= taken
        placement.append(tuple(axis))
    return tuple(placement)


def cuts_of(axes: Iterable[Axis]) -> set[int]:
    return {cut for axis in axes for unit, size in axis for cut in (unit, unit * size)}


def atoms(cuts: Collection[int]) -> Axis:
    """The digits between the cuts, outermost first. Declines unless each cut is a multiple of the one below."""
    pairs = list(itertools.pairwise(sorted({1, *cuts})))
    prims.require(all(low < high and high % low == 0 for low, high in pairs), "its dims do not nest with the group's")
    return tuple([Digit(low, high // low) for low, high in reversed(pairs)])


def split(axes: Iterable[Axis], finest: Axis) -> Axis:
    """The digits of these axes, in order, each as the atoms that it is made of."""
    return tuple([atom for unit, size in itertools.chain(*axes) for atom in finest if unit <= atom.unit < unit * size])


def complement(axes: Sequence[Axis], size: int) -> Axis:
    """The digits of a space of `size` that these axes lack, outermost first."""
    finest = atoms({size, *cuts_of(axes)})
    taken = split(axes, finest)
    return joined([[atom for atom in finest if atom not in taken]])


def moved(placement: Iterable[Axis], moves: Mapping[Digit, Axis]) -> Placement:
    """In another space. `moves` says where each atom lies there, outermost first."""
    return tuple([joined([moves[atom] for atom in split([axis], tuple(moves))]) for axis in placement])
