"""Filters from a halo tile in shared memory: the filter kind, and convolutions with one channel in each group."""

from collections.abc import Iterator, Sequence

import prims
from prims import codegen
from prims.codegen import longs
from prims.kinds.window import is_within_one_image

from ...common.catch_all import sum_type
from ...common.instanced import Instanced
from ...common.integers import ceil_div, power_of_two
from ..geometry import require_near_border
from .tiles import THREADS, Shape, Tile, rank, taps_pitch
from .window import Sliding

_INSTANCES = 6
_MAX_COUNT = 2**30 - 2**20  # a reflection doubles an index
_SHORT = 16  # an axis with fewer elements, such as an image's colours, is no row for a warp
_FULL = 2**24  # outputs that fill any GPU

Axes = tuple[int, int, int]  # Z, Y and X; -1 for one that is missing


class FilterTiled(Instanced):
    name = "generic:filter_tiled"
    kind = "filter"
    attrs = ("deterministic", "complex")

    def instances(self, op: prims.Filter, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        is_near = is_within_one_image(op.mode, op.src.dims, op.padding)
        prims.require(is_near, "padding {} repeats src {} more than once", op.padding, op.src.dims)
        return plans(Sliding.of(op, attr), target)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for dims, taps in (
            ((2**24,), (255,)),
            ((4096, 4096), (5, 5)),
            ((2048, 2048), (31, 31)),
            ((256,) * 3, (7,) * 3),
        ):
            for dtype, weights_dtype in (("f32", "f32"), ("f64", "f64"), ("c64", "c64"), ("u8", "f64")):
                src, weights = prims.MemoryDesc(dims, dtype), prims.MemoryDesc(taps, weights_dtype)
                op = prims.Filter(src, weights, padding="same", mode="symmetric", sparse=True, dst_dtype=dtype)
                yield op, prims.Attr()


class ConvFilter(Instanced):
    """It comes first for a single channel. With more, it takes only what the depthwise kernels are not tuned for."""

    name = "generic:conv_filter"
    kind = "convolution"
    attrs = ("post_ops", "scales", "deterministic", "complex", "padding_mode", "16-bit integers")

    def instances(self, op: prims.Convolution, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        prims.require(op.src.dims[1] == op.dst.dims[1] == op.groups, "a group has several channels")
        prims.require({*op.stride, *op.dilation} == {1}, "it has a stride or a dilation")
        prims.require(op.prop != "backward_weights", "wgrad is no filter")
        require_near_border(op)
        problem, source = codegen.Problem(op, attr), op.factors[0]
        src, weights = problem.descs[source], problem.descs["weights"]
        is_planar = op.groups == 1 or (op.demands and src.axis_order[-1] != 1)
        prims.require(is_planar, "it is a network's depthwise layer")
        prims.require(not any(map(problem.scales_on_load, op.factors)), "a scale varies along K")
        prims.require(not weights.blocks, "weights {} has blocks", weights)

        acc, acc_bytes = sum_type(problem), op.real_dtype().itemsize
        if isinstance(acc, codegen.Type):
            is_short = op.sum_length << src.dtype.bits + weights.dtype.bits <= 2**31
            acc, acc_bytes = (codegen.Type("s32"), 4) if is_short else (acc, 8)
        assert isinstance(acc, prims.DType | codegen.Type)
        taps = codegen.tensor("weights", weights.reshape(1, op.groups, *op.filter))
        lows = [low if op.is_forward else n - 1 - low for n, (low, _) in zip(op.filter, op.padding, strict=True)]
        window = Sliding(
            problem,
            source,
            taps._replace(type=f"Conjugated<{taps.type}>") if op.conjugates("weights") else taps,
            (1, 1, *op.filter),
            (0, 0, *lows),
            codegen.Type(codegen.type_name(acc)),
            acc_bytes,
            op.real_dtype().is_complex and not weights.dtype.is_complex,
            op.flip == op.is_forward,
            op.border,
            channel_axis=1,
        )
        return plans(window, target)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for dtype in ("f16", "c128", "u8"):
            src, weights = prims.MemoryDesc((4, 1, 512, 512), dtype), prims.MemoryDesc((1, 1, 9, 9), dtype)
            yield prims.Convolution(src, weights, padding=4, padding_mode="reflect"), prims.Attr()


def plans(window: Sliding, target: prims.Target, count: int = _INSTANCES) -> Iterator[prims.Plan]:
    src, dst = window.src, window.dst
    prims.require(not src.blocks and not dst.blocks, "src is {} and dst is {}: one has blocks", src, dst)
    prims.require(src.dtype.bits >= 8, "src is {}", src.dtype)
    for axes in _arrangements(window):
        reach = (src.dims[axes[2]] - 1) * abs(src.strides[axes[2]])
        longest = max([src.dims[axis] + dst.dims[axis] for axis in axes if axis >= 0]) // 2
        prims.require(max(reach // 2, longest) < _MAX_COUNT, "it counts in 32 bits, but src is {}", src)
        shape = _shape(window, axes)
        if tiles := rank(shape, target)[:count]:
            return (_plan(window, axes, shape, tile, target) for tile in tiles)
    prims.require(False, "a halo tile for {} taps does not fit in shared memory", window.taps)
    return iter(())


def _arrangements(window: Sliding) -> Iterator[Axes]:
    """X is where neighbours lie in memory. The filtered axes keep their order, which is that of the sum."""
    dst, filtered = window.dst, window.filtered_axes
    prims.require(len(filtered) <= 3, "it has taps along {} axes", len(filtered))
    is_padded = [
        size != other or low for size, other, low in zip(window.src.dims, dst.dims, window.before, strict=True)
    ]
    axes = sorted({*filtered, *[axis for axis in range(dst.ndim) if is_padded[axis]]})
    prims.require(len(axes) <= 3, "it has taps or padding along {} axes", len(axes))
    inward = [axis for axis in dst.axis_order if axis != window.channel_axis and dst.dims[axis] > 1]
    if not window.wraps:  # only truncation shows the order of a sum
        axes.sort(key=dst.axis_order.index)
    x = next((axis for axis in inward[::-1] if axis in axes or dst.dims[axis] >= _SHORT), None)
    if not axes or (x is not None and x not in axes and len(axes) < 3):
        axes.append(dst.ndim - 1 if x is None else x)
    if len(axes) == 1 and dst.dims[axes[0]] < 32 * THREADS:  # a batch of short rows fills the tile's height
        axes = [axis for axis in inward if axis not in axes][-1:] + axes
    z, y, x = [-1] * (3 - len(axes)) + axes
    yield z, y, x
    if z < 0 <= y:  # a filter too tall for a tile passes through it a row at a time
        yield y, -1, x


def _shape(window: Sliding, axes: Axes) -> Shape:
    """With sizes rounded to their class, so that a filter reaches a few kernels."""
    dst, real = window.dst, window.problem.op.real_dtype()
    outputs = [dst.dims[axis] if axis >= 0 else 1 for axis in axes]
    batch = dst.size // (outputs[0] * outputs[1] * outputs[2])
    outputs = [min(_size_class(size), _FULL) for size in outputs]
    parts = (1 + real.is_complex) * (1 + (real.is_complex and not window.has_real_taps))
    slots = (
        parts * (1 + (window.acc_bytes > 4 * (1 + real.is_complex))) * (1 + (window.acc.text == "f64" and window.wraps))
    )
    return Shape(
        min(power_of_two(batch), _FULL),
        tuple(outputs),
        tuple([window.taps[axis] if axis >= 0 else 1 for axis in axes]),
        window.acc_bytes,
        window.acc_bytes // (1 + window.has_real_taps),
        slots,
        window.src.dtype.itemsize + dst.dtype.itemsize,
    )


def _size_class(size: int) -> int:
    """A short axis counts in 32s, since a tile's overhang matters there. A long one goes to the next power of two."""
    return ceil_div(size, 32) * 32 if 16 < size <= 512 else power_of_two(size)


def _plan(window: Sliding, axes: Axes, shape: Shape, tile: Tile, target: prims.Target) -> prims.Plan:
    src, dst, counts, blocks = window.src, window.dst, list(window.dst.dims), 1
    for axis, extent in zip(axes, tile.extents, strict=True):
        if axis >= 0:
            counts[axis] = ceil_div(counts[axis], extent)
    for count in counts:
        blocks *= count
    prims.require(blocks < 2**31, "it would take {} blocks", blocks)
    constants = window.constants() | _named("kAxis", axes) | _named("kTaps", shape.taps)
    constants |= {
        "kThreads": THREADS,
        "kLanesX": tile.lanes,
        "kRun": tile.run,
        "kRows": tile.rows,
        "kPlanes": tile.planes,
        "kChunk": tile.chunk(shape),
        "kPitch": tile.pitch(shape),
        "kTapsPitch": taps_pitch(shape),
        "kIsDense": bool(src.strides[axes[2]] == dst.strides[axes[2]] == 1),
        "kHasFill": window.fill != 0,
        "kBlocksPerSm": tile.blocks_per_sm(shape, target) if target.vendor == "nvidia" else 1,
    }
    parameters = window.parameters(codegen.space(dst, counts, counts)) | {"dims": longs(dst.dims)}
    options = {"shared_bytes": tile.shared_bytes(shape), "early_start": target.starts_early}
    launch = codegen.launch("conv/filter/tiled.cu", "filter_tiled", blocks, THREADS, parameters, constants, **options)
    return prims.Plan([launch], window.problem.descs, name=tile.name)


def _named(prefix: str, values: Sequence[int]) -> dict[str, codegen.Constant]:
    return {prefix + name: value for name, value in zip("ZYX", values, strict=True)}
