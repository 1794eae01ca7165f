"""The tiles of "conv/filter/tiled.cu", and their cost model."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import prims
from prims import symbolic

from ...common.cost import CostModel, overlapped, waves
from ...common.hardware import SCHEDULERS, VECTOR_BYTES, blocks_per_sm
from ...common.integers import ceil_div, round_up

THREADS = 128
_ACC_BYTES = 128  # of a thread; more cost occupancy, which pays only where they save loading a plane again
_MAX_OUTPUTS = 32
_CHUNK_BYTES = 128  # of the taps that are unrolled together
_LANES = (4, 8, 16, 32, THREADS)


class Shape(NamedTuple):
    """What the choice of a tile knows of a filter. Its axes are Z, Y and X."""

    batch: int
    outputs: tuple[int, ...]
    taps: tuple[int, ...]
    acc_bytes: int
    tap_bytes: int
    fma_slots: int  # that a tap of an output takes, where an FMA in f32 takes one
    moved_bytes: int  # of an element of src and one of dst


class Tile(NamedTuple):
    planes: int
    rows: int
    run: int
    lanes: int

    @property
    def name(self) -> str:
        return f"{self.planes}x{self.rows}x{self.run}_lanes{self.lanes}"

    @property
    def extents(self) -> tuple[int, int, int]:
        """Of a block's outputs."""
        return self.planes, THREADS // self.lanes * self.rows, self.lanes * self.run

    def chunk(self, shape: Shape) -> int:
        return max(self.run, _CHUNK_BYTES // shape.acc_bytes)

    def pitch(self, shape: Shape) -> int:
        vector = VECTOR_BYTES // shape.acc_bytes
        width = round_up(self.extents[2] + shape.taps[2] - 1, vector)
        return width + (0 if self.run // vector % 2 else (width - 1) // self.run * vector)

    def shared_bytes(self, shape: Shape) -> int:
        taps = shape.taps[0] * shape.taps[1] * taps_pitch(shape) * shape.tap_bytes
        return (self.extents[1] + shape.taps[1] - 1) * self.pitch(shape) * shape.acc_bytes + taps

    def blocks_per_sm(self, shape: Shape, target: prims.Target) -> int:
        """A thread holds its accumulators, and beside them either a row of inputs or the loads in flight."""
        words = shape.acc_bytes // 4
        inputs = (self.run + min(shape.taps[2], self.chunk(shape))) * words
        registers = self.planes * self.rows * self.run * words + max(inputs, 48) + 48
        warps = THREADS // target.lanes
        return blocks_per_sm(target, shared_bytes=self.shared_bytes(shape), warps=warps, registers=min(registers, 255))


def taps_pitch(shape: Shape) -> int:
    return round_up(shape.taps[2], VECTOR_BYTES // shape.tap_bytes)


class Costs(NamedTuple):
    """costs.yaml explains them."""

    clock_mhz: int
    load: float
    store: float
    row: float
    start: float
    latency: float
    dram_rate: float
    halo: float
    overlap: float


MODEL = CostModel("conv/filter/costs.yaml", Costs)


@symbolic.pure
def rank(shape: Shape, target: prims.Target) -> list[Tile]:
    """The tiles that fit, the fastest first."""
    fitting = [tile for tile in _tiles(shape) if tile.blocks_per_sm(shape, target)]
    return MODEL.on(target).rank(fitting, lambda tile, costs: estimate_us(shape, tile, target, costs))


def _tiles(shape: Shape) -> Iterator[Tile]:
    """A thread has several planes if the filter does, and else several rows."""
    vector, is_line = VECTOR_BYTES // shape.acc_bytes, shape.outputs[1] == shape.taps[1] == 1
    for depth, run, lanes in itertools.product((1, 2, 4), (1, 2, 4, 8, 16), _LANES[-1:] if is_line else _LANES):
        planes, rows = (depth, 1) if shape.taps[0] > 1 else (1, depth)
        fits = rows * run * shape.acc_bytes <= _ACC_BYTES and planes * run <= min(
            _MAX_OUTPUTS, 2 * _ACC_BYTES // shape.acc_bytes
        )
        if run % vector == 0 and fits and not (is_line and rows > 1):
            yield Tile(planes, rows, run, lanes)


def estimate_us(shape: Shape, tile: Tile, target: prims.Target, costs: Costs) -> float:
    """Issue slots, shared memory, a lone block's latency and DRAM each set a limit. A block has a warp a scheduler."""
    (deep, high, wide), (_, height, width) = shape.taps, tile.extents
    blocks = shape.batch * math.prod(map(ceil_div, shape.outputs, tile.extents))
    planes, outputs = tile.planes + deep - 1, tile.planes * tile.rows * tile.run
    loads = planes * ceil_div((height + high - 1) * round_up(width + wide - 1, min(width, 32)), THREADS)
    rows, chunks = planes * (tile.rows + high - 1), ceil_div(wide, tile.chunk(shape))
    inputs = rows * ceil_div((chunks * (tile.run - 1) + wide) * shape.acc_bytes, VECTOR_BYTES)
    tap_rows = tile.planes * tile.rows * deep * high
    weights = tap_rows * ceil_div(wide * shape.tap_bytes, VECTOR_BYTES)

    issue = outputs * (deep * high * wide * shape.fma_slots + costs.store) + costs.load * loads + costs.start
    issue += inputs + weights + costs.row * tap_rows * chunks
    conflicts = 2 if tile.lanes < 8 else 1
    shared = SCHEDULERS * (4 * conflicts * inputs + 2 * weights + (2 * loads + 3 * outputs) * shape.acc_bytes / 4)
    per_sm = waves(blocks, target.sm_count)
    latency = waves(per_sm, tile.blocks_per_sm(shape, target)) * (issue + planes * costs.latency)
    moved = shape.batch * math.prod(shape.outputs) * shape.moved_bytes * (1 + costs.halo * (loads / outputs - 1))
    dram = moved / costs.dram_rate / target.sm_count
    return overlapped(per_sm * issue, per_sm * shared, latency, dram, order=costs.overlap) / costs.clock_mhz
