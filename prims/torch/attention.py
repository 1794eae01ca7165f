"""`scaled_dot_product_attention`, and `sdpa` for the sequences and options that PyTorch's function lacks."""

import functools
import math
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from prims import ops
from prims.errors import InvalidArguments
from prims.kinds.attr import Attr
from prims.torch._operator import operator
from prims.torch._routine import Routine
from prims.torch._tensors import attributes, autocast, check_floats, check_tensor, materialized, sum_dtype

_GRADIENTS = ("diff_queries", "diff_keys", "diff_values", "diff_mask")
_OPTIONAL = ("sinks", "alibi_slopes", "cu_seqlens_q", "cu_seqlens_k", "seqlens_k", "page_table")
_CONSTANTS = ("scale", "causal", "max_seqlen_q", "max_seqlen_k", "window_size", "softcap")
_SEQUENCES_GRADIENTS = (*_GRADIENTS[:3], "diff_sinks")
_SEED_LIMIT = 2**31 - 1
_Window = typing.Optional[typing.Sequence[int]]  # noqa: UP045 (the one spelling that PyTorch 2.6 has a schema for)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`. Dropout is seeded from the device's generator."""
    query, key, value, attn_mask = autocast(query, key, value, attn_mask)
    check_floats(3, query=query, key=key, value=value)
    _check_dropout(dropout_p)
    batch, heads, kv_heads = _leading_dims(query, key, value, enable_gqa)
    rank = max(query.ndim, key.ndim, value.ndim)
    if attn_mask is not None:
        _check_mask(attn_mask, query, (*batch, heads, query.shape[-2], key.shape[-2])[-rank:])
        if len(batch) > 1 and attn_mask.ndim > 3:
            attn_mask = _in_four_dims(attn_mask, batch, attn_mask.shape[-3])
    seed = _draw_seed(query, key, value, attn_mask) if dropout_p else None
    factors = [_in_four_dims(x, batch, count) for x, count in ((query, heads), (key, kv_heads), (value, kv_heads))]
    dst = _forward(*factors, attn_mask, seed, dropout_p, bool(is_causal), scale)[0]
    return dst if rank == 4 else dst.reshape((*batch, *dst.shape[1:])[-rank:])


def sdpa(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    scale: float | None = None,
    causal: str | None = None,
    dropout_p: float = 0.0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
) -> Tensor:
    """`prims.ops.sdpa`, with gradients for the queries, keys, values and sinks. A paged cache has none."""
    queries, keys, values = autocast(queries, keys, values)
    check_floats(3, queries=queries, keys=keys, values=values)
    _check_dropout(dropout_p)
    optional = sinks, alibi_slopes, cu_seqlens_q, cu_seqlens_k, seqlens_k, page_table
    for name, tensor in zip(_OPTIONAL, optional, strict=True):
        if tensor is not None:
            check_tensor(name, tensor)
    if torch.is_grad_enabled() and alibi_slopes is not None and alibi_slopes.requires_grad:
        raise InvalidArguments("alibi_slopes requires a gradient, but has none here: detach it")
    if queries.ndim != (4 if cu_seqlens_q is None else 3) or values.ndim < 3:
        shapes = queries.shape, keys.shape, values.shape
        raise _mismatch(shapes, "they must be [B, H, S, E], or with their cu_seqlens [total, H, E]")
    seed = _draw_seed(queries, keys, values, sinks) if dropout_p else None
    window = tuple(window_size) if isinstance(window_size, list) else window_size
    constants = dropout_p, scale, causal, max_seqlen_q, max_seqlen_k, window, softcap
    return _sequences(queries, keys, values, *optional, seed, *constants)[0]


def _check_dropout(dropout_p: float) -> None:
    if not 0 <= dropout_p <= 1:
        raise InvalidArguments(f"dropout_p must be between 0 and 1, but is {dropout_p}")


def _draw_seed(query: Tensor, *others: Tensor | None) -> Tensor:
    """On the device, so that each replay of a CUDA graph gets a new one."""
    is_compiled = torch.compiler.is_dynamo_compiling() and not getattr(torch.compiler, "_is_exporting_flag", False)
    if not (
        is_compiled and torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (query, *others))
    ):
        return torch.randint(_SEED_LIMIT, (2,), dtype=torch.int32, device=query.device)
    # To save memory, torch.compile may repeat any node in the backward pass, and only inside a checkpoint does it
    # restore the generator first. Inductor would replace `randint` with a node that has left the checkpoint.
    blank = torch.empty(2, dtype=torch.int32, device=query.device)
    return checkpoint(lambda: torch.ops.aten.random.to(blank, _SEED_LIMIT), use_reentrant=False)


def _leading_dims(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Sequence[int], int, int]:
    """The batch dims after broadcasting, the query heads, and the key/value heads."""
    shapes = query.shape, key.shape, value.shape
    if (
        min(query.ndim, key.ndim, value.ndim) < 2
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        raise _mismatch(shapes, "they must be [..., L, E], [..., S, E] and [..., S, Ev]")
    batch = query.shape[:-3]
    if key.shape[:-3] != batch or value.shape[:-3] != batch:
        try:
            batch = torch.broadcast_shapes(*[shape[:-3] for shape in shapes])
        except RuntimeError:
            raise _mismatch(shapes, "their batch dims do not broadcast") from None

    heads, key_heads, value_heads = [shape[-3] if len(shape) > 2 else 1 for shape in shapes]
    kv_heads = value_heads if key_heads == 1 else key_heads
    heads = kv_heads if heads == 1 else heads
    for count in (key_heads, value_heads):
        if count != heads and count != 1 and not (enable_gqa and count and heads % count == 0):
            raise _mismatch(shapes, "their heads must broadcast, or with enable_gqa=True divide the query's")
    return batch, heads, kv_heads if value_heads == 1 or value_heads == kv_heads else heads


def _mismatch(shapes: Sequence[Sequence[int]], why: str) -> InvalidArguments:
    query, key, value = map(tuple, shapes)
    return InvalidArguments(f"query has shape {query}, key {key} and value {value}, but {why}")


def _check_mask(mask: Tensor, query: Tensor, scores: tuple[int, ...]) -> None:
    check_tensor("attn_mask", mask)
    if mask.dtype not in (torch.bool, torch.float32, query.dtype) or mask.device != query.device:
        raise InvalidArguments(
            f"attn_mask is {mask.dtype} on {mask.device}, but must be bool, float32 or {query.dtype} on {query.device}"
        )
    if mask.ndim > len(scores) or any(n != 1 and n != scores[axis - mask.ndim] for axis, n in enumerate(mask.shape)):
        raise InvalidArguments(f"attn_mask has shape {tuple(mask.shape)}, which does not broadcast to {scores}")


def _in_four_dims(tensor: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    """[batch, heads, rows, columns], as a view wherever strides can express that."""
    if tensor.ndim == 4 and tensor.shape[:-2] == (*batch, heads):
        return tensor
    if tensor.ndim > 2 and 1 < tensor.shape[-3] < heads:  # keys and values that are grouped differently
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    dims = (heads, *tensor.shape[-2:])
    return tensor.expand(*batch, *dims).reshape(math.prod(batch), *dims)


def _new_heads(model: Tensor, size: int) -> Tensor:
    """Heads that were split from [batch, length, features] stay interleaved, so that merging them needs no copy."""
    batch, heads, length, _ = model.shape
    if heads > 1 and length > 1 and 0 < model.stride(1) < model.stride(2):
        return model.new_empty_strided((batch, heads, length, size), (length * heads * size, size, heads * size, 1))
    return model.new_empty((batch, heads, length, size))


def _new_dst(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, seed: Tensor | None, *constants: Any
) -> Tensor:
    return _new_heads(queries, values.shape[3])


def _new_results(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """dst and the workspace."""
    return _new_heads(queries, values.shape[3]), queries.new_empty(queries.shape[:3], dtype=sum_dtype(queries))


def _new_gradients(
    diff_dst: Tensor,
    dst: Tensor,
    workspace: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    for_mask: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Those of the queries, the keys, the values and the mask. The last is empty unless `for_mask`."""
    diff_queries, diff_keys, diff_values = [_new_heads(factor, factor.shape[3]) for factor in (queries, keys, values)]
    diff_mask = mask.new_empty(mask.shape) if for_mask and mask is not None else queries.new_empty(0)
    return diff_queries, diff_keys, diff_values, diff_mask


@functools.cache
def _with_dropout(attr: Attr) -> Attr:
    return attr.replace(dropout=True)


def _dropout(seed: Tensor | None, dropout_p: float, **options: Any) -> dict[str, Any]:
    """`options`, with what dropout adds to them."""
    if seed is None:
        return options
    operands = {"dropout_probability": dropout_p, "dropout_seed": seed[0], "dropout_offset": seed[1]}
    return options | operands | {"attr": _with_dropout(options["attr"])}


def _keywords(
    seed: Tensor | None, dropout_p: float, is_causal: bool, scale: float | None, **options: Any
) -> dict[str, Any]:
    return {"scale": scale, "causal": "top_left" if is_causal else None, **_dropout(seed, dropout_p, **options)}


def _attend(out: Any, *args: Any, **options: Any) -> None:
    ops.sdpa(*args[:4], out=out, **_keywords(*args[4:], **options))


@operator("sdpa", _new_results, ["dst", "workspace"])
def _forward(out: tuple[Tensor, Tensor], *args: Any, **options: Any) -> None:
    _attend({"dst": out[0], "workspace": out[1]}, *args, training=True, **options)


@operator("sdpa_backward", _new_gradients, _GRADIENTS)
def _backward(
    gradients: Sequence[Tensor], diff_dst: Tensor, dst: Tensor, workspace: Tensor, *args: Any, **options: Any
) -> None:
    *inputs, for_mask = args
    diff_dst, out = materialized(diff_dst), dict(zip(_GRADIENTS[:3], gradients[:3], strict=True))
    ops.sdpa_backward(diff_dst, *inputs[:4], dst=dst, workspace=workspace, out=out, **_keywords(*inputs[4:], **options))
    if for_mask:
        scores = _score_gradient(diff_dst, workspace.dtype, *inputs, **options)
        gradients[3].copy_(scores.sum_to_size(gradients[3].shape))


def _score_gradient(diff_dst: Tensor, dtype: torch.dtype, *inputs: Any, **options: Any) -> Tensor:
    """The whole matrix, which the attention kernels never store, and which a learned mask needs."""
    queries, keys, values, mask, seed, dropout_p, is_causal, scale = inputs
    group = queries.shape[1] // max(keys.shape[1], 1)
    keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
    scores = ops.matmul(queries, keys.mT, dtype=dtype, **options)
    scores.mul_(1 / math.sqrt(queries.shape[3] or 1) if scale is None else scale).add_(mask)
    if is_causal:
        scores.masked_fill_(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu_(1), -math.inf)
    probabilities = scores.softmax(3).masked_fill_(scores.isneginf().all(3, keepdim=True), 0)
    del scores
    # A matmul numbers its results as attention does its probabilities, so dropout hits the same ones.
    gradient = ops.matmul(diff_dst, values.mT, dtype=dtype, **_dropout(seed, dropout_p, **options))
    gradient.mul_(probabilities)
    return gradient.addcmul_(probabilities, gradient.sum(3, keepdim=True), value=-1)


def _saver(tensor_count: int) -> Callable[..., None]:
    def save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:tensor_count])
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.constants = inputs[tensor_count:]

    return save


def _differentiate(ctx: Any, diff_dst: Tensor | None, _: None) -> tuple:
    if diff_dst is None:
        return ()
    for_mask = ctx.needs_input_grad[3]
    return _backward(diff_dst, *ctx.saved_tensors, *ctx.constants, for_mask)[: 3 + for_mask]


_forward.set_gradient(_saver(5), _differentiate)
_forward.set_inference(Routine(_new_dst, _attend, ["dst"], attributes))


def _new_like(model: Tensor, size: int) -> Tensor:
    return _new_heads(model, size) if model.ndim == 4 else model.new_empty((*model.shape[:2], size))


def _new_sequences_dst(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqlens_k: Tensor | None,
    page_table: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    scale: float | None,
    causal: str | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    window_size: _Window,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """dst and the workspace."""
    rows = queries.shape[:3] if cu_seqlens_q is None else (queries.shape[1], queries.shape[0])
    return _new_like(queries, values.shape[-1]), queries.new_empty(rows, dtype=sum_dtype(queries))


def _new_sequences_gradients(
    diff_dst: Tensor,
    dst: Tensor,
    workspace: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqlens_k: Tensor | None,
    page_table: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    scale: float | None,
    causal: str | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    window_size: _Window,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Those of the queries, the keys, the values and the sinks. The last is empty without any."""
    diff_queries, diff_keys, diff_values = [_new_like(factor, factor.shape[-1]) for factor in (queries, keys, values)]
    return diff_queries, diff_keys, diff_values, queries.new_empty(0) if sinks is None else sinks.new_empty(sinks.shape)


def _sequences_keywords(*args: Any, **options: Any) -> dict[str, Any]:
    """Of the arguments after the values."""
    tensors, (seed, dropout_p, *constants) = args[: len(_OPTIONAL)], args[len(_OPTIONAL) :]
    return dict(zip((*_OPTIONAL, *_CONSTANTS), (*tensors, *constants), strict=True)) | _dropout(
        seed, dropout_p, **options
    )


@operator("sdpa_sequences", _new_sequences_dst, ["dst", "workspace"])
def _sequences(out: tuple[Tensor, Tensor], *args: Any, **options: Any) -> None:
    results = {"dst": out[0], "workspace": out[1]}
    ops.sdpa(*args[:3], training=True, out=results, **_sequences_keywords(*args[3:], **options))


@operator("sdpa_sequences_backward", _new_sequences_gradients, _SEQUENCES_GRADIENTS)
def _sequences_backward(
    gradients: Sequence[Tensor], diff_dst: Tensor, dst: Tensor, workspace: Tensor, *args: Any, **options: Any
) -> None:
    keywords = _sequences_keywords(*args[3:], **options)
    out = dict(zip(_SEQUENCES_GRADIENTS[: 3 + (keywords["sinks"] is not None)], gradients, strict=False))
    ops.sdpa_backward(materialized(diff_dst), *args[:3], dst=dst, workspace=workspace, out=out, **keywords)


def _differentiate_sequences(ctx: Any, diff_dst: Tensor | None, _: None) -> tuple:
    if diff_dst is None:
        return ()
    return _sequences_backward(diff_dst, *ctx.saved_tensors, *ctx.constants)[: 3 + ctx.needs_input_grad[3]]


_sequences.set_gradient(_saver(4 + len(_OPTIONAL)), _differentiate_sequences)
