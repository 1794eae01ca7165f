"""What `FlopCounterMode` counts for our operators: the same as for PyTorch's own."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import flop_counter

Shape = Sequence[int]


def _layer(outputs: Shape, inputs: Shape, weights: Shape, is_transposed: bool = False) -> int:
    """Each weight meets each position of the result, or in a transposed convolution of the input."""
    positions = inputs if is_transposed else outputs
    return 2 * math.prod(weights) * positions[0] * math.prod(positions[2:])


def _forward(src: Shape, weights: Shape, *constants: Any, out_shape: Shape) -> int:
    return _layer(out_shape, src, weights, _is_transposed(constants))


def _backward_data(diff_dst: Shape, weights: Shape, src: Shape, *constants: Any, out_shape: Shape) -> int:
    return _layer(diff_dst, src, weights, _is_transposed(constants))


def _backward_weights(src: Shape, diff_dst: Shape, weights: Shape, *constants: Any, out_shape: Any) -> int:
    return _layer(diff_dst, src, weights, _is_transposed(constants))


def _is_transposed(constants: Sequence[Any]) -> bool:
    return len(constants) > 2 and constants[-2]


def _attention(queries: Shape, keys: Shape, values: Shape, *_: Any, out_shape: Any) -> int:
    return 2 * math.prod(queries[:3]) * keys[2] * (keys[3] + values[3])


def _attention_backward(*shapes: Any, out_shape: Any) -> int:
    """Five products, since it computes the scores again."""
    queries, keys, values = shapes[3:6]
    return 2 * math.prod(queries[:3]) * keys[2] * (3 * keys[3] + 2 * values[3])


def _rnn(src: Shape, *tensors: Any, out_shape: Any) -> int:
    weights_layer, weights_iter, *_, projection, _ = tensors
    return 2 * src[0] * src[1] * sum(math.prod(each) for each in (weights_layer, weights_iter, projection) if each)


def _rnn_backward(*shapes: Any, out_shape: Any) -> int:
    return 2 * _rnn(*shapes[4:], out_shape=None)


def _grouped(src: Shape, weights: Shape, *_: Any, out_shape: Shape) -> int:
    return 2 * math.prod(src) * weights[-1]


def _moe(src: Shape, gate: Shape, up: Shape, down: Shape, expert_ids: Shape, *_: Any, out_shape: Shape) -> int:
    return 2 * 3 * math.prod(expert_ids) * math.prod(gate[1:])


def register() -> None:
    passes = {"": _forward, "_backward_data": _backward_data, "_backward_weights": _backward_weights}
    formulas: dict[str, Any] = {
        layer + name: each for layer in ("convolution", "linear") for name, each in passes.items()
    }
    formulas |= {"sdpa": _attention, "sdpa_backward": _attention_backward, "rnn": _rnn, "rnn_backward": _rnn_backward}
    formulas |= {"grouped_mm": _grouped, "moe": _moe}
    for name, formula in formulas.items():
        flop_counter.register_flop_formula(getattr(torch.ops.prims, name))(formula)
