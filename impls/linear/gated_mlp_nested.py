"""The gated MLP as three matmuls. The activation is the first one's post-op, and the gating the second one's."""

from collections.abc import Callable, Sequence

import prims
from prims import post_ops
from prims.dispatch.impl import Declined

from ..compose.builder import PlanBuilder
from ..compose.nesting import Decomposition, Nesting
from ..compose.views import Outer, Stage, TensorView, View


class GatedMlp(Nesting):
    name = "nested:gated_mlp"
    kind = "gated_mlp"

    def decompositions(self, op: prims.GatedMlp) -> Sequence[Decomposition]:
        return [_as_matmuls]


def _as_matmuls(builder: PlanBuilder, op: prims.GatedMlp) -> None:
    outer, gated = builder.outer, builder.reserve("gated", op.intermediate)
    gate = builder.reserve("gate", gated.desc.with_dtype(op.gate_dtype))

    def gate_stage(rows: View) -> Stage:
        weights, dst = as_matrix(outer, "weights_gate"), gate.seen_as(rows)
        return outer.stage(prims.Matmul, {"src": rows, "weights": weights, "dst": dst}, [op.gate])

    def up_stage(rows: View) -> Stage:
        weights, dst, operand = as_matrix(outer, "weights_up"), gated.seen_as(rows), gate.seen_as(rows)
        gating = [post_ops.Binary("mul", operand.desc, "gate")]
        return outer.stage(prims.Matmul, {"src": rows, "weights": weights, "dst": dst}, gating, {"gate": operand})

    builder.run(_on_rows(outer, "src", gate_stage), _on_rows(outer, "src", up_stage), down_stage(outer, gated))


def down_stage(outer: Outer, gated: TensorView) -> Stage:
    """The down projection, with the post-ops."""

    def stage(rows: View) -> Stage:
        src = gated.seen_as(rows)
        return outer.stage(prims.Matmul, {"src": src, "weights": as_matrix(outer, "weights_down"), "dst": rows})

    return _on_rows(outer, "dst", stage)


def as_matrix(outer: Outer, name: str) -> View:
    """With all axes but the last as one."""
    *rows, columns = range(outer.descs[name].ndim)
    return View(name, [rows, [columns]])


def _on_rows(outer: Outer, name: str, stage: Callable[[View], Stage]) -> Stage:
    """With the batch as more rows, which fill the tiles, unless a layout or an attribute keeps them apart."""
    try:
        return stage(as_matrix(outer, name))
    except Declined:
        return stage(outer.whole(name))
