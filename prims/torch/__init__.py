"""`torch.nn.functional`'s layers on prims' kernels, with autograd and autocast, and `convert` for whole models."""

import importlib.util
from typing import TYPE_CHECKING, Any

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "prims.torch needs PyTorch. In the prims checkout, run `pip install '.[torch]'`", name="torch"
    )

from prims.torch import flops
from prims.torch.attention import scaled_dot_product_attention, sdpa
from prims.torch.conversion import convert
from prims.torch.convolutions import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from prims.torch.grouped import grouped_mm, moe
from prims.torch.indexing import gather, rope, scatter
from prims.torch.inner_product import linear
from prims.torch.logits import cross_entropy, sample, top_k
from prims.torch.normalizations import batch_norm, group_norm, layer_norm, rms_norm
from prims.torch.rebinding import ConversionWarning

if TYPE_CHECKING:
    from prims.torch.backend import explain

flops.register()

__all__ = [
    "ConversionWarning",
    "batch_norm",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "cross_entropy",
    "explain",
    "gather",
    "group_norm",
    "grouped_mm",
    "layer_norm",
    "linear",
    "moe",
    "rms_norm",
    "rope",
    "sample",
    "scaled_dot_product_attention",
    "scatter",
    "sdpa",
    "top_k",
]


def __getattr__(name: str) -> Any:
    """The back end imports Dynamo, which takes a second."""
    if name != "explain":
        raise AttributeError(f"module 'prims.torch' has no attribute {name!r}")
    return importlib.import_module("prims.torch.backend").explain
