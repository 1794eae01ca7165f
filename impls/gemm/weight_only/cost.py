"""The cost model of the weight-only GEMM, which ranks its tiles and their split-K for a problem."""

from collections.abc import Iterator
from typing import NamedTuple

import prims
from prims import symbolic

from ...common import split_k
from ...common.cost import CostModel, waves
from ...common.hardware import SCHEDULERS
from ...common.integers import ceil_div, round_up
from .operands import strip_columns
from .tiles import OperandTraits, Pipeline, WeightOnlyTile, all_tiles, pipeline_for

_RASTER_GROUP_TILES = 16  # of tokens, that run side by side and share weights in L2
_GRID_LIMIT = 65535
_EXACT_ROWS = 32  # beyond that every tile's rows are a multiple of 16
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)


class Costs(NamedTuple):
    """costs.yaml says what each is."""

    clock_mhz: int
    dequantize: float
    mma: float
    barrier: float
    l2: float
    block: float
    crowding: float
    reduce: float


MODEL = CostModel("gemm/weight_only/costs.yaml", Costs)


class Work(NamedTuple):
    traits: OperandTraits
    m: int
    n: int
    k: int


class Choice(NamedTuple):
    tile: WeightOnlyTile
    splits: int
    pipeline: Pipeline

    @property
    def name(self) -> str:
        return split_k.instance_name(self.tile.name, splits=self.splits)


def rank(work: Work, target: prims.Target) -> list[Choice]:
    """The default first, and the spare tiles last."""
    return _rank(work if work.m <= _EXACT_ROWS else work._replace(m=round_up(work.m, 16)), target)


@symbolic.pure
def _rank(work: Work, target: prims.Target) -> list[Choice]:
    pipelines = {tile: found for tile in sorted(all_tiles()) if (found := pipeline_for(tile, work.traits, target))}
    heights = sorted({tile.m for tile in pipelines if not tile.spare})
    prims.require(heights, "no tile fits in {} bytes of shared memory", target.shared_bytes)
    most = next((height for height in heights if height >= work.m), heights[-1])
    suited = [tile for tile in pipelines if (most if tile.spare else most // 4) <= tile.m <= most]
    choices = [choice for tile in suited for choice in _choices(work, tile, pipelines[tile])]
    ranked = MODEL.on(target).rank(choices, lambda choice, costs: estimate_us(work, choice, target, costs))
    return sorted(split_k.whole_and_best(ranked), key=lambda choice: choice.tile.spare)


def _choices(work: Work, tile: WeightOnlyTile, pipeline: Pipeline) -> Iterator[Choice]:
    n_tiles, groups = ceil_div(work.n, tile.n), ceil_div(work.m, tile.m * _RASTER_GROUP_TILES)
    for splits in _SPLITS[: None if groups == 1 else 1]:
        if splits <= ceil_div(work.k, tile.k) and max(n_tiles, groups) <= _GRID_LIMIT:
            yield Choice(tile, splits, pipeline)


def grid(work: Work, choice: Choice, target: prims.Target) -> tuple[int, int, int]:
    """One wave is spread over every SM, so that the next kernel's blocks find no idle one to crowd onto."""
    m_tiles, across = ceil_div(work.m, choice.tile.m), ceil_div(work.n, choice.tile.n)
    strips, groups = ceil_div(work.n, strip_columns(work.traits.weights)), ceil_div(m_tiles, _RASTER_GROUP_TILES)
    if m_tiles * across * choice.splits <= target.sm_count:
        across = min(strips, target.sm_count // (m_tiles * choice.splits))
    return ceil_div(m_tiles, groups), across, groups * choice.splits


def estimate_us(work: Work, choice: Choice, target: prims.Target, costs: Costs) -> float:
    (tile, splits, _), across, bits = choice, grid(work, choice, target)[1], work.traits.weights.bits
    m_tiles, fragments = ceil_div(work.m, tile.m), tile.n * tile.k // 256
    issue = fragments / SCHEDULERS * (costs.dequantize * bits / 4 + costs.mma * tile.m / 8) + costs.barrier
    loaded = tile.k * (work.n / across * bits / 8 + 2 * min(work.m, tile.m))
    mainloop = ceil_div(work.k, tile.k * splits) * max(issue, loaded / costs.l2)
    rounds = waves(m_tiles * ceil_div(work.n, tile.n) * splits, target.sm_count)
    cycles = rounds * (mainloop + costs.block / tile.blocks)
    if tile.blocks > 1 and (splits > 1 or m_tiles * across < target.sm_count):
        cycles += costs.crowding
    if splits > 1:
        cycles += costs.reduce + 8 * splits * work.m * work.n / (target.sm_count * costs.l2)
    return cycles / costs.clock_mhz
