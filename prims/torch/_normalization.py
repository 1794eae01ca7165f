"""The operators of a normalization, in both passes. Where they have no `groups`, it is not a group's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from prims import ops
from prims.errors import InvalidArguments
from prims.torch._operator import operator
from prims.torch._routine import Routine
from prims.torch._tensors import FLOATS, attributes, check_floats, check_tensor, laid_out_as, new_image, sum_dtype

Triple = tuple[Tensor, Tensor, Tensor]

_RESULTS = ("dst", "mean", "variance")


class Normalization:
    """`forward` is the operator `name`. `kind` is that of `prims.ops`, and `fields` are its further keywords."""

    def __init__(self, name: str, kind: str, **fields: bool) -> None:
        self._kind, self._fields = kind, fields
        gradients = ["diff_src", "diff_scale", "diff_shift"]
        self._backward = operator(f"{name}_backward", _new_gradients, gradients)(self._fill_gradients)
        if fields.get("global_stats"):
            self.forward = operator(name, _new_given, ["dst"])(self._apply_given)
            self.forward.set_gradient(_save_given, self._differentiate)
        else:
            self.forward = operator(name, self._new_results, _RESULTS)(self._train)
            self.forward.set_gradient(_save, self._differentiate)
            if kind != "batch":  # whose statistics the caller reads
                self.forward.set_inference(Routine(_new_dst, self._normalize, ["dst"], attributes))

    def _new_results(
        self,
        src: Tensor,
        scale: Tensor | None,
        shift: Tensor | None,
        groups: int | None,
        eps: float,
        dtype: torch.dtype,
        channels_last: bool,
    ) -> Triple:
        """dst, the mean and the variance. An RMS norm's mean is empty."""
        dims = src.shape[1:2] if self._kind == "batch" else src.shape[:-1] if groups is None else (src.shape[0], groups)
        variance = src.new_empty(dims, dtype=sum_dtype(src))
        mean = variance.new_empty(0 if self._fields.get("rms") else dims)
        return new_image(src, src.shape, channels_last, dtype), mean, variance

    def _call(self, suffix: str, groups: int | None, *args: Any, **options: Any) -> None:
        kind, grouped = (self._kind, {}) if groups is None else ("group", {"groups": groups})
        getattr(ops, f"{kind}_normalization{suffix}")(*args, **grouped, **self._fields, **options)

    def _normalize(self, out: Any, *args: Any, **options: Any) -> None:
        *tensors, groups, eps, _, _ = args
        self._call("", groups, *tensors, eps=eps, out=out, **options)

    def _train(self, results: Triple, *args: Any, **options: Any) -> None:
        out = {
            name: x for name, x in zip(_RESULTS, results, strict=True) if name != "mean" or "rms" not in self._fields
        }
        self._normalize(out, *args, training=True, **options)

    def _apply_given(self, dst: Tensor, *args: Any, **options: Any) -> None:
        *tensors, mean, variance, eps, _ = args
        ops.batch_normalization(*tensors, mean=mean, variance=variance, eps=eps, out=dst, **options)

    def _fill_gradients(self, gradients: Triple, diff_dst: Tensor, *args: Any, **options: Any) -> None:
        src, mean, variance, scale, shift, groups, eps, _, for_parameters = args
        diff_dst = laid_out_as(src, diff_dst)  # the fast kernels walk both with one index
        out = {"diff_src": gradients[0]}
        if for_parameters and scale is not None:
            out["diff_scale"] = gradients[1]
        if for_parameters and shift is not None:
            out["diff_shift"], options["shift"] = gradients[2], True
        tensors = diff_dst, src, None if "rms" in self._fields else mean, variance, scale
        self._call("_backward" if for_parameters else "_backward_data", groups, *tensors, eps=eps, out=out, **options)

    def _differentiate(self, ctx: Any, diff_dst: Tensor | None, *_: None) -> Sequence[Tensor | None]:
        if diff_dst is None:
            return ()
        needed = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled() and (self._kind == "batch" or self._fields):
            return self._differentiably(diff_dst, *ctx.saved_tensors, ctx.constants[1], needed)
        gradients = self._backward(diff_dst, *ctx.saved_tensors, *ctx.constants, needed[1] or needed[2])
        return [gradient if is_needed else None for gradient, is_needed in zip(gradients, needed, strict=True)]

    def _differentiably(self, diff_dst: Tensor, *args: Any) -> list[Tensor | None]:
        """Through PyTorch's own function, for a second derivative such as a gradient penalty needs."""
        src, mean, variance, scale, shift, eps, needed = args
        if self._kind == "batch":
            mean, variance = (mean, variance) if self._fields else (None, None)
            dst = functional.batch_norm(src, mean, variance, scale, shift, not self._fields, eps=eps)
        else:
            dst = functional.rms_norm(src, src.shape[-1:], scale, eps)
        inputs = [each for each, is_needed in zip((src, scale, shift), needed, strict=True) if is_needed]
        gradients = iter(torch.autograd.grad(dst, inputs, diff_dst, create_graph=True))
        return [next(gradients) if is_needed else None for is_needed in needed]


def check_parameters(input: Tensor, shape: tuple, dtypes: Sequence[torch.dtype], **parameters: Tensor | None) -> None:
    for name, parameter in parameters.items():
        if parameter is None:
            continue
        check_tensor(name, parameter)
        if parameter.shape != shape:
            raise InvalidArguments(f"{name} has shape {tuple(parameter.shape)}, but needs {shape}")
        if parameter.dtype not in dtypes or parameter.device != input.device:
            check_floats(2, input=input, **{name: parameter})


def check_per_channel(input: Tensor, **parameters: Tensor | None) -> None:
    if input.ndim < 2:
        raise InvalidArguments(f"input has shape {tuple(input.shape)}, but needs a batch and a channel dim")
    check_parameters(input, (input.shape[1],), FLOATS, **parameters)


def _new_dst(src: Tensor, scale: Tensor | None, shift: Tensor | None, *constants: Any) -> Tensor:
    *_, dtype, channels_last = constants
    return new_image(src, src.shape, channels_last, dtype)


def _new_given(
    src: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    channels_last: bool,
) -> Tensor:
    """The checks are here, so that a repeated call skips them."""
    check_per_channel(src, weight=scale, bias=shift, running_mean=mean, running_var=variance)
    return new_image(src, src.shape, channels_last)


def _new_gradients(
    diff_dst: Tensor,
    src: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    groups: int | None,
    eps: float,
    channels_last: bool,
    for_parameters: bool,
) -> Triple:
    """diff_src, diff_scale and diff_shift. One that is not computed is empty."""
    diff_scale, diff_shift = [
        parameter.new_empty(parameter.shape) if for_parameters and parameter is not None else src.new_empty(0)
        for parameter in (scale, shift)
    ]
    return new_image(src, src.shape, channels_last), diff_scale, diff_shift


def _save(ctx: Any, inputs: tuple, output: Triple) -> None:
    src, scale, shift, groups, eps, _, channels_last = inputs
    ctx.save_for_backward(src, *output[1:], scale, shift)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # which would launch a kernel to zero each statistic's gradient
    ctx.constants = groups, eps, channels_last


def _save_given(ctx: Any, inputs: tuple, output: Tensor) -> None:
    src, scale, shift, mean, variance, *constants = inputs
    ctx.save_for_backward(src, mean, variance, scale, shift)
    ctx.constants = None, *constants
