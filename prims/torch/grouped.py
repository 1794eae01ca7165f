"""`grouped_mm` and `moe`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from prims import ops
from prims.errors import InvalidArguments
from prims.kinds.algorithms import choice, eltwise_name
from prims.torch._operator import operator
from prims.torch._tensors import autocast, check_floats, check_tensor, materialized, product_attributes, sum_dtype

_ACTIVATIONS = {"swish": "none", "gelu_erf": "none", "gelu_tanh": "tanh"}  # and how PyTorch's gelu approximates


def grouped_mm(mat_a: Tensor, mat_b: Tensor, *, offs: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.grouped_mm`, where `offs` has the end of each of the G groups, and the bias is [G, N].

    [total, K] @ [G, K, N] gives [total, N], [M, total] @ [total, N] gives [G, M, N], and [G, M, K] @ [K, total] gives
    [M, total], with no bias.
    """
    mat_a, mat_b, bias = autocast(mat_a, mat_b, bias)
    check_floats(2, mat_a=mat_a, mat_b=mat_b, bias=bias)
    _check_indices("offs", offs, mat_a)
    if (mat_a.ndim, mat_b.ndim) == (3, 2) and bias is None:
        return _grouped(mat_b.mT, mat_a.mT, offs, None).mT
    if mat_a.ndim != 2 or mat_b.ndim not in (2, 3) or mat_a.shape[1] != mat_b.shape[-2] or offs.ndim != 1:
        raise InvalidArguments(
            f"mat_a has shape {tuple(mat_a.shape)}, mat_b {tuple(mat_b.shape)} and offs {tuple(offs.shape)}, but they "
            "must be [G] beside [total, K] and [G, K, N], [M, total] and [total, N], or with no bias [G, M, K] and "
            "[K, total]"
        )
    if bias is not None and bias.shape != (offs.shape[0], mat_b.shape[-1]):
        raise InvalidArguments(f"bias has shape {tuple(bias.shape)}, but must be {(offs.shape[0], mat_b.shape[-1])}")
    return _grouped(mat_a, mat_b, offs, bias)


def moe(
    input: Tensor,
    weights_gate: Tensor,
    weights_up: Tensor,
    weights_down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str = "swish",
) -> Tensor:
    """`prims.ops.moe`, with gradients for the input, the three weights and `expert_weights`.

    The forward pass saves only its arguments, and the backward pass computes the gate and up projections again.
    """
    input, *weights = autocast(input, weights_gate, weights_up, weights_down)
    check_floats(4, input=input, **dict(zip(("weights_gate", "weights_up", "weights_down"), weights, strict=True)))
    check_floats(1, expert_weights=expert_weights)
    _check_indices("expert_ids", expert_ids, input)
    return _moe(
        input, *weights, expert_ids, expert_weights, choice("activation", eltwise_name(activation), _ACTIVATIONS)
    )


def _check_indices(name: str, indices: Tensor, beside: Tensor) -> None:
    check_tensor(name, indices)
    if indices.dtype not in (torch.int32, torch.int64) or indices.device != beside.device:
        raise InvalidArguments(
            f"{name} is {indices.dtype} on {indices.device}, but must be int32 or int64 on {beside.device}"
        )


def _new_product(src: Tensor, weights: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
    return src.new_empty((*offsets.shape[: 3 - weights.ndim], src.shape[0], weights.shape[-1]))


@operator("grouped_mm", _new_product, ["dst"], product_attributes)
def _grouped(dst: Tensor, src: Tensor, weights: Tensor, offsets: Tensor, bias: Tensor | None, **options: Any) -> None:
    ops.grouped_matmul(src, weights, offsets, bias, out=dst, **options)


def _weights_gradient(src: Tensor, diff_dst: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    """In the weights' own order, which spares autograd a transposing copy."""
    if weights.stride(1) < weights.stride(2):
        return _grouped(diff_dst.mT, src, offsets, None).mT
    return _grouped(src.mT, diff_dst, offsets, None)


def _grouped_backward(ctx: Any, diff_dst: Tensor) -> tuple:
    """Each gradient is a grouped matmul again, so there are derivatives of every order."""
    (src, weights, offsets), (for_src, for_weights, _, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
    diff_dst = materialized(diff_dst)
    if weights.ndim == 2:
        diff_src = _grouped(weights, diff_dst.mT, offsets, None).mT if for_src else None
        diff_weights = _grouped(src.mT, diff_dst, offsets, None) if for_weights else None
        return diff_src, diff_weights, None, diff_dst.sum(1) if for_bias else None
    diff_src = _grouped(diff_dst, weights.mT, offsets, None) if for_src else None
    diff_weights = _weights_gradient(src, diff_dst, offsets, weights) if for_weights else None
    # Eight columns of ones are the fewest that make a row of 16 bytes.
    diff_bias = _grouped(src.new_ones(src.shape[0], 8).mT, diff_dst, offsets, None)[:, 0] if for_bias else None
    return diff_src, diff_weights, None, diff_bias


_grouped.set_gradient(lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:3]), _grouped_backward)


def _new_mixture(
    src: Tensor,
    weights_gate: Tensor,
    weights_up: Tensor,
    weights_down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: str,
) -> Tensor:
    return src.new_empty(src.shape)


@operator("moe", _new_mixture, ["dst"], product_attributes)
def _moe(dst: Tensor, *args: Any, **options: Any) -> None:
    ops.moe(*args[:-1], activation=args[-1], out=dst, **options)


def _save_mixture(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-1])
    ctx.activation = inputs[-1]


def _moe_backward(ctx: Any, diff_dst: Tensor) -> tuple:
    """On the tokens' choices sorted by expert. A share's gradient comes from the gated product, not the down one."""
    (src, gate_weights, up_weights, down_weights, ids, shares), wanted = ctx.saved_tensors, ctx.needs_input_grad
    tokens, channels, top_k, wide = math.prod(src.shape[:-1]), src.shape[-1], ids.shape[-1], sum_dtype(src)
    sorted_ids, slots = ids.flatten().sort(stable=True)
    experts = torch.arange(gate_weights.shape[0], device=ids.device, dtype=ids.dtype)
    ends = torch.searchsorted(sorted_ids, experts, right=True)
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(slots.shape[0], device=ids.device))
    x, dy = (each.reshape(tokens, channels)[slots // max(top_k, 1)] for each in (src, diff_dst))
    share = shares.flatten()[slots, None].to(src.dtype)

    gate, up = _grouped(x, gate_weights, ends, None), _grouped(x, up_weights, ends, None)
    how = _ACTIVATIONS[ctx.activation]
    activated = functional.silu(gate) if ctx.activation == "swish" else functional.gelu(gate, approximate=how)
    gated, diff_gated = activated * up, _grouped(dy, down_weights.mT, ends, None)
    diff_shares = (
        (diff_gated * gated).sum(1, dtype=wide)[rows].view(shares.shape).to(shares.dtype) if wanted[5] else None
    )
    diff_gated = diff_gated * share
    diff_up, diff_activated = diff_gated * activated, diff_gated * up
    if ctx.activation == "swish":
        diff_gate = torch.ops.aten.silu_backward(diff_activated, gate)
    else:
        diff_gate = torch.ops.aten.gelu_backward(diff_activated, gate, approximate=how)

    diff_src = None
    if wanted[0]:
        terms = _grouped(diff_gate, gate_weights.mT, ends, None) + _grouped(diff_up, up_weights.mT, ends, None)
        diff_src = terms[rows].view(tokens, top_k, channels).sum(1).view(src.shape)
    return (
        diff_src,
        _weights_gradient(x, diff_gate, ends, gate_weights) if wanted[1] else None,
        _weights_gradient(x, diff_up, ends, up_weights) if wanted[2] else None,
        _weights_gradient(gated * share, dy, ends, down_weights) if wanted[3] else None,
        None,
        diff_shares,
    )


_moe.set_gradient(_save_mixture, torch.autograd.function.once_differentiable(_moe_backward))
