"""The candidate tilings of a direct convolution: those that fit in registers and shared memory."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import prims
from prims import symbolic

from ...common.hardware import CACHE_LINE_BYTES, SCHEDULERS, blocks_per_sm
from ...common.integers import ceil_div, power_of_two
from . import cost
from .geometry import MAX_THREAD_TILE, DirectShape, UpDownAxis
from .tiles import Tiling

_MAX_REGISTERS = {"nvidia": 255, "amd": 190}  # of a thread, by the estimate here; beyond it the compilers spill
_MIN_REGISTERS = 80
_PREFETCH_REGISTERS = 48  # for the rows in flight
_WEIGHTS_AT_ONCE = 0.4  # the part of a step's weights that is in registers, if each step reads its own
_MAX_WEIGHTS, _MAX_FMAS = 150, 2048  # of a step, which is unrolled

_THREAD_TILES = {  # outputs on each axis, by the number of axes
    1: ((1,), (1,), (2, 4, 8, 16)),
    2: ((1,), (1, 2, 4), (2, 4, 7, 8, 14, 16)),
    3: ((1, 2), (1, 2, 4), (2, 4, 7, 8, 14)),
}
_TALL_TILES = (1, 2, 4, 7, 8)
_LONG = 12  # taps of one axis, from which a step may take only a part of them
_PHASE_TAPS, _PHASE_TILES = range(4, 33), (4, 8, 16)
_FEW_TAPS = 4  # with no more, one channel's loads are too few in flight for DRAM
_SHORTLIST = 12


@symbolic.pure
def best_tiling(conv: DirectShape, target: prims.Target, place: int) -> Tiling | None:
    """The fastest, or the one at this `place` behind it."""
    ranked = _ranked(conv, target, _shortlist(conv, target))
    if place >= len(ranked):
        return None
    return ranked[place]._replace(is_persistent=cost.prefers_persistent(conv, ranked[place]))


def all_tilings(conv: DirectShape, target: prims.Target) -> list[Tiling]:
    fitted = [_fit(conv, shape, target) for shape in _shapes(conv)]
    return sorted({variant for tiling in fitted if tiling for variant in _strips(conv, tiling)})


@functools.lru_cache(maxsize=512)
def _shortlist(conv: DirectShape, target: prims.Target) -> Sequence[Tiling]:
    return _ranked(conv, target, all_tilings(conv, target))[:_SHORTLIST]


def _ranked(conv: DirectShape, target: prims.Target, tilings: Sequence[Tiling]) -> list[Tiling]:
    return cost.MODEL.on(target).rank(tilings, functools.partial(cost.estimate_us, conv, target))


def _shapes(conv: DirectShape) -> Iterator[Tiling]:
    """A thread's channels and tile. Any `strip_length` above one stands for all of them."""
    first_axis = 3 - conv.rank
    min_rolled = max([axis + 1 for axis, dim in enumerate(conv.axes) if not dim.can_unroll], default=0)
    sizes = [_tile_sizes(dim, choices) for dim, choices in zip(conv.axes, _THREAD_TILES[conv.rank], strict=True)]
    if conv.is_channels_first:  # a row of the tile is one access, and reuse comes from its height
        sizes[1] = _tile_sizes(conv.axes[1], _TALL_TILES)
        sizes[2] = _tile_sizes(conv.axes[2], [n * conv.output_vectors.columns for n in (1, 2)] + [1, 2, 4, 8])
    elif conv.axes[1].taps == conv.axes[1].down == 1 and not conv.axes[1].is_exact:  # height would only add waste
        sizes[1] = [1]
    for outputs, inputs in _channels(conv):
        found = 0
        for rolled in (0, *range(first_axis + 1, 4)):
            taps = math.prod([dim.taps for dim in conv.axes[rolled:]])
            if rolled < min_rolled or (taps * outputs * inputs > _MAX_WEIGHTS and rolled < 3):
                continue
            for tile in itertools.product(*[[1]] * rolled, *sizes[rolled:]):
                tiling = _with_columns(conv, Tiling(tile, outputs, inputs, rolled))
                yield tiling
                dim, is_one_step = conv.axes[first_axis], rolled == 0 and inputs == conv.group_inputs
                if (
                    is_one_step
                    and conv.rank > 1
                    and tile[first_axis] == dim.down
                    and dim.overlaps
                    and not conv.has_border
                ):
                    yield tiling._replace(strip_length=2)
            if (found := found + 1) == 2:  # to roll still more would only lose reuse
                break
        yield from _long_filter_shapes(conv, Tiling((1, 1, 1), outputs, inputs))
    yield Tiling((1, 1, 1), rolled=3)


def _long_filter_shapes(conv: DirectShape, tiling: Tiling) -> Iterator[Tiling]:
    """Polyphase steps along the last axis. Or a step for each of its taps, if the lanes lie along it."""
    (_, y, x), most = conv.axes, _MAX_WEIGHTS // (tiling.outputs * tiling.inputs)
    if x.taps < _LONG or x.down > 1:
        return
    for phases in (2**bits for bits in range(1, x.taps.bit_length())):
        if ceil_div(x.taps, phases) in _PHASE_TAPS[:most]:
            widths = [width for width in _PHASE_TILES if width * phases * x.dilation < 2 * x.outputs]
            rolled = 2 if conv.rank > 1 else 0
            yield from (tiling._replace(tile=(1, 1, width), rolled=rolled, tap_phases=phases) for width in widths)
    if conv.is_channels_first and y.can_unroll and 1 < y.taps <= most:
        for height in _tile_sizes(y, _PHASE_TILES):
            yield tiling._replace(tile=(1, height, 1), rolled=int(conv.rank == 3), tap_phases=x.taps)


def _tile_sizes(dim: UpDownAxis, choices: Sequence[int]) -> list[int]:
    """Sevens are only for the sizes that they divide."""
    sizes = {math.lcm(n, dim.down) for n in choices if n % 7 or dim.granule % n == 0}
    return sorted(n for n in sizes if n < 2 * dim.outputs and n <= MAX_THREAD_TILE) or [dim.down]


def _channels(conv: DirectShape) -> list[tuple[int, int]]:
    """(outputs, inputs) of a thread: part of one group, or as many whole groups as one load brings."""
    vector, inputs, outputs = conv.input_vectors.channels, conv.group_inputs, conv.group_outputs
    widths = [n for n in (4, 2, 1) if inputs % n == 0 and n <= vector][:2]
    if conv.has_planes and conv.taps <= _FEW_TAPS and inputs % 4 == 0:
        widths = [4, 1]
    slices = [n for n in (8, 4, 2, 1) if outputs % n == 0][:3]
    groups = [n for n in (2, 4) if n * inputs <= vector and n * outputs <= 4 and conv.groups % n == 0]
    are_whole = inputs in widths and outputs in slices
    return [*itertools.product(slices, widths), *[(n * outputs, inputs) for n in groups if are_whole]]


def _with_columns(conv: DirectShape, tiling: Tiling) -> Tiling:
    dim, width = conv.axes[2], tiling.tile[2]
    if dim.dilation > 1 or tiling.rolled == 3:
        return tiling
    loaded = math.gcd(conv.input_vectors.columns, width * dim.up // dim.down)
    return tiling._replace(input_columns=loaded, output_columns=math.gcd(conv.output_vectors.columns, width))


def _fit(conv: DirectShape, tiling: Tiling, target: prims.Target) -> Tiling | None:
    """Sizes the prefetch buffer and the block, unless registers or shared memory run out."""
    z, y, x = axes = tiling.axes(conv)
    if tiling.fmas(axes) > _MAX_FMAS:
        return None
    rows, loaded, is_one_step = z.slots * y.slots, tiling.loaded_channels(conv), tiling.steps(conv) == 1
    planes = tiling.input_planes(conv)
    load_registers = ceil_div(loaded // planes * tiling.input_columns * conv.input_size, 4)
    row_registers = planes * ceil_div(x.slots, tiling.input_columns) * load_registers
    weights = tiling.weights(axes) * (1 if is_one_step or conv.is_wgrad else _WEIGHTS_AT_ONCE)
    held = (z.live * y.live * x.live * tiling.outputs + weights) * (conv.acc_size // 4)
    if tiling.strip_length > 1:
        prefetched, held = rows, held + x.slots * loaded + conv.is_wgrad * y.tile * x.tile * tiling.outputs
    elif tiling.tap_phases > 1:  # a whole row is converted at once, and the rows are short if they are many
        prefetched, held = min(rows, _PREFETCH_REGISTERS // 4), held + x.slots * loaded
    else:
        prefetched = min(rows, max(2, _PREFETCH_REGISTERS // row_registers) if is_one_step else 2)
    registers = (
        held
        + prefetched * row_registers
        + 2 * min(rows, 16 if tiling.tap_phases > 1 else rows)
        + conv.has_border * 2 * (x.slots + rows)
        + (10 if z.is_whole and y.is_whole and x.is_whole else 22)
    )
    if registers > _MAX_REGISTERS[target.vendor]:
        return None

    tiling = tiling._replace(prefetch_rows=prefetched, threads=SCHEDULERS * target.lanes)
    lanes = _channel_lanes(conv, tiling, conv.tile_count(axes), target)
    while (tiling := tiling._replace(channel_lanes=lanes)).weights_bytes(conv) * 2 > target.shared_bytes and lanes > 1:
        lanes //= 2
    registers = math.ceil(max(registers, _MIN_REGISTERS))
    blocks = blocks_per_sm(target, shared_bytes=tiling.weights_bytes(conv), warps=SCHEDULERS, registers=registers)
    return tiling._replace(blocks_per_sm=blocks) if blocks else None


def _channel_lanes(conv: DirectShape, tiling: Tiling, tiles: int, target: prims.Target) -> int:
    needed = conv.channels // tiling.outputs
    if conv.is_channels_first:  # a warp for each channel, unless there are too few tiles for one
        return min(power_of_two(needed), max(SCHEDULERS, tiling.threads // power_of_two(tiles)))
    # Rolled steps come back to their inputs, so they need the L1 cache that more weights would take.
    lanes = min(power_of_two(needed), target.lanes if tiling.steps(conv) == 1 else 32 // tiling.outputs)
    while -needed % lanes > needed / 16 and lanes * tiling.outputs * conv.output_size >= CACHE_LINE_BYTES:
        lanes //= 2
    return lanes


def _strips(conv: DirectShape, tiling: Tiling) -> list[Tiling]:
    """The lengths that cut the first axis evenly into a few strips."""
    if tiling.strip_length == 1:
        return [tiling]
    axis = tiling.axes(conv)[3 - conv.rank]
    tiles = ceil_div(axis.dim.outputs, axis.tile * axis.gap)
    lengths = {ceil_div(tiles, strips) for strips in (1, 2, 3, 4, 8, 16)}
    return [tiling._replace(strip_length=length) for length in lengths if length > 3]
