"""From a GEMM problem and a tile to its launches: the tile scheduler's arguments, and the source."""

import functools
import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy

import prims
from prims import codegen
from prims.codegen import ABSENT

from ...common import split_k
from ...common.fallback import FallbackFlags, flags_value
from ...common.hardware import max_active_clusters
from ...common.instanced import Instanced
from ...common.integers import ceil_div, ints
from . import tiles as tiling
from .cost import Choice, GemmShape, Im2col, Mainloop, rank, workspace_splits
from .mma_types import MmaConfig
from .store import Output, choose_store, destination
from .tma_operand import INDEX_LIMIT, Loader

_RASTER_GROUP_ROWS = 2048  # 132 tiles of 128 x 256 then cover about 2048 x 2048
_PREFETCH_STAGES, _DEEP_ENOUGH = 8, 4
_SPLITS_IN_FLIGHT, _MAX_TEAM = 12, 16
_GROUP_HEADERS = ("gemm/sm90/group_scheduler.cuh", "gemm/sm90/group_loaders.cuh")
_FILES = {
    "matmul": "gemm/sm90/matmul.cu",
    "conv": "conv/implicit_gemm/sm90_fprop_dgrad.cu",
    "conv_weights": "conv/implicit_gemm/sm90_wgrad.cu",
}


class Extras(NamedTuple):
    """The members of `ExtrasOf` in "gemm/sm90/block_scales.cuh"."""

    row_scales: codegen.Piece = ABSENT
    column_scales: codegen.Piece = ABSENT
    fallback_flags: codegen.Piece = ABSENT
    activation: codegen.Piece = ABSENT

    def unless(self, flags: FallbackFlags | None) -> "Extras":
        """For a GEMM that stores nothing if one of `flags` is set."""
        return self._replace(fallback_flags=codegen.Piece("FallbackFlags", flags_value(flags))) if flags else self


class Grouping(NamedTuple):
    """The batches of a GEMM as groups, whose sizes "gemm/sm90/group_scheduler.cuh" reads on the device."""

    groups: codegen.Piece
    number: int
    divides_k: bool = False  # or else the rows, of which the shape then has one batch
    gathers_rows: bool = False


class GemmProblem(NamedTuple):
    """A problem in the terms of "gemm/sm90/mainloop.cuh". The first operand of `mma` is the rows'."""

    entry: str  # a key of _FILES
    mma: MmaConfig
    tables: tuple[str, ...]  # of tiles.yaml
    shape: GemmShape
    rows: Loader
    columns: Loader
    output: Output
    constants: tuple[tuple[str, int | prims.DType], ...]
    extras: Extras = Extras()
    scratchpad_bytes: int = 0  # that its operands take
    im2col: Im2col = Im2col()
    costs: str = ""  # the row of costs.yaml, if that is not `entry`
    overlaps_rows: bool = False  # these two are those of `Mainloop`
    most_kernels: int = 0
    grouping: Grouping | None = None

    @property
    def groups_rows(self) -> bool:
        return self.grouping is not None and not self.grouping.divides_k

    @property
    def is_gated(self) -> bool:
        return self.extras.activation is not ABSENT


class Instance(NamedTuple):
    name: str
    steps: Sequence[prims.Launch]
    scratchpad_bytes: int


Suits = Callable[[tiling.GemmTile], bool]
Instantiate = Callable[[Sequence[GemmProblem], prims.Target, Suits | None], Iterator[Instance]]
"""`instances`, or what stands in for it where more work is fused into a product's kernel."""


class HopperImpl(Instanced):
    """What the Hopper GEMMs run on, and the attributes that they take."""

    needs = ("wgmma",)
    attrs = ("post_ops", "scales", "zero_points", "deterministic", "dropout")


def instances(gemms: Sequence[GemmProblem], target: prims.Target, suits: Suits | None = None) -> Iterator[Instance]:
    """Every instance of these alternative GEMMs for one result, the fastest first."""
    default = None
    for _, gemm, choice in heapq.merge(*[ranked(gemm, target) for gemm in gemms], key=lambda row: row[0]):
        if suits is None or suits(choice.tile):
            default = default or (gemm, choice)
            yield instance(gemm, choice, target)
    if default and isinstance(default[0].output.place, prims.Arg):  # for a dst or an operand at any address
        yield instance(*default, target, is_aligned=False)


def ranked(gemm: GemmProblem, target: prims.Target) -> Iterator[tuple[float, GemmProblem, Choice]]:
    batch, rows, columns, k_tiles, *_ = shape = gemm.shape
    tiles = batch * len(k_tiles) * ceil_div(rows, 16) * ceil_div(columns, 16)
    fits = max(rows, columns, k_tiles[0] * gemm.mma.tile_k, tiles) < INDEX_LIMIT
    prims.require(fits, "{} results of {} x {} need 64-bit coordinates", batch, rows, columns)
    if gemm.is_gated:  # the estimate is of the accumulators, which are twice as many as the results
        shape = shape._replace(columns=2 * columns)
    row, policy = gemm.costs or gemm.entry, (gemm.overlaps_rows, gemm.most_kernels, gemm.output.slots, gemm.output.work)
    loop = Mainloop(row, gemm.tables, gemm.mma, gemm.im2col, gemm.output.store_kind, target, *policy)
    return ((us, gemm, choice) for us, choice in rank(loop, shape))


def instance(gemm: GemmProblem, choice: Choice, target: prims.Target, is_aligned: bool = True) -> Instance:
    tile, output, mma = choice.tile, gemm.output, gemm.mma
    store, epilogue = choose_store(output, tile, is_aligned, target)
    memory = tiling.storage(tile, mma, store, output.is_transposed, gemm.is_gated, target.shared_bytes)
    where = destination(output, tile, store, memory.panel)
    if tile.workspace_split_k:
        where = codegen.Piece("Quad*", prims.Scratch(gemm.scratchpad_bytes))
    loaders = [gemm.rows(tile.rows, tile.multicasts_rows), gemm.columns(tile.columns, tile.multicasts_columns)]
    if output.is_transposed:
        loaders.reverse()
    sizes, blocks, parts = _tile_scheduler(gemm, choice, target)
    scheduler = codegen.Piece("TileScheduler", sizes, ())
    if gemm.grouping:
        groups = gemm.grouping.groups
        scheduler = codegen.Piece(f"GroupScheduler<{groups.type}>", prims.Struct((sizes, groups.value)), _GROUP_HEADERS)

    types = tuple([(piece.type, piece.headers) for piece in (*loaders, where, epilogue, scheduler, *gemm.extras)])
    constants = (*gemm.constants, ("kPhases", len(gemm.shape.k_tiles)), ("kOverlapsRows", gemm.overlaps_rows))
    if lap := _lap_of_columns(gemm, tile, memory.stages):
        memory = tiling.storage(tile, mma, store, output.is_transposed, gemm.is_gated, target.shared_bytes, lap)
    constants += (*_group_constants(gemm, tile), ("kColumnsStay", bool(lap)))
    source = _source(gemm.entry, mma, tile, output.is_transposed, memory, store, constants, types)
    extras = prims.Struct([piece.value for piece in gemm.extras])
    common = [prims.Struct((where.value, output.fields)), epilogue.value, scheduler.value, extras]
    # A gate's result is rounded to 16 bits, so its division need not have the last of f32's.
    options = ("--prec-div=false",) if gemm.is_gated else ()
    args, early = [loaders[0].value, loaders[1].value, *common], target.starts_early
    launch = prims.Launch(
        source, gemm.entry, blocks, tile.threads, args, memory.shared_bytes, {}, options, choice.cluster, early
    )
    name = choice.name if is_aligned else f"{choice.name}_unaligned"
    if not tile.workspace_split_k:
        return Instance(name, [launch], gemm.scratchpad_bytes)

    team = split_k.team_size(parts, _SPLITS_IN_FLIGHT, _MAX_TEAM)
    grid, threads = blocks // parts * tile.acc_per_thread // 4 * team, 128 * tile.consumers
    reduce = prims.Launch(source, "split_k_reduce", grid, threads, [*common, numpy.uint32(team)], early_start=early)
    return Instance(name, [launch, reduce], gemm.scratchpad_bytes + 4 * blocks * tile.m * tile.n)


def panel_rows(gemm: GemmProblem, tile: tiling.GemmTile, target: prims.Target) -> int:
    """Of the result, in a panel of a packed store."""
    store, _ = choose_store(gemm.output, tile, True, target)
    is_transposed = gemm.output.is_transposed
    memory = tiling.storage(tile, gemm.mma, store, is_transposed, gemm.is_gated, target.shared_bytes)
    return memory.panel if tile.swapped != is_transposed else 64


def _group_constants(gemm: GemmProblem, tile: tiling.GemmTile) -> tuple[tuple[str, int], ...]:
    grouping, step, box = gemm.grouping, tiling.ROW_STEP, tiling.box_rows(tile.rows)
    if gemm.mma.dequantized:  # its mainloop is long, and below 64 rows takes no less time
        step, box = tile.n if tile.promotes else min(tile.n, 4 * step), tile.n
    return (
        ("kGroupsRows", gemm.groups_rows),
        ("kGroupsK", grouping is not None and grouping.divides_k),
        ("kGathersRows", grouping is not None and grouping.gathers_rows),
        ("kRowStep", step if gemm.groups_rows and tile.swapped else tile.n),
        ("kBoxRows", box),
    )


def _lap_of_columns(gemm: GemmProblem, tile: tiling.GemmTile, stages: int) -> int:
    """For a narrow layer, the number of stages with which its weights can stay in them from tile to tile. Or 0."""
    (batch, _, columns, k_tiles, *_), mma = gemm.shape, gemm.mma
    is_plain = not (tile.splits_k or tile.reuses_halo or gemm.grouping or gemm.is_gated or gemm.output.is_transposed)
    is_plain = is_plain and mma.stages_per_k_tile == 1 and not (mma.dequantized or mma.promotes) and len(k_tiles) == 1
    if not (is_plain and tile.ping_pong and batch == 1 and columns <= tile.cluster_tile[1] and k_tiles[0] <= stages):
        return 0
    lap = stages - stages % max(1, int(k_tiles[0]))
    return lap if lap >= max(stages - 1, min(stages, _DEEP_ENOUGH)) else 0


def _tile_scheduler(gemm: GemmProblem, choice: Choice, target: prims.Target) -> tuple[numpy.ndarray, int, int]:
    """The members of `TileScheduler`, the number of blocks, and the parts of each cluster tile."""
    (batch, rows, columns, k_tiles, *_), tile = gemm.shape, choice.tile
    cluster_rows, cluster_columns = tile.cluster_tile
    row_tiles = ceil_div(rows, cluster_rows)
    if gemm.grouping and gemm.groups_rows:  # the most that any offsets give
        row_tiles = min(rows, rows // cluster_rows + gemm.grouping.number)
    column_tiles = ceil_div(columns, cluster_columns // (2 if gemm.is_gated else 1))
    cluster_tiles, active = batch * row_tiles * column_tiles, max_active_clusters(choice.cluster, target.sm_count)
    parts = int(workspace_splits(cluster_tiles, active, k_tiles[0])) if tile.workspace_split_k else len(k_tiles)
    blocks = min(cluster_tiles * parts, active) * choice.cluster
    if gemm.output.is_transposed:
        rows, columns, row_tiles, column_tiles, cluster_rows = columns, rows, column_tiles, row_tiles, cluster_columns
    raster_group = min(row_tiles, max(1, _RASTER_GROUP_ROWS // cluster_rows))
    # With PDL, a small grid starts on idle SMs well before the previous kernel ends. A large one has no time to spare.
    prefetch_stages = _PREFETCH_STAGES if 2 * blocks <= target.sm_count and not tile.reuses_halo else 0
    sizes = [rows, columns, row_tiles, column_tiles, cluster_tiles * parts]
    return ints([*sizes, raster_group, choice.splits, parts, prefetch_stages, *k_tiles]), blocks, parts


@functools.lru_cache(maxsize=256)
def _source(
    entry: str,
    mma: MmaConfig,
    tile: tiling.GemmTile,
    is_transposed: bool,
    memory: tiling.Storage,
    store: tiling.Store,
    constants: tuple[tuple[str, int | prims.DType], ...],
    types: tuple[tuple[str, tuple[str, ...]], ...],
) -> str:
    """Sizes are no part of it, so it is written once for all of them."""
    rows, columns, where, epilogue, scheduler, *others, activation = (
        codegen.Piece(t, ABSENT.value, h) for t, h in types
    )
    declarations: dict[str, codegen.Constant] = {
        "kInputBytes": mma.itemsize,
        "Acc": mma.acc,
        "kUsedK": mma.used_k,
        "kPromote": mma.promotes,
        "kStagesPerKTile": mma.stages_per_k_tile,
        "kTaps": mma.taps,
        "kShift": mma.shift,
        "kGated": activation.type != ABSENT.type,
        **tiling.constants(tile, mma, store, memory, is_transposed),
        "kProducerRegisters": 24 if (entry == "matmul" or tile.promotes) and not scheduler.headers else 40,
        **dict(constants),
        "Epilogue": epilogue,
        "Activation": activation,
    }
    lines = [
        f'#define PRIMS_WGMMA_TYPES "{(mma.mirrored() if tile.swapped else mma).instruction()}"',
        '#include "gemm/sm90/mainloop.cuh"',
        *[f'#include "{header}"' for header in dict.fromkeys(scheduler.headers + rows.headers + columns.headers)],
        "using namespace prims::hopper;",
        f"using Rows = {rows.type};",
        f"using Columns = {columns.type};",
        f"using Destination = {where.type};",
        f"using Scheduler = {scheduler.type};",
        f"using Extras = ExtrasOf<{', '.join(piece.type for piece in others)}, Activation>;",
        f'#include "{_FILES[entry]}"',
    ]
    return codegen.source("\n".join(lines) + "\n", declarations)
