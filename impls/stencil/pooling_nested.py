"""Pooling over large windows as other primitives: a reduction, or two smaller poolings."""

import math
from collections.abc import Iterator

import prims
from prims.memory.tags import Tag

from ..common.hardware import VECTOR_BYTES
from ..common.instanced import Instanced

_MIN_TAPS = 65  # smaller windows are unrolled
_THREADS_PER_SM = 1024  # with this many, a thread for each vector of dst hides the latency of its loop
_MIN_OVERLAP = 4  # windows over each element. With fewer, the intermediate costs more than reading src again


class Pooling(Instanced):
    """Over the whole image, or over few large windows, as a reduction: its threads share each window."""

    name = "nested:pooling"
    kind = "pooling"
    attrs = ("post_ops", "scales", "zero_points", "deterministic")

    def instances(self, op: prims.Pooling, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        prims.require(op.is_forward and op.workspace is None, "a reduction has neither a gradient nor a workspace")
        is_global = op.kernel == op.src.dims[2:] and not any(low or high for low, high in op.padding)
        if not is_global:
            _require_few_large_windows(op, attr, target)
        descs = prims.resolve_layouts(op, attr)
        src, axes = descs["src"], range(2, op.src.ndim)
        if not is_global:
            src, axes = _windows(op, src), range(src.ndim, 2 * src.ndim - 2)
        reduction = prims.Reduction(
            src, "max" if op.alg == "max" else "mean", axes, keepdims=is_global, dst=descs["dst"]
        )
        for pd in prims.PrimitiveDesc(reduction, target, attr.with_operands(descs)).alternatives():
            prims.require(is_global or pd.impl_name.endswith("_lines"), "its reduction would run on the catch-all")
            step = prims.Nested(pd, {name: prims.Arg(name) for name in pd.parameters})
            yield prims.Plan([step], descs, name=pd.instance_name)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        yield prims.Pooling(prims.MemoryDesc((64, 2048, 7, 7), "f16", "nhwc"), "avg_exclude_padding", 7), prims.Attr()
        yield prims.Pooling(prims.MemoryDesc((8, 256, 32, 64), "f16", "nhwc"), "max", (16, 32)), prims.Attr()


def _has_few_windows(op: prims.Pooling, target: prims.Target) -> bool:
    return op.dst.size * op.src.dtype.itemsize < _THREADS_PER_SM * target.sm_count * VECTOR_BYTES


def _meets_padding(op: prims.Pooling) -> bool:
    axes = zip(op.src.dims[2:], op.dst.dims[2:], op.stride, op.extents, op.padding, strict=True)
    return any(low != 0 or (count - 1) * step + extent > size for size, count, step, extent, (low, _) in axes)


def _require_few_large_windows(op: prims.Pooling, attr: prims.Attr, target: prims.Target) -> None:
    prims.require(math.prod(op.kernel) >= _MIN_TAPS, "the window {} is small, and not the whole image", op.kernel)
    prims.require(not _meets_padding(op), "its windows start or end in the padding {}", op.padding)
    for forms in (attr.scales, attr.zero_points):
        prims.require("src" not in forms or not forms["src"].varying_axes("src", op.src), "src has several scales")
    prims.require(_has_few_windows(op, target), "it has windows enough for a thread each")


def _windows(op: prims.Pooling, src: prims.MemoryDesc) -> prims.MemoryDesc:
    """src with dst's axes, and then those of a window."""
    prims.require(all(block.axis < 2 for block in src.blocks), "{} has a blocked spatial axis", src)
    pitches = src.strides[2:] * 2
    strides = [pitch * step for pitch, step in zip(pitches, (*op.stride, *op.dilation), strict=True)]
    tag = Tag(tuple(range(2 + len(strides))), src.blocks) if src.blocks else None
    dims = (*op.dst.dims, *op.kernel)
    return prims.MemoryDesc(dims, src.dtype, tag, strides=(*src.strides[:2], *strides), offset=src.offset)


class PoolingSeparable(prims.Impl):
    """Over a large window in two passes, across the rows and then along them: 13 x 13 taps become 13 + 13."""

    name = "nested:pooling_separable"
    kind = "pooling"
    attrs = ("post_ops", "scales", "zero_points", "deterministic")

    def init(self, op: prims.Pooling, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        prims.require(op.is_forward and op.workspace is None, "two passes have neither a gradient nor a workspace")
        taps, last = math.prod(op.kernel), len(op.kernel) - 1
        prims.require(taps >= _MIN_TAPS and 1 < op.kernel[last] < taps, "the window {} is small or a line", op.kernel)
        overlaps = op.dst.size * taps >= _MIN_OVERLAP * op.src.size
        is_idle = _meets_padding(op) and _has_few_windows(op, target)
        prims.require(overlaps or is_idle, "its windows hardly overlap, and one pass can keep the GPU busy")
        prims.require("src" not in {*attr.scales, *attr.zero_points}, "src has a scale or a zero point")
        are_floats = op.src.dtype.is_float and op.dst.dtype.is_float
        prims.require(op.alg == "max" or are_floats, "a mean of means could round an integer's tie the other way")

        descs = prims.resolve_layouts(op, attr)
        dtype = op.src.dtype if op.alg == "max" else op.real_dtype()
        between = descs["src"].like((*op.dst.dims[:-1], op.src.dims[-1]), dtype)
        first = prims.PrimitiveDesc(_along(op, range(last), descs["src"], between), target)
        second = prims.PrimitiveDesc(
            _along(op, range(last, last + 1), between, descs["dst"]), target, attr.with_operands(descs)
        )
        steps = [
            prims.Nested(first, {"src": prims.Arg("src"), "dst": prims.Scratch()}),
            prims.Nested(second, {name: prims.Arg(name) for name in second.parameters} | {"src": prims.Scratch()}),
        ]
        return prims.Plan(steps, descs, between.nbytes)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        src = prims.MemoryDesc((8, 256, 20, 20), "f16", "nhwc")
        yield prims.Pooling(src, "max", 13, stride=1, padding=6), prims.Attr()


def _along(op: prims.Pooling, axes: range, src: prims.MemoryDesc, dst: prims.MemoryDesc) -> prims.Pooling:
    """`op` with a window of one tap on its other spatial axes."""
    window = {
        name: [value if axis in axes else neutral for axis, value in enumerate(getattr(op, name))]
        for name, neutral in (("kernel", 1), ("stride", 1), ("dilation", 1), ("padding", (0, 0)))
    }
    return op.replace(src=src, dst=dst, dst_dtype=None, **window)
