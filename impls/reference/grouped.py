"""The references of grouped matmul and of the mixture of experts."""

import itertools

import numpy
from numpy.typing import NDArray

import prims

from .base import Arguments, Reference, load_factors
from .indexing import require_in_range
from .matmul import gated_mlp


class GroupedMatmul(Reference):
    name = "reference:grouped_matmul"
    kind = "grouped_matmul"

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
    kind = "moe"

    def compute(self, op: prims.Moe, args: Arguments) -> dict[str, NDArray]:
        ids, src = args.stored("expert_ids"), args.load("src")
        require_in_range("expert_ids", ids, (ids < 0) | (ids >= op.experts), 0, op.experts)
        weights, results = [args.load(name) for name in op.factors[1:]], numpy.zeros((*ids.shape, src.shape[-1]))
        for expert in numpy.unique(ids):
            chosen = numpy.nonzero(ids == expert)
            results[chosen] = gated_mlp(op, src[chosen[:-1]], *[each[expert] for each in weights])
        return {"dst": (args.load("expert_weights")[..., None] * results).sum(axis=-2)}
