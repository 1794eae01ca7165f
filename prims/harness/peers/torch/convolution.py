"""Convolution and deconvolution, which PyTorch hands to cuDNN.

PyTorch has no group axis and no flip, and its deconvolution has the weights [IC, OC / G, ...].
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from prims.dispatch.impl import require
from prims.harness.peers.torch import cudnn_graph
from prims.harness.peers.torch.formula import (
    OLD,
    Descs,
    Formula,
    Function,
    Tensors,
    require_one_float_type,
    with_post_ops,
)
from prims.kinds import post_ops
from prims.kinds.attr import Attr
from prims.kinds.conv.convolution import Filtering
from prims.kinds.window import is_within_one_image
from prims.memory import MemoryDesc
from prims.memory.tags import Tag, channels_last


def formulas(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    if op.border != "constant":
        yield from _with_border(op, attr, descs)
        return
    if op.src.dtype.is_integer:
        yield cudnn_graph.int8_convolution(op, attr, descs)
        return
    require(not attr.scales, "none takes scales with wide operands")
    require_one_float_type(op)
    require(op.is_forward or not op.src.dtype.is_complex, "PyTorch has complex gradients only through autograd")
    # PyTorch converts every tensor to channels-last if the strides of any one suggest it, even on size-1 axes.
    rank, first = op.src.ndim, op.factors[0]
    layout = channels_last(rank) if descs[first].axis_order[-1] == 1 else Tag(tuple(range(rank)))
    for name, desc in op.tensors().items():
        if desc.ndim == rank and (desc.is_any or desc.matches(layout)):
            descs[name] = desc.with_format(layout)
    padding = _Padding.of(op)
    window = (op.stride, padding.both, op.dilation)
    geometry = (*window, op.is_transposed, padding.output if op.is_transposed else [0] * op.spatial_rank, op.groups)
    prepare, gradient = functools.partial(_prepared, op, layout, padding), descs[op.result]
    if op.prop == "backward_data" and not op.is_transposed and padding.is_unequal:
        gradient = gradient.like((*gradient.dims[:2], *padding.padded(op.image_sizes)))
    if op.prop == "backward_weights" and (op.flip or op.has_group_axis or op.is_transposed):
        natural, gradient = _gradient_layout(op, layout), _weights_desc(op, layout)
        descs |= {op.result: natural} if op.diff_weights.is_any else {}

    def forward(t: Tensors) -> Any:
        return torch.convolution(t["src"], t["weights"], t.get("bias"), *geometry)

    def backward(t: Tensors) -> Any:
        # The gradient takes its shape and layout from the tensor that it is the gradient of, which is not read.
        model = t["diff_dst"].new_empty_strided(gradient.dims, gradient.strides)
        wanted = [op.prop == "backward_data", op.prop == "backward_weights", op.diff_bias is not None]
        tensors = (t["diff_dst"], t.get("src", model), t.get("weights", model))
        gradients = torch.ops.aten.convolution_backward(*tensors, [op.dst.dims[1]], *geometry, wanted)
        return gradients[0] if wanted[0] else _our_gradient(op, gradients[1])

    formula = Formula("cuDNN", forward if op.is_forward else backward, False, prepare)
    if padding.is_unequal and _image(op) == op.result:
        whole = formula.function
        crop = (..., *(slice(low, low + size) for (low, _), size in zip(padding.margins, op.image_sizes, strict=True)))
        formula = formula._replace(function=lambda t: whole(t)[crop], finish=lambda view, t: view)
    yield with_post_ops(formula, attr)

    ends_in_relu = attr.post_ops[-1:] == (post_ops.Eltwise("relu"),)
    if op.is_forward and ends_in_relu and not op.is_transposed and torch.cuda.is_available():
        for formula in _fused_by_cudnn(op, attr.post_ops[:-1], (*window, op.groups)):
            yield formula._replace(prepare=prepare)


def _with_border(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    """PyTorch pads first, in a pass of its own, as `nn.Conv2d` does."""
    require(op.prop != "backward_data", "PyTorch folds a border's gradient only through autograd")
    require(not op.src.dtype.is_integer, "cuDNN pads with zeros alone")
    pad, padded = _padder(op.border, op.image_sizes, op.padding), op.padded()
    inner = dict(descs, src=descs["src"].like(padded.src.dims))

    def after_padding(function: Function, t: Tensors) -> Any:
        return function({**t, "src": pad(t["src"])})

    for formula in formulas(op.replace(src=padded.src, padding=padded.padding), attr, inner):
        descs |= {name: desc for name, desc in inner.items() if name != "src"}
        yield formula._replace(function=functools.partial(after_padding, formula.function))


def _padder(mode: str, sizes: Sequence[int], padding: Sequence[tuple[int, int]], value: float = 0) -> Callable:
    is_near = is_within_one_image(mode, sizes, padding)
    require(mode != "symmetric" and is_near, "PyTorch has no {} padding of {}", mode, padding)
    widths = [max(width, 0) for pair in reversed(padding) for width in pair]
    return lambda image: functional.pad(image, widths, mode, value)


def filter(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    """As a convolution of one channel. cupyx.scipy is the closer peer, which examples/filter_time.py runs."""
    require_one_float_type(op)
    require(op.src.ndim <= 3 and not op.value_imag, "PyTorch has no such filter")
    pad, convolve = _padder(op.mode, op.src.dims, op.padding, op.value), getattr(functional, f"conv{op.src.ndim}d")
    is_even = op.mode == "constant" and not op.value and all(low == high for low, high in op.padding)

    def prepare(t: Tensors) -> Tensors:
        weights = t["weights"].flip(tuple(range(op.src.ndim))) if op.flip else t["weights"]
        return {**t, "weights": (weights.conj_physical() if op.conjugate else weights)[None, None]}

    def function(t: Tensors) -> Any:
        if is_even:
            return convolve(t["src"][None, None], t["weights"], padding=[low for low, _ in op.padding])[0, 0]
        return convolve(pad(t["src"][None, None]), t["weights"])[0, 0]

    yield Formula("cuDNN", function, False, prepare)


def _fused_by_cudnn(op: Any, before_relu: tuple, window: tuple) -> Iterator[Formula]:
    def relu(t: Tensors) -> Any:
        return torch.cudnn_convolution_relu(t["src"], t["weights"], t.get("bias"), *window)

    def add_relu(name: str, scale: float) -> Function:
        return lambda t: torch.cudnn_convolution_add_relu(
            t["src"], t["weights"], t[name], scale, t.get("bias"), *window
        )

    match before_relu:
        case ():
            yield Formula("cuDNN fused", relu, worth_compiling=False)
        case (post_ops.Binary(alg="add", desc=desc, name=name),) if desc.dims == op.dst.dims:
            yield Formula("cuDNN fused", add_relu(str(name), 1), worth_compiling=False)
        case (post_ops.Sum(scale=scale, zero_point=0),) if scale:
            yield Formula("cuDNN fused", add_relu(OLD, scale), worth_compiling=False)


class _Padding(NamedTuple):
    """PyTorch pads both sides alike. cuDNN itself does not have to, so the rest is no part of what is timed: an input
    image gets margins of zeros ahead of time, and an output image is a view of one with margins."""

    both: list[int]
    margins: list[tuple[int, int]]
    output: list[int]  # the padded image's pixels beyond the last window

    @staticmethod
    def of(op: Filtering) -> "_Padding":
        found = _Padding([], [], [])
        axes = zip(op.image_sizes, op.window_counts, op.stride, op.filter, op.dilation, op.padding, strict=True)
        for size, count, step, taps, gap, (low, _) in axes:
            high = (count - 1) * step + (taps - 1) * gap + 1 - size - low  # as much as the last window reads
            both = low if 0 <= low - high < step else max(0, min(low, high))
            margin = max(high - both, 0)
            require(low >= 0 and both + margin - high < step, "PyTorch has no negative padding")
            found.both.append(both)
            found.margins.append((low - both, margin))
            found.output.append(both + margin - high)
        return found

    @property
    def is_unequal(self) -> bool:
        return any(map(any, self.margins))

    def padded(self, sizes: Sequence[int]) -> list[int]:
        return [size + sum(pair) for size, pair in zip(sizes, self.margins, strict=True)]


def _image(op: Filtering) -> str:
    """The argument that the window slides over."""
    name = "dst" if op.is_transposed else "src"
    return name if name in op.tensors() else f"diff_{name}"


def _weights_desc(op: Filtering, layout: Tag) -> MemoryDesc:
    first, second = (op.src, op.dst) if op.is_transposed else (op.dst, op.src)
    return MemoryDesc((first.dims[1], second.dims[1] // op.groups, *op.filter), op.weights.dtype, layout)


def _gradient_layout(op: Filtering, layout: Tag) -> MemoryDesc:
    """Our description of the diff_weights that PyTorch writes in `layout`."""
    is_view = not op.is_transposed or op.has_group_axis or op.groups == 1
    require(is_view, "PyTorch's gradient has groups of input channels, which only a group axis describes")
    require(not op.flip or set(op.filter) == {1}, "PyTorch has no gradient of a flipped filter")
    desc = _weights_desc(op, layout)
    desc = desc.reshape(op.groups, desc.dims[0] // op.groups, *desc.dims[1:])
    return (desc.permute(0, 2, 1, *range(3, desc.ndim)) if op.is_transposed else desc).reshape(op.weights.dims)


def _our_gradient(op: Filtering, gradient: Any) -> Any:
    """A view of PyTorch's diff_weights, with our order of axes."""
    return gradient.unflatten(0, (op.groups, -1)).transpose(1, 2) if op.is_transposed else gradient


def _prepared(op: Filtering, layout: Tag, padding: _Padding, tensors: Tensors) -> dict[str, Any]:
    """The arguments in PyTorch's form. cuDNN flips and scales for nothing, so both are done ahead of time."""
    found = dict(tensors)
    if padding.is_unequal and (image := found.get(_image(op))) is not None:
        padded = functional.pad(image, [amount for pair in reversed(padding.margins) for amount in pair])
        desc = MemoryDesc(tuple(padded.shape), op.src.dtype, layout)
        found[_image(op)] = image.new_empty_strided(desc.dims, desc.strides).copy_(padded)
    if op.alpha != 1:
        found |= {name: found[name] * op.alpha for name in (op.factors[1], "bias") if name in found}
    if "weights" in found and (op.flip or op.has_group_axis or op.is_transposed):
        desc, weights = _weights_desc(op, layout), found["weights"]
        weights = weights.reshape(op.groups, -1, op.src.dims[1] // op.groups, *op.filter)
        weights = weights.flip(tuple(range(3, weights.ndim))) if op.flip else weights
        weights = weights.transpose(1, 2) if op.is_transposed else weights
        found["weights"] = weights.new_empty_strided(desc.dims, desc.strides).copy_(weights.flatten(0, 1))
    return found


def pointwise_depthwise(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    types = {op.middle_dtype, *[descs[name].dtype for name in ("src", "weights", "depthwise_weights", "dst")]}
    require(len(types) == 1 and op.src.dtype.is_float and not op.middle_scale, "PyTorch takes one floating-point type")
    (top, bottom), (left, right) = op.padding

    def pointwise(t: Tensors) -> Any:
        return torch.conv2d(t["src"], t["weights"], t.get("bias"))

    first = with_post_ops(Formula("", pointwise), Attr(op.between)).function

    def both(t: Tensors) -> Any:
        middle, padding = first(t), (top, left)
        if (top, left) != (bottom, right):
            middle, padding = torch.constant_pad_nd(middle, (left, right, top, bottom)), (0, 0)
        return torch.conv2d(
            middle, t["depthwise_weights"], t.get("depthwise_bias"), op.stride, padding, 1, op.dst.dims[1]
        )

    yield with_post_ops(Formula("cuDNN", both), attr)
