"""f16 and bf16 channels-last forward convolution on Hopper, in one to three spatial dims."""

import math
from collections.abc import Iterator, Sequence

import prims
from prims import codegen
from prims.runtime.tensor_map import Window

from .choice import Shape
from .product import Axis, HopperProduct, Loader, Product, ints, is_mappable, map_layout, matrix_loader
from .tile import TILE_K

_MOST_STRIDE = 8
_WINDOW_BITS = {1: 16, 2: 8, 3: 5}  # by spatial rank: the width of a corner (signed) and of a tap's offset


class Convolution(HopperProduct):
    name = "hopper:conv"
    kind = "convolution"

    def describe(self, op: prims.Convolution, problem: codegen.Problem) -> Product:
        src, weights, dst = (problem.descs[name] for name in ("src", "weights", "dst"))
        inputs, outputs = src.dims[1] // op.groups, dst.dims[1] // op.groups
        # The last step of a tap would otherwise read the next group's channels, where a NaN survives a zero weight.
        prims.require(
            op.groups == 1 or inputs % TILE_K == 0, "a group has {} input channels, needs a multiple of 64", inputs
        )
        steps_per_tap = -(-inputs // TILE_K)
        pixels, rows, taps = _pixels(dst), dst.size // dst.dims[1], math.prod(op.filter)
        read = min(src.size // rows, taps * src.dims[1])  # for each output pixel; a stride may skip some of src
        traffic = 2 * (read + dst.dims[1]), 2 * weights.size
        return Product(
            "conv",
            problem,
            Shape(op.groups, rows, outputs, steps_per_tap * taps, *traffic),
            rows=_image_loader(op, src, steps_per_tap),
            columns=_filter_loader(op, weights, steps_per_tap),
            column_axis=1,
            dst_axes=pixels and [(outputs, dst.strides[1]), pixels, (op.groups, outputs * dst.strides[1])],
            result_fields=ints([outputs, *dst.dims[2:]]),
            constants=(("kSpatialRank", op.spatial_rank),),
        )

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        src, weights = prims.MemoryDesc((1, 64, 8, 8), "f16", "nhwc"), prims.MemoryDesc((64, 64, 3, 3), "f16", "any")
        op = prims.Convolution(src, weights, prims.MemoryDesc((64,), "f32"), padding=1)
        yield op, prims.Attr([prims.post_ops.Eltwise("relu")])
        yield op, prims.Attr([prims.post_ops.Binary("add", op.dst)])


def _image_loader(op: prims.Convolution, src: prims.MemoryDesc, steps_per_tap: int) -> Loader:
    channels, spatial = src.dims[1] // op.groups, range(op.spatial_rank - 1, -1, -1)
    axes = [(src.dims[axis], src.strides[axis]) for axis in (1, *[2 + axis for axis in spatial], 0)]
    prims.require(is_mappable(axes), "src is {}, needs channels last and pixels a multiple of 8 elements apart", src)
    is_pointwise = set(op.filter) == set(op.stride) == {1} and set(op.padding) == {(0, 0)}
    if is_pointwise and (pixels := _pixels(src)):
        return matrix_loader("src", pixels, (channels, 1), [(op.groups, channels)], [op.groups])

    lower, upper, fields = [], [], [steps_per_tap, channels]
    limit = 2 ** (_WINDOW_BITS[op.spatial_rank] - 1)
    for axis in spatial:
        (low, high), stride, span = op.padding[axis], op.stride[axis], (op.filter[axis] - 1) * op.dilation[axis]
        prims.require(stride <= _MOST_STRIDE, "the stride is {}, but the most is {}", stride, _MOST_STRIDE)
        fits = low <= limit and -limit <= high - span < limit and span < 2 * limit - 1
        prims.require(fits, "padding ({}, {}) and a span of {} exceed the reach of {}", low, high, span + 1, limit)
        lower.append(-low)
        upper.append(high - span)
        fields += [op.dst.dims[2 + axis], op.filter[axis], stride, op.dilation[axis] if span else 1, low]
    window = Window(tuple(lower), tuple(upper), op.stride[::-1])

    def loader(extent: int, is_shared: bool) -> tuple[str, prims.Struct]:
        layout = map_layout(axes, ())._replace(box=(TILE_K, extent // 2 if is_shared else extent), window=window)
        value = prims.Struct((prims.TensorMap(prims.Arg("src"), layout), ints(fields)))
        return f"WindowLoader<{extent}, {is_shared:d}, {op.spatial_rank}>", value

    return loader


def _filter_loader(op: prims.Convolution, weights: prims.MemoryDesc, steps_per_tap: int) -> Loader:
    axes = list(zip(weights.dims, weights.strides, strict=True))
    if not op.has_group_axis:
        size, stride = axes[0]
        axes[:1] = [(op.groups, size // op.groups * stride), (size // op.groups, stride)]
    groups, outputs, inputs, *filter_axes = axes
    taps = _merged(filter_axes)
    prims.require(
        taps and is_mappable([inputs, outputs, taps, groups]),
        "weights is {}, needs input channels last and a multiple of 8 of them",
        weights,
    )
    assert taps is not None
    fields = ints([steps_per_tap, *((taps[0] - 1, -1) if op.flip else (0, 1))])

    def loader(extent: int, is_shared: bool) -> tuple[str, prims.Struct]:
        layout = map_layout([inputs, outputs, taps, groups], (TILE_K, extent // 2 if is_shared else extent))
        return f"FilterLoader<{extent}, {is_shared:d}>", prims.Struct(
            (prims.TensorMap(prims.Arg("weights"), layout), fields)
        )

    return loader


def _pixels(desc: prims.MemoryDesc) -> Axis | None:
    """The images and their spatial axes as one axis, if they are evenly spaced."""
    axes = list(zip(desc.dims, desc.strides, strict=True))
    return None if desc.blocks else _merged([axes[0], *axes[2:]])


def _merged(axes: Sequence[Axis]) -> Axis | None:
    """Axes, outermost first, as one."""
    count, step = 1, 0
    for size, stride in reversed(axes):
        if size > 1 and count > 1 and stride != count * step:
            return None
        count, step = count * size, stride if count == 1 else step
    return count, step
