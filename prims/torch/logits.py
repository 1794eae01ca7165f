"""`cross_entropy`, `top_k` and `sample`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prims import ops
from prims.errors import InvalidArguments, Unimplemented
from prims.kinds.logits.sample import INTEGERS, SETTINGS
from prims.torch._operator import operator
from prims.torch._tensors import autocast_dtype, check_floats, check_tensor, is_integer, sum_dtype
from prims.torch.indexing import dim_index

Triple = tuple[Tensor, Tensor, Tensor]

_RESULTS = ("dst", "row_max", "row_sum")


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, for class indices. It saves no copy of the logits, of any type."""
    check_floats(1, input=input)
    check_tensor("target", target)
    if reduction not in ("none", "sum", "mean"):
        raise InvalidArguments(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    if target.is_floating_point() or (weight is not None and label_smoothing):
        raise Unimplemented("for probabilities as target, or weight with label_smoothing, use PyTorch's own function")
    logits = input.movedim(1, -1) if input.ndim > 2 else input
    if not input.ndim or target.shape != logits.shape[:-1]:
        raise InvalidArguments(f"target has shape {tuple(target.shape)}, but input has {tuple(input.shape)}")
    losses = _cross_entropy(logits, target, ignore_index, float(label_smoothing))[0]

    counts = target != ignore_index if weight is not None or reduction == "mean" else None
    if weight is not None and counts is not None:
        check_floats(1, weight=weight)
        if weight.shape != logits.shape[-1:]:
            raise InvalidArguments(f"weight has shape {tuple(weight.shape)}, but there are {logits.shape[-1]} classes")
        counts = weight.to(losses.dtype)[target * counts] * counts
        losses = losses * counts
    if reduction != "none":
        losses = losses.sum() / counts.sum() if reduction == "mean" and counts is not None else losses.sum()
    return losses if autocast_dtype(input) is not None else losses.to(input.dtype)


def top_k(input: Tensor, k: int, dim: int = -1) -> tuple[Tensor, Tensor]:
    """`torch.topk`: the values in descending order, and their indices. Ties take the lowest index."""
    check_tensor("input", input)
    dim = dim_index(dim, input)
    if not is_integer(k) or not 0 <= k <= input.shape[dim]:
        raise InvalidArguments(f"k is {k!r}, but dim {dim} of input has {input.shape[dim]} elements")
    return _top_k(input, k, dim)


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
) -> Tensor:
    """`prims.ops.sample`. Without a `seed` it takes one from PyTorch's generator for the device, at each call."""
    check_floats(1, logits=logits)
    if seed is None:
        seed = torch.randint(2**62, (), device=logits.device)
    settings: list[Any] = [seed, offset, temperature, top_k, top_p, min_p]
    if not torch.compiler.is_compiling():
        return ops.sample(logits.detach(), **dict(zip(SETTINGS, settings, strict=True)))
    for index, (name, value) in enumerate(zip(SETTINGS, settings, strict=True)):
        if value is not None and not isinstance(value, Tensor):
            settings[index] = logits.new_full((), value, dtype=torch.int64 if name in INTEGERS else torch.float32)
    return _sample(logits.detach(), *settings)


def _new_losses(logits: Tensor, labels: Tensor, ignore_index: int, label_smoothing: float) -> Triple:
    losses = logits.new_empty(labels.shape, dtype=sum_dtype(logits))
    return losses, torch.empty_like(losses), torch.empty_like(losses)


@operator("cross_entropy", _new_losses, _RESULTS)
def _cross_entropy(out: Triple, logits: Tensor, labels: Tensor, ignored: int, smoothing: float, **options: Any) -> None:
    options |= {"ignore_index": ignored, "label_smoothing": smoothing, "out": dict(zip(_RESULTS, out, strict=True))}
    ops.cross_entropy(logits, labels, training=True, **options)


def _new_diff_logits(
    logits: Tensor,
    diff_dst: Tensor,
    labels: Tensor,
    row_max: Tensor,
    row_sum: Tensor,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    return torch.empty_like(logits)


@operator("cross_entropy_backward", _new_diff_logits, ["diff_logits"])
def _cross_entropy_backward(out: Tensor, logits: Tensor, diff_dst: Tensor, *args: Any, **options: Any) -> None:
    *tensors, ignored, smoothing = args
    options |= {"ignore_index": ignored, "label_smoothing": smoothing}
    ops.cross_entropy_backward(diff_dst, logits, *tensors, out=out, **options)


def _save_logits(ctx: Any, inputs: tuple, output: Triple) -> None:
    ctx.save_for_backward(*inputs[:2], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.constants = inputs[2:]


def _differentiate_losses(ctx: Any, diff_dst: Tensor | None, *_: None) -> Sequence[Tensor]:
    logits, *saved = ctx.saved_tensors
    return [] if diff_dst is None else [_cross_entropy_backward(logits, diff_dst, *saved, *ctx.constants)]


def _new_top(src: Tensor, k: int, dim: int) -> tuple[Tensor, Tensor]:
    shape = (*src.shape[:dim], k, *src.shape[dim + 1 :])
    return src.new_empty(shape), src.new_empty(shape, dtype=torch.int64)


@operator("top_k", _new_top, ["dst", "indices"])
def _top_k(out: tuple[Tensor, Tensor], src: Tensor, k: int, dim: int, **options: Any) -> None:
    ops.top_k(src, k, dim, out={"dst": out[0], "indices": out[1]}, **options)


def _new_rows(diff_dst: Tensor, indices: Tensor, length: int, dim: int) -> Tensor:
    return diff_dst.new_empty((*diff_dst.shape[:dim], length, *diff_dst.shape[dim + 1 :]))


@operator("top_k_backward", _new_rows, ["diff_src"])
def _top_k_backward(out: Tensor, diff_dst: Tensor, indices: Tensor, length: int, dim: int, **options: Any) -> None:
    ops.top_k_backward(diff_dst, indices, out.shape, dim, out=out, **options)


def _save_indices(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    src, _, dim = inputs
    ctx.save_for_backward(output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.constants = src.shape[dim], dim


def _differentiate_top(ctx: Any, diff_dst: Tensor | None, _: None) -> Sequence[Tensor]:
    return [] if diff_dst is None else [_top_k_backward(diff_dst, *ctx.saved_tensors, *ctx.constants)]


def _new_tokens(
    logits: Tensor,
    seed: Tensor,
    offset: Tensor,
    temperature: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
) -> Tensor:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int64)


@operator("sample", _new_tokens, ["dst"])
def _sample(out: Tensor, logits: Tensor, *settings: Tensor | None, **options: Any) -> None:
    ops.sample(logits, **dict(zip(SETTINGS, settings, strict=True)), out=out, **options)


_cross_entropy.set_gradient(_save_logits, _differentiate_losses)
_top_k.set_gradient(_save_indices, _differentiate_top)
