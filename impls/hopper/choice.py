"""Choosing a tile: an estimate of each one's time, from the problem's size alone."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy

from .tile import Tile, tiles

SPLITS = (2, 3, 4, 6, 8)

# Microseconds, fitted on an H100 SXM to the times of every instance on 100 matmul and convolution shapes.
# Those that depend on the tile are for 128 x 256.
_MULTIPLY = 0.585  # one step on the tensor cores
_ISSUE = 0.073  # the least that a step takes
_RECEIVE = 0.0  # one step's operands entering an SM
_L2 = 0.59  # one step's operands leaving L2 for all SMs at once
_SHARED_ROWS, _SHARED_COLUMNS = 0.715, 0.92  # what is left of that when a pair of blocks shares the operand
_FILL = 1.31  # the first operands arriving
_WRITE = 0.688  # the epilogue
_LAST_WRITE = 0.641  # of that, what ping-pong leaves exposed
_MERGE, _MERGE_TILE = 1.043, 7.413  # adding up a split: fixed, and for the tile
_DRAM_BYTES = 3.2e6  # in a microsecond
_OVERLAP = 2.856  # limits that overlap combine as a norm of this order


class Shape(NamedTuple):
    """A product as the main loop sees it: a batch of rows x columns results, each summed in `steps` steps."""

    batch: int
    rows: int
    columns: int
    steps: int
    nbytes: int  # of its tensors


class Choice(NamedTuple):
    """A tile, and how many blocks share its sum. All splits of a tile share one kernel."""

    tile: Tile
    splits: int = 1

    @property
    def name(self) -> str:
        return f"{self.tile.name}_split{self.splits}" if self.tile.split else self.tile.name

    @property
    def cluster(self) -> int:
        return 2 if self.tile.share else self.splits

    def resident_clusters(self, sm_count: int) -> int:
        """A cluster lies within one group of about 16 SMs, so those larger than a pair leave a tenth of them over."""
        return max(1, (sm_count if self.cluster <= 2 else sm_count * 10 // 11) // self.cluster)


def choices(shape: Shape, sm_count: int) -> Iterator[Choice]:
    """Every configuration that suits the shape, the fastest first."""
    model = _model(sm_count)
    times = model.times(shape)
    for index in times.argsort(kind="stable"):
        if times[index] < numpy.inf:
            yield model.choices[index]


class _Model:
    """The terms of the estimate that depend on the choice alone, as arrays, so that all are estimated at once."""

    def __init__(self, sm_count: int) -> None:
        self.choices = [Choice(tile, splits) for tile in tiles() for splits in (SPLITS if tile.split else (1,))]
        terms = numpy.array([self._terms(choice, sm_count) for choice in self.choices]).T.copy()
        self._unit_rows, self._unit_columns, self._splits, self._resident, self._most_units = terms[:5]
        self._in_sm, self._l2, self._each_wave, self._once, self._fill = terms[5:]

    @staticmethod
    def _terms(choice: Choice, sm_count: int) -> tuple[float, ...]:
        tile, resident = choice.tile, choice.resident_clusters(sm_count)
        area, edge = tile.m * tile.n / (128 * 256), (tile.m + tile.n) / (128 + 256)
        fetched = tile.rows * (_SHARED_ROWS if tile.shares_rows else 1)
        fetched += tile.columns * (_SHARED_COLUMNS if tile.shares_columns else 1)
        each_wave = 0 if tile.ping_pong else _WRITE * area + tile.split * (_MERGE + _MERGE_TILE * area)
        return (
            *(*tile.unit, choice.splits, resident, resident if tile.split else numpy.inf),
            (_MULTIPLY * area) ** _OVERLAP + (_ISSUE + _RECEIVE * edge) ** _OVERLAP,
            _L2 * fetched / (128 + 256) * choice.cluster / sm_count,
            *(each_wave, tile.ping_pong * _WRITE * _LAST_WRITE * area, _FILL * edge),
        )

    def times(self, shape: Shape) -> numpy.ndarray:
        """Without the launch, which is the same for all. A split that needs a second wave, or has no work, is inf."""
        units = shape.batch * numpy.ceil(shape.rows / self._unit_rows) * numpy.ceil(shape.columns / self._unit_columns)
        waves = numpy.ceil(units / self._resident)
        step = (self._in_sm + (self._l2 * units / waves) ** _OVERLAP) ** (1 / _OVERLAP)
        on_chip = waves * (numpy.ceil(shape.steps / self._splits) * step + self._each_wave) + self._once
        times = self._fill + (on_chip**_OVERLAP + (shape.nbytes / _DRAM_BYTES) ** _OVERLAP) ** (1 / _OVERLAP)
        times[(units > self._most_units) | (self._splits > shape.steps)] = numpy.inf
        return times


_model = functools.cache(_Model)
