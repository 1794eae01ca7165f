"""The hard cases of recurrent networks."""

import math
from collections.abc import Iterator
from typing import Any

import numpy

from prims.kinds.rnn import CELLS, Rnn
from prims.memory import MemoryDesc as Desc
from prims.testing.generators import BEYOND_GRID, Problem


def network(cell: str, dtype: str, steps: int, batch: int, inputs: int, hidden: int, **fields: Any) -> Rnn:
    """One layer in one direction, with a bias, an initial hidden state and the final states."""
    gates, biases = CELLS[cell][1:3]
    return Rnn(
        Desc((steps, batch, inputs), dtype),
        Desc((1, 1, inputs, gates, hidden), dtype),
        Desc((1, 1, hidden, gates, hidden), dtype),
        Desc((1, 1, biases, hidden), dtype),
        cell=cell,
        src_iter=Desc((1, 1, batch, hidden), dtype),
        final_state=True,
        **fields,
    )


def gate_order(cell: str, dtype: str) -> Problem:
    """One step of a GRU, whose result changes if two gates swap or if the reset moves across the product."""
    bias = [[math.log(3)], [0], [0], [1]] if cell == "lbr_gru" else [[math.log(3)], [0], [1]]
    inputs = {"src_layer": 0, "weights_layer": 0, "weights_iter": [[0], [0], [1]], "bias": bias, "src_iter": 1}
    return Problem(network(cell, dtype, 1, 1, 1, 1), inputs=inputs)  # type: ignore[arg-type]


def rnn(dtype: str) -> Iterator[Problem]:
    yield from (gate_order(cell, dtype) for cell in ("lbr_gru", "vanilla_gru"))
    for prop in ("forward_training", "backward"):
        for steps, batch, inputs in ((0, 2, 3), (2, 0, 3), (2, 2, 0)):
            yield Problem(network("vanilla_lstm", dtype, steps, batch, inputs, 5, prop=prop))
    yield Problem(network("vanilla_rnn", dtype, 1, BEYOND_GRID, 1, 1))
    yield Problem(network("lbr_gru", dtype, 200, 1, 2, 3))

    # Saturated gates must not overflow, and a NaN must stay in its own sequence.
    src = numpy.array([[1e4], [-1e4], [numpy.nan], [numpy.inf], [1]])
    values = {"src_layer": src, "weights_layer": 1, "weights_iter": 0.25, "bias": 0, "src_iter": 0.5}
    yield Problem(network("vanilla_lstm", dtype, 2, 5, 1, 3), inputs=values)  # type: ignore[arg-type]
