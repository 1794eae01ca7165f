"""Gated MLP on Hopper: one dual GEMM for the gate and up projections and their gating, then a matmul."""

import itertools
from collections.abc import Iterator

import prims
from prims import codegen
from prims.codegen import EpilogueWriter
from prims.memory import dtypes

from ..common.integers import ceil_div, ints
from ..compose.builder import PlanBuilder
from ..compose.nesting import variants
from ..compose.views import Outer, TensorView
from ..gemm.sm90.cost import GemmShape
from ..gemm.sm90.launches import Extras, GemmProblem, HopperImpl, instances
from ..gemm.sm90.matmul import result_constants
from ..gemm.sm90.mma_types import mma_config
from ..gemm.sm90.store import Output
from ..gemm.sm90.tma_operand import TmaOperand, axes_of, merged
from .gated_mlp_catch_all import activation
from .gated_mlp_nested import as_matrix, down_stage

_GATED = ("src", "weights_gate", "weights_up")


class GatedMlp(HopperImpl):
    name = "hopper:gated_mlp"
    kind = "gated_mlp"

    def instances(self, op: prims.GatedMlp, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        builder = PlanBuilder(op, attr, target)
        gated = builder.reserve("gated", op.intermediate)
        gemm, _ = dual_gemm(op, builder, gated.seen_as(as_matrix(builder.outer, "src")))
        # Each instance goes with the default down projection. The default also goes with those for misaligned pointers.
        builder.run(down_stage(builder.outer, gated))
        firsts = instances([gemm], target)
        downs = (plan._replace(scratchpad_bytes=op.intermediate.nbytes) for plan in variants(builder))
        default, down = next(firsts), next(downs)
        for first in itertools.chain([default], firsts):
            yield down._replace(steps=[*first.steps, *down.steps], name=first.name)
        for other in downs:
            if other.name.endswith("_unaligned"):
                yield other._replace(steps=[*default.steps, *other.steps], name=f"{default.name}+{other.name}")

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        src, weights = prims.MemoryDesc((64, 256), "bf16"), prims.MemoryDesc((256, 256), "bf16", "any")
        yield prims.GatedMlp(src, weights, weights, weights), prims.Attr()


def require_half_gates(op: prims.GatedMlp | prims.Moe, outer: Outer) -> None:
    """That the gate and up projections multiply one 16-bit type, as it is stored."""
    descs, attr = outer.descs, outer.attr
    types = [descs[name].dtype for name in _GATED]
    is_half = len(set(types)) == 1 and types[0].bits == op.intermediate_dtype.bits == 16
    prims.require(is_half, "src, gate and up are {}, {} and {}, needs all f16 or all bf16", *types)
    for name in _GATED:
        prims.require(name not in attr.scales and name not in attr.zero_points, "{} is quantized", name)


def dual_gemm(
    op: prims.GatedMlp | prims.Moe, builder: PlanBuilder, gated: TensorView
) -> tuple[GemmProblem, TmaOperand]:
    """The gate and up projections, whose gated product goes to the matrix `gated`; and src as its operand."""
    attr, experts = builder.outer.attr, [op.experts] if isinstance(op, prims.Moe) else []
    descs = builder.outer.descs
    require_half_gates(op, builder.outer)
    for name in _GATED:
        prims.require(not descs[name].blocks, "{} is blocked: {}", name, descs[name])
    (rows, hidden), channels = gated.dims, op.sizes[1]
    prims.require(hidden % 8 == 0, "the hidden size is {}, needs a multiple of 8", hidden)
    mma = mma_config(op.src.dtype, op.src.dtype, attr, channels)

    k, *row_axes = axes_of(descs["src"])
    mn = merged(row_axes)
    src = TmaOperand(prims.Arg("src"), mn or row_axes[0], k)
    gate, up = (TmaOperand.of(prims.Arg(name), descs[name], -2) for name in _GATED[1:])
    gate, up = (operand._replace(batch=operand.batch[: len(experts)]) for operand in (gate, up))
    prims.require(mn and src.major(mma), "src is {}, needs evenly spaced rows, 16 bytes apart", descs["src"])
    order = gate.major(mma)
    reason = "gate is {} and up {}, needs one order and leading dimensions that are multiples of 16 bytes"
    prims.require(order and order == up.major(mma), reason, descs["weights_gate"], descs["weights_up"])

    def columns(extent: int, multicast: bool) -> codegen.Piece:
        half = 64 if experts else extent // 2  # the experts' take wgmma's M side, a fragment at a time
        first, second = (operand.loader(mma, experts)(half, multicast) for operand in (gate, up))
        return codegen.Piece(f"GatedLoader<{first.type}, {extent}>", prims.Struct((first.value, second.value)))

    shape = GemmShape(
        1, rows, hidden, (ceil_div(channels, mma.tile_k),), 2 * (channels + hidden), 4 * channels * hidden
    )
    constants = result_constants(2, False, False)
    output = _intermediate(gated)
    extras = Extras(activation=activation(op, dtypes.f32))
    gemm = GemmProblem("matmul", mma, ("gated",), shape, src.loader(mma, []), columns, output, constants, extras)
    return gemm, src


def _intermediate(gated: TensorView) -> Output:
    place, desc = gated.place, gated.desc

    def epilogue(runs: codegen.Runs | None) -> codegen.Piece:
        return EpilogueWriter(dtypes.f32, codegen.tensor(place, desc, runs)).finish()

    return Output(place, desc, 1, axes_of(desc), epilogue, True, ints([desc.dims[0], 1]))
