"""A persistent RNN on Hopper: a cluster runs the whole time loop of eight sequences, with the weights on chip."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import prims
from prims import codegen
from prims.codegen import holds_vectors
from prims.dispatch.impl import Declined

from ..common.cost import waves
from ..common.hardware import VECTOR_BYTES, max_active_clusters
from ..common.integers import ceil_div, round_up
from ..compose.builder import PlanBuilder
from ..compose.views import TensorView
from .cooperative import GridConfig
from .cost import MODEL, Costs, stepwise_us
from .layers import Layer, Recurrent, TimeLoop, phases

_SEQUENCES = 8  # of a cluster
_CLUSTERS = (8, 4, 2, 1)  # larger ones would not fit on every GPU of the family
_MAX_PAIRS = 8
_FRAGMENT_REGISTERS = 8
_MIN_WORKING_REGISTERS = 64


class ClusterConfig(NamedTuple):
    """How a layer is dealt out: 16 units to each pair of warps, in each block of a cluster."""

    blocks: int
    pairs: int
    in_smem: tuple[int, int]  # a warp's fragments of each phase's matrix that do not stay in registers
    shared_bytes: int

    @property
    def name(self) -> str:
        return f"cluster{self.blocks}"

    def add_steps(self, builder: PlanBuilder, layer: Layer) -> None:
        _in_clusters(self, builder, layer)


class Rnn(Recurrent):
    name = "hopper:rnn"
    needs = ("wgmma",)

    def loops(self, op: prims.Rnn, attr: prims.Attr, target: prims.Target) -> Mapping[str, TimeLoop]:
        prims.require(op.real_dtype().bits == 32, "it has an f64 or s32 tensor, which needs f64 arithmetic")
        operand, units = op.operand_dtype(attr), op.sizes.units
        sizes = [blocks for blocks in _CLUSTERS if blocks == 1 or (units > 8 * blocks and blocks <= target.sm_count)]
        configs = [config for blocks in sizes if (config := _configure(op, operand, blocks, target))]
        reason = "the recurrent weights of {} units in {} do not fit a cluster's registers and shared memory"
        prims.require(configs, reason, units, operand)

        candidates: list[ClusterConfig | GridConfig] = [*configs]
        with contextlib.suppress(Declined):  # a few sequences make one cluster, which leaves most SMs idle
            candidates.append(GridConfig.of(op, target))

        def estimate_us(config: ClusterConfig | GridConfig, costs: Costs) -> float:
            if isinstance(config, GridConfig):
                return config.estimate_us(op, operand, costs)
            return _cluster_us(op, operand, target, config, costs)

        candidates, costs = MODEL.on(target).rank(candidates, estimate_us), MODEL.on(target).constants()
        reason = "{} steps of {} sequences do not pay for loading the weights into every cluster"
        is_worthwhile = estimate_us(candidates[0], costs) < 1.2 * stepwise_us(op, operand, costs)
        prims.require(is_worthwhile, reason, op.sizes.steps, op.sizes.batch)
        return {config.name: config.add_steps for config in candidates}

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        src, weights = prims.MemoryDesc((8, 8, 128), "bf16"), prims.MemoryDesc((1, 1, 128, 3, 128), "bf16", "any")
        for prop in ("forward_training", "backward"):
            yield prims.Rnn(src, weights, weights, cell="vanilla_gru", prop=prop), prims.Attr()


def _configure(op: prims.Rnn, operand: prims.DType, blocks: int, target: prims.Target) -> ClusterConfig | None:
    """Registers hold what the cell's own work leaves of them, or more if shared memory would overflow."""
    pairs = ceil_div(op.sizes.units, max(64, 16 * blocks)) * max(1, 4 // blocks)
    if pairs > _MAX_PAIRS:
        return None
    slots, tiles = zip(*phases(op), strict=True)
    slot_bytes = 16 * pairs * blocks * operand.itemsize  # of one sequence
    fragments = [a * b * slot_bytes // (8 * VECTOR_BYTES) for a, b in zip(slots, tiles, strict=True)]

    registers = min(256, 512 // ceil_div(pairs, 2))  # each quarter of an SM has 512 for a lane of its warps
    has_extras = op.weights_peephole is not None or op.attention is not None
    for working in (80 + 16 * (has_extras + (not op.is_forward)), _MIN_WORKING_REGISTERS):
        in_registers = (registers - working) // _FRAGMENT_REGISTERS if operand.bits == 16 else 0
        in_smem = max(0, sum(fragments) - in_registers)
        per_thread = 8 * max(tiles) + 4 * _FRAGMENT_REGISTERS * in_smem
        shared_bytes = 2 * max(slots) * slot_bytes * _SEQUENCES + per_thread * 64 * pairs + 16
        if shared_bytes <= target.shared_bytes:
            first = in_smem * fragments[0] // sum(fragments)
            return ClusterConfig(blocks, pairs, (first, in_smem - first), shared_bytes)
    return None


def _cluster_us(
    op: prims.Rnn, operand: prims.DType, target: prims.Target, config: ClusterConfig, costs: Costs
) -> float:
    size, matrices = op.sizes, phases(op)
    weights = sum(map(math.prod, matrices)) * (16 * config.pairs) ** 2 * config.blocks  # of a block
    step_us = costs.phase_us * len(matrices) + weights / costs.weight_rate[operand.bits > 16]
    wave_us = costs.wave_us + weights * operand.itemsize / costs.fill_rate + size.steps * step_us
    clusters = ceil_div(size.batch, _SEQUENCES) * size.directions
    return waves(clusters, max_active_clusters(config.blocks, target.sm_count)) * wave_us


def _in_clusters(config: ClusterConfig, builder: PlanBuilder, layer: Layer) -> None:
    """No PDL: its blocks would crowd onto the first SMs to come free, and stay there throughout."""
    size, (first, second) = layer.op.sizes, config.in_smem
    layer = layer._replace(matrices=[_in_vectors(builder, *each) for each in enumerate(layer.matrices)])
    constants = {"kClusterSize": config.blocks, "kWarpPairs": config.pairs, "kInSmem0": first, "kInSmem1": second}
    launch = layer.launch(
        "rnn/sm90_persistent.cu",
        "rnn_cluster",
        (ceil_div(size.batch, _SEQUENCES) * config.blocks, size.directions),
        64 * config.pairs,
        layer.matrix_pieces(align=VECTOR_BYTES),
        {**constants, "kSharedBytes": config.shared_bytes},
        shared_bytes=config.shared_bytes,
        cluster=config.blocks,
    )
    builder.steps.append(launch)


def _in_vectors(builder: PlanBuilder, phase: int, matrix: TensorView) -> TensorView:
    """The matrix, or a copy in which each unit's weights are aligned vectors, the last of them filled up with zeros."""
    vector = VECTOR_BYTES // matrix.desc.dtype.itemsize
    if holds_vectors(matrix.desc, codegen.Runs(2, vector)) and matrix.place.offset % VECTOR_BYTES == 0:
        return matrix
    directions, slots, k_size, tiles, width = matrix.dims
    padded = round_up(k_size, vector)
    copy = builder.temporary(f"matrix{phase}", (directions, tiles, width, slots, padded), matrix.desc.dtype)
    layout = matrix.desc.with_format("adebc" if padded == k_size else f"adebC{vector}c")
    builder.copy(matrix, TensorView(copy.place, layout))
    return copy.permute(0, 3, 4, 1, 2)
