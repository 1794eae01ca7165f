"""Attention through each of PyTorch's SDPA back ends."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from prims.dispatch.impl import require
from prims.harness.peers.torch.formula import EAGER, Formula, Tensors
from prims.kinds.sdpa import FACTORS, Sdpa
from prims.memory import dtypes


def formulas(op: Sdpa) -> Iterator[Formula]:
    """PyTorch's own choice, and then each GPU back end that suits the problem."""
    types = {desc.dtype for name, desc in op.tensors().items() if name not in ("mask", "workspace")}
    is_wide = all(dtype.is_float and dtype.bits >= 16 for dtype in types)
    require(len(types) == 1 and is_wide, "PyTorch has no sdpa in {}", " and ".join(sorted(map(str, types))))
    _, _, group, _, _, head_size, value_size = op.sizes
    is_fusable = head_size % 8 == value_size % 8 == 0
    require(op.is_forward or is_fusable, "PyTorch's backward kernels need head sizes that are multiples of 8")

    backends: dict[str, SDPBackend | None] = {EAGER: None}
    if torch.cuda.is_available() and is_fusable and dtypes.f64 not in types:
        if dtypes.f32 not in types and max(head_size, value_size) <= 256:
            backends["cuDNN"] = SDPBackend.CUDNN_ATTENTION
            if op.mask is None and head_size == value_size and not _needs_causal_mask(op):
                backends["FlashAttention"] = SDPBackend.FLASH_ATTENTION
        if group == 1:
            backends["memory-efficient attention"] = SDPBackend.EFFICIENT_ATTENTION
    for name, backend in backends.items():
        call = _Call(op, backend)
        function, prepare = (call.forward, call.with_mask) if op.is_forward else (_backward, call.with_graph)
        yield Formula(name, function, worth_compiling=False, prepare=prepare)


class _Call:
    def __init__(self, op: Sdpa, backend: SDPBackend | None) -> None:
        self._op, self._backend = op, backend

    def with_mask(self, t: Tensors) -> Tensors:
        """Folds in a diagonal that `is_causal` cannot express, and gives a float mask the queries' type."""
        op, mask = self._op, t.get("mask")
        queries, keys = op.score_dims[2:]
        if op.adds_mask:
            mask = t["mask"].to(t["queries"].dtype)
        if _needs_causal_mask(op) and mask is None and self._backend is None and op.diagonal > 0:
            return {**t, "mask": causal_lower_right(queries, keys)}
        if _needs_causal_mask(op):
            seen = torch.ones(queries, keys, dtype=torch.bool, device=t["queries"].device).tril(op.diagonal)
            mask = seen if mask is None else torch.where(seen, mask, -torch.inf) if op.adds_mask else mask & seen
        return t if mask is None else {**t, "mask": mask[(None,) * (4 - mask.ndim)]}

    def forward(self, t: Tensors) -> Any:
        op = self._op
        is_causal = op.diagonal == 0 and op.causal is not None and not _needs_causal_mask(op)
        with contextlib.nullcontext() if self._backend is None else sdpa_kernel(self._backend):
            return functional.scaled_dot_product_attention(
                t["queries"],
                t["keys"],
                t["values"],
                t.get("mask"),
                is_causal=is_causal,
                scale=op.scale,
                enable_gqa=op.sizes.group > 1,
            )

    def with_graph(self, t: Tensors) -> Tensors:
        """Runs the forward pass for its autograd node, and makes that hold the dst and workspace that we are given."""
        with torch.enable_grad():
            dst = self.forward(self.with_mask({**t, **{name: t[name].detach().requires_grad_() for name in FACTORS}}))
        node = dst.grad_fn
        lse = node._saved_logsumexp if hasattr(node, "_saved_logsumexp") else node._saved_log_sumexp
        lse.data.view(*dst.shape[:2], -1)[..., : dst.shape[2]].copy_(t["workspace"])
        dst.data.copy_(t["dst"])
        return {**t, "dst": dst}


def _backward(t: Tensors) -> Any:
    """All three gradients are computed. The node is called directly, since autograd would leave the current stream."""
    with torch.no_grad():
        return t["dst"].grad_fn(t["diff_dst"])[0]


def _needs_causal_mask(op: Sdpa) -> bool:
    """Whether the diagonal hides something, and `is_causal` cannot say so."""
    return op.diagonal < op.sizes.keys - 1 and (op.diagonal != 0 or op.mask is not None)
