"""The cost model of the Hopper GEMM: every tile's time from the problem's size alone, all at once in NumPy."""

import functools
from typing import Any, NamedTuple

import numpy

import prims
from prims import symbolic

from ...common.cost import ROW_COUNTS, CostModel, overlapped, shortlist, waves
from ...common.hardware import max_active_clusters
from ...common.integers import ceil_div, coarse, round_up
from .mma_types import MmaConfig
from .tiles import GemmTile, can_pack, tiles


class Costs(NamedTuple):
    """A row of costs.yaml, which says what each is."""

    splits: tuple[int, ...]
    multiply: float
    narrow: float
    handover: float
    promote: float
    issue: float
    ingest: float
    im2col: tuple[float, ...]
    l2: float
    multicast: tuple[float, ...]
    fill: float
    late_start: float
    each_tile: float
    store: float
    aux: float
    staged: float
    swapped: float
    elements: float
    cluster_block: float
    cluster_tile: float
    workspace_launch: float
    workspace_tile: float
    dram_bytes: float
    overlap: float
    overhang: float
    aspect: int
    large: float
    work: float
    exposed: float
    later_tile: float


MODEL = CostModel("gemm/sm90/costs.yaml", Costs)

_ROW_COUNTS: Any = numpy.array(ROW_COUNTS)[:, None]


class Im2col(NamedTuple):
    """How many pixels TMA im2col loads for each row and each column of a stage, from images of what rank."""

    rows: int = 0
    columns: int = 0
    rank: int = 0


class Mainloop(NamedTuple):
    """What an estimate knows of the kernel, whatever the sizes."""

    row: str  # of costs.yaml
    tables: tuple[str, ...]  # of tiles.yaml
    mma: MmaConfig
    im2col: Im2col
    store_kind: str  # that of `Output`
    target: prims.Target
    overlaps_rows: bool = False  # the last tile moves back, so as not to hang over the last row
    most_kernels: int = 0  # if set, the defaults of a layer come from this many tiles, whatever its rows
    slots: int = 1  # these two are those of `Output` too
    work: int = 0


class GemmShape(NamedTuple):
    """A batch of rows x columns results, as the mainloop sees it."""

    batch: int
    rows: int
    columns: int
    k_tiles: tuple[int, ...]  # of each stride phase, the longest first
    row_bytes: int  # read and written for each row
    other_bytes: int  # the weights


class Choice(NamedTuple):
    """A tile, and the size of its cluster split-K. All the sizes share one kernel."""

    tile: GemmTile
    splits: int = 1

    @property
    def name(self) -> str:
        return f"{self.tile.name}_split{self.splits}" if self.tile.cluster_split_k else self.tile.name

    @property
    def cluster(self) -> int:
        return 2 if self.tile.multicast else self.splits


def rank(loop: Mainloop, shape: GemmShape) -> list[tuple[float, Choice]]:
    """Every configuration that suits the shape with its estimate, the fastest first."""
    # Every tile's rows are a multiple of 16, so a count that grows by one is estimated anew only every 16th time.
    return _rank(loop, shape._replace(rows=round_up(shape.rows, 16)))


@symbolic.pure
def _rank(loop: Mainloop, shape: GemmShape) -> list[tuple[float, Choice]]:
    model = MODEL.on(loop.target)
    ranked = model.rank_together(_choices(loop), functools.partial(estimate_us, loop, shape), loop.row)
    if not loop.most_kernels:
        return ranked
    k_tiles, row_bytes, other_bytes = map(coarse, (shape.k_tiles[0], shape.row_bytes, shape.other_bytes))
    preferred = _shortlist(loop, GemmShape(1, 0, coarse(shape.columns), (k_tiles,), row_bytes, other_bytes))
    return sorted(ranked, key=lambda pair: pair[1].tile not in preferred)


@functools.lru_cache(maxsize=1024)
def _shortlist(loop: Mainloop, layer: GemmShape) -> frozenset[GemmTile]:
    """The tiles that serve a layer best over all row counts. A tile's splits are neighbours, and one kernel."""
    firsts = {choice.tile: index for index, choice in reversed(list(enumerate(_choices(loop))))}
    starts, every = sorted(firsts.values()), sorted(firsts, key=firsts.__getitem__)
    times = _estimates(loop, layer._replace(rows=_ROW_COUNTS), MODEL.on(loop.target).constants(loop.row))
    kept = shortlist(numpy.minimum.reduceat(times, starts, axis=1), loop.most_kernels)
    return frozenset(every[index] for index in kept)


def workspace_splits(cluster_tiles: Any, active_clusters: Any, k_tiles: int) -> Any:
    """As many as fill the GPU once, and have two k-tiles each."""
    return numpy.minimum(active_clusters // cluster_tiles, k_tiles // 2)


@functools.lru_cache(maxsize=256)
def _choices(loop: Mainloop) -> list[Choice]:
    every, sizes = [tile for table in loop.tables for tile in tiles(table)], MODEL.constants(loop.row).splits
    choices = [Choice(tile, splits) for tile in every for splits in (sizes if tile.cluster_split_k else (1,))]
    return [choice for choice in choices if max_active_clusters(choice.cluster, loop.target.sm_count)]


class CostTerms(NamedTuple):
    """The parts of the estimate that depend on the choice alone. Each is a number, or an array over all choices."""

    cluster_rows: Any
    cluster_columns: Any
    rows: Any  # of one block
    columns: Any
    splits: Any
    has_workspace: Any
    active: Any  # clusters that run at once
    max_work_tiles: Any
    multiply: Any  # a stage's time on the tensor cores
    ingest: Any  # and entering the SM
    l2_if_wide: Any  # a stage's time in L2 for each active cluster, if there are more columns than rows
    l2_if_tall: Any
    store: Any  # that adds to a tile's mainloop
    hidden_store: Any  # that runs beside the next one's, and must end with it
    later_store: Any  # more, for each tile after a block's first
    once: Any
    fill: Any


def _terms(choice: Choice, loop: Mainloop, costs: Costs) -> CostTerms:
    tile, active = choice.tile, max_active_clusters(choice.cluster, loop.target.sm_count)
    area, is_alone = tile.m * tile.n / (128 * 256), tile.consumers == 1
    multiply = costs.multiply * tile.m * max(tile.n, costs.narrow + tile.n / 2) / (128 * 256) * loop.mma.k_blocks / 4
    multiply += costs.handover * (is_alone or tile.ping_pong) + costs.promote * (is_alone and tile.promotes)
    multiply *= 1 + costs.large * max(area - 1, 0)
    store = costs.store * area * (costs.aux if loop.store_kind == "aux" else 1)
    later_store = 0.0
    if not (can_pack(tile, loop.store_kind, loop.target.shared_bytes, loop.slots) or tile.splits_k):
        slowdown = costs.staged * (costs.swapped if tile.swapped else 1)
        if loop.store_kind == "elements" and not tile.ping_pong:  # the next tile's mainloop waits for all of it
            later_store = store * slowdown * max(0, 1 - costs.elements)
        store *= slowdown * (costs.elements if loop.store_kind == "elements" else 1)
    work = costs.work * loop.work * area * (1 if tile.ping_pong else costs.exposed)
    reduce = tile.cluster_split_k * (costs.cluster_block * choice.splits + costs.cluster_tile * area)
    reduce += tile.workspace_split_k * (costs.workspace_launch + costs.workspace_tile * area)

    rows = tile.rows / (loop.mma.stages_per_halo_tile if tile.reuses_halo else 1) / (128 + 256)
    columns = tile.columns / (128 + 256)
    pixels = rows * loop.im2col.rows / (1 + tile.multicasts_rows)
    pixels += columns * loop.im2col.columns / (1 + tile.multicasts_columns)
    ingest = costs.ingest * (rows + columns) + costs.im2col[loop.im2col.rank == 3] * pixels

    def l2(of_rows: float, of_columns: float) -> float:
        loaded = rows * (of_rows if tile.multicasts_rows else 1)
        loaded += columns * (of_columns if tile.multicasts_columns else 1)
        return costs.l2 * loaded * choice.cluster / loop.target.sm_count

    return CostTerms(
        *tile.cluster_tile,
        rows=tile.rows,
        columns=tile.columns,
        splits=choice.splits,
        has_workspace=tile.workspace_split_k,
        active=active,
        max_work_tiles=active if tile.cluster_split_k else numpy.inf,
        multiply=multiply,
        ingest=ingest,
        l2_if_wide=l2(*reversed(costs.multicast)),
        l2_if_tall=l2(*costs.multicast),
        store=costs.each_tile + work + (0 if tile.ping_pong else store),
        hidden_store=store if tile.ping_pong else 0,
        later_store=later_store,
        once=store if tile.ping_pong else reduce,
        fill=costs.fill * (tile.m + tile.n) / (128 + 256),
    )


@functools.lru_cache(maxsize=256)
def _all_terms(loop: Mainloop, costs: Costs) -> CostTerms:
    return CostTerms(*numpy.array([_terms(choice, loop, costs) for choice in _choices(loop)]).T.copy())


@functools.lru_cache(maxsize=1024)
def estimate_us(loop: Mainloop, shape: GemmShape, costs: Costs) -> list[float]:
    """Without the launch, which is the same for all. A split that needs a second wave, or has no work, is inf."""
    return _estimates(loop, shape, costs).tolist()


def _estimates(loop: Mainloop, shape: GemmShape, costs: Costs) -> numpy.ndarray:
    """Of every choice. `shape.rows` may be a column of several counts."""
    terms, k_tiles, order = _all_terms(loop, costs), shape.k_tiles, costs.overlap
    tiles = shape.batch * ceil_div(shape.rows, terms.cluster_rows) * ceil_div(shape.columns, terms.cluster_columns)
    in_workspace = numpy.maximum(terms.has_workspace * workspace_splits(tiles, terms.active, k_tiles[0]), 1)
    work_tiles = tiles * len(k_tiles) * in_workspace
    rounds = waves(work_tiles, terms.active)

    is_tall = costs.aspect * shape.rows >= shape.columns
    in_l2 = numpy.where(is_tall, terms.l2_if_tall, terms.l2_if_wide) * work_tiles / rounds
    k_tile_us = loop.mma.stages_per_k_tile * overlapped(terms.multiply, costs.issue, terms.ingest, in_l2, order=order)

    def tile_us(count: Any) -> numpy.ndarray:
        mainloop = ceil_div(count, terms.splits * in_workspace) * k_tile_us
        return numpy.maximum(mainloop, (mainloop + terms.hidden_store) / 2) + terms.store

    if len(k_tiles) == 1:
        first = tile_us(k_tiles[0])
        on_chip = first + (rounds - 1) * numpy.maximum(first + terms.later_store, costs.later_tile)
    else:
        on_chip = _first_cluster_us(tile_us(numpy.array(k_tiles)[:, None]), tiles, terms.active)
    if costs.overhang:
        rows = numpy.minimum(-shape.rows % terms.cluster_rows, terms.rows)
        rows = numpy.maximum(terms.rows - shape.rows, 0) if loop.overlaps_rows else rows
        columns = numpy.minimum(-shape.columns % terms.cluster_columns, terms.columns)
        on_chip += costs.overhang * (rows + columns) * ceil_div(k_tiles[0], terms.splits * in_workspace)
    from_dram = (shape.rows * shape.row_bytes + shape.other_bytes) / costs.dram_bytes
    times = overlapped(on_chip + terms.once, from_dram, order=order)
    times += terms.fill + costs.late_start * (2 * work_tiles > terms.active)
    is_unfit = (work_tiles > terms.max_work_tiles) | (terms.splits > k_tiles[0])
    times[is_unfit | ((terms.has_workspace > 0) & (in_workspace < 2))] = numpy.inf
    return times


def _first_cluster_us(phase_us: numpy.ndarray, cluster_tiles: Any, active: numpy.ndarray) -> numpy.ndarray:
    """It takes all the stride phases of some cluster tiles, and then its share of those that are left over."""
    phases, each = len(phase_us), numpy.vstack([phase_us, numpy.zeros_like(active)])
    rounds, left = numpy.divmod(cluster_tiles - 1, active)
    dealt = numpy.minimum(numpy.arange(phases)[:, None] * active // (left + 1), phases).astype(int)
    return rounds * each.sum(0) + numpy.take_along_axis(each, dealt, 0).sum(0)
