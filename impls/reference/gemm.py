"""The references of the matrix products: dense, grouped and sparse, and the layers that are made of them."""

import itertools
from typing import Any

import numpy
from numpy.typing import NDArray

import prims
from prims.memory.rounding import nearest

from .base import Arguments, Reference, load_factors
from .indexing import require_in_range
from .pointwise import eltwise_forward

_TERMS = 2**22  # that are held at a time


class Matmul(Reference):
    name = "reference:matmul"

    def compute(self, op: prims.Matmul, args: Arguments) -> dict[str, NDArray]:
        src, weights = load_factors(op, args)
        return {"dst": src @ weights}


class Gemm(Reference):
    name = "reference:gemm"

    def compute(self, op: prims.Gemm, args: Arguments) -> dict[str, NDArray]:
        if op.alpha == 0:
            return {"dst": numpy.zeros(op.dst.dims)}
        a, b = load_factors(op, args)
        return {"dst": (a.swapaxes(-1, -2) if op.transa else a) @ (b.swapaxes(-1, -2) if op.transb else b)}


class InnerProduct(Reference):
    name = "reference:inner_product"

    def compute(self, op: prims.InnerProduct, args: Arguments) -> dict[str, NDArray]:
        first, second = load_factors(op, args)
        if op.is_forward:
            features = range(1, op.src.ndim)
            return {"dst": numpy.tensordot(first, second, (features, features))}
        if op.prop == "backward_data":
            return {"diff_src": numpy.tensordot(first, second, (1, 0))}
        gradients = {"diff_weights": numpy.tensordot(second, first, (0, 0))}
        return gradients if op.diff_bias is None else gradients | {"diff_bias": second.sum(axis=0)}


class GatedMlp(Reference):
    name = "reference:gated_mlp"

    def compute(self, op: prims.GatedMlp, args: Arguments) -> dict[str, NDArray]:
        return {"dst": gated_mlp(op, *[args.load(name) for name in op.factors])}


def gated_mlp(op: prims.GatedMlp | prims.Moe, src: NDArray, gate: NDArray, up: NDArray, down: NDArray) -> NDArray:
    activated = eltwise_forward(op.gate.alg, src @ gate, op.gate.alpha, op.gate.beta)
    return nearest(activated * (src @ up), op.intermediate_dtype) @ down


class Projection(Reference):
    name = "reference:projection"

    def compute(self, op: Any, args: Arguments) -> dict[str, NDArray]:
        x = args.load("src")
        if op.eps is not None:
            x = x / numpy.sqrt((x * x).mean(-1, keepdims=True) + op.eps)
            x = nearest(x * args.load("norm_scale") if op.norm_scale else x, op.src.dtype)
        gate = op.gate
        gain = eltwise_forward(gate.alg, x @ args.load("weights_gate"), gate.alpha, gate.beta) if op.weights_gate else 1
        return {"dst": gain * (x @ args.load("weights"))}


class GroupedMatmul(Reference):
    name = "reference:grouped_matmul"

    def compute(self, op: prims.GroupedMatmul | prims.Matmul, args: Arguments) -> dict[str, NDArray]:
        src, weights = load_factors(op, args)
        groups = [slice(*bounds) for bounds in itertools.pairwise([0, *args.stored("offsets").tolist()])]
        dst = numpy.zeros(op.dst.dims, src.dtype)
        for index, group in enumerate(groups):
            if weights.ndim == 2:
                dst[index] = src[:, group] @ weights[group]
            else:
                dst[group] = src[group] @ weights[index]
        return {"dst": dst}

    def _write_outputs(self, op: prims.Operation, attr: prims.Attr, memories: dict[str, prims.Memory]) -> None:
        """Once each row has its group's bias and operands, the epilogue is that of one matmul."""
        assert isinstance(op, prims.GroupedMatmul)
        ends = op.checked_ends(memories["offsets"].to_numpy())
        if op.groups_k:
            return super()._write_outputs(op, attr, memories)
        args, by_row, grouped = Arguments(attr, memories), {}, ends[-1] if op.groups else 0
        rows, groups = numpy.arange(grouped), numpy.repeat(numpy.arange(op.groups), numpy.diff([0, *ends]))
        found = {name: args.load(name) for name, desc in attr.operands().items() if desc.ndim == 3}
        if op.bias:
            found["bias"] = args.load("bias").reshape(op.bias_view(prims.MemoryDesc(op.bias.dims, "f64")).dims)
        for name, values in found.items():
            by_row[name] = prims.Memory.of(own := numpy.zeros(op.dst.dims))
            own[rows] = numpy.broadcast_to(values, op.epilogue_dims)[groups, rows]
        forms = {
            field: {name: form for name, form in getattr(attr, field).items() if name not in by_row}
            for field in ("scales", "zero_points")
        }
        weights = prims.MemoryDesc(op.weights.dims[1:], op.weights.dtype)
        whole = prims.Matmul(op.src, weights, op.bias and by_row["bias"].desc, dst=op.dst)
        super()._write_outputs(whole, attr.replace(**forms), memories | by_row)
        if grouped < op.total:
            dst = memories["dst"].to_numpy().copy()
            dst[grouped:] = 0
            memories["dst"].assign(dst)


class Moe(Reference):
    name = "reference:moe"

    def compute(self, op: prims.Moe, args: Arguments) -> dict[str, NDArray]:
        ids, src = args.stored("expert_ids"), args.load("src")
        require_in_range("expert_ids", ids, (ids < 0) | (ids >= op.experts), 0, op.experts)
        weights, results = [args.load(name) for name in op.factors[1:]], numpy.zeros((*ids.shape, src.shape[-1]))
        for expert in numpy.unique(ids):
            chosen = numpy.nonzero(ids == expert)
            results[chosen] = gated_mlp(op, src[chosen[:-1]], *[each[expert] for each in weights])
        return {"dst": (args.load("expert_weights")[..., None] * results).sum(axis=-2)}


class SparseMatmul(Reference):
    """Only stored entries are multiplied."""

    name = "reference:sparse_matmul"

    def compute(self, op: prims.SparseMatmul, args: Arguments) -> dict[str, NDArray]:
        (src, weights), (rows, columns) = load_factors(op, args), op.coordinates(*map(args.stored, ("rows", "columns")))
        if op.sparse == "src":
            return {"dst": _sparse_product(src, rows, columns, weights, op.shape[0])}
        return {"dst": _sparse_product(weights, columns, rows, src.T, op.shape[1]).T}


def _sparse_product(values: NDArray, lines: NDArray, ks: NDArray, dense: NDArray, height: int) -> NDArray:
    result, order = numpy.zeros((height, dense.shape[1]), dense.dtype), numpy.argsort(lines, kind="stable")
    step = max(1, _TERMS // max(1, dense.shape[1]))
    for first in range(0, len(order), step):
        part = order[first : first + step]
        touched, starts = numpy.unique(lines[part], return_index=True)
        result[touched] += numpy.add.reduceat(values[part, None] * dense[ks[part]], starts)
    return result
