"""Each kind's problem as a PyTorch user would write it. Importing this loads PyTorch."""

from collections.abc import Callable, Iterator
from typing import Any

from prims.dispatch.impl import require
from prims.harness.peers.torch import (
    attention,
    convolution,
    elementwise,
    grouped,
    indexing,
    logits,
    matmul,
    normalization,
    rnn,
    stencil,
)
from prims.harness.peers.torch.formula import Descs, Formula
from prims.kinds.attr import Attr

_KINDS: dict[str, Callable[[Any, Attr, Descs], Iterator[Formula]]] = {
    "batch_normalization": normalization.formulas,
    "binary": elementwise.binary,
    "concat": elementwise.concat,
    "convolution": convolution.formulas,
    "cross_entropy": logits.cross_entropy,
    "deconvolution": convolution.formulas,
    "eltwise": elementwise.eltwise,
    "filter": convolution.filter,
    "gated_mlp": matmul.gated_mlp,
    "gather": indexing.gather,
    "gemm": matmul.gemm,
    "group_normalization": normalization.formulas,
    "grouped_matmul": grouped.grouped_matmul,
    "inner_product": matmul.inner_product,
    "layer_normalization": normalization.formulas,
    "lrn": stencil.formulas,
    "matmul": matmul.matmul,
    "moe": grouped.moe,
    "pad": indexing.pad,
    "pointwise_depthwise": convolution.pointwise_depthwise,
    "pooling": stencil.formulas,
    "prelu": elementwise.prelu,
    "reduction": elementwise.reduction,
    "reorder": elementwise.reorder,
    "resampling": stencil.formulas,
    "rnn": rnn.formulas,
    "rope": indexing.rope,
    "sample": logits.sample,
    "scatter": indexing.scatter,
    "sdpa": attention.formulas,
    "shuffle": elementwise.shuffle,
    "softmax": elementwise.softmax,
    "sparse_matmul": indexing.sparse_matmul,
    "sum": elementwise.scaled_sum,
    "top_k": logits.top_k,
}


def formulas(op: Any, attr: Attr, descs: Descs) -> list[Formula]:
    """The ways to compute a problem in PyTorch's own types, or a refusal through `require`.

    `descs` has the layouts that we use. Where the problem says `any`, it is changed to what PyTorch is fastest on.
    """
    require(op.kind in _KINDS, "none is written for {}", op.kind)
    is_filter = op.kind in ("convolution", "deconvolution")
    takes_blend = op.kind == "gemm" or op.blend == (1, 0) or (is_filter and op.beta == 0)
    require(takes_blend and not attr.dropout, "none takes these attributes")
    require(not attr.zero_points, "none takes zero points")
    takes_scales = op.kind in ("matmul", "grouped_matmul", "convolution", "sdpa")
    require(takes_scales or not attr.scales, "none takes scales on a {}", op.kind)
    return list(_KINDS[op.kind](op, attr, descs))
