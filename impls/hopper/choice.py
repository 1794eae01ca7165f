"""Choosing a tile: an estimate of each one's time, from the problem's size alone."""

from collections.abc import Iterator
from typing import NamedTuple

import prims

from .tile import Tile, tiles

SPLITS = (2, 3, 4, 6, 8)


class Shape(NamedTuple):
    """A product as the main loop sees it: a batch of rows x columns results, each summed in `steps` steps."""

    batch: int
    rows: int
    columns: int
    steps: int


class Choice(NamedTuple):
    tile: Tile
    splits: int = 1

    @property
    def name(self) -> str:
        return f"{self.tile.name}_split{self.splits}" if self.tile.split else self.tile.name


def choices(shape: Shape, target: prims.Target) -> list[Choice]:
    """Every configuration that suits the shape, the fastest first."""
    return list(_candidates(shape, target))


def _candidates(shape: Shape, target: prims.Target) -> Iterator[Choice]:
    for tile in tiles():
        count = shape.batch * -(-shape.rows // tile.rows) * -(-shape.columns // tile.columns)
        if not tile.split:
            yield Choice(tile)
        else:
            yield from (Choice(tile, s) for s in SPLITS if s <= shape.steps and count * s <= 2 * target.sm_count)
