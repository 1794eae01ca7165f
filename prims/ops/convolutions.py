"""Convolution and deconvolution, in their three passes."""

from collections.abc import Sequence
from typing import Any

from prims.kinds.attr import Attr
from prims.kinds.conv.convolution import Convolution
from prims.kinds.conv.deconvolution import Deconvolution
from prims.kinds.conv.pointwise_depthwise import PointwiseDepthwise, named
from prims.kinds.post_ops import PostOp
from prims.kinds.window import Padding, PerAxis
from prims.memory import DTypeLike
from prims.memory.desc import integers
from prims.ops._call import Descs, call, forward
from prims.ops._layers import WINDOW, backward_data, backward_weights, weight_gradients

_convolution = forward(Convolution, *WINDOW)
_deconvolution = forward(Deconvolution, *WINDOW[:-1])
_two_layers = forward(PointwiseDepthwise, "stride", "padding", "middle_dtype", "between")


def convolution(
    src: Any,
    weights: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    alpha: float = 1,
    beta: float = 0,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """Cross-correlates src [N, IC, ...] with weights [OC, IC / groups, ...], or truly convolves if `flip` is set.

    `padding` is an integer, one for each axis, ((low, high), ...), "same" or "full". `padding_mode` fills it with
    "zeros", or as "reflect", "replicate", "circular" or "symmetric" do in `pad`. out = alpha * result + beta * out.
    """
    arrays = {"src": src, "weights": weights, "bias": bias, "dst": out}
    return call(
        _convolution, (dtype, stride, padding, dilation, groups, flip, alpha, beta, padding_mode), arrays, **options
    )


def convolution_backward_data(
    diff_dst: Any,
    weights: Any,
    src_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    alpha: float = 1,
    beta: float = 0,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """The gradient of `convolution` with respect to src."""
    shape = integers("src_shape", src_shape)
    constants = (dtype, Convolution, shape, stride, padding, dilation, groups, flip, alpha, beta, padding_mode)
    return call(backward_data, constants, {"diff_dst": diff_dst, "weights": weights, "diff_src": out}, **options)


def convolution_backward_weights(
    src: Any,
    diff_dst: Any,
    weights_shape: Sequence[int],
    *,
    bias: bool = False,
    stride: PerAxis = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    alpha: float = 1,
    beta: float = 0,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """The gradient of `convolution` with respect to the weights, or with `bias=True` (diff_weights, diff_bias)."""
    shape = integers("weights_shape", weights_shape)
    constants = (dtype, Convolution, shape, bias, stride, padding, dilation, groups, flip, alpha, beta, padding_mode)
    arrays = {"src": src, "diff_dst": diff_dst} | weight_gradients(out, bias)
    return call(backward_weights, constants, arrays, **options)


def deconvolution(
    src: Any,
    weights: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    alpha: float = 1,
    beta: float = 0,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """The transposed convolution of src [N, IC, ...] with weights [OC, IC / groups, ...]; PyTorch has IC first.

    `padding` crops the result. PyTorch's `output_padding` is the pair (padding, padding - output_padding).
    """
    arrays = {"src": src, "weights": weights, "bias": bias, "dst": out}
    return call(_deconvolution, (dtype, stride, padding, dilation, groups, flip, alpha, beta), arrays, **options)


def deconvolution_backward_data(
    diff_dst: Any,
    weights: Any,
    src_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    alpha: float = 1,
    beta: float = 0,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """The gradient of `deconvolution` with respect to src."""
    shape = integers("src_shape", src_shape)
    constants = (dtype, Deconvolution, shape, stride, padding, dilation, groups, flip, alpha, beta)
    return call(backward_data, constants, {"diff_dst": diff_dst, "weights": weights, "diff_src": out}, **options)


def deconvolution_backward_weights(
    src: Any,
    diff_dst: Any,
    weights_shape: Sequence[int],
    *,
    bias: bool = False,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    alpha: float = 1,
    beta: float = 0,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """The gradient of `deconvolution` with respect to the weights, or with `bias=True` (diff_weights, diff_bias)."""
    shape = integers("weights_shape", weights_shape)
    constants = (dtype, Deconvolution, shape, bias, stride, padding, dilation, groups, flip, alpha, beta)
    arrays = {"src": src, "diff_dst": diff_dst} | weight_gradients(out, bias)
    return call(backward_weights, constants, arrays, **options)


def pointwise_depthwise(
    src: Any,
    weights: Any,
    depthwise_weights: Any,
    bias: Any = None,
    depthwise_bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    between: Sequence[PostOp] = (),
    middle_dtype: DTypeLike = None,
    middle_scale: Any = None,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """A 1 x 1 convolution, the post-ops `between`, and a depthwise convolution with `stride` and `padding`.

    `weights` is [C, IC, 1, 1] and `depthwise_weights` [C, 1, KH, KW]. Operands of `between` are passed by name.
    """
    arrays = {"src": src, "weights": weights, "depthwise_weights": depthwise_weights, "bias": bias}
    arrays |= {"depthwise_bias": depthwise_bias, "middle_scale": middle_scale, "dst": out}
    if chain := named(between) if between else ():
        arrays |= {name: options.pop(name, None) for name in Attr(chain).operands()}
    return call(_pointwise_depthwise, (dtype, stride, padding, middle_dtype, chain), arrays, **options)


def _pointwise_depthwise(descs: Descs, *constants: Any) -> Any:
    """An operand is its array, whatever its post-op declares."""
    chain = Attr(constants[-1])
    chain = chain.with_operands({name: descs[name] for name in chain.operands()})
    return _two_layers(descs, *constants[:-1], chain.post_ops)
