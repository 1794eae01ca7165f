"""Dense and packed attention through FlexAttention, compiled on a GPU. A packed batch is one masked sequence."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from prims.harness.peers.torch.formula import Formula, Tensors
from prims.kinds.attr import Attr
from prims.kinds.sdpa import FACTORS, Sdpa
from prims.tuning import gpu_lock


def formulas(op: Sdpa, attr: Attr) -> Iterator[Formula]:
    is_packed = op.cu_seqlens_q and op.cu_seqlens_k and not op.seqlens_k
    if (is_packed or not op.is_ragged) and (op.is_forward or torch.cuda.is_available()):
        call = _Call(op)
        function, prepare = (call.forward, call.with_mask) if op.is_forward else (call.backward, call.with_graph)
        yield Formula("flex_attention", function, worth_compiling=False, prepare=prepare)


class _Call:
    def __init__(self, op: Sdpa) -> None:
        self._op = op
        self._attend: Callable[..., Any] = self._written_out
        if torch.cuda.is_available():
            torch.compiler.reset()
            self._attend = torch.compile(self._written_out, dynamic=False, fullgraph=True)

    def with_mask(self, t: Tensors) -> Tensors:
        """Adds the tensors as [batch, heads, rows, columns], each row's sequence, and the key where a query stands."""
        op, (left, right) = self._op, self._op.reach
        factors = [self._dense(t[name]) for name in FACTORS]
        queries, keys = (torch.arange(x.shape[2], device=x.device, dtype=torch.int32) for x in factors[:2])
        owners, key_owners, centres = 0 * queries, 0 * keys, queries + op.band(len(queries), len(keys)).centre
        if op.is_ragged:
            query_ends, key_ends = t["cu_seqlens_q"][1:].int(), t["cu_seqlens_k"][1:].int()
            owners = torch.searchsorted(query_ends, queries, right=True, out_int32=True)
            key_owners = torch.searchsorted(key_ends, keys, right=True, out_int32=True)
            centres = queries + (key_ends - query_ends)[owners.clamp(max=len(key_ends) - 1)]

        def is_seen(batch: Any, head: Any, query: Any, key: Any) -> Any:
            seen = owners[query] == key_owners[key] if op.is_ragged else key >= 0
            seen = seen if left is None else seen & (key >= centres[query] - left)
            return seen if right is None else seen & (key <= centres[query] + right)

        make = (
            torch.compile(create_block_mask) if queries.is_cuda else create_block_mask
        )  # eagerly it holds every score
        with gpu_lock.released():
            mask = make(is_seen, None, None, len(queries), len(keys), queries.device)
        slopes = t["alibi_slopes"].expand(op.score_dims[:2]) if op.alibi_slopes else None
        return {**t, "factors": factors, "rest": (mask, owners, centres, slopes)}

    def forward(self, t: Tensors) -> Any:
        dst = self._attend(*t["factors"], *t["rest"], t.get("sinks"))
        return dst[0].transpose(0, 1) if self._op.is_ragged else dst

    def with_graph(self, t: Tensors) -> Tensors:
        """Runs the forward pass for its autograd node, and makes that hold the dst and workspace that we are given.

        Those account for any sinks, whose own gradient is left out.
        """
        t = self.with_mask(t)
        with torch.enable_grad(), torch._functorch.config.patch(donated_buffer=False):
            dst = self._attend(*[x.detach().requires_grad_() for x in t["factors"]], *t["rest"], None)
        saved = dst.grad_fn.saved_tensors
        (lse,) = (x for x in saved if x.dtype == torch.float32 and x.shape == dst.shape[:3])
        lse.data.copy_(t["workspace"] / math.log(2))
        dst.data.copy_(self._dense(t["dst"]))
        return {**t, "dst": dst}

    def backward(self, t: Tensors) -> Any:
        """The node is called directly, since autograd would leave the current stream."""
        with torch.no_grad():
            gradients = t["dst"].grad_fn.apply(self._dense(t["diff_dst"]))
        gradient = next(x for x in gradients if x is not None)
        return gradient[0].transpose(0, 1) if self._op.is_ragged else gradient

    def _dense(self, tensor: Any) -> Any:
        return tensor.transpose(0, 1)[None] if self._op.is_ragged else tensor

    def _written_out(
        self, q: Any, k: Any, v: Any, mask: Any, owners: Any, centres: Any, slopes: Any, sinks: Any
    ) -> Any:
        op = self._op

        def modify(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
            score = op.softcap * torch.tanh(score / op.softcap) if op.softcap else score
            if slopes is None:
                return score
            return score - slopes[owners[query] if op.is_ragged else batch, head] * (centres[query] - key).abs()

        attend = functools.partial(flex_attention, q, k, v, modify, mask, op.scale, enable_gqa=True)
        if sinks is None:
            return attend()
        dst, lse = attend(return_lse=True)
        return (dst * torch.sigmoid(lse - sinks[:, None])[..., None]).to(dst.dtype)
