"""The references of gather, scatter and pad."""

from typing import Any

import numpy
from numpy.typing import NDArray

import prims
from prims.memory.rounding import convert

from .base import Arguments, Reference

_NUMPY_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap", "symmetric": "symmetric"}


class Gather(Reference):
    name = "reference:gather"
    kind = "gather"

    def compute(self, op: prims.Gather, args: Arguments) -> dict[str, NDArray]:
        indices = args.stored("indices")
        is_outside = (indices < -op.axis_size) | (indices >= op.axis_size)
        require_in_range("indices", indices, is_outside, op.axis, op.axis_size)
        if op.is_forward:
            return {"dst": numpy.asarray(args.load_bits("src")[_along(op, indices)])}
        sums = args.widened(numpy.zeros(op.src.dims, int))
        numpy.add.at(sums, _along(op, indices), args.load("diff_dst"))
        return {"diff_src": sums}


class Scatter(Reference):
    name = "reference:scatter"
    kind = "scatter"

    def compute(self, op: prims.Scatter, args: Arguments) -> dict[str, NDArray]:
        indices, src = args.stored("indices"), args.load_bits("src")
        require_in_range("indices", indices, indices >= op.axis_size, op.axis, op.axis_size)
        targets, from_end = numpy.unique(indices.ravel()[::-1], return_index=True)
        slices = src.reshape(*op.dst.dims[: op.axis], indices.size, *op.dst.dims[op.axis + 1 :])
        dst = numpy.zeros(op.dst.dims, src.dtype)
        dst[_along(op, targets[targets >= 0])] = slices[_along(op, indices.size - 1 - from_end[targets >= 0])]
        return {"dst": dst}

    def _write_outputs(self, op: prims.Operation, attr: prims.Attr, memories: dict[str, prims.Memory]) -> None:
        """The epilogue has run on all of dst, so the slices that no index names get their old bits back."""
        assert isinstance(op, prims.Scatter)
        dst, indices = memories["dst"].to_numpy().copy(), memories["indices"].to_numpy()
        super()._write_outputs(op, attr, memories)
        written = _along(op, indices[indices >= 0])
        dst[written] = memories["dst"].to_numpy()[written]
        memories["dst"].assign(dst)


class Pad(Reference):
    name = "reference:pad"
    kind = "pad"

    def compute(self, op: prims.Pad, args: Arguments) -> dict[str, NDArray]:
        keeps_bits = op.keeps_bits(args.attr)
        x = args.stored("src") if keeps_bits else args.load("src")
        if op.mode != "constant":
            for axis in op.padded_axes:
                x = x.take(numpy.pad(range(x.shape[axis]), op.pad_width[axis], _NUMPY_MODES[op.mode]), axis)
            return {"dst": x}
        value = numpy.array(int(op.value), object) if args.is_exact else numpy.float64(op.constant(op.value))
        dst = numpy.full(op.dst.dims, convert(value, op.dst.dtype) if keeps_bits else value, x.dtype)
        kept = [slice(-min(low, 0), n + min(high, 0)) for n, (low, high) in zip(x.shape, op.pad_width, strict=True)]
        box = [slice(max(low, 0), n - max(high, 0)) for n, (low, high) in zip(dst.shape, op.pad_width, strict=True)]
        dst[tuple(box)] = x[tuple(kept)]
        return {"dst": dst}


def _along(op: prims.Gather | prims.Scatter, indices: NDArray) -> tuple:
    return (*[slice(None)] * op.axis, indices)


def require_in_range(name: str, indices: NDArray, is_outside: NDArray, axis: int, size: int) -> None:
    if is_outside.any():
        at = numpy.argwhere(is_outside)[0].tolist()
        raise prims.InvalidArguments(
            f"{name}{at} is {indices[tuple(at)]}, which is out of range for axis {axis} of size {size}"
        )
