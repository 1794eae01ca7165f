"""The descriptors of the two backward passes that inner product, convolution and deconvolution have in common."""

from typing import Any

from prims.kinds.conv.convolution import Filtering
from prims.kinds.layer import Layer
from prims.kinds.operation import given_or, product_dtype
from prims.memory import DTypeLike, MemoryDesc
from prims.ops._call import Descs, outputs, wants_gradient

WINDOW = (
    "stride",
    "padding",
    "dilation",
    "groups",
    "flip",
    "alpha",
    "beta",
    "padding_mode",
)  # a deconvolution has no mode


def weight_gradients(out: Any, bias: Any) -> dict[str, Any]:
    """`outputs` for a backward pass that gives diff_weights, and diff_bias if `bias`."""
    return outputs(out, "diff_weights", *["diff_bias"] * wants_gradient("bias", bias))


def _stand_in(shape: tuple[int, ...], first: MemoryDesc, second: MemoryDesc) -> MemoryDesc:
    """No forward tensor lends a gradient its type here, so it has the one that any product of these factors has."""
    return MemoryDesc(shape, product_dtype(first.dtype, second.dtype), "any")


def backward_data(descs: Descs, dtype: DTypeLike, kind: Any, shape: Any, *window: Any) -> Layer:
    """An inner product has no window, and needs no shape."""
    diff_dst, weights = descs["diff_dst"], descs["weights"]
    shape = (*(diff_dst.dims or (1,))[:1], *weights.dims[1:]) if shape is None else shape
    src = _stand_in(shape, diff_dst, weights)
    op = kind(src, weights, prop="backward_data", diff_dst=diff_dst, **dict(zip(WINDOW, window, strict=False)))
    layout = op.default_layout("diff_src", {"diff_dst": diff_dst, "weights": weights})
    return op.replace(diff_src=given_or("out", descs.get("diff_src"), layout, dtype))


def backward_weights(descs: Descs, dtype: DTypeLike, kind: Any, shape: Any, bias: bool, *window: Any) -> Layer:
    src, diff_dst = descs["src"], descs["diff_dst"]
    shape = (*(diff_dst.dims or (1,))[-1:], *src.dims[1:]) if shape is None else shape
    weights = _stand_in(shape, src, diff_dst)
    op = kind(src, weights, prop="backward_weights", diff_dst=diff_dst, **dict(zip(WINDOW, window, strict=False)))
    layout = op.default_layout("diff_weights", {"src": src})
    if isinstance(op, Filtering) and diff_dst.axis_order[-1] != 1:  # channels first
        layout = MemoryDesc(shape, layout.dtype)
    diff_weights = given_or("out", descs.get("diff_weights"), layout, dtype)
    diff_bias = descs.get("diff_bias", MemoryDesc(diff_dst.dims[1:2], diff_weights.dtype)) if bias else None
    return op.replace(diff_weights=diff_weights, diff_bias=diff_bias)
