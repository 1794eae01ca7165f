"""Packed attention through PyTorch's `varlen_attn`, which is FlashAttention-2."""

import functools
import importlib.util
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from prims.harness.peers.torch.formula import Formula, Tensors
from prims.kinds.attr import Attr
from prims.kinds.sdpa import FACTORS, Sdpa


def formulas(op: Sdpa, attr: Attr) -> Iterator[Formula]:
    """A sink changes the other gradients only through the LSE and dst, so the backward kernel serves there too."""
    if not importlib.util.find_spec("torch.nn.attention.varlen"):  # from PyTorch 2.10
        return
    is_packed = op.cu_seqlens_q and op.cu_seqlens_k and not op.seqlens_k
    if is_packed and not op.softcap and op.sizes.head_size == op.sizes.value_size and not (op.sinks and op.is_forward):
        function = functools.partial(_forward if op.is_forward else _backward, op)
        yield Formula("varlen_attn", function, worth_compiling=False, prepare=_prepare)


def _prepare(t: Tensors) -> Tensors:
    return {**t, "offsets": (t["cu_seqlens_q"].int(), t["cu_seqlens_k"].int()), "rng": t["cu_seqlens_q"].new_zeros(2)}


def _window(op: Sdpa) -> tuple[int, ...]:
    return tuple(-1 if side is None else side for side in op.reach)


def _forward(op: Sdpa, t: Tensors) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"scale": op.scale, "window_size": _window(op)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = True
    return varlen_attn(*[t[name] for name in FACTORS], *t["offsets"], *op.score_dims[2:], **options)


def _backward(op: Sdpa, t: Tensors) -> Any:
    """The kernel behind its gradient, called directly so that it takes our dst and workspace."""
    tensors = [t[name] for name in ("diff_dst", *FACTORS, "dst", "workspace")]
    (left, right), no_dropout = _window(op), (0.0, op.causal is not None, t["rng"], t["rng"])
    options = {"scale": op.scale, "window_size_left": left, "window_size_right": right}
    return torch.ops.aten._flash_attention_backward(
        *tensors, *t["offsets"], *op.score_dims[2:], *no_dropout, **options
    )[0]
