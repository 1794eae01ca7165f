"""The references of convolution and filter. In every pass, a convolution is one matrix product for each tap.

An activation is held as [G, N, spatial..., C / G] and the weights as [taps..., G, OC / G, IC / G], so that the
products are batched over the groups.
"""

import math
from collections.abc import Iterator, Sequence

import numpy
from numpy.typing import NDArray

import prims
from prims.kinds.conv.convolution import Filtering
from prims.kinds.window import border_indices
from prims.memory import dtypes
from prims.memory.rounding import convert

from .base import Arguments, Reference, load_factors

Box = tuple[slice, ...]


class Convolution(Reference):
    name = "reference:conv"

    def compute(self, op: Filtering, args: Arguments) -> dict[str, NDArray]:
        (first, second), plain, borders = load_factors(op, args), op, []
        if isinstance(op, prims.Convolution) and op.border != "constant":
            axes = zip(op.image_sizes, op.padding, strict=True)
            plain, borders = op.padded(), [border_indices(op.border, n, low, max(high, 0)) for n, (low, high) in axes]
        if op.prop == "backward_data":
            gradient = _backward_data(plain, _by_group(op, first), _by_tap(op, second))
            for axis, indices in enumerate(borders, 2):
                gradient = _fold(gradient, axis, indices, op.src.dims[axis])
            return {"diff_src": gradient}
        for axis, indices in enumerate(borders, 2):
            first = first.take(indices, axis)
        if op.is_forward:
            return {"dst": _forward(plain, _by_group(op, first), _by_tap(op, second))}
        outputs = {"diff_weights": _backward_weights(plain, _by_group(op, first), _by_group(op, second))}
        if op.diff_bias is not None:
            outputs["diff_bias"] = second.sum(axis=(0, *range(2, second.ndim)))
        return outputs


def _forward(op: Filtering, src: NDArray, weights: NDArray) -> NDArray:
    dst = _by_group(op, numpy.zeros(op.dst.dims, src.dtype))
    for tap, inputs, outputs in _taps(op):
        dst[outputs] += (_rows(src[inputs]) @ weights[tap].mT).reshape(dst[outputs].shape)
    return _logical(dst, op.dst)


def _backward_data(op: Filtering, diff_dst: NDArray, weights: NDArray) -> NDArray:
    diff_src = _by_group(op, numpy.zeros(op.src.dims, diff_dst.dtype))
    for tap, inputs, outputs in _taps(op):
        diff_src[inputs] += (_rows(diff_dst[outputs]) @ weights[tap]).reshape(diff_src[inputs].shape)
    return _logical(diff_src, op.src)


def _backward_weights(op: Filtering, src: NDArray, diff_dst: NDArray) -> NDArray:
    diff_weights = _by_tap(op, numpy.zeros(op.weights.dims, src.dtype))
    for tap, inputs, outputs in _taps(op):
        diff_weights[tap] = _rows(diff_dst[outputs]).mT @ _rows(src[inputs])
    return numpy.moveaxis(diff_weights, (-3, -2, -1), (0, 1, 2)).reshape(op.weights.dims)


def _fold(gradient: NDArray, axis: int, indices: NDArray, size: int) -> NDArray:
    """The adjoint of `take`."""
    folded = numpy.zeros((*gradient.shape[:axis], size, *gradient.shape[axis + 1 :]), gradient.dtype)
    numpy.add.at(folded.swapaxes(0, axis), indices, gradient.swapaxes(0, axis))
    return folded


def _taps(op: Filtering) -> Iterator[tuple[tuple[int, ...], Box, Box]]:
    """Each tap of the weights, with the box of src that it reads and the box of dst that it adds to."""
    taps = list(numpy.ndindex(op.filter))[:: -1 if op.flip else 1]
    for number, pixels, windows in taps_inside(op, op.filter, op.image_sizes, op.window_counts):
        yield (taps[number], windows, pixels) if op.is_transposed else (taps[number], pixels, windows)


def taps_inside(
    op: Filtering | prims.Pooling, window: tuple[int, ...], sizes: Sequence[int], counts: Sequence[int]
) -> Iterator[tuple[int, Box, Box]]:
    """Each tap's number, the box of the image that it reads, and the box of the windows in which it is not padding."""
    for number, tap in enumerate(numpy.ndindex(window)):
        pixels, windows = [slice(None)] * 2, [slice(None)] * 2
        for axis, (stride, (low, _)) in enumerate(zip(op.stride, op.padding, strict=True)):
            shift = tap[axis] * op.dilation[axis] - low  # window o reads pixel o * stride + shift
            begin, end = max(0, -(shift // stride)), min(counts[axis], -((shift - sizes[axis]) // stride))
            pixels.append(slice(begin * stride + shift, end * stride + shift, stride))
            windows.append(slice(begin, end))
        if all(box.start < box.stop for box in windows[2:]):
            yield number, tuple(pixels), tuple(windows)


def _by_group(op: Filtering, activation: NDArray) -> NDArray:
    images, channels, *sizes = activation.shape
    split = activation.reshape(images, op.groups, channels // op.groups, *sizes)
    return numpy.ascontiguousarray(numpy.moveaxis(split, (1, 2), (0, -1)))


def _logical(by_group: NDArray, desc: prims.MemoryDesc) -> NDArray:
    return numpy.moveaxis(by_group, (0, -1), (1, 2)).reshape(desc.dims)


def _by_tap(op: Filtering, weights: NDArray) -> NDArray:
    split = weights.reshape(op.groups, op.dst.dims[1] // op.groups, op.src.dims[1] // op.groups, *op.filter)
    return numpy.ascontiguousarray(numpy.moveaxis(split, (0, 1, 2), (-3, -2, -1)))


def _rows(box: NDArray) -> NDArray:
    """[G, positions, C / G]."""
    return box.reshape(box.shape[0], math.prod(box.shape[1:-1]), box.shape[-1])


class Deconvolution(Convolution):
    """A convolution's products, in which each tap's two boxes trade places."""

    name = "reference:deconv"


class PointwiseDepthwise(Convolution):
    name = "reference:pointwise_depthwise"

    def _write_outputs(self, op: prims.Operation, attr: prims.Attr, memories: dict[str, prims.Memory]) -> None:
        assert isinstance(op, prims.PointwiseDepthwise)
        layers = op.layers(attr, {name: memory.desc for name, memory in memories.items()})
        memories = memories | {"middle": prims.Memory.empty(layers[0].op.dst, prims.Engine("cpu"))}
        for layer in layers:
            super()._write_outputs(layer.op, layer.attr, {own: memories[name] for own, name in layer.names.items()})


class Filter(Reference):
    """One pass over the result for each tap, in row-major order."""

    name = "reference:filter"

    def compute(self, op: prims.Filter, args: Arguments) -> dict[str, NDArray]:
        src, weights = (
            args.stored(n).astype(numpy.int64) if op.is_modular else args.load(n) for n in ("src", "weights")
        )
        total = numpy.zeros(op.dst.dims, src.dtype)
        if op.mode == "constant":
            src = numpy.pad(src, op.padding, constant_values=op.fill)
        else:
            src = src[
                numpy.ix_(*[border_indices(op.mode, n, *pair) for n, pair in zip(src.shape, op.padding, strict=True)])
            ]
        weights = numpy.flip(weights) if op.flip else weights
        for tap, weight in numpy.ndenumerate(weights.conj() if op.conjugate else weights):
            if op.sparse:
                weight = _significant(weight)
            if total.size and (weight != 0 or not op.sparse):
                total += src[tuple(map(slice, tap, numpy.add(tap, total.shape)))] * weight
        return {"dst": total if op.dst.dtype.is_float else _cast(total, op.dst.dtype)}


def _significant(weight: numpy.number) -> numpy.number:
    if isinstance(weight, numpy.complexfloating):
        return numpy.complex128(_significant(weight.real), _significant(weight.imag))
    return weight if abs(weight) > 2.0**-52 else type(weight)(0)


def _cast(total: NDArray, dtype: prims.DType) -> NDArray:
    whole, spare = convert(total if total.dtype.kind == "i" else numpy.trunc(total), dtypes.s64), 64 - dtype.bits
    if dtype == dtypes.boolean:
        return whole != 0
    return whole << spare >> spare if dtype.name.startswith("s") else whole & (2**dtype.bits - 1)
