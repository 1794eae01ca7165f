"""FlashAttention-3 and flash-decoding on Hopper, forward and backward."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import prims
from prims import codegen, symbolic
from prims.codegen import ABSENT
from prims.dispatch.plan import Value
from prims.runtime.tensor_map import MapLayout

from ..common.cost import CostModel
from ..common.instanced import Instanced
from ..common.integers import ceil_div, divisors, ints, round_up
from ..gemm.sm90.tma_operand import Axis, axes_of, is_mappable, map_layout
from .arguments import ATTRS
from .flash import STAT_PLANES, Attention, Pass, Slices

_PANEL = 64  # columns
_STRIP_PANEL_BYTES = 16 * 2 * _PANEL
_BARRIER_BYTES = 16  # of a stage
_LONG = 4096  # stands for a number of keys that may grow
_MAX_SLICE = 5 * _PANEL  # columns, which take 160 of a thread's 240 registers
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

    @property
    def rows(self) -> int:
        return 64 * self.consumers

    @property
    def threads(self) -> int:
        return 160 if self.consumers == 1 else 128 * (self.consumers + 1)

    @property
    def name(self) -> str:
        return f"{'decode_' * self.decodes}{self.rows}x{self.step}"


class Sdpa(Instanced):
    name = "hopper:sdpa"
    kind = "sdpa"
    needs = ("wgmma",)
    attrs = ATTRS

    def instances(self, op: prims.Sdpa, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        attention = Attention(op, attr)
        prims.require(op.factor_dtype.bits == 16, "queries is {}, needs f16 or bf16", op.queries.dtype)
        for name in ("queries", "keys", "values") + (() if op.is_forward else ("diff_dst",)):
            desc = attention.descs[name]
            prims.require(
                attention.is_plain(name), "{} is {}, needs plain {} without scales", name, desc, op.factor_dtype
            )
            prims.require(_is_mappable(desc), "{} is {}, needs contiguous heads, 16 bytes apart", name, desc)
        if op.is_forward:
            for tile in _forward_tiles(attention, target):
                yield _forward(attention, tile, target)
        else:
            for tiles in _backward_tiles(attention, target):
                yield _backward(attention, tiles, target)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for size in (64, 128, 256, 320, 576):
            tensor = prims.MemoryDesc((1, 2, 512, size), "bf16")
            for prop in ("forward_training", "backward"):
                yield prims.Sdpa(tensor, tensor, tensor, prop=prop), prims.Attr()


class SharedMemory(NamedTuple):
    """What a kernel keeps there, barriers included."""

    own_bytes: int
    stage_bytes: int  # of the other side

    @classmethod
    def of(cls, attention: Attention, which: Pass | None, tile: AttentionTile) -> "SharedMemory":
        """`which` is None for the forward pass."""
        slices, head, value = _slices(attention, which), attention.head_dim, attention.value_dim
        if which and which.computes_first:
            own, other = [head, value], [slices.number * slices.columns, value]
        else:
            own, other = [head], [head, slices.columns]
        own_bytes, stage_bytes = _bytes(tile.rows, *own), _bytes(tile.step, *other)
        if which is None:
            stage_bytes += _BARRIER_BYTES  # keys and values have a pipeline each
        elif which.by_keys:
            stage_bytes += round_up(4 * STAT_PLANES * tile.step, 128)
        return cls(own_bytes + _BARRIER_BYTES, stage_bytes + _BARRIER_BYTES)

    def spare_bytes(self, target: prims.Target) -> int:
        """Beside the two stages that a pipeline needs."""
        return target.shared_bytes - self.own_bytes - 2 * self.stage_bytes

    def staged_panels(self, tile: AttentionTile, target: prims.Target) -> int:
        return min(2, self.spare_bytes(target) // _staging_bytes(tile, 1))


def _slices(attention: Attention, which: Pass | None) -> Slices:
    """A mask or dropout needs a panel's registers for itself."""
    return Slices.of(attention.width(which), _MAX_SLICE - _PANEL * (not attention.is_simple), _PANEL)


def _wide_tiles(attention: Attention, which: Pass | None, target: prims.Target) -> list[AttentionTile]:
    """For two warpgroups and for one, the longest step that fits. Only one warpgroup is worth a step of 16."""
    per_key = (0.75 if which is None else 1) + 0.5 * (not attention.is_simple)  # registers: scores, and P or dP
    max_step = max(16, (_MAX_ACC - _slices(attention, which).columns // 2) / per_key)
    tiles = []
    for consumers, steps in ((2, (64, 48, 32)), (1, (64, 48, 32, 16))):
        choices = [AttentionTile(consumers, step) for step in steps if step <= max_step]
        tiles += [tile for tile in choices if SharedMemory.of(attention, which, tile).spare_bytes(target) >= 0][:1]
    reason = "64 rows of heads of {} and {} do not fit {} bytes of shared memory"
    prims.require(tiles, reason, attention.sizes.head_size, attention.sizes.value_size, target.shared_bytes)
    return tiles


def _forward_tiles(attention: Attention, target: prims.Target) -> Iterator[AttentionTile]:
    """The default first. It does not depend on the number of keys, unless that is also the number of queries."""
    sizes = attention.sizes
    if attention.is_wide:
        tiles = _wide_tiles(attention, None, target)
        decodes = [tile._replace(decodes=True) for tile in tiles]
        rows = sizes.batch * attention.heads * sizes.queries * _slices(attention, None).number
        if sizes.group * sizes.queries <= 64 or rows <= 64 * target.sm_count:  # shorter tiles beat more splits
            decodes.reverse()
        ranked = iter(tiles[:1])
    else:
        is_small = attention.head_dim + attention.value_dim <= 256
        decodes = [AttentionTile(1, step, True) for step in ((128, 64) if is_small else (64, 32))]
        if is_small and sizes.keys == sizes.queries and 1 < sizes.keys <= 64:
            decodes.reverse()
        keys = sizes.keys if sizes.keys == sizes.queries else _LONG
        depth = sizes.batch * attention.heads * (attention.head_dim + attention.value_dim)
        shape = round_up(sizes.queries, 16), round_up(keys, 16), depth, attention.op.causal is not None
        ranked = iter(_rank(_narrow_tiles(attention), *shape, target))
    first = next(ranked)
    blocks = sizes.batch * attention.heads * ceil_div(sizes.queries, first.rows) * _slices(attention, None).number
    splits_first = sizes.queries <= 64 or 2 * blocks <= target.sm_count
    yield from decodes * splits_first
    yield first
    yield from ranked
    yield from decodes * (not splits_first)


def _narrow_tiles(attention: Attention) -> tuple[AttentionTile, ...]:
    """The first runs its scores fastest."""
    size = max(attention.head_dim, attention.value_dim)
    if size <= 64 and attention.is_simple:
        return AttentionTile(3, 128), AttentionTile(2, 128), AttentionTile(2, 208), AttentionTile(2, 64)
    if size <= 128:
        return AttentionTile(2, 128), AttentionTile(2, 64), *[AttentionTile(2, 160)] * attention.is_simple
    return (AttentionTile(2, 96 if size <= 192 and attention.is_simple else 64),)


@symbolic.pure
def _rank(
    tiles: tuple[AttentionTile, ...], queries: int, keys: int, depth: int, is_causal: bool, target: prims.Target
) -> list[AttentionTile]:
    """By their padded scores, with what a causal diagonal cuts off. `depth` is a score's multiply-adds in all heads."""

    def estimate_us(tile: AttentionTile, costs: Costs) -> float:
        columns = _padded(keys, tile.step, costs)
        columns = columns / 2 + tile.rows if is_causal else columns
        scores = round_up(queries, tile.rows) * columns * (1 if tile == tiles[0] else costs.other_tiles)
        return scores * depth * costs.fma_us / target.sm_count

    return MODEL.on(target).rank(tiles, estimate_us)


def _padded(length: int, step: int, costs: Costs) -> float:
    """The time of a sweep over `length` rows of the other side, in rows."""
    return ceil_div(length, step) * (step + costs.step_columns)


def _forward(attention: Attention, tile: AttentionTile, target: prims.Target) -> prims.Plan:
    descs, (batch, kv_heads, group, queries, *_) = attention.descs, attention.sizes
    pack_bits = min((group - 1).bit_length(), 6) if tile.decodes else 0
    packs, length = -(-group >> pack_bits), tile.rows >> pack_bits
    heads, tiles = batch * kv_heads * packs, ceil_div(queries, length)
    block_slots = target.sm_count if tile.decodes else 0
    slices, memory = _slices(attention, None), SharedMemory.of(attention, None, tile)
    splits, steps_per_split = attention.split_kv(heads * tiles, slices, tile.step, block_slots)
    scheduler, blocks = _tile_scheduler(heads * splits * slices.number, tiles, target)
    work = ints([*scheduler, *divisors(splits, packs, kv_heads), pack_bits, steps_per_split])

    staged = 0 if tile.decodes or not _is_storable(attention, "dst") else memory.staged_panels(tile, target)
    staging_bytes = _staging_bytes(tile, staged)
    query_stages = 2 if not tile.decodes and memory.own_bytes + staging_bytes <= memory.spare_bytes(target) else 1
    fixed_bytes = query_stages * memory.own_bytes + staging_bytes
    stages = min((target.shared_bytes - fixed_bytes) // memory.stage_bytes, 8)

    column, position, (_, head_stride), batches = axes_of(descs["queries"])
    axes = [column, (group, head_stride), position, (kv_heads, group * head_stride), batches]
    maps = [
        _map("queries", axes, (1 << pack_bits, length)),
        *[_map(name, axes_of(descs[name]), (tile.step,)) for name in ("keys", "values")],
        _store_map(attention, "dst" if staged else None),
    ]
    types, output, scratch_bytes = attention.output(2, slices, splits)
    constants = attention.constants(slices) | types
    constants |= {
        "kQueryStages": query_stages,
        "kKeyStages": stages,
        "kMaySplit": tile.decodes,
    }
    arguments: list[Value] = [prims.Struct(maps), attention.params(), output, work]
    shared_bytes = fixed_bytes + stages * memory.stage_bytes
    main = _launch("sdpa", attention, tile, staged, shared_bytes, constants, blocks, arguments)
    main = main._replace(defines={"PRIMS_COMBINES": tile.decodes})
    launches = [main, attention.combine(main, slices, output)] if splits > 1 else [main]
    return prims.Plan(launches, descs, scratch_bytes, tile.name)


def _backward_tiles(attention: Attention, target: prims.Target) -> list[dict[Pass, AttentionTile]]:
    """For each instance, the default first, the tile of each launch."""
    passes, size = attention.passes(256), max(attention.head_dim, attention.value_dim)
    if attention.is_wide:
        return [{which: _wide_tiles(attention, which, target)[0] for which in passes}]
    if size > 128:
        steps = [(64, 64) if size <= 192 else (32, 32)]  # by queries, and by keys
    elif not attention.is_simple:
        steps = [(128, 64), (64, 64)]
    else:
        by_keys = [128, 64] if size <= 64 else [80, 64]
        by_keys.sort(key=lambda step: _padded(attention.sizes.queries, step, MODEL.constants()))
        steps = [(128, step) for step in by_keys] + [(64, 64)]
    return [{which: AttentionTile(2, pair[which.by_keys]) for which in passes} for pair in steps]


def _backward(attention: Attention, tiles: Mapping[Pass, AttentionTile], target: prims.Target) -> prims.Plan:
    launches = [_gradients(attention, which, tile, target) for which, tile in tiles.items()]
    by_queries, by_keys, *_ = tiles.values()
    name = f"backward_{by_queries.step}_{by_keys.step}"
    return prims.Plan([attention.preprocess(target), *launches], attention.descs, attention.stats_bytes, name)


def _gradients(attention: Attention, which: Pass, tile: AttentionTile, target: prims.Target) -> prims.Launch:
    descs, (batch, kv_heads, group, queries, keys, *_) = attention.descs, attention.sizes
    heads, length = (kv_heads, keys) if which.by_keys else (attention.heads, queries)
    slices, memory = _slices(attention, which), SharedMemory.of(attention, which, tile)
    scheduler, blocks = _tile_scheduler(batch * heads * slices.number, ceil_div(length, tile.rows), target)
    work = ints([*scheduler, *divisors(group, kv_heads)])

    is_storable = all(_is_storable(attention, name) for name in which.gradients if name)
    staged = memory.staged_panels(tile, target) if is_storable else 0
    fixed_bytes = memory.own_bytes + _staging_bytes(tile, staged)
    stages = min((target.shared_bytes - fixed_bytes) // memory.stage_bytes, 4)

    boxes = (tile.rows, tile.rows, tile.step, tile.step)
    maps = [_map(name, axes_of(descs[name]), (rows,)) for name, rows in zip(which.tensors, boxes, strict=True)]
    dims = attention.pitch, batch * attention.heads, STAT_PLANES
    planes = MapLayout(
        4, dims, (4 * attention.pitch, attention.plane_bytes), (tile.step, 1, STAT_PLANES), swizzle_bytes=0
    )
    maps.append(prims.TensorMap(prims.Scratch(), planes) if which.by_keys else ABSENT.value)
    maps += [_store_map(attention, name if staged else None) for name in which.gradients]

    types, gradients = attention.gradients(which, 2)
    constants = attention.constants(slices) | types | {"kStages": stages}
    arguments: list[Value] = [prims.Struct(maps), attention.params(), attention.row_stats(), gradients, work]
    shared_bytes = fixed_bytes + stages * memory.stage_bytes
    return _launch("sdpa_backward", attention, tile, staged, shared_bytes, constants, blocks, arguments)


def _launch(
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
    file = "attention/sm90_forward.cu" if entry == "sdpa" else "attention/sm90_backward.cu"
    text = f'#define PRIMS_WGMMA_TYPES "k16.f32.{dtype}.{dtype}"\n#include "{file}"\n'
    sizes = {"kConsumers": tile.consumers, "kThreads": tile.threads, "kBlockN": tile.step}
    source = codegen.source(text, {**constants, **sizes, "kStagedPanels": staged, "kSharedBytes": shared_bytes})
    return prims.Launch(source, entry, blocks, tile.threads, arguments, shared_bytes, early_start=True)


def _tile_scheduler(heads: int, tiles: int, target: prims.Target) -> tuple[list[int], int]:
    """The members of `TileScheduler`, and the grid. The last two to four rounds of tiles are dealt singly."""
    blocks = min(heads * tiles, target.sm_count)
    paired_turns = max(0, heads * tiles // (2 * blocks) - 1) * 2
    paired_heads = paired_turns * blocks // tiles
    last_heads = heads - paired_heads
    turns = paired_turns + ceil_div(last_heads * tiles, blocks)
    return [*divisors(tiles, last_heads), paired_heads, paired_turns, turns], blocks


def _is_mappable(desc: prims.MemoryDesc) -> bool:
    return desc.dims[3] % 8 == 0 and is_mappable(axes_of(desc), 2)


def _is_storable(attention: Attention, name: str) -> bool:
    return attention.is_plain(name) and _is_mappable(attention.descs[name])


def _map(name: str, axes: Sequence[Axis], box: Sequence[int]) -> Value:
    return prims.TensorMap(prims.Arg(name), map_layout(axes, (_PANEL, *box), 2))


def _store_map(attention: Attention, name: str | None) -> Value:
    return ABSENT.value if name is None else _map(name, axes_of(attention.descs[name]), (16,))


def _bytes(rows: int, *widths: int) -> int:
    """Of a tile of each width."""
    return 2 * rows * sum(round_up(width, _PANEL) for width in widths)


def _staging_bytes(tile: AttentionTile, panels: int) -> int:
    return 4 * tile.consumers * panels * _STRIP_PANEL_BYTES
