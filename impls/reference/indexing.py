"""The references of gather, scatter, pad and rope."""

from typing import Any

import numpy
from numpy.typing import NDArray

import prims
from prims.kinds.indexing.rope_qkv import PARTS
from prims.kinds.window import border_indices
from prims.memory.rounding import convert

from .base import Arguments, Reference


class Gather(Reference):
    name = "reference:gather"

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

    def compute(self, op: prims.Scatter, args: Arguments) -> dict[str, NDArray]:
        indices, x = args.stored("indices"), args.load_bits("src" if op.is_forward else "diff_dst")
        require_in_range("indices", indices, indices >= op.axis_size, op.axis, op.axis_size)
        rows, positions = (_along(op, each) for each in _last_writers(indices))
        dims = *op.dst.dims[: op.axis], indices.size, *op.dst.dims[op.axis + 1 :]
        if op.is_forward:
            (dst := numpy.zeros(op.dst.dims, x.dtype))[rows] = x.reshape(dims)[positions]
            return {"dst": dst}
        (diff_src := numpy.zeros(dims, x.dtype))[positions] = x[rows]
        return {"diff_src": diff_src.reshape(op.src.dims)}

    def _write_outputs(self, op: prims.Operation, attr: prims.Attr, memories: dict[str, prims.Memory]) -> None:
        """The epilogue has run on all of dst, so the slices that no index names get their old bits back."""
        assert isinstance(op, prims.Scatter)
        if not op.is_forward:
            return super()._write_outputs(op, attr, memories)
        dst, indices = memories["dst"].to_numpy().copy(), memories["indices"].to_numpy()
        super()._write_outputs(op, attr, memories)
        written = _along(op, indices[indices >= 0])
        dst[written] = memories["dst"].to_numpy()[written]
        memories["dst"].assign(dst)


class Pad(Reference):
    name = "reference:pad"

    def compute(self, op: prims.Pad, args: Arguments) -> dict[str, NDArray]:
        keeps_bits = op.keeps_bits(args.attr)
        x = args.stored("src") if keeps_bits else args.load("src")
        if op.mode != "constant":
            for axis in op.padded_axes:
                x = x.take(border_indices(op.mode, x.shape[axis], *op.pad_width[axis]), axis)
            return {"dst": x}
        value = numpy.array(int(op.value), object) if args.is_exact else numpy.float64(op.constant(op.value))
        dst = numpy.full(op.dst.dims, convert(value, op.dst.dtype) if keeps_bits else value, x.dtype)
        kept = [slice(-min(low, 0), n + min(high, 0)) for n, (low, high) in zip(x.shape, op.pad_width, strict=True)]
        box = [slice(max(low, 0), n - max(high, 0)) for n, (low, high) in zip(dst.shape, op.pad_width, strict=True)]
        dst[tuple(box)] = x[tuple(kept)]
        return {"dst": dst}


class Rope(Reference):
    name = "reference:rope"

    def compute(self, op: prims.Rope, args: Arguments) -> dict[str, NDArray]:
        return {op.result: _rotated(op, args, "src" if op.is_forward else "diff_dst")}


class RopeQkv(Reference):
    name = "reference:rope_qkv"

    def _write_outputs(self, op: Any, attr: prims.Attr, memories: dict[str, prims.Memory]) -> None:
        """Only a fusion makes this kind, and its only attributes are single scales on the caches."""
        args = Arguments(attr, memories)
        for output, name in PARTS.items():
            if output not in memories:
                continue
            x, dst = args.load(name) if name == "values" else _rotated(op, args, name), memories[output]
            x = convert(x / args.load(f"{output}_scale") if output in attr.scales else x, dst.desc.dtype)
            if output.endswith("cache"):
                slots, cache = args.stored("slots"), dst.to_numpy().copy()
                require_in_range("slots", slots, slots >= len(cache), 0, len(cache))
                rows, positions = _last_writers(slots)
                cache[rows], x = x.reshape(slots.size, *x.shape[-2:])[positions], cache
            dst.assign(x)


def _rotated(op: Any, args: Arguments, name: str) -> NDArray:
    x, cos, sin = args.load(name), args.load("cos"), args.load("sin")
    if op.positions:
        positions = args.stored("positions")
        require_in_range("positions", positions, (positions < 0) | (positions >= len(cos)), 0, len(cos))
        cos, sin = cos[positions], sin[positions]
    count = op.pair_count(x.shape[-1])
    members = [slice(i, 2 * count, 2) if op.interleaved else slice(i * count, (i + 1) * count) for i in (0, 1)]
    (cos_a, cos_b), (sin_a, sin_b) = (
        [table[..., None, member if table.shape[-1] > count else slice(None)] for member in members]
        for table in (cos, sin)
    )
    if not op.is_forward:
        sin_a, sin_b = -sin_b, -sin_a
    a, b = (x[..., member] for member in members)
    x[..., members[0]], x[..., members[1]] = a * cos_a - b * sin_a, b * cos_b + a * sin_b
    return x


def _last_writers(indices: NDArray) -> tuple[NDArray, NDArray]:
    """The rows that a scatter writes, and the row-major position of the last index that names each."""
    rows, from_end = numpy.unique(indices.ravel()[::-1], return_index=True)
    return rows[rows >= 0], indices.size - 1 - from_end[rows >= 0]


def _along(op: prims.Gather | prims.Scatter, indices: NDArray) -> tuple:
    return (*[slice(None)] * op.axis, indices)


def require_in_range(name: str, indices: NDArray, is_outside: NDArray, axis: int, size: int) -> None:
    if is_outside.any():
        at = numpy.argwhere(is_outside)[0].tolist()
        raise prims.InvalidArguments(
            f"{name}{at} is {indices[tuple(at)]}, which is out of range for axis {axis} of size {size}"
        )
