"""`interpolate` as an operator of ours. AOTAutograd would decompose PyTorch's into indexing."""

import math
from collections.abc import Callable
from typing import Any, Sequence  # noqa: UP035 (PyTorch 2.6 infers no schema from collections.abc's)

import numpy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from prims import ops
from prims.torch._operator import operator
from prims.torch._tensors import is_channels_last, new_image

_PARAMETERS = ("input", "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias")
_NEAREST = {"nearest": ("asymmetric", 0.0), "nearest-exact": ("half_pixel", 0.5)}
_LINEAR = ("linear", "bilinear", "trilinear")


def interpolation_for(node: fx.Node) -> tuple[Callable[..., Tensor], tuple, dict] | None:
    """A function and its arguments to replace this call of `interpolate`, if ours samples where PyTorch's does."""
    given: dict[str, Any] = dict(zip(_PARAMETERS, node.args, strict=False)) | dict(node.kwargs)
    rule = _rule(given, given["input"].meta["example_value"], result := node.meta["example_value"])
    return rule and (_resample, (given["input"], given.get("size"), given.get("scale_factor"), *rule, result.dtype), {})


def _rule(given: dict[str, Any], x: Tensor, result: Tensor) -> tuple[str, str] | None:
    """The algorithm and the coordinates."""
    mode, factors = given.get("mode", "nearest"), _per_axis(given.get("scale_factor"), x)
    if given.get("antialias") or not all(isinstance(factor, int | float | None) for factor in factors):
        return None
    if mode in _LINEAR and given.get("align_corners"):
        return "linear", "align_corners"
    axes = list(zip(x.shape[2:], result.shape[2:], factors, strict=True))
    if given.get("recompute_scale_factor"):
        axes = [(before, after, None) for before, after, _ in axes]
    if not all(factor is None or factor % 1 == 0 or statically_known_true(i * factor == o) for i, o, factor in axes):
        return None
    if mode in _NEAREST:
        coordinates, shift = _NEAREST[mode]
        return ("nearest", coordinates) if all(_picks_alike(*axis, shift) for axis in axes) else None
    return ("linear", "half_pixel") if mode in _LINEAR else None


def _picks_alike(before: Any, after: Any, factor: float | None, shift: float) -> bool:
    """PyTorch's coordinate is rounded, so on the border between two elements it may pick the other one."""
    if not (isinstance(before, int) and isinstance(after, int)):
        return factor is not None and math.frexp(factor)[0] == 0.5
    centres = numpy.arange(after) + shift
    exact = (2 * centres).astype(int) * before // (2 * after or 1)
    steps = [real(1 / factor) if factor else real(before) / real(after or 1) for real in (numpy.float32, numpy.float64)]
    return all(numpy.array_equal((centres.astype(step.dtype) * step).astype(int), exact) for step in steps)


def _per_axis(value: Any, x: Tensor) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] * (x.ndim - 2)


def _resample(x: Tensor, size: Any, factor: Any, alg: str, coordinates: str, dtype: torch.dtype) -> Tensor:
    sizes = _per_axis(size, x)
    if size is None:
        pairs = zip(x.shape[2:], _per_axis(factor, x), strict=True)
        sizes = [n * int(each) if each % 1 == 0 else torch.sym_int(n * each) for n, each in pairs]
    return _forward(x.to(dtype), sizes, alg, coordinates)


def _resized(src: Tensor, sizes: Sequence[int], alg: str, coordinates: str) -> Tensor:
    return new_image(src, (*src.shape[:2], *sizes), is_channels_last(src))


@operator("resampling", _resized, ["dst"])
def _forward(dst: Tensor, src: Tensor, sizes: Sequence[int], alg: str, coordinates: str, **options: Any) -> None:
    ops.resampling(src, alg, coordinates=coordinates, out=dst, **options)


@operator("resampling_backward", _resized, ["diff_src"])
def _backward(out: Tensor, src: Tensor, sizes: Sequence[int], alg: str, coordinates: str, **options: Any) -> None:
    ops.resampling_backward(src, out.shape, alg, coordinates=coordinates, out=out, **options)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.constants = inputs[0].shape[2:], *inputs[2:]


_forward.set_gradient(_save, lambda ctx, gradient: [_backward(gradient, *ctx.constants)])
