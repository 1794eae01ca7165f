"""Attention's peers: PyTorch's SDPA, and for what that cannot say, varlen_attn, FlexAttention, cuDNN and FlashInfer."""

from collections.abc import Iterator

import torch

from prims.dispatch.impl import require
from prims.harness.peers.torch.attention import cudnn, dense, flashinfer, flex, varlen
from prims.harness.peers.torch.formula import Descs, Formula
from prims.kinds.attr import Attr
from prims.kinds.sdpa import Sdpa
from prims.memory import dtypes


def formulas(op: Sdpa, attr: Attr, descs: Descs) -> Iterator[Formula]:
    require(not attr.post_ops, "none takes post-ops on an sdpa")
    if not (op.is_ragged or op.window_size or op.softcap or op.sinks or op.alibi_slopes or attr.scales):
        yield from dense.formulas(op)
        return
    require(op.mask is None, "none takes a mask beside lengths, a window, a soft cap, sinks or ALiBi")
    require(op.causal != "top_left" or not op.is_ragged, "every peer aligns a sequence's diagonal to its end")
    modules = [flex] * (not attr.scales)
    if torch.cuda.is_available() and op.queries.dtype in (dtypes.f16, dtypes.bf16) and not op.alibi_slopes:
        modules += [flashinfer, *[varlen, cudnn] * (not attr.scales)]
    found = [formula for module in modules for formula in module.formulas(op, attr)]
    require(found, "none takes these sequences and options")
    yield from found
