"""The tiles of the SIMT mainloop, and their cost model."""

import enum
from typing import NamedTuple

import prims
from prims import codegen, symbolic

from ..common import split_k
from ..common.cost import CostModel, waves
from ..common.hardware import VECTOR_BYTES
from ..common.integers import ceil_div, round_up

THREADS = 256
_MAX_PARTIAL_BYTES = 32 << 20


class Read(enum.IntEnum):
    """As in "gemm/simt_mainloop.cuh"."""

    VECTORS_ALONG_K, VECTORS_ALONG_MN, ELEMENTS_ALONG_K, ELEMENTS_ALONG_MN = range(4)


class SimtTile(NamedTuple):
    m: int
    n: int
    k_vectors: int  # a k-tile, in vectors of 16 bytes
    thread_tile: int  # a thread has this many rows by as many columns. Threads that are left over slice K

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}"

    def constants(self, vector: int, read_a: Read, read_b: Read) -> dict[str, codegen.Constant]:
        """Those of "gemm/simt_mainloop.cuh", for vectors of this many elements."""
        sizes = {"kThreads": THREADS, "kTileM": self.m, "kTileN": self.n, "kTileK": self.k_vectors * vector}
        return {**sizes, "kThreadTile": self.thread_tile, "kReadA": read_a, "kReadB": read_b}


TILES = (
    SimtTile(128, 128, 2, 8),
    SimtTile(128, 64, 4, 8),
    SimtTile(64, 64, 8, 8),
    SimtTile(32, 32, 16, 4),
    SimtTile(8, 32, 32, 4),  # for a few rows: a long k-tile, so that the weights in flight fill the memory's pipeline
    SimtTile(32, 8, 32, 4),
)


class Choice(NamedTuple):
    tile: SimtTile
    splits: int = 1

    @property
    def name(self) -> str:
        return split_k.instance_name(self.tile.name, splits=self.splits)


class Work(NamedTuple):
    """A batch of GEMMs, as the cost model sees it."""

    batch: int
    m: int
    n: int
    k: int
    vector: int  # accumulators in 16 bytes
    is_complex: bool = False

    def tiles(self, tile: SimtTile) -> int:
        return self.batch * ceil_div(self.m, tile.m) * ceil_div(self.n, tile.n)

    def partials(self, choice: Choice) -> int:
        """The accumulators that pass through the scratchpad, in whole tiles."""
        tile, splits = choice
        return splits * self.tiles(tile) * tile.m * tile.n if splits > 1 else 0

    def partial_bytes(self, choice: Choice) -> int:
        return self.partials(choice) * VECTOR_BYTES // self.vector


class Costs(NamedTuple):
    """A row of simt_costs.yaml, which says what each is."""

    fmas_per_us: float
    rates: tuple[float, ...]
    tile_overhead: float
    lone_block: float
    lone_split: float
    reduce_launch: float
    reduce_element: float
    split_margin: float


MODEL = CostModel("gemm/simt_costs.yaml", Costs)


def rank(work: Work, target: prims.Target, row: str) -> list[Choice]:
    """Every tile whole, in a few splits, and in as many as give each SM a few blocks."""
    return _rank(work._replace(m=round_up(work.m, 8), n=round_up(work.n, 8)), target, row)  # as every tile's sides are


@symbolic.pure
def _rank(work: Work, target: prims.Target, row: str) -> list[Choice]:
    def splits(tile: SimtTile) -> set[int]:
        tiles = work.tiles(tile)
        return {1, 2, 3, 4, *[blocks * target.sm_count // tiles for blocks in (1, 2, 4)]} - {0}

    # A thread tile of 8 x 8 would spill in c128, and on RDNA in c64 too.
    is_tight = work.is_complex and (work.vector == 1 or (target.vendor == "amd" and target.lanes == 32))
    tiles = [tile for tile in TILES if tile.thread_tile < 8 or not is_tight]
    choices = [Choice(tile, count) for tile in tiles for count in sorted(splits(tile))]
    fitting = [choice for choice in choices if work.partial_bytes(choice) <= _MAX_PARTIAL_BYTES]
    return MODEL.on(target).rank(fitting, lambda choice, costs: estimate_us(work, choice, target, costs), row)


def estimate_us(work: Work, choice: Choice, target: prims.Target, costs: Costs) -> float:
    """The work of the busiest SM, in which every tile counts as whole."""
    (tile, splits), blocks = choice, work.tiles(choice.tile) * choice.splits
    k = round_up(ceil_div(work.k, splits), tile.k_vectors * work.vector) + costs.tile_overhead
    fmas = waves(blocks, target.sm_count) * tile.m * tile.n * k / costs.rates[TILES.index(tile)]
    if blocks <= target.sm_count:
        fmas *= costs.lone_block if splits == 1 else costs.lone_split
    if splits > 1:
        fmas += costs.reduce_launch + work.partials(choice) * costs.reduce_element / target.sm_count
        fmas *= costs.split_margin
    return fmas / costs.fmas_per_us
