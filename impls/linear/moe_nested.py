"""A mixture of experts as three grouped matmuls on a sorted copy of the tokens, in whatever types those take."""

from collections.abc import Iterator

import prims
from prims import post_ops

from ..common.instanced import Instanced
from ..compose.builder import PlanBuilder
from ..compose.nesting import variants
from ..compose.views import Stage, TensorView
from .gated_mlp_nested import as_matrix
from .moe_routing import Routing, example


class Moe(Instanced):
    name = "nested:moe"
    kind = "moe"
    attrs = ("post_ops", "scales", "zero_points", "deterministic")

    def instances(self, op: prims.Moe, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        builder = PlanBuilder(op, attr, target)
        routing = Routing(builder, op)
        tokens = _SortedTokens(builder, routing)
        gate = builder.rows("gate", routing.gated.dims, op.gate_dtype)
        gating = post_ops.Binary("mul", gate.desc, "gate")
        builder.run(
            tokens.quantizing(routing.stage(tokens.values, "weights_gate", gate, op.gate)),
            tokens.quantizing(routing.stage(tokens.values, "weights_up", routing.gated, gating, gate=gate)),
            routing.down_stage(),
        )
        for plan in variants(builder):
            is_aligned = not plan.name.endswith("unaligned")
            yield plan._replace(steps=[routing.route(), *plan.steps, routing.combine(is_aligned)])

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        yield example(40, "f32")


class _SortedTokens:
    """src with a row for each slot, as it is stored, and likewise its scales and zero points if they vary by token."""

    def __init__(self, builder: PlanBuilder, routing: Routing) -> None:
        outer, self._builder, self._routing = builder.outer, builder, routing
        view, desc = as_matrix(outer, "src"), outer.descs["src"]
        self.values = self._gathered("src", view.of(desc))
        self._forms = {}
        self._places: dict[str, prims.Arg | prims.Scratch] = {}
        for field in ("scales", "zero_points"):
            if given := getattr(outer.attr, field).get("src"):
                name, form = "src" + given.SUFFIX, view.of_form(given, desc)
                self._forms[field], self._places[name] = form, prims.Arg(name)
                if size := form.varying_axes("src", view.of(desc)).get(0):
                    prims.require(size == 1, "{} tokens share each of {}", size, name)
                    self._places[name] = self._gathered(name, form.values_desc("src", view.of(desc)), True).place

    def quantizing(self, stage: Stage) -> Stage:
        forms = {field: {**getattr(stage.attr, field), "src": form} for field, form in self._forms.items()}
        return stage._replace(attr=stage.attr.replace(**forms), args={**stage.args, **self._places})

    def _gathered(self, name: str, desc: prims.MemoryDesc, is_dense: bool = False) -> TensorView:
        builder, routing = self._builder, self._routing
        reserve = builder.temporary if is_dense or desc.dtype.bits < 8 else builder.rows
        copy = reserve(name, [routing.rows, *desc.dims[1:]], desc.dtype)
        bits = desc.dtype if desc.dtype in prims.Gather.DTYPES else f"u{desc.dtype.bits}"
        src, dst = (
            TensorView(prims.Arg(name), desc.with_dtype(bits)),
            TensorView(copy.place, copy.desc.with_dtype(bits)),
        )
        builder.steps.append(builder.nested(prims.Gather, src=src, indices=routing.token_of_row, dst=dst))
        return copy
