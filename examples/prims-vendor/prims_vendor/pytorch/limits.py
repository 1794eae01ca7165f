"""Where a formula's result is not the one that prims defines. A benchmark can overlook that, and a plugin cannot."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

import prims
from prims import MemoryDesc, require
from prims.memory import dtypes

RELU = prims.post_ops.Eltwise("relu")  # it commutes with rounding, so it may follow a 16-bit result
_OVERFLOWING = ("gelu_erf", "hardswish")


def arithmetic(op: Any) -> prims.DType:
    """The type for the CPU to compute in: f64 also where PyTorch's intermediates would overflow f32."""
    return dtypes.f64 if _overflows(op) else op.real_dtype()


def _overflows(op: Any) -> bool:
    return op.kind == "layer_normalization" or (op.kind == "eltwise" and op.alg in _OVERFLOWING)


def require_same_result(op: Any, attr: prims.Attr, descs: Mapping[str, MemoryDesc], target: prims.Target) -> None:
    require(op.blend[0] != 0, "with alpha 0, libraries differ on whether a NaN in a factor counts")
    for post_op in attr.post_ops:
        require(not isinstance(post_op, prims.post_ops.Sum) or post_op.dtype is None, "a Sum reads another type")
        if isinstance(post_op, prims.post_ops.Eltwise):
            require(post_op.alg not in _OVERFLOWING, "PyTorch's {} overflows before its result does", post_op.alg)
            _function(post_op, op.real_dtype())
    require(not _overflows(op) or op.real_dtype().bits < 64, "PyTorch would overflow before the result does")
    if op.kind in _KINDS:
        _KINDS[op.kind](op, attr)
    if target.engine == "gpu":
        _on_gpu(op, attr, descs)
    if op.kind == "sdpa":
        _cudnn_attention(op, descs, target)


def _on_gpu(op: Any, attr: prims.Attr, descs: Mapping[str, MemoryDesc]) -> None:
    types = {desc.dtype for desc in descs.values()}
    require(len(types) == 1, "its tensors have several types")
    is_narrow = types.pop().bits == 16
    has_epilogue = "bias" in descs or op.blend != (1, 0) or attr.post_ops not in ((), (RELU,))
    require(not (is_narrow and has_epilogue), "PyTorch would round to 16 bits before the bias, alpha or post-ops")
    if op.kind != "sdpa":
        _keeps_nan_in_place(op, is_narrow and descs[op.factors[0]].axis_order[-1] == 1)


def _keeps_nan_in_place(op: Any, is_implicit_gemm: bool) -> None:
    """A kernel that pads the filter with zeros, or that transforms tiles, carries a NaN to results that lack it."""
    is_scattering = op.prop == "backward_data"
    require(max(op.stride) == 1 or not is_scattering, "cuDNN pads the filter to whole strides, and so spreads a NaN")
    is_whole = op.groups == 1 and op.src.dims[1] % 8 == op.dst.dims[1] % 8 == 0
    require(is_whole, "cuDNN may pad the filter for groups or odd channels, and so spread a NaN")
    if max(op.filter) > 1 and max(op.stride) == 1:
        require(is_implicit_gemm, "unless it is 16-bit and channels-last, Winograd or an FFT may run, and spread a NaN")


def _attention(op: prims.Sdpa, attr: prims.Attr) -> None:
    has_extras = op.is_ragged or op.window_size or op.softcap or op.sinks or op.alibi_slopes
    require(not has_extras, "PyTorch's SDPA has no lengths, pages, windows, soft cap, sinks or ALiBi")
    require(op.mask is None and op.diagonal >= 0, "PyTorch's back ends differ on a query that sees no key")
    require(op.scale > 0, "PyTorch scales a hidden score too, so the scale must be positive")


def _cudnn_attention(op: prims.Sdpa, descs: Mapping[str, MemoryDesc], target: prims.Target) -> None:
    """PyTorch finds these out only when it runs, or not at all."""
    require(target.vendor == "nvidia" and target.features.async_copies, "cuDNN has no attention on {}", target.arch)
    require(not torch.are_deterministic_algorithms_enabled(), "PyTorch's deterministic mode bars cuDNN's attention")
    *_, queries, keys, head_size, value_size = op.sizes
    require(min(queries, keys) > 1, "cuDNN's attention needs several queries and keys")
    require(head_size == value_size <= 128, "cuDNN's attention needs one head size, of at most 128")
    for name, desc in descs.items():
        *outer, inner = desc.strides
        is_vectorized = inner == 1 and all(step and step % 8 == 0 for step in outer)
        require(is_vectorized and desc.dims[0] == op.dst.dims[0], "cuDNN cannot load {} as {}", name, desc)


def _binary(op: prims.Binary, attr: prims.Attr) -> None:
    is_comparison = op.alg in ("ge", "gt", "le", "lt", "eq", "ne")
    require(not (is_comparison and attr.post_ops), "PyTorch's comparisons give booleans, which post-ops do not take")


def _convolution(op: Any, attr: prims.Attr) -> None:
    if op.prop == "backward_weights":
        is_regrouped = op.has_group_axis and _has_operands(attr)
        require(not is_regrouped, "PyTorch's gradient has no group axis, as the post-ops' operands have")
        is_cropped = op.is_transposed and any(map(any, op.padding))
        require(not is_cropped, "PyTorch takes what is cropped for zeros, and would multiply a NaN by them")


def _eltwise(op: prims.Eltwise, attr: prims.Attr) -> None:
    require(op.is_forward, "PyTorch's gradients differ at NaN and infinity")
    _function(op, op.real_dtype())


def _function(function: Any, real: prims.DType) -> None:
    require(function.alg != "soft_relu" or real.bits < 64, "PyTorch's softplus is linear past 20, which f64 can tell")
    require(function.alg != "pow" or abs(function.beta) != 0.5, "PyTorch takes a root, which differs at -inf")


def _layer_normalization(op: prims.LayerNormalization, attr: prims.Attr) -> None:
    require(op.is_forward, "PyTorch's gradient loses a NaN of the input")
    require(not op.rms, "PyTorch's RMS norm gives 0 beside an infinite element, not NaN")


def _pooling(op: prims.Pooling, attr: prims.Attr) -> None:
    is_uneven = op.ceil_mode and any(low != high for low, high in op.padding)
    require(op.alg != "avg_include_padding" or not is_uneven, "PyTorch would not count all of the padding")
    fits = all(taps <= size for taps, size in zip(op.kernel, op.src.dims[2:], strict=True))
    require(fits or op.src.ndim < 5, "PyTorch's 3-D window cannot be larger than the image")


def _reduction(op: prims.Reduction, attr: prims.Attr) -> None:
    require(
        op.keepdims or not _has_operands(attr), "the formula keeps the axes, against which the operands must broadcast"
    )


def _has_operands(attr: prims.Attr) -> bool:
    return bool(attr.operands()) or any(isinstance(post_op, prims.post_ops.Sum) for post_op in attr.post_ops)


_KINDS: dict[str, Callable[[Any, prims.Attr], None]] = {
    "binary": _binary,
    "convolution": _convolution,
    "deconvolution": _convolution,
    "eltwise": _eltwise,
    "layer_normalization": _layer_normalization,
    "pooling": _pooling,
    "reduction": _reduction,
    "sdpa": _attention,
}
