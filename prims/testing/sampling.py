"""Choosing which outputs of a large problem to compare, and cutting the matching pieces out of its tensors."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy
from numpy.typing import NDArray

from prims.kinds.operation import Operation

Indices: TypeAlias = range | NDArray[numpy.int64]
Picks: TypeAlias = Sequence[Indices]
"""Ascending indices for each axis of a tensor. They select every combination."""

Place: TypeAlias = Literal["low", "high", "inside"]


class Part(NamedTuple):
    """A smaller problem whose outputs are some of the whole one's."""

    op: Operation  # on row-major f64 tensors, with no bias, alpha or beta
    picks: Mapping[str, Picks]  # where each of its arguments lies in the whole problem's


def everything(dims: Sequence[int]) -> Picks:
    return [range(size) for size in dims]


def scattered(size: int, count: int, rng: numpy.random.Generator, place: Place = "inside") -> Indices:
    """One index from each of `count` equal stretches, so that no tile of that length is missed.

    Both ends are among them, or if there are too few for that, the one that `place` names.
    """
    if count >= size:
        return range(size)
    bounds = numpy.arange(count + 1) * size // count
    indices = rng.integers(bounds[:-1], bounds[1:])
    if count > 3 or place == "low":
        indices[0] = 0
    if count > 3 or place == "high":
        indices[-1] = size - 1
    return indices


def stretch(size: int, count: int, rng: numpy.random.Generator, place: Place) -> range:
    """`count` neighbouring indices."""
    start = 0 if place == "low" else size - count if place == "high" else int(rng.integers(size - count + 1))
    return range(start, start + count)


def broadcast_picks(picks: Picks, dims: Sequence[int]) -> Picks:
    """The picks in a tensor of `dims` that broadcasts against the one that `picks` is for."""
    own = picks[len(picks) - len(dims) :]
    return [range(1) if size == 1 else indices for size, indices in zip(dims, own, strict=True)]


def gather(values: NDArray, picks: Picks) -> NDArray:
    """The picked elements. Only they are read, and a box of ranges is a view."""
    values = values[..., *(slice(p.start, p.stop) if isinstance(p, range) else slice(None) for p in picks)]
    listed = [axis for axis, indices in enumerate(picks) if not isinstance(indices, range)]
    for axis in sorted(listed, key=lambda axis: -abs(values.strides[axis])):  # the outer ones copy whole runs
        values = values[(slice(None),) * axis + (picks[axis],)]
    return values
