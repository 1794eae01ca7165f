"""Choosing a tile: an estimate of each one's time, from the problem's size alone."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from .tile import Tile, tiles

SPLITS = (2, 4, 6, 8)

# Microseconds, fitted on an H100 SXM to the times of every instance on 100 matmul and convolution shapes.
# Those that depend on the tile are for 128 x 256.
_MULTIPLY = 0.522  # one step on the tensor cores
_HANDOVER = 0.024  # more, if one warpgroup issues alone
_PROMOTE = 0.07  # and more, if it also waits for each step to add it up
_ISSUE = 0.06  # the least that a step takes
_L2 = 0.459  # one step's operands leaving L2 for all SMs at once
_SHARED = 0.623, 0.98  # what is left of an operand's part when a pair shares it: the larger factor, the smaller
_FILL = 0.908  # the first operands arriving
_LATE_START = 0.603  # if the grid takes over half the SMs, so that it cannot start beside its predecessor
_WRITE = 0.881  # the epilogue
_STAGED = 3.0  # times as long through the staged writer
_LAST_WRITE = 0.726  # of that, what ping-pong leaves exposed
_MERGE_BLOCK, _MERGE_TILE = 0.19, 5.03  # adding up a split: for each block, and for the tile
_DRAM_BYTES = 4.8e6  # in a microsecond; above the real rate, because the norm below overstates
_OVERLAP = 2.9  # limits that overlap combine as a norm of this order


class Shape(NamedTuple):
    """A product as the main loop sees it: a batch of rows x columns results, each summed in `steps` steps."""

    batch: int
    rows: int
    columns: int
    steps: int
    row_bytes: int  # read and written for each row
    other_bytes: int  # the weights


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
        """A cluster lies within one group of about 16 SMs. Groups vary in size, which costs all but pairs a tenth."""
        return (
            sm_count // self.cluster if self.cluster <= 2 else max(1, sm_count * 10 // 11 * (16 // self.cluster) // 16)
        )


def choices(family: str, shape: Shape, products: int, is_staged: bool, sm_count: int) -> Sequence[Choice]:
    """Every configuration of a family that suits the shape, the fastest first. A step has that many `products`."""
    # Every tile's rows are a multiple of 16, so a count that grows by one is ranked anew only every 16th time.
    return _ranked(
        _model(family, products, is_staged, sm_count), Shape(shape.batch, -(-shape.rows // 16) * 16, *shape[2:])
    )


@functools.lru_cache(maxsize=1024)
def _ranked(model: "_Model", shape: Shape) -> Sequence[Choice]:
    times = model.times(shape)
    return [model.choices[index] for index in times.argsort(kind="stable")[: numpy.isfinite(times).sum()].tolist()]


class _Model:
    """The terms of the estimate that depend on the choice alone, as arrays, so that all are estimated at once."""

    def __init__(self, family: str, products: int, is_staged: bool, sm_count: int) -> None:
        self._products = products
        self.choices = [Choice(tile, splits) for tile in tiles(family) for splits in (SPLITS if tile.split else (1,))]
        terms = numpy.array([self._terms(choice, is_staged, sm_count) for choice in self.choices]).T.copy()
        self._unit_rows, self._unit_columns, self._splits, self._resident, self._most_units, self._early_units = terms[
            :6
        ]
        self._in_sm, self._each_wave, self._once, self._fill, *self._l2 = terms[6:]

    @staticmethod
    def _terms(choice: Choice, is_staged: bool, sm_count: int) -> tuple[float, ...]:
        tile, resident = choice.tile, choice.resident_clusters(sm_count)
        area = tile.m * tile.n / (128 * 256)
        multiply = _MULTIPLY * area + _HANDOVER * (tile.ping_pong or tile.consumers == 1)
        multiply += _PROMOTE * tile.promotes * (tile.consumers == 1)
        write = _WRITE * area * (_STAGED if is_staged and not tile.split else 1)
        merge = _MERGE_BLOCK * choice.splits + _MERGE_TILE * area if tile.split else 0
        lines = [  # fetched from L2: if the columns' factor is the larger, and if the rows' is
            tile.rows * (rows if tile.shares_rows else 1) + tile.columns * (columns if tile.shares_columns else 1)
            for rows, columns in (_SHARED[::-1], _SHARED)
        ]
        return (
            *(
                *tile.unit,
                choice.splits,
                resident,
                resident if tile.split else numpy.inf,
                sm_count / 2 / choice.cluster,
            ),
            multiply**_OVERLAP + _ISSUE**_OVERLAP,
            *((0, write * _LAST_WRITE) if tile.ping_pong else (write, merge)),
            _FILL * (tile.m + tile.n) / (128 + 256),
            *[_L2 * count / (128 + 256) * choice.cluster / sm_count for count in lines],
        )

    def times(self, shape: Shape) -> numpy.ndarray:
        """Without the launch, which is the same for all. A split that needs a second wave, or has no work, is inf."""
        units = shape.batch * numpy.ceil(shape.rows / self._unit_rows) * numpy.ceil(shape.columns / self._unit_columns)
        waves = numpy.ceil(units / self._resident)
        step = (self._in_sm + (self._l2[shape.rows >= shape.columns] * units / waves) ** _OVERLAP) ** (1 / _OVERLAP)
        on_chip = (
            waves * (numpy.ceil(shape.steps / self._splits) * self._products * step + self._each_wave) + self._once
        )
        from_dram = (shape.rows * shape.row_bytes + shape.other_bytes) / _DRAM_BYTES
        times = (on_chip**_OVERLAP + from_dram**_OVERLAP) ** (1 / _OVERLAP)
        times += self._fill + _LATE_START * (units > self._early_units)
        times[(units > self._most_units) | (self._splits > shape.steps)] = numpy.inf
        return times


_model = functools.cache(_Model)
