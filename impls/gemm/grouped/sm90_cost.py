"""The cost model of the Hopper GEMM whose groups divide the rows. It expects each row to fall in any group alike."""

import functools
import math
from statistics import NormalDist
from typing import NamedTuple

import prims
from prims import symbolic

from ...common.cost import CostModel, overlapped
from ...common.integers import coarse, round_up
from ..sm90.mma_types import ROW_BYTES
from ..sm90.tiles import ROW_STEP, GemmTile, tiles

_QUANTILES = [NormalDist().inv_cdf((i + 0.5) / 8) for i in range(8)]


class Costs(NamedTuple):
    """A row of sm90_costs.yaml, which says what each is."""

    multiply: float
    narrow: float
    promote: float
    ingest: float
    l2: float
    each_tile: float
    store: float
    dram_bytes: float
    overlap: float
    clock_mhz: int


class Work(NamedTuple):
    groups: int
    rows: int  # of them all
    columns: int  # of accumulators
    k_tiles: int


MODEL = CostModel("gemm/grouped/sm90_costs.yaml", Costs)


def rank(table: str, work: Work, target: prims.Target) -> list[GemmTile]:
    """The tiles of a table of "gemm/sm90/tiles.yaml", the fastest first."""
    return _rank(table, work._replace(rows=coarse(work.rows)), target)


@symbolic.pure
def _rank(table: str, work: Work, target: prims.Target) -> list[GemmTile]:
    usable = [tile for tile in tiles(table) if target.sm_count > 1 or not tile.multicast]
    return MODEL.on(target).rank(usable, functools.partial(estimate_us, work, target.sm_count), table)


def estimate_us(work: Work, sm_count: int, tile: GemmTile, costs: Costs) -> float:
    active = max(1, work.groups * (1 - (1 - 1 / work.groups) ** work.rows))
    mean, (cluster_rows, cluster_columns) = work.rows / active, tile.cluster_tile
    sizes = [max(1, mean + z * math.sqrt(mean * (1 - 1 / active))) for z in _QUANTILES]
    counts = [math.ceil(size / cluster_rows) for size in sizes]
    shares = [math.ceil(size / count / (cluster_rows // tile.rows)) for size, count in zip(sizes, counts, strict=True)]
    cycles = sum([count * _tile_cycles(work, tile, rows, costs) for count, rows in zip(counts, shares, strict=True)])

    clusters = sm_count // (2 if tile.multicast else 1)
    work_tiles = active * sum(counts) / len(counts) * math.ceil(work.columns / cluster_columns)
    busiest = math.ceil(work_tiles / clusters) * cycles / sum(counts)
    weights = active * work.columns * work.k_tiles * ROW_BYTES
    moved = weights + work.rows * (work.k_tiles * ROW_BYTES + 2 * work.columns)
    return overlapped(busiest / costs.clock_mhz, moved / costs.dram_bytes, order=costs.overlap)


def _tile_cycles(work: Work, tile: GemmTile, rows: int, costs: Costs) -> float:
    rows = round_up(rows, ROW_STEP) if tile.swapped else tile.rows
    n = rows if tile.swapped else tile.n
    multiply = tile.m / 64 * (costs.multiply * max(n, costs.narrow) + costs.promote)
    from_l2 = rows / (1 + tile.multicasts_rows) + tile.columns / (1 + tile.multicasts_columns)
    k_tile = overlapped(multiply, costs.ingest * (rows + tile.columns), costs.l2 * from_l2, order=costs.overlap)
    epilogue = costs.each_tile + costs.store * rows * tile.columns
    return max(work.k_tiles * k_tile, epilogue) if tile.ping_pong else work.k_tiles * k_tile + epilogue
