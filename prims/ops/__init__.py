"""One function for each operation. It builds the descriptor from its arrays and runs where they live.

Every function also takes these keywords:

    out     the array to write, or a dict of them where there are several outputs
    dtype   the type of the result
    attr    a `prims.Attr`; its operands, scales and zero points are passed by name
    engine  run there instead; arrays that live elsewhere are copied there, and results back
    impl    admit only the implementations that match this pattern
    stream  the default is the current stream of the first input's library
"""

import importlib
from typing import TYPE_CHECKING, Any

from prims.kinds.catalog import BUILT_IN, kind_class, kind_names

if TYPE_CHECKING:
    from prims.ops.attention import sdpa, sdpa_backward
    from prims.ops.channels import prelu, prelu_backward, shuffle, shuffle_backward, zero_pad
    from prims.ops.convolutions import (
        convolution,
        convolution_backward_data,
        convolution_backward_weights,
        deconvolution,
        deconvolution_backward_data,
        deconvolution_backward_weights,
        pointwise_depthwise,
    )
    from prims.ops.copies import (
        concat,
        gather,
        gather_backward,
        pad,
        reorder,
        rope,
        rope_backward,
        scatter,
        scatter_backward,
    )
    from prims.ops.filters import filter
    from prims.ops.logits import cross_entropy, cross_entropy_backward, sample, top_k, top_k_backward
    from prims.ops.normalizations import (
        batch_normalization,
        batch_normalization_backward,
        batch_normalization_backward_data,
        group_normalization,
        group_normalization_backward,
        group_normalization_backward_data,
        layer_normalization,
        layer_normalization_backward,
        layer_normalization_backward_data,
    )
    from prims.ops.pointwise import binary, eltwise, eltwise_backward, sum, where
    from prims.ops.products import (
        gated_mlp,
        gemm,
        grouped_matmul,
        inner_product,
        inner_product_backward_data,
        inner_product_backward_weights,
        matmul,
        moe,
    )
    from prims.ops.recurrent import rnn, rnn_backward
    from prims.ops.reduce import reduction, softmax, softmax_backward
    from prims.ops.sparse import sparse_matmul
    from prims.ops.stencil import lrn, lrn_backward, pooling, pooling_backward, resampling, resampling_backward
    from prims.ops.torch_weights import rnn_from_torch, rnn_gradients_to_torch

__all__ = [
    "batch_normalization",
    "batch_normalization_backward",
    "batch_normalization_backward_data",
    "binary",
    "concat",
    "convolution",
    "convolution_backward_data",
    "convolution_backward_weights",
    "cross_entropy",
    "cross_entropy_backward",
    "deconvolution",
    "deconvolution_backward_data",
    "deconvolution_backward_weights",
    "eltwise",
    "eltwise_backward",
    "filter",
    "gated_mlp",
    "gather",
    "gather_backward",
    "gemm",
    "group_normalization",
    "group_normalization_backward",
    "group_normalization_backward_data",
    "grouped_matmul",
    "inner_product",
    "inner_product_backward_data",
    "inner_product_backward_weights",
    "layer_normalization",
    "layer_normalization_backward",
    "layer_normalization_backward_data",
    "lrn",
    "lrn_backward",
    "matmul",
    "moe",
    "pad",
    "pointwise_depthwise",
    "pooling",
    "pooling_backward",
    "prelu",
    "prelu_backward",
    "reduction",
    "reorder",
    "resampling",
    "resampling_backward",
    "rnn",
    "rnn_backward",
    "rnn_from_torch",
    "rnn_gradients_to_torch",
    "rope",
    "rope_backward",
    "sample",
    "scatter",
    "scatter_backward",
    "sdpa",
    "sdpa_backward",
    "shuffle",
    "shuffle_backward",
    "softmax",
    "softmax_backward",
    "sparse_matmul",
    "sum",
    "top_k",
    "top_k_backward",
    "where",
    "zero_pad",
]

_MODULES = (
    "products",
    "convolutions",
    "pointwise",
    "reduce",
    "copies",
    "channels",
    "normalizations",
    "stencil",
    "attention",
    "recurrent",
    "logits",
    "filters",
    "torch_weights",
)


def __getattr__(name: str) -> Any:
    """A function's module, and the kinds that it needs, load on first use. A plugin's kind has a function too."""
    for module in _MODULES if name in __all__ else ():
        if function := getattr(importlib.import_module(f"prims.ops.{module}"), name, None):
            return globals().setdefault(name, function)
    if not name.startswith("_") and name in kind_names() and name not in BUILT_IN:
        from prims.ops._plugins import function_for

        return globals().setdefault(name, function_for(kind_class(name)))
    raise AttributeError(f"module 'prims.ops' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
