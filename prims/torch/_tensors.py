"""PyTorch's rules for types, precision and layouts."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from prims.errors import InvalidArguments
from prims.kinds.attr import Attr

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_is_deterministic = torch._C._get_deterministic_algorithms
_ATTRS = [[Attr(fpmath=mode, deterministic=flag) for flag in (False, True)] for mode in ("strict", "tf32")]


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The type that autocast asks of GEMMs and convolutions on this device, or None if it is off."""
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else None
    return torch.get_autocast_dtype(device) if device and torch.is_autocast_enabled(device) else None


def autocast(*tensors: Tensor | None) -> Sequence[Any]:
    """The arguments of a GEMM or convolution, as autocast would pass them."""
    if not isinstance(tensors[0], Tensor) or (dtype := autocast_dtype(tensors[0])) is None:
        return tensors
    return [x.to(dtype) if isinstance(x, Tensor) and x.dtype in FLOATS[:3] else x for x in tensors]


def check_floats(required: int, /, **tensors: Any) -> None:
    """Checks that the tensors share a floating-point type and a device. After the first `required`, None will do."""
    dtype = device = None
    for name, tensor in tensors.items():
        required -= 1
        if tensor is None and required < 0:
            continue
        check_tensor(name, tensor)
        if dtype is None:
            first, dtype, device = name, tensor.dtype, tensor.device
            if dtype not in FLOATS:
                raise InvalidArguments(f"{name} is {dtype}, but must be float16, bfloat16, float32 or float64")
        elif tensor.dtype != dtype or tensor.device != device:
            raise InvalidArguments(
                f"{name} is {tensor.dtype} on {tensor.device}, but {first} is {dtype} on {device}: "
                "convert one with .to()"
            )


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise InvalidArguments(f"{name} must be a torch.Tensor, not a {type(value).__name__}")
    if value.is_nested or value.layout != torch.strided:
        raise InvalidArguments(f"{name} is {'nested' if value.is_nested else value.layout}, but must be a dense tensor")


def is_integer(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt, Integral)) and not isinstance(value, bool)


def sum_dtype(tensor: Tensor) -> torch.dtype:
    """The type of statistics."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def attributes(first: Tensor) -> Attr:
    """What PyTorch's switches ask of a norm or of attention."""
    return _ATTRS[False][_is_deterministic()]


def product_attributes(factor: Tensor, is_convolution: bool = False) -> Attr:
    """A GEMM also uses TF32 where PyTorch's own would, and a convolution follows cuDNN's switch for determinism."""
    is_tf32 = factor.dtype is torch.float32 and factor.is_cuda and allows_tf32(is_convolution)
    is_deterministic = _is_deterministic()
    return _ATTRS[is_tf32][is_deterministic or (is_convolution and torch.backends.cudnn.deterministic)]


def allows_tf32(is_convolution: bool) -> bool:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    if hasattr(cudnn, "conv"):  # from PyTorch 2.9, where reading allow_tf32 raises once fp32_precision has been set
        return (cudnn.conv if is_convolution else matmul).fp32_precision == "tf32"
    return (cudnn if is_convolution else matmul).allow_tf32


def is_channels_last(tensor: Tensor) -> bool:
    """The strides of size-1 dims count, as they do for PyTorch: that is how a one-channel image has a format."""
    return tensor.ndim in (4, 5) and tensor.stride(1) == 1 and tensor.stride(2) > 1


def new_image(model: Tensor, dims: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialized tensor on `model`'s device."""
    if not channels_last:
        return model.new_empty(dims, dtype=dtype)
    layout = torch.channels_last if len(dims) == 4 else torch.channels_last_3d
    return torch.empty(dims, dtype=dtype or model.dtype, device=model.device, memory_format=layout)


def laid_out_as(model: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, or a copy of it, in the layout of a dense `model` of its shape. Size-1 dims need not agree."""
    if all(n <= 1 or a == b for n, a, b in zip(model.shape, model.stride(), tensor.stride(), strict=True)):
        return tensor
    return torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)


def materialized(gradient: Tensor) -> Tensor:
    """The gradient of a sum or a mean has strides of 0, which only the slowest kernels read."""
    return gradient.contiguous() if 0 in gradient.stride() else gradient
