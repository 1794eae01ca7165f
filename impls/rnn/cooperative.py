"""A persistent RNN for wide layers at small batch: one cooperative grid, with the recurrent weights in registers."""

from typing import NamedTuple

import numpy

import prims

from ..common.hardware import VECTOR_BYTES
from ..common.integers import ceil_div, round_up
from ..compose.builder import PlanBuilder
from .cost import MODEL, Costs, stepwise_us
from .layers import Layer, TimeLoop, phases

_THREADS, _WARPS = 256, 8
_MIN_BLOCK_UNITS, _MAX_BLOCK_UNITS = 8, 16  # fewer would only add blocks that poll
_MAX_WEIGHTS = 144  # of a thread's 255 registers
_MAX_WEIGHTS_AND_POLLED = 168


class GridConfig(NamedTuple):
    """How a layer is dealt out: `block_units` units to each block."""

    units: int  # in whole vectors of any type
    block_units: int
    weights: int  # of a thread
    row_bytes: int  # shared memory for a sequence's emission and partial sums

    @property
    def name(self) -> str:
        return "grid"

    @classmethod
    def of(cls, op: prims.Rnn, target: prims.Target) -> "GridConfig":
        """Or a refusal."""
        prims.require(target.cooperative_blocks, "{} has no cooperative launch", target)
        prims.require(op.real_dtype().bits == 32, "it has an f64 or s32 tensor, which needs f64 arithmetic")
        size, units = op.sizes, round_up(op.sizes.units, VECTOR_BYTES // 2)
        block_units = max(_MIN_BLOCK_UNITS, ceil_div(units, target.cooperative_blocks))
        chunks = sum(ceil_div(slots * units, 4 * target.lanes * (_WARPS // tiles)) for slots, tiles in phases(op))
        weights = 4 * chunks * block_units
        fits = block_units <= _MAX_BLOCK_UNITS and weights <= _MAX_WEIGHTS
        reason = "the recurrent weights of {} units do not fit the registers of {} blocks"
        prims.require(fits, reason, size.units, target.cooperative_blocks)

        row_bytes = 4 * (_max_slots(op) * units + _WARPS * _MAX_BLOCK_UNITS)
        max_batch = min(_THREADS // block_units, target.shared_bytes // row_bytes)
        prims.require(size.batch <= max_batch, "a batch of {} is over the {} that a block holds", size.batch, max_batch)
        return cls(units, block_units, weights, row_bytes)

    def estimate_us(self, op: prims.Rnn, operand: prims.DType, costs: Costs) -> float:
        size, slots = op.sizes, [slots for slots, _ in phases(op)]
        polled_bytes = sum(slots) * self.units * operand.itemsize
        row_us = self.weights * _THREADS / costs.grid_weight_rate + polled_bytes / costs.grid_poll_rate
        step_us = costs.grid_phase_us * len(slots) + size.batch * row_us
        return size.directions * (costs.grid_start_us + size.steps * step_us)

    def add_steps(self, builder: PlanBuilder, layer: Layer) -> None:
        """The directions take turns, since each needs the whole GPU."""
        size = layer.op.sizes
        dims = size.steps * len(layer.matrices) + 1, size.batch * _max_slots(layer.op) * self.units
        mailbox = builder.temporary("mailbox", dims, layer.operand)
        constants = {"kThreads": _THREADS, "kBlockUnits": self.block_units, "kUnits": self.units}
        constants["kMaxInFlight"] = min(8, (_MAX_WEIGHTS_AND_POLLED - self.weights) // 4)
        for direction in range(size.directions):
            builder.zero(mailbox)
            launch = layer.launch(
                "rnn/cooperative.cu",
                "rnn_cooperative",
                ceil_div(self.units, self.block_units),
                _THREADS,
                {**layer.matrix_pieces(), "mailbox": mailbox.place, "direction": numpy.int32(direction)},
                constants,
                shared_bytes=size.batch * self.row_bytes,
                cooperative=True,
            )
            builder.steps.append(launch)


def in_grid(op: prims.Rnn, operand: prims.DType, target: prims.Target) -> TimeLoop:
    """The time loop, if it beats the stepwise one."""
    config, costs = GridConfig.of(op, target), MODEL.on(target).constants()
    is_worthwhile = config.estimate_us(op, operand, costs) < stepwise_us(op, operand, costs)
    reason = "{} steps of {} sequences do not pay for loading the weights into the registers"
    prims.require(is_worthwhile, reason, op.sizes.steps, op.sizes.batch)
    return config.add_steps


def _max_slots(op: prims.Rnn) -> int:
    return max(slots for slots, _ in phases(op))
