"""Choosing a tile: an estimate of each one's time, from the problem's size alone."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from .tile import Tile, tiles

SPLITS = (2, 4, 6, 8)

# Microseconds, fitted on an H100 SXM to the times of every instance on 150 matmul and convolution shapes.
# Those that depend on the tile are for 128 x 256.
_MULTIPLY = 0.642  # one step on the tensor cores
_HANDOVER = 0.027  # more, if one warpgroup issues alone
_PROMOTE = 0.064  # and more, if it also waits for each step to add it up
_ISSUE = 0.058  # the least that a step takes
_L2 = 0.481  # one step's operands leaving L2 for all SMs at once
_SHARED = 0.853, 1.18  # times an operand's part when a pair shares it: the larger factor's, the smaller one's
_FILL = 0.889  # the first operands arriving
_LATE_START = 0.583  # if the grid takes over half the SMs, so that it cannot start beside its predecessor
_WRITE = 1.18  # the epilogue, which ping-pong hides for all but the last tile
_STAGED = 2.7  # times as long through the staged writer
_MERGE_BLOCK, _MERGE_TILE = 0.156, 4.84  # adding up a split: for each block, and for the tile
_DRAM_BYTES = 5.7e6  # in a microsecond; above the real rate, because the norm below overstates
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


class _Terms(NamedTuple):
    """The parts of the estimate that depend on the choice alone. Each is a number, or an array over all choices."""

    unit_rows: Any
    unit_columns: Any
    splits: Any
    resident: Any  # clusters that run at once
    most_units: Any
    early_units: Any  # with no more than these, it starts beside its predecessor
    in_sm: Any  # a step's limits inside the SM, to the power _OVERLAP
    l2_if_wide: Any  # a step's time in L2 for each running cluster, if there are more columns than rows
    l2_if_tall: Any
    each_wave: Any
    once: Any
    fill: Any


def _terms(choice: Choice, is_staged: bool, sm_count: int) -> _Terms:
    tile, resident = choice.tile, choice.resident_clusters(sm_count)
    area = tile.m * tile.n / (128 * 256)
    is_alone = tile.consumers == 1
    multiply = _MULTIPLY * area + _HANDOVER * (is_alone or tile.ping_pong) + _PROMOTE * (is_alone and tile.promotes)
    write = _WRITE * area * (_STAGED if is_staged and not tile.split else 1)
    merge = _MERGE_BLOCK * choice.splits + _MERGE_TILE * area if tile.split else 0

    def l2(shared_rows: float, shared_columns: float) -> float:
        lines = tile.rows * (shared_rows if tile.shares_rows else 1)
        lines += tile.columns * (shared_columns if tile.shares_columns else 1)
        return _L2 * lines / (128 + 256) * choice.cluster / sm_count

    return _Terms(
        *tile.unit,
        splits=choice.splits,
        resident=resident,
        most_units=resident if tile.split else numpy.inf,
        early_units=sm_count / 2 / choice.cluster,
        in_sm=multiply**_OVERLAP + _ISSUE**_OVERLAP,
        l2_if_wide=l2(*reversed(_SHARED)),
        l2_if_tall=l2(*_SHARED),
        each_wave=0 if tile.ping_pong else write,
        once=write if tile.ping_pong else merge,
        fill=_FILL * (tile.m + tile.n) / (128 + 256),
    )


class _Model:
    """Estimates all of a family's choices at once."""

    def __init__(self, family: str, products: int, is_staged: bool, sm_count: int) -> None:
        self.choices = [Choice(tile, splits) for tile in tiles(family) for splits in (SPLITS if tile.split else (1,))]
        self._terms = _Terms(*numpy.array([_terms(choice, is_staged, sm_count) for choice in self.choices]).T.copy())
        self._products = products

    def times(self, shape: Shape) -> numpy.ndarray:
        """Without the launch, which is the same for all. A split that needs a second wave, or has no work, is inf."""
        terms = self._terms
        units = shape.batch * numpy.ceil(shape.rows / terms.unit_rows) * numpy.ceil(shape.columns / terms.unit_columns)
        waves = numpy.ceil(units / terms.resident)
        in_l2 = (terms.l2_if_tall if shape.rows >= shape.columns else terms.l2_if_wide) * units / waves
        step = self._products * (terms.in_sm + in_l2**_OVERLAP) ** (1 / _OVERLAP)
        on_chip = waves * (numpy.ceil(shape.steps / terms.splits) * step + terms.each_wave) + terms.once
        from_dram = (shape.rows * shape.row_bytes + shape.other_bytes) / _DRAM_BYTES
        times = (on_chip**_OVERLAP + from_dram**_OVERLAP) ** (1 / _OVERLAP)
        times += terms.fill + _LATE_START * (units > terms.early_units)
        times[(units > terms.most_units) | (terms.splits > shape.steps)] = numpy.inf
        return times


_model = functools.cache(_Model)
