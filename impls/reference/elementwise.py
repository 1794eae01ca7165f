"""The references of eltwise, binary, sum and prelu, and of the kinds that only move data."""

import numpy
from numpy.typing import NDArray

import prims
from prims.memory.rounding import convert, nearest

from .base import Arguments, Reference
from .pointwise import binary, constant, eltwise_backward, eltwise_forward


class Eltwise(Reference):
    name = "reference:eltwise"

    def compute(self, op: prims.Eltwise, args: Arguments) -> dict[str, NDArray]:
        alpha, beta = float(op.constant(op.alpha)), float(op.constant(op.beta))
        if op.is_forward:
            return {"dst": eltwise_forward(op.alg, args.load("src"), alpha, beta)}
        return {"diff_src": eltwise_backward(op.alg, args.load("diff_dst"), args.load(op.saved), alpha, beta)}


class Binary(Reference):
    name = "reference:binary"

    def compute(self, op: prims.Binary, args: Arguments) -> dict[str, NDArray]:
        src0, src1 = args.load("src0"), args.load("src1")
        if op.alg == "select":
            return {"dst": numpy.where(args.load("src2") != 0, src0, src1)}
        return {"dst": binary(op.alg, src0, src1)}


class Sum(Reference):
    name = "reference:sum"

    def compute(self, op: prims.Sum, args: Arguments) -> dict[str, NDArray]:
        total = args.widened(numpy.zeros(op.dst.dims, int))
        for name, scale in zip(op.sources(), nearest(op.scales, op.real_dtype().component), strict=True):
            total += constant(scale, total) * args.load(name)
        return {"dst": total}


class Prelu(Reference):
    name = "reference:prelu"

    def compute(self, op: prims.Prelu, args: Arguments) -> dict[str, NDArray]:
        x, weights = args.load("src"), args.load("weights")
        if op.is_forward:
            return {"dst": numpy.where(x > 0, x, binary("mul", x, weights))}
        dy = args.load("diff_dst")
        sums = numpy.where(x > 0, 0, binary("mul", x, dy)).sum(op.shared_axes)
        return {
            "diff_src": numpy.where(x > 0, dy, binary("mul", dy, weights)),
            "diff_weights": args.widened(sums).reshape(weights.shape),
        }


class Reorder(Reference):
    name = "reference:reorder"

    def compute(self, op: prims.Reorder, args: Arguments) -> dict[str, NDArray]:
        return {"dst": args.load_bits("src")}


class Concat(Reference):
    name = "reference:concat"

    def compute(self, op: prims.Concat, args: Arguments) -> dict[str, NDArray]:
        parts = [args.load_bits(name) for name in op.sources()]
        if len({part.dtype for part in parts}) > 1:
            parts = [args.widened(part) if args.attr.demands else convert(part, op.dst.dtype) for part in parts]
        return {"dst": numpy.concatenate(parts, op.axis)}


class Shuffle(Reference):
    name = "reference:shuffle"

    def compute(self, op: prims.Shuffle, args: Arguments) -> dict[str, NDArray]:
        channels = numpy.arange(op.src.dims[op.axis]).reshape(op.matrix).T.ravel()
        return {op.result: args.load_bits(op.source).take(channels, op.axis)}


class ZeroPad(Reference):
    name = "reference:zero_pad"

    def init(self, op: prims.Operation, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        return prims.Plan([prims.Call(_rewrite)])


def _rewrite(memories: dict[str, prims.Memory], stream: int) -> None:
    """Assigning to a tensor zeroes its padding."""
    if memories["dst"].desc.blocks:
        memories["dst"].assign(memories["dst"].to_numpy())
