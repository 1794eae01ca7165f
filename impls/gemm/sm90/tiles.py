"""`GemmTile`: one configuration of the warp-specialized mainloop, and the shared memory that follows from it."""

import functools
import math
from typing import NamedTuple

from prims import codegen
from prims.dispatch.registry import read_table

from .mma_types import BF16X6, ROW_BYTES, MmaConfig

ROW_STEP = 16  # in which wgmma's N side follows the rows of a group
_MAX_STAGES, _MAX_HALO_STAGES = 16, 4
_BARRIER_BYTES = 16  # for each stage, and for an auxiliary load
_MIN_STAGES = 4  # beside an auxiliary load


class GemmTile(NamedTuple):
    """The fields are those that "gemm/sm90/tile_scheduler.cuh" describes."""

    m: int
    n: int
    consumers: int = 2
    ping_pong: bool = False
    swapped: bool = False
    multicast: str = ""  # "m" or "n": the side whose operand a pair of blocks loads by TMA multicast
    cluster_split_k: bool = False
    workspace_split_k: bool = False
    reuses_halo: bool = False  # the rows' operand does
    takes_bias: bool = True  # otherwise one along its columns would spill
    promotes: bool = False  # set from the table: it holds one more fragment of accumulators

    @property
    def name(self) -> str:
        flags = {"solo": self.consumers == 1, "pingpong": self.ping_pong, "swapped": self.swapped}
        flags[f"share{self.multicast}"] = bool(self.multicast)
        flags |= {"sliding": self.reuses_halo, "sliced": self.workspace_split_k}
        return "_".join([f"{self.m}x{self.n}", *[word for word, is_set in flags.items() if is_set]])

    @property
    def rows(self) -> int:
        return self.n if self.swapped else self.m

    @property
    def columns(self) -> int:
        return self.m if self.swapped else self.n

    @property
    def multicasts_rows(self) -> bool:
        return self.multicast == ("n" if self.swapped else "m")

    @property
    def multicasts_columns(self) -> bool:
        return self.multicast == ("m" if self.swapped else "n")

    @property
    def cluster_tile(self) -> tuple[int, int]:
        """The rows and columns that a cluster computes at a time."""
        return self.rows * (2 if self.multicasts_columns else 1), self.columns * (2 if self.multicasts_rows else 1)

    @property
    def acc_per_thread(self) -> int:
        return self.m * self.n // (128 if self.ping_pong else 128 * self.consumers)

    @property
    def threads(self) -> int:
        """Two consumers and a producer warp can have 168 registers each. More takes a producer warpgroup's share."""
        needs_more = self.consumers == 2 and self.acc_per_thread + self.promotes * self.n // 2 > 96
        return 128 * self.consumers + (128 if needs_more else 32)

    @property
    def splits_k(self) -> bool:
        return self.cluster_split_k or self.workspace_split_k


class Store(NamedTuple):
    """Which epilogue store of "gemm/sm90/store.cuh" a kernel has, unless it splits K."""

    is_packed: bool
    uses_tma: bool
    vector: int
    aux_loads: int = 0
    results: int = 1
    has_summary: bool = False

    @property
    def slots(self) -> int:
        """The panels in each buffer of a packed store."""
        return max(self.aux_loads, self.results)


class Storage(NamedTuple):
    """How a kernel divides its shared memory."""

    stages: int
    halo_stages: int
    panel: int
    buffers: int
    shared_bytes: int


def box_rows(extent: int) -> int:
    """A group's rows arrive in copies of this many, of which a tile issues only those that it needs."""
    return math.gcd(extent, 32)


@functools.cache
def tiles(table: str) -> tuple[GemmTile, ...]:
    """One of the tables of tiles.yaml."""
    promotes = table.endswith(("promoted", "bf16x6"))
    return tuple(GemmTile(**row, promotes=promotes) for row in read_table("gemm/sm90/tiles.yaml")[table])


def can_pack(tile: GemmTile, store_kind: str, shared_bytes: int, slots: int = 1) -> bool:
    """Whether it gets the packed store. Each auxiliary load takes room for a whole result from the stages."""
    if store_kind not in ("aux", "packed") or tile.splits_k:
        return False
    if store_kind == "packed" and slots == 1:
        return True
    store = Store(True, True, 1, int(store_kind == "aux"), slots)
    # The stages are counted as if each held both operands, whatever their type.
    return storage(tile._replace(reuses_halo=False), BF16X6, store, False, False, shared_bytes).stages >= _MIN_STAGES


@functools.cache
def storage(
    tile: GemmTile,
    mma: MmaConfig,
    store: Store,
    is_transposed: bool,
    is_gated: bool,
    available: int,
    most_stages: int = _MAX_STAGES,
) -> Storage:
    """The stages get as much as leaves the epilogue store its minimum, and that gets the rest."""
    n = tile.n // 2 if is_gated and not tile.swapped else tile.n  # of the result
    is_along_m = tile.swapped != is_transposed  # the result's adjacent elements lie along M
    if tile.splits_k:
        panel, buffer_bytes, least, most = n, 0, 0, 0
    elif store.is_packed:  # along N, a panel's width is that of a swizzle
        panel = next(width for width in (64, 48, 32, 16) if n % width == 0 and (is_along_m or width != 48))
        buffer_bytes, panels = tile.consumers * store.slots * 64 * panel * 2, tile.acc_per_thread * 2 // panel
        least, most = (panels, panels) if store.aux_loads else (2, panels + 1)
    else:
        # Along N, a panel's width is that of a contiguous piece of dst, so it is as wide as leaves the stages enough.
        is_roomy = not is_along_m and tile.m + tile.n <= 256
        panel = next(width for width in (64, 32, 16) if n % width == 0 and (is_roomy or width < 64))
        buffer_bytes, least, most = tile.consumers * 4 * (panel * 68 if is_along_m else 64 * (panel + 8)), 1, 1

    stage_bytes = (tile.columns * ROW_BYTES if tile.reuses_halo else sum(_stage(tile, mma)[:2])) + _BARRIER_BYTES
    halo_bytes = (tile.rows + mma.halo) * ROW_BYTES + _BARRIER_BYTES
    fixed = _BARRIER_BYTES * bool(store.aux_loads)
    room = available - fixed - least * buffer_bytes
    halo_stages = 2 * tile.reuses_halo
    # Another halo tile is of use only if the stages let the producer get that far ahead.
    while (
        0 < halo_stages < _MAX_HALO_STAGES
        and room - (halo_stages + 1) * halo_bytes >= halo_stages * mma.stages_per_halo_tile * stage_bytes
    ):
        halo_stages += 1
    stages = min(most_stages, (room - halo_stages * halo_bytes) // stage_bytes)
    pipeline_bytes = stages * stage_bytes + halo_stages * halo_bytes
    buffers = min(most, (available - pipeline_bytes) // max(buffer_bytes, 1))
    return Storage(stages, halo_stages, panel, buffers, pipeline_bytes + buffers * buffer_bytes + fixed)


def _stage(tile: GemmTile, mma: MmaConfig) -> tuple[int, int, int, int]:
    return mma.dequantized or (tile.m * ROW_BYTES, tile.n * ROW_BYTES, 0, 1)


def constants(
    tile: GemmTile, mma: MmaConfig, store: Store, memory: Storage, is_transposed: bool
) -> dict[str, codegen.Constant]:
    return {
        **dict(zip(("kStageBytesM", "kStageBytesN", "kStageGaps", "kInterleave"), _stage(tile, mma), strict=True)),
        "kDequantizes": mma.dequantized is not None,
        "kTileM": tile.m,
        "kTileN": tile.n,
        "kSwapped": tile.swapped != is_transposed,
        "kConsumers": tile.consumers,
        "kPingPong": tile.ping_pong,
        "kMulticastM": tile.multicast == "m",
        "kMulticastN": tile.multicast == "n",
        "kClusterSplitK": tile.cluster_split_k,
        "kWorkspaceSplitK": tile.workspace_split_k,
        "kHaloM": tile.reuses_halo and not tile.swapped,
        "kHaloN": tile.reuses_halo and tile.swapped,
        "kThreads": tile.threads,
        "kPacked": store.is_packed,
        "kTmaStore": store.uses_tma,
        "kAuxLoads": store.aux_loads,
        "kStores": store.results,
        "kSummary": store.has_summary,
        "kVectorSize": store.vector,
        "kStages": memory.stages,
        "kHaloStages": memory.halo_stages,
        "kPanel": memory.panel,
        "kBuffers": memory.buffers,
        "kSharedBytes": memory.shared_bytes,
    }
