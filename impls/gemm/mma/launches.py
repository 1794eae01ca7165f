"""The launches of the multistage tensor-core GEMM for one tile, with workspace split-K."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

import prims
from prims import Struct, codegen

from ...common import split_k
from ...common.hardware import VECTOR_BYTES
from ...common.integers import ceil_div, widest_dividing
from ...common.mma_atoms import Atom
from . import params
from .contraction import Access, Contraction, OutputMode, Phase
from .layout import Operand
from .tiles import STRIP_PADDING, MmaTile

_RASTER_GROUP_COLUMNS = 2048
_REDUCE_THREADS = 128
_MAX_LOADS = 24  # of a thread, in flight or for each k-tile
_NVIDIA_REGISTERS = 255


class LoadedOperand(NamedTuple):
    operand: Operand
    access: Access


class OperandPath(NamedTuple):
    """How the kernel gets its operands: as they are, or after `steps` have repacked them."""

    name: str
    a: LoadedOperand
    b: LoadedOperand
    phases: Sequence[Phase]
    steps: Sequence[prims.Launch] = ()
    scratch_bytes: int = 0
    aligned_output: bool = True


def launches(
    contraction: Contraction, path: OperandPath, atom: Atom, tile: MmaTile, splits: int, target: prims.Target
) -> tuple[list[prims.Launch], int]:
    """The path's launches, and all the scratchpad that they need."""
    problem, (_, a, b, phases, *_) = contraction.problem, path
    grouped = contraction.grouped
    groups_rows, offsets = grouped and not grouped.op.groups_k, grouped.groups() if grouped else codegen.ABSENT
    may_swap = contraction.b_loader == "SmemLoader" and not groups_rows
    if may_swap and rows_are_closer(phases[0], problem.descs[contraction.output]):
        a, b, phases, tile = b, a, [phase.transposed() for phase in phases], tile.transposed()
    most = tile.size * tile.strip_n // target.lanes  # a lane's share of a strip of the epilogue
    most = min(most, 2) if atom.is_f64 else most
    vector = vector_length(phases, problem.descs[contraction.output], most) if path.aligned_output else 1
    epilogue = problem.epilogue(contraction.output, codegen.Runs(phases[0].columns.modes[0].axis, vector))

    views_a, views_b = [phase.a for phase in phases], [phase.b for phase in phases]
    word, tile_k = params.word_type(views_a + views_b), tile.k_bytes // a.operand.dtype.itemsize
    ragged, loader = {"kIsRagged": is_ragged(phases[0], tile, tile_k)} if tile.packed else {}, contraction.b_loader
    constants: dict[str, codegen.Constant] = {
        "TraitsA": params.operand_traits(views_a, a.operand.dtype, word, a.access, tile_k),
        "TraitsB": params.operand_traits(views_b, b.operand.dtype, word, b.access, tile_k, loader, **ragged),
        "Atom": codegen.Type(atom.spelling(a.operand.dtype, b.operand.dtype, tile.size)),
        "Outputs": params.outputs_type(phases[0], word),
        "Epilogue": epilogue,
        "kTileM": tile.m,
        "kTileN": tile.n,
        "kTileK": tile_k,
        "kWarpsM": tile.warps_m,
        "kWarpsN": tile.warps_n,
        "kStages": tile.stages,
        "kPrefetch": tile.prefetch,
        "kStripN": tile.strip_n,
        "kStripPadding": STRIP_PADDING,
        "kSharedBytes": tile.shared_bytes,
        "kBlocksPerSm": 1 if _more_registers(contraction, path, atom, tile, target) else tile.blocks_per_sm(target),
        "kPromotes": atom.promotes,
        "kStoreVector": vector,
        "kSplitK": splits > 1,
        "Offsets": offsets,
    }

    def k_tiles(phase: Phase) -> tuple[int, int]:
        """In all, and in each split."""
        return ceil_div(phase.length, tile_k), ceil_div(phase.length, tile_k * splits)

    encoded = params.phase_structs(phases, word, k_tiles)
    launch_count = ceil_div(len(phases), params.most_phases(encoded[0], epilogue))
    per_launch = ceil_div(len(phases), launch_count)

    batches = phases[0].batches.size
    rows, columns = max([phase.rows.size for phase in phases]), max([phase.columns.size for phase in phases])
    row_tiles = grouped.row_tiles(rows, tile.m) if grouped else ceil_div(rows, tile.m)
    order = _block_order(phases[0], 1 if groups_rows else batches, row_tiles, ceil_div(columns, tile.n), tile, splits)
    blocks, vectors_per_row = math.prod(order), ceil_div(columns, vector)
    prims.require(blocks < 2**31, "it would take {} blocks", blocks)
    sizes = codegen.words([splits, batches, rows, vectors_per_row] if splits > 1 else [0] * 4, numpy.uint32)
    partials = Struct((split_k.partials(splits, path.scratch_bytes), sizes))
    raster = params.as_words(params.shape_words(order), "u32")

    steps, how = list(path.steps), dict[str, Any](options=tile.options, early_start=target.starts_early)
    for first in range(0, len(phases), per_launch):
        part = encoded[first : first + per_launch]
        source = codegen.source("gemm/mma/contraction.cu", constants | {"kPhases": len(part)})
        table = Struct(part)
        args = [_pointer(a), _pointer(b), table, raster, partials, epilogue.value, offsets.value]
        grid, threads = (blocks, len(part)), tile.warps * target.lanes
        steps.append(prims.Launch(source, "contract", grid, threads, args, tile.shared_bytes, **how))
        if splits > 1:
            team = split_k.team_size(splits + 1, 8, 8)  # a lane adds fewer than eight
            grid = (ceil_div(batches * rows * vectors_per_row * team, _REDUCE_THREADS), len(part))
            args = [table, partials, epilogue.value, numpy.uint32(team)]
            steps.append(prims.Launch(source, "split_k_reduce", grid, _REDUCE_THREADS, args, **how))
    partial_count = per_launch * splits * batches * rows * vectors_per_row * vector if splits > 1 else 0
    return steps, path.scratch_bytes + tile.acc_bytes * partial_count


def fits(contraction: Contraction, path: OperandPath, atom: Atom, tile: MmaTile, target: prims.Target) -> bool:
    """Whether the tile can load this path's operands without running out of registers."""
    if path.a.access.vector < tile.min_vector:
        return False
    if tile.plain:
        return True
    if sum([loads for _, loads in _loads(contraction, path, tile, target)]) * tile.prefetch > _MAX_LOADS:
        return False
    registers = tile.registers(target.lanes) + _more_registers(contraction, path, atom, tile, target)
    return target.vendor != "nvidia" or registers <= _NVIDIA_REGISTERS


def is_plain(contraction: Contraction, path: OperandPath, target: prims.Target) -> bool:
    """Whether the loads take so few registers that `MmaTile.plain` tiles fit."""
    views = [view for phase in path.phases for view in (phase.a, phase.b)]
    is_matrix = all(len(view.k.submodes) == 1 and not view.halo.guards for view in views) and not contraction.grouped
    has_vectors = contraction.a.dtype.bits == 16 and path.a.access.vector == path.b.access.vector == 8
    return is_matrix and has_vectors and params.word_type(views) == "u32" and not target.features.extra_registers


def _more_registers(
    contraction: Contraction, path: OperandPath, atom: Atom, tile: MmaTile, target: prims.Target
) -> int:
    """What an NVIDIA thread needs beyond 16-bit operands in 16-byte cp.async, judging by ptxas's reports."""
    dtype = contraction.a.dtype
    count = 24 if dtype.bits == 32 else 0  # to round to tf32
    if atom.promotes:
        count = tile.m * tile.n // (tile.warps * target.lanes)
    if dtype.is_float and dtype.bits == 8 and target.features.converts_fp8:
        count = 100
    if dtype.is_integer:  # where its 64 x 64 warp tiles would spill a few words
        count = target.features.extra_registers
    for side, loads in _loads(contraction, path, tile, target):
        nbytes = side.access.vector * dtype.itemsize
        if nbytes < 4 or not (side.access.is_k_major or dtype.bits >= 16):  # it passes through registers
            count += 16 + math.ceil(loads * (1 + max(1, nbytes / 4)))
        elif nbytes < VECTOR_BYTES:
            count += 8 + math.ceil(2 * loads)
    return count


def _loads(
    contraction: Contraction, path: OperandPath, tile: MmaTile, target: prims.Target
) -> list[tuple[LoadedOperand, float]]:
    """The operands that pass through shared memory, each with a thread's accesses for one k-tile."""
    sides = [(path.a, tile.m), (path.b, tile.n)][: 2 if contraction.b_loader == "SmemLoader" else 1]
    elements = tile.k_bytes / contraction.a.dtype.itemsize / (tile.warps * target.lanes)
    return [(side, mn * elements / side.access.vector) for side, mn in sides]


def is_ragged(phase: Phase, tile: MmaTile, tile_k: int) -> bool:
    return bool(phase.columns.size % tile.n or phase.length % tile_k)


def _pointer(side: LoadedOperand) -> prims.Arg | prims.Scratch:
    place, align = side.operand.place, side.access.vector * side.operand.dtype.itemsize
    return place._replace(align=align) if isinstance(place, prims.Arg) else place


def rows_are_closer(phase: Phase, output: prims.MemoryDesc) -> bool:
    """Whether neighbouring rows lie closer in the output than neighbouring columns. The epilogue stores along columns,
    so then A and B are swapped."""

    def distance(modes: Sequence[OutputMode]) -> float:
        mode = next((mode for mode in modes if output.dims[mode.axis] > 1), None)
        if mode is None:
            return math.inf
        return 1 if output.blocks and output.blocks[-1].axis == mode.axis else abs(output.strides[mode.axis])

    return output.dims[phase.rows.modes[0].axis] > 1 and distance(phase.rows.modes) < distance(phase.columns.modes)


def vector_length(phases: Sequence[Phase], output: prims.MemoryDesc, most: int) -> int:
    """How many columns a thread finishes together. They stay inside the first submode, and start at a multiple of their
    number on that axis. Where they could not be one access, neighbouring lanes had better take neighbouring columns."""
    vector, axis = math.gcd(8, most, VECTOR_BYTES // output.dtype.itemsize), phases[0].columns.modes[0].axis
    for phase in phases:
        first, *higher = phase.columns.modes
        steps = [mode.step for mode in (*higher, *phase.rows.modes, *phase.batches.modes) if mode.axis == axis]
        sizes = phase.columns.width, first.size, phase.origin[axis], *steps
        vector = widest_dividing(vector, *sizes) if first.step == 1 else 1
    while vector > 1 and not codegen.holds_vectors(output, codegen.Runs(axis, vector)):
        vector //= 2
    return vector


def _block_order(
    phase: Phase, batches: int, row_tiles: int, column_tiles: int, tile: MmaTile, splits: int
) -> list[int]:
    """The modes of `Rasterization`. Batches that share cache lines run side by side, and others one by one."""
    groups = ceil_div(column_tiles, max(1, _RASTER_GROUP_COLUMNS // tile.n))
    strides = [abs(mode.submodes[0].stride) for mode in phase.a.modes]
    near = batches if 0 < strides[0] < max(strides[1:]) else 1
    return [near, ceil_div(column_tiles, groups), row_tiles, groups, splits, batches // near]
