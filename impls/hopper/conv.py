"""Channels-last forward convolution on Hopper, in one to three spatial dims: f16, bf16, tf32, fp8 and int8."""

import math
from collections.abc import Iterator

import prims
from prims import codegen
from prims.runtime.tensor_map import Window

from .arithmetic import Arithmetic, arithmetic
from .choice import Shape
from .factor import Axis, Factor, Loader, axes_of, ints, is_mappable, map_layout, merged
from .product import HopperImpl, Product, launches, result_output

_MOST_STRIDE = 8
_WINDOW_BITS = {1: 16, 2: 8, 3: 5}  # by spatial rank: the width of a corner (signed) and of a tap's offset


class Convolution(HopperImpl):
    name = "hopper:conv"
    kind = "convolution"

    def instances(self, op: prims.Convolution, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        how, problem = arithmetic(op.src.dtype, op.weights.dtype, attr, op.sum_length), codegen.Problem(op, attr)
        prims.require(not how.planes, "src and weights are f32, which needs fpmath='tf32'")
        for name in op.factors:
            prims.require(not problem.descs[name].blocks, "{} is blocked: {}", name, problem.descs[name])
            prims.require(not problem.scales_on_load(name), "the scale of {} varies along the sum", name)

        src, weights, dst = (problem.descs[name] for name in ("src", "weights", "dst"))
        inputs, outputs = src.dims[1] // op.groups, dst.dims[1] // op.groups
        # The last step of a tap would otherwise read the next group's channels, where a NaN survives a zero weight.
        is_whole = op.groups == 1 or inputs % how.tile_k == 0
        prims.require(is_whole, "a group has {} input channels, needs a multiple of {}", inputs, how.tile_k)

        steps_per_tap, rows, taps = -(-inputs // how.tile_k), dst.size // dst.dims[1], math.prod(op.filter)
        read = min(src.size // rows, taps * src.dims[1])  # for each output pixel; a stride may skip some of src
        row_bytes, pixels = read * how.itemsize + dst.dims[1] * dst.dtype.itemsize, _pixels(dst)
        axes = pixels and [(outputs, dst.strides[1]), pixels, (op.groups, outputs * dst.strides[1])]
        product = Product(
            "conv",
            how,
            Shape(op.groups, rows, outputs, steps_per_tap * taps, row_bytes, weights.nbytes),
            _image_loader(op, src, how, steps_per_tap),
            _filter_loader(op, weights, how, steps_per_tap),
            result_output(problem, 1, axes, frozenset([1]), [outputs, *dst.dims[2:]]),
            (("kSpatialRank", op.spatial_rank),),
        )
        for name, launch in launches(product, target):
            yield prims.Plan([launch], problem.descs, name=name)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        src, weights = prims.MemoryDesc((1, 64, 8, 8), "f16", "nhwc"), prims.MemoryDesc((64, 64, 3, 3), "f16", "any")
        op = prims.Convolution(src, weights, prims.MemoryDesc((64,), "f32"), padding=1)
        yield op, prims.Attr([prims.post_ops.Eltwise("relu")])
        yield op, prims.Attr([prims.post_ops.Binary("add", op.dst)])


def _image_loader(op: prims.Convolution, src: prims.MemoryDesc, how: Arithmetic, steps_per_tap: int) -> Loader:
    channels, spatial = src.dims[1] // op.groups, range(op.spatial_rank - 1, -1, -1)
    axes = [(src.dims[axis], src.strides[axis]) for axis in (1, *[2 + axis for axis in spatial], 0)]
    prims.require(
        is_mappable(axes, how.itemsize), "src is {}, needs channels last and pixels a multiple of 16 bytes apart", src
    )
    is_pointwise = set(op.filter) == set(op.stride) == {1} and set(op.padding) == {(0, 0)}
    if is_pointwise and (pixels := _pixels(src)):
        return Factor(prims.Arg("src"), pixels, (channels, 1), [(op.groups, channels)]).loader(how, [op.groups])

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

    def loader(extent: int, is_shared: bool) -> codegen.Piece:
        layout = map_layout(axes, (how.tile_k,), how.itemsize)
        layout = layout._replace(box=(how.tile_k, extent // 2 if is_shared else extent), window=window)
        value = prims.Struct((prims.TensorMap(prims.Arg("src"), layout), ints(fields)))
        return codegen.Piece(f"WindowLoader<{extent}, {is_shared:d}, {op.spatial_rank}>", value)

    return loader


def _filter_loader(op: prims.Convolution, weights: prims.MemoryDesc, how: Arithmetic, steps_per_tap: int) -> Loader:
    axes = list(zip(weights.dims, weights.strides, strict=True))
    if not op.has_group_axis:
        size, stride = axes[0]
        axes[:1] = [(op.groups, size // op.groups * stride), (size // op.groups, stride)]
    groups, outputs, inputs, *filter_axes = axes
    taps = merged(filter_axes[::-1])
    prims.require(
        taps and is_mappable([inputs, outputs, taps, groups], how.itemsize),
        "weights is {}, needs input channels last and a multiple of 16 bytes of them",
        weights,
    )
    assert taps is not None
    fields = ints([steps_per_tap, *((taps[0] - 1, -1) if op.flip else (0, 1))])

    def loader(extent: int, is_shared: bool) -> codegen.Piece:
        box = how.tile_k, extent // 2 if is_shared else extent
        layout = map_layout([inputs, outputs, taps, groups], box, how.itemsize)
        value = prims.Struct((prims.TensorMap(prims.Arg("weights"), layout), fields))
        return codegen.Piece(f"FilterLoader<{extent}, {is_shared:d}>", value)

    return loader


def _pixels(desc: prims.MemoryDesc) -> Axis | None:
    """The images and their spatial axes as one axis, if they are evenly spaced."""
    *spatial, _, images = axes_of(desc)
    return merged([*spatial, images])
