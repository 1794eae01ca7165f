"""The forward pass on Hopper: which tiles it takes, in which order, and how their keys are split."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy

import prims
from prims import codegen, symbolic
from prims.codegen import ABSENT
from prims.dispatch.plan import Value
from prims.memory import dtypes

from ...common.integers import ceil_div, divisors, ints, lowest_bit, round_up, widest_dividing
from ...gemm.sm90.tma_operand import axes_of
from .. import schedule
from ..flash import FIXED_SPLITS, LONG, Attention, Slices
from .common import (
    BARRIER_BYTES,
    MODEL,
    PANEL,
    AttentionTile,
    Costs,
    SharedMemory,
    as_pairs,
    is_storable,
    launch,
    padded,
    row_map,
    slices_of,
    staging_bytes,
    store_map,
    tensor_map,
    tile_bytes,
    tile_scheduler,
    wide_tiles,
)

CODES = (dtypes.f8_e4m3, dtypes.f8_e5m2)

_MAX_STAGES = 8
_IN_FLIGHT_BYTES = 2**17  # with more, blocks that read the heads of one page drift apart, and DRAM loses its locality
_EXCHANGE_BYTES = 8192  # of a latent kernel's mailboxes
_CLUSTER_BYTES = 2**24  # up to this much cache, the launch that a cluster saves counts for more than idle SMs
_STARTUP_STEPS, _LEAST_SHARE_KEYS = 1, 256  # of stream-K: what a sequence costs beyond its keys; the shortest share
_MAX_WAVES, _FULL_WAVE = 4, 0.9


class Order(enum.IntEnum):
    """As in "attention/sm90/forward_work.cuh"."""

    REGULAR = 0
    IN_CLUSTER = 1
    SORTED = 2
    STREAM_K = 3


class Shape(NamedTuple):
    """What ranks a prompt's tiles."""

    queries: int
    keys: int
    depth: int  # a score's multiply-adds in all heads
    is_causal: bool
    band: int | None  # the keys that a query sees beside its own, if a window is that narrow
    heads: int  # the most that may share a tile
    is_uneven: bool  # the lengths are only typical ones


def plans(attention: Attention, target: prims.Target) -> Iterator[prims.Plan]:
    for tile in _tiles(attention, target):
        planner = Planner(attention, tile, target)
        yield from map(planner.plan, planner.orders())


def _tiles(attention: Attention, target: prims.Target) -> Iterator[AttentionTile]:
    """The default first. It does not depend on the number of keys, unless that is also the number of queries."""
    op, sizes, slices = attention.op, attention.planned, slices_of(attention, None)
    if op.is_latent and attention.is_simple and 256 < attention.value_dim <= 512 and attention.head_dim <= 576:
        yield AttentionTile(2, 32, True, is_latent=True)
    if attention.is_wide:
        tiles = wide_tiles(attention, None, target)
        decodes = [tile._replace(decodes=True) for tile in tiles]
        rows = sizes.batch * attention.heads * sizes.queries * slices.number
        if sizes.group * sizes.queries <= 64 or rows <= 64 * target.sm_count:  # shorter tiles beat more splits
            decodes.reverse()
        ranked = iter(tiles[:1])
    else:
        is_small, converters = attention.head_dim + attention.value_dim <= 256, int(op.keys.dtype in CODES)
        steps = (128, 96 if converters else 64) if is_small else (64, 32)
        decodes = [AttentionTile(1, step, True, 2 * converters) for step in steps]
        # Stream-K cuts more evenly between shorter steps, but converters need long ones.
        is_streamed = Planner(attention, decodes[0], target).orders()[0] == Order.STREAM_K and not converters
        if is_small and (is_streamed or (sizes.keys == sizes.queries and 1 < sizes.keys <= 64)):
            decodes.reverse()
        keys = sizes.keys if sizes.keys == sizes.queries else LONG
        left, right = op.reach
        band = left + right if left is not None and right is not None and left + right < keys // 2 else None
        depth = sizes.batch * attention.heads * (attention.head_dim + attention.value_dim)
        lengths = round_up(sizes.queries, 16), round_up(keys, 16)
        shape = Shape(*lengths, depth, right is not None, band, _packed_heads(attention), op.cu_seqlens_q is not None)
        choices = (AttentionTile(2, 64 if is_small else 32, converters=1),) if converters else _narrow_tiles(attention)
        ranked = iter(_rank(choices, shape, target))
    first = next(ranked)
    blocks = sizes.batch * attention.heads * ceil_div(sizes.queries, first.rows) * slices.number
    is_short = attention.sizes.queries <= 64
    if attention.attr.deterministic and op.cu_seqlens_q:  # whether it is short depends on the other sequences
        decodes = [tile for tile in decodes if tile.step == first.step]
    splits_first = is_short or (2 * blocks <= target.sm_count and attention.sizes.queries <= 4 * sizes.queries)
    yield from decodes * splits_first
    yield first
    yield from ranked
    yield from decodes * (not splits_first)


def _narrow_tiles(attention: Attention) -> tuple[AttentionTile, ...]:
    """The first runs its scores fastest."""
    size = max(attention.head_dim, attention.value_dim)
    if size <= 64 and attention.is_simple:
        for_windows = [AttentionTile(2, 144)] * (attention.op.reach[0] is not None)
        tallest = [AttentionTile(3, 128)] * (not attention.op.page_table)  # it leaves too few registers for lookups
        return *tallest, AttentionTile(2, 128), AttentionTile(2, 208), AttentionTile(2, 64), *for_windows
    if size <= 128:
        return AttentionTile(2, 128), AttentionTile(2, 64), *[AttentionTile(2, 160)] * attention.is_simple
    return (AttentionTile(2, 96 if size <= 192 and attention.is_simple else 64),)


def _packed_heads(attention: Attention) -> int:
    """Of a group, the most that may share a tile of a prompt."""
    return widest_dividing(8, attention.sizes.group) if attention.op.is_ragged else 1


def _heads_in(tile: AttentionTile, most: int) -> int:
    """Each has whole strips."""
    return min(lowest_bit(tile.rows // 16), most)


@symbolic.pure
def _rank(tiles: tuple[AttentionTile, ...], shape: Shape, target: prims.Target) -> list[AttentionTile]:
    """By their padded scores, with what a causal diagonal or a window cuts off."""

    def estimate_us(tile: AttentionTile, costs: Costs) -> float:
        length = tile.rows // _heads_in(tile, shape.heads)
        rows, columns = float(round_up(shape.queries, length)), padded(shape.keys, tile.step, costs)
        if shape.is_uneven:  # on average, half of a last tile is padding
            rows, columns = shape.queries + length / 2, (shape.keys / tile.step + 0.5) * padded(1, tile.step, costs)
        if shape.band is not None:
            columns = padded(shape.band + length, tile.step, costs)
        elif shape.is_causal:
            columns = columns / 2 + length
        scores = rows * columns * (1 if tile == tiles[0] else costs.other_tiles)
        return scores * shape.depth * costs.fma_us / target.sm_count

    return MODEL.on(target).rank(tiles, estimate_us)


class Stages(NamedTuple):
    queries: int
    keys: int
    codes: int
    staged_panels: int
    shared_bytes: int


class Planner(NamedTuple):
    attention: Attention
    tile: AttentionTile
    target: prims.Target

    def orders(self) -> list[Order]:
        """The default first."""
        attention, op, batch = self.attention, self.attention.op, self.attention.sizes.batch
        is_packed = bool(op.cu_seqlens_q or op.cu_seqlens_k)
        if not op.is_ragged:
            return [Order.REGULAR]
        if not self.tile.decodes:
            return [Order.SORTED if is_packed or batch > 1 else Order.REGULAR]
        may_cluster = not (is_packed or attention.is_wide)
        if attention.attr.deterministic:
            return [Order.SORTED if is_packed else Order.IN_CLUSTER if may_cluster else Order.REGULAR]
        if not may_cluster:
            return [Order.STREAM_K]
        row_bytes = (attention.head_dim + attention.value_dim) * op.keys.dtype.itemsize
        is_small = batch * self._units * self._seen_keys * row_bytes <= _CLUSTER_BYTES
        is_one_wave = batch * self._units <= self.target.sm_count
        return [Order.IN_CLUSTER, Order.STREAM_K][:: 1 if is_small and is_one_wave else -1]

    def plan(self, order: Order) -> prims.Plan:
        attention, tile, target = self
        (batch, kv_heads, *_), slices, units = attention.sizes, self._slices, self._units
        splits, shares, listed, stream_k = 1, 0, schedule.NO_SCHEDULE, [0] * 8
        before, partials_at, scratch_bytes = [], 0, 0
        if order == Order.REGULAR and tile.decodes:
            per_slice = Slices(1, slices.number * slices.columns) if tile.is_latent else slices
            splits = attention.split_kv(units // per_slice.number, per_slice, tile.step, target.sm_count)
            scratch_bytes = batch * splits * attention.partial_bytes(slices) * (splits > 1)
        elif order == Order.IN_CLUSTER:
            splits = self._cluster_size()
        scheduler, blocks = tile_scheduler(batch * units // self._tiles * splits, self._tiles, target)
        if order == Order.IN_CLUSTER:
            blocks = batch * units * splits
        elif order == Order.SORTED:
            table = schedule.Table(attention.op, 0, False, self._length, tile.step, self._grain)
            listed, scratch_bytes = table.schedule(units // self._tiles // kv_heads, target), table.end
            before = [schedule.fill(attention.arguments, [table], target)]
            blocks = min(table.capacity * units // self._tiles, target.sm_count)
        elif order == Order.STREAM_K:
            shares = self._shares()
            stream_k = [*divisors(units, shares), _STARTUP_STEPS, ceil_div(_LEAST_SHARE_KEYS, tile.step)]
            blocks, partials_at = units * shares, round_up(16 * shares, 64)
            scratch_bytes = (partials_at + 2 * shares * attention.partial_bytes(slices)) * (shares > 1)

        combines = scratch_bytes > 0 and order != Order.SORTED
        types, output = attention.output(2, splits, prims.Scratch(partials_at) if combines else None)
        split_list = prims.Scratch() if shares > 1 else numpy.int64(0)
        modes = ints([*divisors(splits, self._packs, kv_heads), self._pack_bits])
        work = prims.Struct((ints(scheduler), listed, prims.Struct((split_list, ints(stream_k))), modes))
        main = self._launch(order, types, blocks, [attention.params(), output, work])
        main = main._replace(cluster=splits if order == Order.IN_CLUSTER else 1)
        expected_splits = ceil_div(shares, batch) if shares else splits
        after = [attention.combine(main, slices, output, expected_splits, target, shares)] if combines else []
        suffix = {Order.IN_CLUSTER: "_cluster", Order.STREAM_K: "_stream_k"}.get(order, "")
        return prims.Plan([*before, main, *after], attention.descs, scratch_bytes, tile.name + suffix)

    @property
    def _slices(self) -> Slices:
        if self.tile.is_latent:
            return Slices(2, round_up(self.attention.value_dim, 2 * PANEL) // 2)
        return slices_of(self.attention, None)

    @property
    def _pack_bits(self) -> int:
        if self.tile.decodes:
            return min((self.attention.sizes.group - 1).bit_length(), 6)
        return _heads_in(self.tile, _packed_heads(self.attention)).bit_length() - 1

    @property
    def _packs(self) -> int:
        """Of a group's heads."""
        return -(-self.attention.sizes.group >> self._pack_bits)

    @property
    def _length(self) -> int:
        """The queries in a tile."""
        return self.tile.rows >> self._pack_bits

    @property
    def _tiles(self) -> int:
        """Along the longest sequence."""
        return ceil_div(self.attention.sizes.queries, self._length)

    @property
    def _units(self) -> int:
        """The work tiles of such a sequence, before any split."""
        slices = 1 if self.tile.is_latent else self._slices.number
        return self._tiles * self.attention.sizes.kv_heads * self._packs * slices

    @property
    def _seen_keys(self) -> int:
        left, sizes = self.attention.op.reach[0], self.attention.sizes
        return sizes.keys if left is None else min(sizes.keys, left + sizes.queries)

    @property
    def _page_rows(self) -> int:
        """The keys in a TMA box."""
        op, step = self.attention.op, self.tile.step
        return widest_dividing(lowest_bit(step), op.keys.dims[2]) if op.page_table else step

    @property
    def _grain(self) -> int:
        return self._page_rows if self.attention.op.page_table else 1

    def _cluster_size(self) -> int:
        """A GPC has at least 16 SMs or so, and a chip may have only seven."""
        size, clusters = FIXED_SPLITS, self.attention.sizes.batch * self._units
        if self.attention.attr.deterministic:
            return size
        steps, room = ceil_div(self._seen_keys, self.tile.step), self.target.sm_count // 16 * 16
        while size > 1 and (size >= 2 * steps or clusters * size > room - 16 * (size == 8)):
            size //= 2
        return size

    def _shares(self) -> int:
        """Of stream-K: for the fewest waves of blocks that are nearly full."""
        sm_count, units, limit = self.target.sm_count, self._units, self.attention.attr.max_scratchpad
        shares = 1
        for waves in range(1, _MAX_WAVES + 1):
            shares = max(waves * sm_count // units, 1)
            if shares * units >= _FULL_WAVE * waves * sm_count:
                break
        if limit is not None:
            shares = min(shares, limit // (2 * self.attention.partial_bytes(self._slices) + 64))
        return max(shares, 1)

    def _stages(self, order: Order) -> Stages:
        attention, tile, target = self
        memory = SharedMemory.of(attention, None, tile, order in (Order.SORTED, Order.STREAM_K))
        if tile.is_latent:
            memory = memory._replace(stage_bytes=tile_bytes(tile.step, attention.head_dim) + 2 * BARRIER_BYTES)
        code_bytes = tile_bytes(tile.step, attention.head_dim // 2, attention.value_dim // 2) + 2 * BARRIER_BYTES
        exchange_bytes = _EXCHANGE_BYTES * tile.is_latent
        spare = memory.spare_bytes(target) - 2 * code_bytes * bool(tile.converters) - exchange_bytes
        is_staged = not tile.decodes and is_storable(attention, "dst")
        staged = min(2, spare // staging_bytes(tile, 1)) if is_staged else 0
        spare -= staging_bytes(tile, staged)
        has_next = not tile.decodes or (order in (Order.SORTED, Order.STREAM_K) and not attention.is_wide)
        queries = 2 if has_next and memory.own_bytes <= spare else 1
        spare -= (queries - 1) * memory.own_bytes
        if tile.converters:
            keys, codes = 2, min(2 + spare // code_bytes, _MAX_STAGES)
        else:
            keys, codes = min(2 + spare // memory.stage_bytes, _MAX_STAGES), 0
            keys -= keys % 2 * tile.is_latent
            if order == Order.STREAM_K and memory.stage_bytes < _IN_FLIGHT_BYTES // 3:
                keys = min(keys, ceil_div(_IN_FLIGHT_BYTES, memory.stage_bytes))
        used = queries * memory.own_bytes + keys * memory.stage_bytes + codes * code_bytes + exchange_bytes
        return Stages(queries, keys, codes, staged, used + staging_bytes(tile, staged))

    def _maps(self, is_staged: bool) -> tuple[dict[str, codegen.Constant], prims.Struct]:
        """The types that `Maps` needs, and its value."""
        attention, op, (_, kv_heads, group, *_) = self.attention, self.attention.op, self.attention.sizes
        column, position, (_, head_stride), batches = axes_of(attention.views["queries"])
        axes = [column, (group, head_stride), position, (kv_heads, group * head_stride), batches]
        box = [1 << self._pack_bits, self._length]
        if self._pack_bits and not self.tile.decodes:
            axes[1:3], box = axes[2:0:-1], box[::-1]
        members: list[Value] = [tensor_map("queries", axes, box)]
        for name in ("keys", "values"):
            desc = as_pairs(attention.views[name]) if self.tile.converters else attention.views[name]
            members.append(row_map(name, desc, self._page_rows, op.is_ragged))
        scales = [attention.arguments.scale(name) if self.tile.converters else ABSENT for name in ("keys", "values")]
        members += [store_map(attention, "dst" if is_staged else None), *[scale.value for scale in scales]]
        types: dict[str, codegen.Constant] = {
            "Code": op.keys.dtype if self.tile.converters else CODES[0],
            "KeyScale": scales[0],
            "ValueScale": scales[1],
        }
        return types, prims.Struct([*members, prims.Arg("keys"), prims.Arg("values")])

    def _launch(
        self, order: Order, types: Mapping[str, codegen.Constant], blocks: int, arguments: Sequence[Value]
    ) -> prims.Launch:
        attention, tile, stages = self.attention, self.tile, self._stages(order)
        map_types, maps = self._maps(stages.staged_panels > 0)
        constants = {**attention.constants(self._slices), **types, **map_types}
        constants |= {"kQueryStages": stages.queries, "kKeyStages": stages.keys, "kCodeStages": stages.codes}
        constants |= {"kMaySplit": tile.decodes, "kOrder": int(order), "kPageRows": self._page_rows}
        constants |= {"kPackBits": 0 if tile.decodes else self._pack_bits}
        main = launch(
            "sdpa", attention, tile, stages.staged_panels, stages.shared_bytes, constants, blocks, [maps, *arguments]
        )
        return main._replace(defines={"PRIMS_COMBINES": tile.decodes and order in (Order.REGULAR, Order.STREAM_K)})
