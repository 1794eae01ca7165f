"""The functions behind PyTorch's LSTM, GRU and RNN modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prims import ops
from prims.errors import InvalidArguments
from prims.torch._operator import operator
from prims.torch._routine import Routine
from prims.torch._tensors import attributes, autocast, check_floats, materialized, sum_dtype

_INPUTS = ("src_layer", "weights_layer", "weights_iter", "bias", "src_iter", "src_iter_c", "weights_projection")
_RESULTS = ("dst_layer", "dst_iter", "dst_iter_c", "workspace")
_CELLS = {  # our keywords, and how many vectors of a step are saved beside its result
    "lstm": ({"cell": "vanilla_lstm"}, 5),
    "gru": ({"cell": "lbr_gru"}, 4),
    "rnn_tanh": ({"cell": "vanilla_rnn", "activation": "tanh"}, 0),
    "rnn_relu": ({"cell": "vanilla_rnn", "activation": "relu"}, 0),
}


def lstm(input: Tensor, states: Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    return _network("lstm", input, states, *settings)


def gru(input: Tensor, state: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    return _network("gru", input, [state], *settings)


def rnn_tanh(input: Tensor, state: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    return _network("rnn_tanh", input, [state], *settings)


def rnn_relu(input: Tensor, state: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    return _network("rnn_relu", input, [state], *settings)


def _network(cell: str, x: Tensor, states: Sequence[Tensor], parameters: Sequence[Tensor], *settings: Any) -> tuple:
    """A layer at a time, so that one direction's weights are views of the parameters, and dropout fits between."""
    if x.ndim != 3:
        raise InvalidArguments("the sequences are packed")
    has_biases, layers, dropout, is_training, is_bidirectional, is_batch_first = settings
    x, *others = autocast(x, *states, *parameters)
    check_floats(1, input=x, **{f"tensor {position}": each for position, each in enumerate(others, 1)})
    directions, count = 1 + is_bidirectional, len(parameters) // layers
    states, parameters = (
        [each.unflatten(0, (layers, 1, directions)) for each in others[: len(states)]],
        others[len(states) :],
    )
    x, finals = x.transpose(0, 1) if is_batch_first else x, []
    for layer in range(layers):
        own, step = parameters[layer * count : (layer + 1) * count], count // directions
        stacked = [
            torch.stack(own[role::step])[None] if is_bidirectional else own[role][None, None] for role in range(step)
        ]
        initial = [each[layer] for each in states] + [None]
        x = torch.dropout(x, dropout, is_training) if layer else x
        *weights, projection = _weights(cell, stacked, has_biases, states[-1].shape[-1])
        x, *final = _forward(x, *weights, *initial[:2], projection, cell)[: 1 + len(states)]
        finals.append(final)
    return x.transpose(0, 1) if is_batch_first else x, *[
        torch.cat(each).flatten(0, 1) for each in zip(*finals, strict=True)
    ]


def _weights(cell: str, parameters: Sequence[Tensor], has_biases: bool, hidden: int) -> list[Tensor | None]:
    """weights_layer, weights_iter, the bias and the projection, from parameters of [1, directions, ...]."""
    gated = [each.unflatten(2, (-1, hidden)) for each in parameters[: 2 + 2 * has_biases]]
    if cell == "gru":  # PyTorch has the reset gate first
        gated = [torch.cat([each[:, :, 1:2], each[:, :, :1], each[:, :, 2:]], 2) for each in gated]
    bias = None
    if has_biases:
        first, second = (each.to(sum_dtype(each)) for each in gated[2:])
        is_split = cell == "gru"  # its last recurrent bias is inside the reset
        bias = (
            torch.cat([(first + second)[:, :, :2], first[:, :, 2:], second[:, :, 2:]], 2)
            if is_split
            else first + second
        )
    projection = parameters[-1].mT if len(parameters) > len(gated) else None
    return [*[each.permute(0, 1, 4, 2, 3) for each in gated[:2]], bias, projection]


def _new_states(
    src_layer: Tensor,
    weights_layer: Tensor,
    weights_iter: Tensor,
    bias: Tensor | None,
    src_iter: Tensor,
    src_iter_c: Tensor | None,
    weights_projection: Tensor | None,
    cell: str,
) -> tuple[Tensor, Tensor, Tensor]:
    _, directions, _, width = src_iter.shape
    dst = src_layer.new_empty((*src_layer.shape[:2], directions * width))
    return dst, dst.new_empty(src_iter.shape), dst.new_empty(0 if src_iter_c is None else src_iter_c.shape)


def _new_results(
    src_layer: Tensor,
    weights_layer: Tensor,
    weights_iter: Tensor,
    bias: Tensor | None,
    src_iter: Tensor,
    src_iter_c: Tensor | None,
    weights_projection: Tensor | None,
    cell: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """dst_iter_c is empty but for an LSTM."""
    states = _new_states(src_layer, weights_layer, weights_iter, bias, src_iter, src_iter_c, weights_projection, cell)
    width = _CELLS[cell][1] * weights_layer.shape[4] + src_iter.shape[3]
    return *states, src_layer.new_empty((*src_iter.shape[:2], *src_layer.shape[:2], width), dtype=sum_dtype(src_layer))


def _new_gradients(
    diff_dst_layer: Tensor,
    diff_dst_iter: Tensor | None,
    diff_dst_iter_c: Tensor | None,
    workspace: Tensor,
    src_layer: Tensor,
    weights_layer: Tensor,
    weights_iter: Tensor,
    bias: Tensor | None,
    src_iter: Tensor,
    src_iter_c: Tensor | None,
    weights_projection: Tensor | None,
    cell: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """That of an absent input is empty."""
    inputs = src_layer, weights_layer, weights_iter, bias, src_iter, src_iter_c, weights_projection
    gradients: Any = [src_layer.new_empty(0) if each is None else torch.empty_like(each) for each in inputs]
    return tuple(gradients)


def _keywords(*args: Any) -> dict[str, Any]:
    *inputs, cell = args
    direction = "bidirectional_concat" if inputs[1].shape[1] == 2 else "left2right"
    return {**dict(zip(_INPUTS, inputs, strict=True)), **_CELLS[cell][0], "direction": direction}


def _run(results: Sequence[Tensor], *args: Any, **options: Any) -> None:
    out = {
        name: each for name, each in zip(_RESULTS, results, strict=False) if name != "dst_iter_c" or args[-1] == "lstm"
    }
    ops.rnn(**_keywords(*args), final_state=True, training="workspace" in out, out=out, **options)


_forward = operator("rnn", _new_results, _RESULTS)(_run)


@operator("rnn_backward", _new_gradients, [f"diff_{name}" for name in _INPUTS])
def _backward(gradients: Sequence[Tensor], diff_dst: Tensor, *args: Any, **options: Any) -> None:
    diff_iter, diff_iter_c, workspace, *inputs = args
    out = {
        f"diff_{name}": each for name, each, given in zip(_INPUTS, gradients, inputs, strict=False) if given is not None
    }
    finals = {"diff_dst_iter": diff_iter, "diff_dst_iter_c": diff_iter_c}
    ops.rnn_backward(materialized(diff_dst), workspace, **_keywords(*inputs), **finals, out=out, **options)


def _save(ctx: Any, inputs: tuple, output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(output[3], *inputs[:-1])
    ctx.mark_non_differentiable(output[3])
    ctx.set_materialize_grads(False)
    ctx.cell, ctx.shape = inputs[-1], output[0].shape


def _differentiate(
    ctx: Any, diff_dst: Tensor | None, diff_iter: Tensor | None, diff_iter_c: Tensor | None, _: None
) -> list:
    workspace, *inputs = ctx.saved_tensors
    diff_dst = inputs[0].new_zeros(ctx.shape) if diff_dst is None else diff_dst
    diff_iter_c = diff_iter_c if ctx.cell == "lstm" else None  # a compiler gives the empty result a gradient too
    gradients = _backward(diff_dst, diff_iter, diff_iter_c, workspace, *inputs, ctx.cell)
    return [None if given is None else each for each, given in zip(gradients, inputs, strict=True)]


_forward.set_gradient(_save, _differentiate)
_forward.set_inference(Routine(_new_states, _run, _RESULTS[:3], attributes))
