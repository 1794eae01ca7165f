"""The backward pass on Hopper."""

from collections.abc import Iterator

import prims
from prims.codegen import ABSENT
from prims.dispatch.plan import Value
from prims.runtime.tensor_map import MapLayout

from ...common.integers import ceil_div, divisors, ints
from ..backward import STAT_PLANES, Backward
from ..flash import Attention, Pass
from .common import (
    MODEL,
    AttentionTile,
    SharedMemory,
    clips,
    is_storable,
    launch,
    padded,
    row_map,
    slices_of,
    staging_bytes,
    store_map,
    tile_scheduler,
    wide_tiles,
)


def plans(attention: Attention, target: prims.Target) -> Iterator[prims.Plan]:
    for tiles in _tiles(attention, target):
        shapes = {which: (tile.rows, tile.step) for which, tile in tiles.items()}
        backward = Backward(attention, shapes, grain=4)  # a box of stats starts at 16 bytes
        launches = [_gradients(attention, backward, which, tile, target) for which, tile in tiles.items()]
        by_queries, by_keys, *_ = tiles.values()
        yield backward.plan(launches, f"backward_{by_queries.step}_{by_keys.step}", target)


def _tiles(attention: Attention, target: prims.Target) -> list[dict[Pass, AttentionTile]]:
    """For each instance, the default first, the tile of each launch."""
    passes, size = attention.passes(256), max(attention.head_dim, attention.value_dim)
    if attention.is_wide:
        return [{which: wide_tiles(attention, which, target)[0] for which in passes}]
    if size > 128:
        steps = [(64, 64) if size <= 192 else (32, 32)]  # by queries, and by keys
    elif not attention.is_simple:
        steps = [(128, 64), (64, 64)]
    else:
        by_keys = [64] if attention.op.softcap else [128, 64] if size <= 64 else [80, 64]
        by_keys.sort(key=lambda step: padded(attention.planned.queries, step, MODEL.constants()))
        steps = [(128, step) for step in by_keys] + [(64, 64)]
    return [{which: AttentionTile(2, pair[which.by_keys]) for which in passes} for pair in steps]


def _gradients(
    attention: Attention, backward: Backward, which: Pass, tile: AttentionTile, target: prims.Target
) -> prims.Launch:
    op, (batch, kv_heads, group, queries, keys, *_) = attention.op, attention.sizes
    heads, length = (kv_heads, keys) if which.by_keys else (attention.heads, queries)
    slices, memory = slices_of(attention, which), SharedMemory.of(attention, which, tile)
    scheduler, blocks = tile_scheduler(batch * heads * slices.number, ceil_div(length, tile.rows), target)
    if backward.tables:
        blocks = min(backward.tables[which].capacity * heads * slices.number, target.sm_count)
    work = prims.Struct(
        (ints(scheduler), backward.schedule(which, slices.number, target), ints(divisors(group, kv_heads)))
    )

    is_staged = all(is_storable(attention, name) for name in which.gradients if name)
    staged = memory.staged_panels(tile, target) if is_staged else 0
    fixed_bytes = memory.own_bytes + staging_bytes(tile, staged)
    stages = min((target.shared_bytes - fixed_bytes) // memory.stage_bytes, 4)

    boxes = (tile.rows, tile.rows, tile.step, tile.step)
    tensors = zip(which.tensors, boxes, strict=True)
    maps = [row_map(name, attention.views[name], rows, clips(op, name)) for name, rows in tensors]
    maps.append(_stats_map(attention, backward, tile.step) if which.by_keys else ABSENT.value)
    maps += [store_map(attention, name if staged else None) for name in which.gradients]

    types, gradients = attention.gradients(which, 2)
    constants = attention.constants(slices) | types | {"kStages": stages}
    arguments: list[Value] = [prims.Struct(maps), attention.params(), backward.row_stats(), gradients, work]
    shared_bytes = fixed_bytes + stages * memory.stage_bytes
    return launch("sdpa_backward", attention, tile, staged, shared_bytes, constants, blocks, arguments)


def _stats_map(attention: Attention, backward: Backward, step: int) -> Value:
    """As `load_stats` in "attention/sm90/backward.cu" takes it."""
    strides, pitch = (4 * attention.pitch, backward.plane_bytes), attention.pitch
    if not attention.op.cu_seqlens_q:
        layout = MapLayout(4, (pitch, backward.heads, STAT_PLANES), strides, (step, 1, STAT_PLANES), swizzle_bytes=0)
        return prims.TensorMap(prims.Scratch(), layout)
    dims = step, pitch // 4 + 1, backward.heads, STAT_PLANES
    layout = MapLayout(4, dims, (16, *strides), (step, 1, 1, STAT_PLANES), swizzle_bytes=0)
    return prims.TensorMap(prims.Scratch(backward.planes_at - 4 * step), layout)
