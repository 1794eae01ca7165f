"""The tiles of the weight-only GEMM, and their multistage pipeline in shared memory."""

import functools
import math
from typing import NamedTuple

import prims
from prims import DType, codegen
from prims.dispatch.registry import read_table

from ...common.hardware import VECTOR_BYTES, shared_bytes_per_block
from ...common.integers import round_up
from .operands import STEP, Values, piece_bytes, strip_columns

_BANK_BYTES = 128


class OperandTraits(NamedTuple):
    """What a kernel is specialized for, apart from its tile and its epilogue."""

    weights: DType
    layout: str
    scales: Values
    zeros: Values
    scales_weights: bool = False  # rather than the accumulators


class Panel(NamedTuple):
    """The arguments of `Panel` in "gemm/weight_only/loaders.cuh"."""

    rows: int
    row_bytes: int
    piece: int = VECTOR_BYTES
    gap_every: int = 1
    gap: int = 0

    @property
    def nbytes(self) -> int:
        return round_up(self.rows * self.row_bytes + self.rows // self.gap_every * self.gap, _BANK_BYTES)

    def suits(self, threads: int) -> bool:
        """Whether each pass of the threads over it looks like the first."""
        each = threads * self.piece
        is_one_pass = self.rows * self.row_bytes <= each
        return is_one_pass or self.row_bytes % each == 0 or each % (self.row_bytes * self.gap_every) == 0

    @property
    def type(self) -> codegen.Piece:
        return codegen.Piece(
            f"mma::Panel<{', '.join(map(str, self))}>", prims.Scratch(), ("gemm/weight_only/loaders.cuh",)
        )


class WeightOnlyTile(NamedTuple):
    """A row of tiles.yaml, for one number of tokens."""

    m: int  # tokens
    n: int
    warps_n: int
    warps_k: int
    k: int
    stages: int
    blocks: int
    prefetch: int
    spare: bool = False

    @property
    def name(self) -> str:
        shape = f"{self.m}x{self.n}x{self.k}"
        return f"{shape}_w{self.warps_n}x{self.warps_k}_s{self.stages}_b{self.blocks}"

    @property
    def warps(self) -> int:
        return self.warps_n * self.warps_k

    @property
    def accumulators(self) -> int:
        """Of a thread."""
        return self.m * self.n // (32 * self.warps_n)

    def span(self, traits: OperandTraits) -> int:
        """The stretch of K over which a warp keeps its tokens in registers, and uses one scale and zero point."""
        most = 128 if self.m <= 16 else 64
        scale_group = 0 if traits.scales_weights else traits.scales.group
        return math.gcd(most, self.k // self.warps_k, scale_group, traits.zeros.group)

    def panels(self, traits: OperandTraits) -> dict[str, Panel]:
        bits, strip = traits.weights.bits, strip_columns(traits.weights)
        token_gap = VECTOR_BYTES
        if traits.layout == "kPacked":
            weights = Panel(self.n // strip, self.k * VECTOR_BYTES)
        elif traits.layout == "kNMajor":
            length = self.n * bits // 8
            weights = Panel(self.k, length, gap_every=max(1, _BANK_BYTES // length), gap=VECTOR_BYTES)
        else:  # an ldmatrix takes every (strip / 8)-th row, and four lanes take `strip` values of a token
            weights = Panel(self.n, self.k * bits // 8, gap_every=strip // 8, gap=VECTOR_BYTES)
            token_gap = 2 * strip
        return {
            "WeightPanel": weights,
            "TokenPanel": Panel(self.m, 2 * self.k, gap=token_gap),
            "ScalePanel": self._values_panel(traits.scales, traits.weights),
            "ZeroPanel": self._values_panel(traits.zeros, traits.weights),
        }

    def _values_panel(self, values: Values, weights: DType) -> Panel:
        group, rows = values.group, 0
        if group:  # a k-tile starts at a multiple of their common divisor within a group
            rows = (group - math.gcd(group, self.k) + self.k - min(STEP, group)) // group + 1
        return Panel(rows, self.n * values.dtype.bits // 8, piece_bytes(values.dtype, weights))


class Pipeline(NamedTuple):
    stages: int
    shared_bytes: int


@functools.cache
def all_tiles() -> list[WeightOnlyTile]:
    rows = read_table("gemm/weight_only/tiles.yaml")
    return [WeightOnlyTile(**row | {"m": m}) for row in rows for m in row["m"]]


@functools.lru_cache(maxsize=1024)  # the traits hold the size of a group, which may be any
def pipeline_for(tile: WeightOnlyTile, traits: OperandTraits, target: prims.Target) -> Pipeline | None:
    """The most stages that leave room for the tile's other blocks, or else for one. None if none fits."""
    panels = tile.panels(traits).values()
    if not all(panel.suits(tile.warps * target.lanes) for panel in panels):
        return None
    weights, tokens, scales, zeros = [panel.nbytes for panel in panels]
    stage = weights + tokens + max(scales + zeros, _BANK_BYTES)
    acc_bytes = 4 * tile.warps_k * tile.m * (tile.n + 4)
    for blocks, least in ((tile.blocks, 3), (1, 2)):
        room = shared_bytes_per_block(target, blocks)
        stages = min(room // stage, tile.stages)
        if stages >= least and acc_bytes <= room:
            return Pipeline(stages, max(stages * stage, acc_bytes))
    return None
