"""What both passes on Hopper share: tiles, their shared memory, tensor maps and the tile scheduler."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import prims
from prims import codegen
from prims.codegen import ABSENT
from prims.dispatch.plan import Value

from ...common.cost import CostModel
from ...common.integers import ceil_div, divisors, ints, round_up, widest_dividing
from ...gemm.sm90 import tma_operand
from ...gemm.sm90.tma_operand import Axis, axes_of, map_layout
from ..backward import STAT_PLANES
from ..flash import Attention, Pass, Slices

PANEL = 64  # columns
_STRIP_PANEL_BYTES = 16 * 2 * PANEL
BARRIER_BYTES = 16  # of a stage
_MAX_UNIT = 64  # elements, of its last axis
_MAIL_BYTES = 96  # of a `TileMail`
_MAX_SLICE = 5 * PANEL  # columns, which take 160 of a thread's 240 registers
_MAX_ACC = 196  # registers for a wide head's accumulators and scores


class Costs(NamedTuple):
    fma_us: float
    step_columns: float
    other_tiles: float


MODEL = CostModel("attention/sm90_costs.yaml", Costs)


class AttentionTile(NamedTuple):
    """A block has `consumers` warpgroups of 64 rows, and takes `step` rows of the other side at a time."""

    consumers: int
    step: int
    decodes: bool = False  # GQA packing and split-KV
    converters: int = 0  # warpgroups that turn an fp8 cache into 16 bits
    is_latent: bool = False  # for MLA: the warpgroups have the same rows, and a slice each

    @property
    def rows(self) -> int:
        return 64 if self.is_latent else 64 * self.consumers

    @property
    def threads(self) -> int:
        groups = self.consumers + self.converters
        return 160 if groups == 1 else 128 * (groups + 1)

    @property
    def name(self) -> str:
        form = "latent_" if self.is_latent else "decode_" * self.decodes + "codes_" * bool(self.converters)
        return f"{form}{self.rows}x{self.step}"


class SharedMemory(NamedTuple):
    """What a kernel keeps there, barriers included."""

    own_bytes: int
    stage_bytes: int  # of the other side

    @classmethod
    def of(
        cls, attention: Attention, which: Pass | None, tile: AttentionTile, posts_tiles: bool = False
    ) -> "SharedMemory":
        """`which` is None for the forward pass."""
        slices, head, value = slices_of(attention, which), attention.head_dim, attention.value_dim
        if which and which.computes_first:
            own, other = [head, value], [slices.number * slices.columns, value]
        else:
            own, other = [head], [head, slices.columns]
        own_bytes, stage_bytes = tile_bytes(tile.rows, *own), tile_bytes(tile.step, *other)
        if which is None:
            stage_bytes += BARRIER_BYTES  # keys and values have a pipeline each
        elif which.by_keys:
            stage_bytes += round_up(4 * STAT_PLANES * tile.step, 128)
        return cls(own_bytes + BARRIER_BYTES + _MAIL_BYTES * posts_tiles, stage_bytes + BARRIER_BYTES)

    def spare_bytes(self, target: prims.Target) -> int:
        """Beside the two stages that a pipeline needs."""
        return target.shared_bytes - self.own_bytes - 2 * self.stage_bytes

    def staged_panels(self, tile: AttentionTile, target: prims.Target) -> int:
        return min(2, self.spare_bytes(target) // staging_bytes(tile, 1))


def slices_of(attention: Attention, which: Pass | None) -> Slices:
    """A mask or dropout needs a panel's registers for itself."""
    return Slices.of(attention.width(which), _MAX_SLICE - PANEL * (not attention.is_simple), PANEL)


def wide_tiles(attention: Attention, which: Pass | None, target: prims.Target) -> list[AttentionTile]:
    """For two warpgroups and for one, the longest step that fits. Only one warpgroup is worth a step of 16."""
    per_key = (0.75 if which is None else 1) + 0.5 * (not attention.is_simple)  # registers: scores, and P or dP
    max_step = max(16, (_MAX_ACC - slices_of(attention, which).columns // 2) / per_key)
    tiles = []
    for consumers, steps in ((2, (64, 48, 32)), (1, (64, 48, 32, 16))):
        choices = [AttentionTile(consumers, step) for step in steps if step <= max_step]
        tiles += [
            tile
            for tile in choices
            if SharedMemory.of(attention, which, tile, attention.op.is_ragged and not which).spare_bytes(target) >= 0
        ][:1]
    reason = "64 rows of heads of {} and {} do not fit {} bytes of shared memory"
    prims.require(tiles, reason, attention.sizes.head_size, attention.sizes.value_size, target.shared_bytes)
    return tiles


def padded(length: int, step: int, costs: Costs) -> float:
    """The time of a sweep over `length` rows of the other side, in rows."""
    return ceil_div(length, step) * (step + costs.step_columns)


def launch(
    entry: str,
    attention: Attention,
    tile: AttentionTile,
    staged: int,
    shared_bytes: int,
    constants: Mapping[str, codegen.Constant],
    blocks: int,
    arguments: Sequence[Value],
) -> prims.Launch:
    dtype = attention.op.factor_dtype
    file = "attention/sm90/forward.cu" if entry == "sdpa" else "attention/sm90/backward.cu"
    text = f'#define PRIMS_WGMMA_TYPES "k16.f32.{dtype}.{dtype}"\n#include "{file}"\n'
    sizes = {"kConsumers": tile.consumers, "kThreads": tile.threads, "kBlockN": tile.step}
    sizes |= {"kConverters": tile.converters, "kIsLatent": tile.is_latent}
    source = codegen.source(text, {**constants, **sizes, "kStagedPanels": staged, "kSharedBytes": shared_bytes})
    return prims.Launch(source, entry, blocks, tile.threads, arguments, shared_bytes, early_start=True)


def tile_scheduler(heads: int, tiles: int, target: prims.Target) -> tuple[list[int], int]:
    """The members of `TileScheduler`, and the grid. The last two to four rounds of tiles are dealt singly."""
    blocks = min(heads * tiles, target.sm_count)
    paired_turns = max(0, heads * tiles // (2 * blocks) - 1) * 2
    paired_heads = paired_turns * blocks // tiles
    last_heads = heads - paired_heads
    turns = paired_turns + ceil_div(last_heads * tiles, blocks)
    return [*divisors(tiles, last_heads), paired_heads, paired_turns, turns], blocks


def is_mappable(desc: prims.MemoryDesc) -> bool:
    return desc.dims[3] % 8 == 0 and tma_operand.is_mappable(axes_of(desc), 2)


def is_storable(attention: Attention, name: str) -> bool:
    return attention.is_plain(name) and is_mappable(attention.views[name])


def as_pairs(codes: prims.MemoryDesc) -> prims.MemoryDesc:
    """8-bit elements two at a time, which is how TMA copies them."""
    strides = [stride // 2 for stride in codes.strides[:3]]
    return prims.MemoryDesc((*codes.dims[:3], codes.dims[3] // 2), "f16", strides=(*strides, 1))


def clips(op: prims.Sdpa, name: str) -> bool:
    """Whether a sequence may end before that tensor's rows do."""
    return op.is_ragged if name.endswith(("keys", "values")) else op.cu_seqlens_q is not None


def tensor_map(name: str, axes: Sequence[Axis], box: Sequence[int], backing_bytes: int | None = None) -> Value:
    layout = map_layout(axes, (PANEL, *box), 2)._replace(backing_bytes=backing_bytes)
    return prims.TensorMap(prims.Arg(name), layout)


def row_map(name: str, desc: prims.MemoryDesc, rows: int, is_clipped: bool) -> Value:
    """The value of a `RowMap`, for boxes of that many rows."""
    axes = axes_of(desc)
    if not is_clipped:
        return prims.Struct([tensor_map(name, axes, (rows,))])
    column, (length, stride), (heads, head_stride), (batch, batch_stride) = axes
    stride, strides = stride if length > 1 else PANEL, (head_stride * (heads > 1), batch_stride * (batch > 1))
    unit = widest_dividing(_MAX_UNIT, *strides)
    last = ((heads - 1) * strides[0] + (batch - 1) * strides[1]) // unit
    prims.require(last < 2**31 - 1, "{} is {}, too large to address by head", name, desc)
    axes = [column, *tma_operand.clipping_axes(length, stride), (last + 1, unit)]
    backing_bytes = 2 * (last * unit + (length - 1) * stride + column[0])
    return prims.Struct([tensor_map(name, axes, (rows,), backing_bytes), ints([each // unit for each in strides])])


def store_map(attention: Attention, name: str | None) -> Value:
    return ABSENT.value if name is None else row_map(name, attention.views[name], 16, clips(attention.op, name))


def tile_bytes(rows: int, *widths: int) -> int:
    """Of a tile of each width."""
    return 2 * rows * sum(round_up(width, PANEL) for width in widths)


def staging_bytes(tile: AttentionTile, panels: int) -> int:
    return 4 * tile.consumers * panels * _STRIP_PANEL_BYTES
