"""Each kind's problem as a PyTorch user would write it. Importing this loads PyTorch."""

from collections.abc import Callable, Iterator
from typing import Any

from prims.dispatch.impl import require
from prims.harness.formulas import attention, convolution, normalizations, products, rnn, single_pass, windows
from prims.harness.formulas.formula import Descs, Formula
from prims.kinds.attr import Attr

_KINDS: dict[str, Callable[[Any, Attr, Descs], Iterator[Formula]]] = {
    "batch_normalization": normalizations.formulas,
    "binary": single_pass.binary,
    "concat": single_pass.concat,
    "convolution": convolution.formulas,
    "deconvolution": convolution.formulas,
    "eltwise": single_pass.eltwise,
    "gated_mlp": products.gated_mlp,
    "gemm": products.gemm,
    "group_normalization": normalizations.formulas,
    "inner_product": products.inner_product,
    "layer_normalization": normalizations.formulas,
    "lrn": windows.formulas,
    "matmul": products.matmul,
    "pooling": windows.formulas,
    "prelu": single_pass.prelu,
    "reduction": single_pass.reduction,
    "reorder": single_pass.reorder,
    "resampling": windows.formulas,
    "rnn": rnn.formulas,
    "sdpa": attention.formulas,
    "shuffle": single_pass.shuffle,
    "softmax": single_pass.softmax,
    "sum": single_pass.scaled_sum,
}


def formulas(op: Any, attr: Attr, descs: Descs) -> list[Formula]:
    """The ways to compute a problem, or a refusal through `require`.

    `descs` has the layouts that we use. Where the problem says `any`, it is changed to what PyTorch is fastest on.
    """
    require(op.kind in _KINDS, "none is written for {}", op.kind)
    is_filter = op.kind in ("convolution", "deconvolution")
    takes_blend = op.kind == "gemm" or op.blend == (1, 0) or (is_filter and op.beta == 0)
    require(takes_blend and not attr.dropout, "none takes these attributes")
    require(op.kind == "matmul" or not attr.zero_points, "none takes zero points on a {}", op.kind)
    require(op.kind in ("matmul", "reorder") or not attr.scales, "none takes scales on a {}", op.kind)
    return list(_KINDS[op.kind](op, attr, descs))
