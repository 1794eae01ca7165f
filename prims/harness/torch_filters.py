"""A convolution's or a deconvolution's filter and padding, as PyTorch states them.

PyTorch has no group axis and no flip, and its deconvolution has the weights [IC, OC / G, ...].
"""

from collections.abc import Mapping
from typing import Any

from prims.dispatch.impl import require
from prims.kinds.convolution import Filtering
from prims.memory import MemoryDesc
from prims.memory.tags import Tag


def output_padding(op: Filtering) -> list[int]:
    """PyTorch pads both sides by our low amount. That is the same problem if it leaves as many windows."""
    axes = zip(op.image_sizes, op.window_counts, op.stride, op.filter, op.dilation, op.padding, strict=True)
    spare = [
        size + 2 * low - (count - 1) * step - (taps - 1) * gap - 1 for size, count, step, taps, gap, (low, _) in axes
    ]
    require(all(0 <= n < step for n, step in zip(spare, op.stride, strict=True)), "PyTorch pads both sides alike")
    return spare if op.is_transposed else [0] * op.spatial_rank


def weights_desc(op: Filtering, layout: Tag) -> MemoryDesc:
    first, second = (op.src, op.dst) if op.is_transposed else (op.dst, op.src)
    return MemoryDesc((first.dims[1], second.dims[1] // op.groups, *op.filter), op.weights.dtype, layout)


def gradient_layout(op: Filtering, layout: Tag) -> MemoryDesc:
    """Our description of the diff_weights that PyTorch writes in `layout`."""
    is_view = not op.is_transposed or op.has_group_axis or op.groups == 1
    require(is_view, "PyTorch's gradient has groups of input channels, which only a group axis describes")
    require(not op.flip or set(op.filter) == {1}, "PyTorch has no gradient of a flipped filter")
    desc = weights_desc(op, layout)
    desc = desc.reshape(op.groups, desc.dims[0] // op.groups, *desc.dims[1:])
    return (desc.permute(0, 2, 1, *range(3, desc.ndim)) if op.is_transposed else desc).reshape(op.weights.dims)


def our_gradient(op: Filtering, gradient: Any) -> Any:
    """A view of PyTorch's diff_weights, with our order of axes."""
    return gradient.unflatten(0, (op.groups, -1)).transpose(1, 2) if op.is_transposed else gradient


def prepared(op: Filtering, layout: Tag, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments in PyTorch's form. cuDNN flips and scales for nothing, so both are done ahead of time."""
    found = dict(tensors)
    if op.alpha != 1:
        found |= {name: found[name] * op.alpha for name in (op.factors[1], "bias") if name in found}
    if "weights" in found and (op.flip or op.has_group_axis or op.is_transposed):
        desc, weights = weights_desc(op, layout), found["weights"]
        weights = weights.reshape(op.groups, -1, op.src.dims[1] // op.groups, *op.filter)
        weights = weights.flip(tuple(range(3, weights.ndim))) if op.flip else weights
        weights = weights.transpose(1, 2) if op.is_transposed else weights
        found["weights"] = weights.new_empty_strided(desc.dims, desc.strides).copy_(weights.flatten(0, 1))
    return found
