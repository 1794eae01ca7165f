"""The cost model of the multistage tensor-core GEMM, which ranks its tiles and their split-K for a problem."""

import functools
import math
from typing import NamedTuple

import numpy

import prims
from prims import symbolic

from ...common import split_k
from ...common.cost import ROW_COUNTS, CostModel, overlapped, shortlist, waves
from ...common.hardware import SCHEDULERS
from ...common.integers import ceil_div, coarse, power_of_two, round_up
from .tiles import MmaTile, tiles_for

_MIN_K_TILES_PER_SPLIT = 4
_MAX_SPLITS = 128
_SERVED_ROWS = 4096
_MAX_KERNELS = 8  # of a layer. With the GEMV's, or a repack, that makes ten
_SMALLEST = 32  # a tile this wide is worth offering however narrow the problem is


class Costs(NamedTuple):
    """A row of costs.yaml, which says what each is."""

    clock_mhz: int
    multiply: float
    shared: float
    l2: float
    memory: float
    carries: float
    barrier: float
    latency: float
    start: float
    store: float
    exposed: float
    launch: float
    overlap: float


MODEL = CostModel("gemm/mma/costs.yaml", Costs)


class Work(NamedTuple):
    """What the cost model knows of a problem."""

    batches: int  # stride phases included
    rows: int
    columns: int
    k_bytes: int  # the mean over the stride phases
    itemsize: int
    memory_bytes: int  # of both operands and the output
    has_carries: bool  # k has several submodes
    is_layer: bool = False  # a matmul of one matrix, which meets every number of rows
    is_plain: bool = False  # `MmaTile.plain` tiles take it

    def blocks(self, tile: MmaTile) -> int:
        return self.batches * ceil_div(self.rows, tile.m) * ceil_div(self.columns, tile.n)


class Choice(NamedTuple):
    tile: MmaTile
    splits: int
    itemsize: int

    @property
    def kernel(self) -> tuple[MmaTile, bool]:
        return self.tile, self.splits > 1

    @property
    def name(self) -> str:
        return split_k.instance_name(self.tile.name(self.itemsize), splits=self.splits)


def rank(family: str, target: prims.Target, work: Work, packed_size: int | None = None) -> list[Choice]:
    """The tiles that are not far too large for the problem, each also with split-K if it leaves the GPU idle."""
    work = work._replace(rows=round_up(work.rows, 16), memory_bytes=coarse(work.memory_bytes))  # as every tile's M is
    return _rank(family, target, work, packed_size)


@symbolic.pure
def _rank(family: str, target: prims.Target, work: Work, packed_size: int | None) -> list[Choice]:
    choices = _choices(family, target, work, packed_size)
    if packed_size:
        work = _served(work)
    ranked = MODEL.on(target).rank(choices, lambda choice, costs: estimate_us(work, choice, target, costs), family)
    if packed_size or not work.is_layer:
        return ranked
    preferred = _shortlist(
        family, target, coarse(work.columns), power_of_two(work.k_bytes), work.itemsize, work.is_plain
    )
    return sorted(ranked, key=lambda choice: choice.kernel not in preferred)


@functools.lru_cache(maxsize=1024)
def _shortlist(
    family: str, target: prims.Target, columns: int, k_bytes: int, itemsize: int, is_plain: bool
) -> set[tuple[MmaTile, bool]]:
    kernels = [(tile, is_split) for tile in tiles_for(family, target) for is_split in (False, True)]
    places, counts = {kernel: index for index, kernel in enumerate(kernels)}, ROW_COUNTS[::2]
    times, costs = numpy.full((len(counts), len(kernels)), math.inf), MODEL.on(target).constants(family)
    for row, rows in zip(times, counts, strict=True):
        memory_bytes = (rows + columns) * k_bytes + rows * columns * itemsize
        work = Work(1, rows, columns, k_bytes, itemsize, memory_bytes, False, is_plain=is_plain)
        for choice in _choices(family, target, work, None):
            row[places[choice.kernel]] = estimate_us(work, choice, target, costs)
    return {kernels[index] for index in shortlist(times, _MAX_KERNELS)}


def _served(work: Work) -> Work:
    """Packed weights meet every M, and each choice costs a compile. So it counts as the nearest power of 4."""
    if work.rows >= _SERVED_ROWS:
        return work
    rows = 4 ** max(2, round(math.log(max(work.rows, 1), 4)))
    return work._replace(rows=rows, memory_bytes=work.batches * (rows + work.columns) * work.k_bytes)


def _choices(family: str, target: prims.Target, work: Work, packed_size: int | None) -> list[Choice]:
    tiles, true_rows = tiles_for(family, target, packed_size), work.rows
    work = _served(work) if packed_size else work
    most_m = 2 * max(work.rows, true_rows, _SMALLEST)
    most_n = 2 * max(work.columns, min([tile.n for tile in tiles if tile.m < most_m]), _SMALLEST)

    choices = []
    for tile in tiles:
        if tile.m < most_m and tile.n < most_n and (work.is_plain or not tile.plain):
            k_tiles, slots = ceil_div(work.k_bytes, tile.k_bytes), target.sm_count * tile.blocks_per_sm(target)
            most = min(slots // work.blocks(tile), k_tiles // _MIN_K_TILES_PER_SPLIT, _MAX_SPLITS)
            choices.append(Choice(tile, 1, work.itemsize))
            if most > 1:
                choices.append(Choice(tile, ceil_div(k_tiles, ceil_div(k_tiles, most)), work.itemsize))
    return choices


def estimate_us(work: Work, choice: Choice, target: prims.Target, costs: Costs) -> float:
    (tile, splits, _), blocks_per_sm = choice, choice.tile.blocks_per_sm(target)
    busy, latency, store = _tile_cycles(tile, work.has_carries, costs)
    k_tiles, bandwidth = ceil_div(work.k_bytes, tile.k_bytes * splits), costs.memory * target.sm_count
    blocks = waves(work.blocks(tile) * splits, target.sm_count)  # on the busiest SM
    stall = max(costs.barrier * (2 if tile.stages == 1 else 1), latency - min(blocks, blocks_per_sm) * busy)
    exposed = costs.exposed if min(blocks, blocks_per_sm) > 1 else 1
    # A block with fewer warps than the SM has schedulers cannot keep it busy alone.
    cycles = max(blocks, SCHEDULERS / tile.warps) * (k_tiles * busy + exposed * store)
    cycles += waves(blocks, blocks_per_sm) * (k_tiles * stall + exposed * costs.start)
    cycles = overlapped(cycles, work.memory_bytes / bandwidth, order=costs.overlap)
    if splits > 1:
        cycles += costs.launch + tile.acc_bytes * splits * work.batches * work.rows * work.columns / bandwidth
    return cycles / costs.clock_mhz


@functools.lru_cache(maxsize=1024)
def _tile_cycles(tile: MmaTile, has_carries: bool, costs: Costs) -> tuple[float, float, float]:
    """What each k-tile keeps the SM busy for, the least time between two of them, and what a block spends once."""
    m, n, k = tile.m, tile.n, tile.k_bytes
    shared = k * (m * (1 + tile.warps_n) + (0 if tile.packed else n * (1 + tile.warps_m)))
    issue = m * n * k / costs.multiply + shared / costs.shared + has_carries * tile.warps * costs.carries
    latency = costs.latency / (tile.stages - 1 if tile.copies_async else tile.prefetch)
    overrun = (tile.prefetch - 1) * k * (m + n) / costs.l2  # a deeper prefetch loads further past the end
    return overlapped(issue, k * (m + n) / costs.l2, order=costs.overlap), latency, m * n * costs.store + overrun
