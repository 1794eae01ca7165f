"""Convolution in one to three spatial dims, with its two backward passes."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from prims.errors import InvalidArguments
from prims.kinds.algorithms import choice
from prims.kinds.attr import Attr, Quantization
from prims.kinds.frozen import flag, integer, real
from prims.kinds.layer import Layer
from prims.kinds.operation import tensor
from prims.kinds.window import BORDERS, Padding, PerAxis, is_within_one_image, output_sizes, padding_pairs, per_axis
from prims.memory import DType, DTypeLike, MemoryDesc, dtypes
from prims.memory.tags import Block, Tag, channels_last

Pairs = tuple[tuple[int, int], ...]

PADDING_MODES = ("zeros", *BORDERS[1:])


class Filtering(Layer):
    """A layer whose weights are a window that slides over an image: over src, or if `is_transposed` over dst."""

    is_transposed: ClassVar[bool] = False

    stride: tuple[int, ...]
    padding: Pairs
    padding_mode: str
    dilation: tuple[int, ...]
    groups: int
    flip: bool
    alpha: float
    beta: float

    def __init__(
        self,
        src: MemoryDesc,
        weights: MemoryDesc,
        bias: MemoryDesc | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        padding_mode: str = "zeros",
        dilation: PerAxis = 1,
        groups: int = 1,
        flip: bool = False,
        alpha: float = 1.0,
        beta: float = 0.0,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
        diff_src: MemoryDesc | None = None,
        diff_weights: MemoryDesc | None = None,
        diff_bias: MemoryDesc | None = None,
        diff_dst: MemoryDesc | None = None,
    ) -> None:
        prop = self._prop(prop)
        groups, channels = _check_channels(tensor("src", src), tensor("weights", weights), integer("groups", groups, 1))

        sizes = src.dims[2:]
        stride, dilation = per_axis("stride", stride, len(sizes)), per_axis("dilation", dilation, len(sizes))
        extents = [(taps - 1) * gap + 1 for taps, gap in zip(weights.dims[-len(sizes) :], dilation, strict=True)]
        pairs, outputs = self._slide(sizes, extents, stride, padding, diff_dst if dst is None else dst)
        dims = (src.dims[0], channels, *outputs)

        self._set(prop=prop, src=src, weights=weights, alpha=real("alpha", alpha), beta=real("beta", beta))
        self._set_bias_and_dst(bias, _activation_like(src, dims, src.dtype, groups), dst, dst_dtype)
        self._set(stride=stride, padding=pairs, dilation=dilation, groups=groups, flip=flag("flip", flip))
        self._set(padding_mode=self._mode(choice("padding_mode", padding_mode, PADDING_MODES)))
        self._set_gradients(diff_dst=diff_dst, diff_src=diff_src, diff_weights=diff_weights, diff_bias=diff_bias)

    @staticmethod
    def _slide(
        sizes: Sequence[int], extents: Sequence[int], stride: Sequence[int], padding: Padding, given: object
    ) -> tuple[Pairs, Sequence[int]]:
        """The padding, and dst's spatial sizes. `given` is what the caller passed as dst, not yet validated."""
        pairs = padding_pairs(padding, sizes, extents, stride)
        return pairs, output_sizes(sizes, extents, stride, pairs)

    def _mode(self, mode: str) -> str:
        if mode != "zeros" and self.is_transposed:
            raise InvalidArguments(f"padding_mode is {mode!r}, but a deconvolution's padding only crops")
        for axis, (size, pair) in enumerate(
            zip(self.image_sizes, self.padding, strict=True) if mode != "zeros" else ()
        ):
            is_mirrored = mode in ("reflect", "symmetric")
            if max(pair) > 0 and (not size or (is_mirrored and not is_within_one_image(mode, [size], [pair]))):
                raise InvalidArguments(
                    f"padding {pair} on spatial axis {axis} is too wide for padding_mode {mode!r}: the input has "
                    f"{size} elements there, which give a border of at most {max(0, size - (mode == 'reflect'))}"
                )
        return mode

    @property
    def border(self) -> str:
        """What the windows meet beyond the image, as a mode of `Pad`. With no padding it is "constant"."""
        is_zero = self.padding_mode == "zeros" or all(max(pair) <= 0 for pair in self.padding)
        return "constant" if is_zero else self.padding_mode

    @property
    def image_sizes(self) -> tuple[int, ...]:
        """The spatial sizes of the activation that the window slides over."""
        return (self.dst if self.is_transposed else self.src).dims[2:]

    @property
    def window_counts(self) -> tuple[int, ...]:
        """The spatial sizes of the other one, which has an element for each place of the window."""
        return (self.src if self.is_transposed else self.dst).dims[2:]

    @property
    def spatial_rank(self) -> int:
        return self.src.ndim - 2

    @property
    def filter(self) -> tuple[int, ...]:
        """The number of taps on each spatial axis."""
        return self.weights.dims[-self.spatial_rank :]

    @property
    def has_group_axis(self) -> bool:
        """Whether the weights have the extra leading dim."""
        return self.weights.ndim > self.src.ndim

    @property
    def blend(self) -> tuple[float, float]:
        return self.alpha, self.beta

    @property
    def sum_length(self) -> int:
        if self.prop == "backward_weights":
            return self.dst.dims[0] * math.prod(self.dst.dims[2:])
        return (self.src if self.is_forward else self.dst).dims[1] // self.groups * math.prod(self.filter)

    def bias_view(self, bias: MemoryDesc) -> MemoryDesc:
        return bias.expand_rank(self.dst.ndim).permute(0, -1, *range(1, self.dst.ndim - 1))

    def default_layout(self, name: str, known: Mapping[str, MemoryDesc]) -> MemoryDesc:
        """Weights have their input channels last, but a deconvolution's backward passes read dst's as inputs.

        An activation follows the other one, or is channels-last.
        """
        desc = self.tensors()[name]
        if name.endswith("weights"):
            inner = self.has_group_axis + (0 if self.is_transposed and not self.is_forward else 1)
            return desc.with_format(Tag((*(axis for axis in range(desc.ndim) if axis != inner), inner)))
        if name.endswith("bias"):
            return MemoryDesc(desc.dims, desc.dtype)
        other = next((model for key, model in known.items() if key.endswith(("src", "dst"))), None)
        if other is None:
            return desc.with_format(channels_last(desc.ndim))
        return _activation_like(other, desc.dims, desc.dtype, self.groups)

    def carried_axes(self, name: str) -> Mapping[int, int]:
        if self.prop == "backward_weights":
            if self.has_group_axis or (name == "src" and self.groups > 1):
                return {}
            return {1: 1 if name == "src" else 0}
        if name != "weights":
            return {0: 0}
        if self.has_group_axis and self.groups == 1:
            return {1 if self.is_forward else 2: 1}
        if self.has_group_axis:
            return {}
        return {0: 1} if self.is_forward else {1: 1} if self.groups == 1 else {}

    def scales_on_load(self, name: str, attr: Attr) -> bool:
        return super().scales_on_load(name, attr) and not self.channels_per_value(name, attr.scales[name])

    def channels_per_value(self, name: str, form: Quantization) -> int:
        """With groups: how many neighbouring channels of the result share each of a factor's scales or zero points.

        It is 0 unless the values, as they are stored, follow the result's channels and nothing else.
        """
        if self.groups == 1 or self.prop == "backward_weights" or name not in self.factors:
            return 0
        varying = form.varying_axes(name, self.tensors()[name])
        outputs = self.tensors()[self.result].dims[1] // self.groups
        if name != "weights":
            groups, rest = divmod(varying.get(1, 0), self.tensors()[name].dims[1] // self.groups)
            return groups * outputs if varying.keys() == {1} and not rest else 0
        if not self.has_group_axis:
            return 0
        channel_axis = 1 if self.is_forward else 2
        if varying.keys() == {0, channel_axis} and varying[0] == 1:
            return varying[channel_axis]
        return varying[0] * outputs if varying.keys() == {0} else 0

    def operation_count(self) -> int:
        return 2 * self.src.dims[0] * math.prod(self.window_counts) * self.weights.size


class Convolution(Filtering):
    """dst[n, oc, o] = bias[oc] + the sum over ic and taps k of src[n, ic, o*stride + k*dilation - low] * w[oc, ic, k].

    `weights` is [OC, IC / groups, ...], or [groups, OC / groups, IC / groups, ...]. `flip` reverses the taps, which
    makes it a true convolution. Each output becomes alpha * value + beta * its old value, before any post-op.
    A backward descriptor states the forward problem; a gradient has its tensor's layout unless it is given. Over
    complex numbers a backward pass is the adjoint: dgrad conjugates the weights, and wgrad src.
    """

    kind = "convolution"
    takes_complex = True
    DTYPES = (*dtypes.IN_PRODUCTS, dtypes.s16, dtypes.u16)

    def padded(self) -> "Convolution":
        """The forward pass on an image that has the border as part of it."""
        sizes = [size + low + max(high, 0) for size, (low, high) in zip(self.image_sizes, self.padding, strict=True)]
        src, padding = self.src.like((*self.src.dims[:2], *sizes)), [(0, min(high, 0)) for _, high in self.padding]
        return Convolution(
            src,
            self.weights,
            stride=self.stride,
            padding=padding,
            dilation=self.dilation,
            groups=self.groups,
            flip=self.flip,
        )

    def conjugates(self, name: str) -> bool:
        is_saved = not self.is_forward and name in ("src", "weights")
        return is_saved and getattr(self, name).dtype.is_complex

    def _demands(self) -> list[str]:
        has_shorts = any(desc.dtype in (dtypes.s16, dtypes.u16) for desc in self.tensors().values())
        return super()._demands() + ["padding_mode"] * (self.border != "constant") + ["16-bit integers"] * has_shorts


def _check_channels(src: MemoryDesc, weights: MemoryDesc, groups: int) -> tuple[int, int]:
    """The number of groups and of output channels."""
    if not 3 <= src.ndim <= 5:
        raise InvalidArguments(f"src has dims {src.dims}, but a convolution needs N, C and one to three spatial dims")
    if weights.ndim == src.ndim + 1:
        if groups not in (1, weights.dims[0]) or weights.dims[0] == 0:
            raise InvalidArguments(f"groups is {groups}, but weights {weights.dims} has {weights.dims[0]} groups")
        groups, channels, inputs = weights.dims[0], weights.dims[0] * weights.dims[1], weights.dims[2]
    elif weights.ndim == src.ndim:
        channels, inputs = weights.dims[:2]
    else:
        raise InvalidArguments(f"weights {weights.dims} must have the rank of src {src.dims}, or one more for groups")
    if inputs * groups != src.dims[1]:
        hint = ". Weights with one more dim than src have groups first" if weights.ndim > src.ndim else ""
        hint += ". Weights have their output channels first" * (weights.ndim == src.ndim and channels == src.dims[1])
        raise InvalidArguments(
            f"src {src.dims} has {src.dims[1]} channels, but weights {weights.dims} with groups={groups} takes "
            f"{inputs * groups}. Dims are in logical order, N, C, spatial, whatever the layout{hint}"
        )
    if channels % groups:
        raise InvalidArguments(f"groups={groups} does not divide the {channels} output channels of {weights.dims}")
    if 0 in weights.dims[2 - src.ndim :]:
        raise InvalidArguments(f"weights {weights.dims} has an empty filter")
    return groups, channels


def _activation_like(model: MemoryDesc, dims: tuple[int, ...], dtype: DType, groups: int) -> MemoryDesc:
    """`model`'s layout for the other activation. A group-major layout (GNDHWC) keeps one block for each group."""
    if groups > 1 and model.blocks == (Block(1, model.dims[1] // groups),) and model.axis_order[0] == 1:
        return MemoryDesc(dims, dtype, Tag(model.axis_order, (Block(1, max(1, dims[1] // groups)),)))
    return model.like(dims, dtype)
