"""A mixture of experts on the multistage tensor-core GEMM, whose loader gathers the tokens."""

from collections.abc import Iterator

import prims
from prims import codegen, post_ops
from prims.dispatch.plan import SCRATCH_ALIGNMENT

from ..common.instanced import Instanced
from ..common.integers import round_up
from ..common.mma_atoms import atom_for
from ..compose.builder import PlanBuilder
from ..compose.views import Stage, TensorView
from ..gemm.grouped.mma import grouped_contraction
from ..gemm.groups import GroupedProblem
from ..gemm.mma.contraction import Contraction
from ..gemm.mma.launches import launches
from ..gemm.mma.planner import candidates, require_plain_operands
from ..gemm.sm90.launches import Instance
from .gated_mlp_nested import as_matrix
from .gated_mlp_sm90 import require_half_gates
from .moe_routing import Routing, example


class Moe(Instanced):
    name = "mma:moe"
    kind = "moe"
    needs = ("matrix_cores",)
    attrs = ("post_ops", "scales", "zero_points", "deterministic")

    def instances(self, op: prims.Moe, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        """The activation is the gate projection's post-op, and the gating the up projection's."""
        builder = PlanBuilder(op, attr, target)
        require_half_gates(op, builder.outer)
        atom, routing = atom_for(op.src.dtype, op.src.dtype, op.sizes[1], attr, target), Routing(builder, op)
        gate = builder.rows("gate", routing.gated.dims, op.gate_dtype)
        rows = TensorView(prims.Arg("src"), prims.MemoryDesc((routing.rows, op.sizes[1]), op.src.dtype))
        stages = (
            routing.stage(rows, "weights_gate", gate, op.gate),
            routing.stage(rows, "weights_up", routing.gated, post_ops.Binary("mul", gate.desc, "gate"), gate=gate),
        )
        both = [_gathering(builder, routing, stage) for stage in stages]

        def instances() -> Iterator[Instance]:
            for choices in zip(*[candidates(each, atom, target) for each in both], strict=False):
                found = [
                    launches(each, path, atom, tile, 1, target)
                    for each, (path, tile, _) in zip(both, choices, strict=True)
                ]
                path, tile, _ = choices[0]
                name = "_".join(filter(None, (tile.name(op.src.dtype.itemsize), path.name)))
                used = round_up(max(size for _, size in found), SCRATCH_ALIGNMENT)
                yield Instance(name, [step for steps, _ in found for step in steps], used)

        return routing.plans(instances(), "mma:")

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        yield example(150, "f16")


class _GatheringProblem(GroupedProblem):
    """A stage that is not nested, so its arguments are the mixture's own. Its src is the tokens, not yet sorted."""

    def __init__(self, stage: Stage, tokens: prims.MemoryDesc, token_of_row: TensorView) -> None:
        assert isinstance(stage.op, prims.GroupedMatmul)
        super().__init__(stage.op, stage.attr)
        self.descs, self._places, self._indices = self.descs | {"src": tokens}, stage.args, token_of_row.place

    def place(self, name: str) -> prims.Arg | prims.Scratch:
        return self._places[name]

    def groups(self) -> codegen.Piece:
        groups = super().groups()
        return groups._replace(type=f"Gathering<{groups.type}>", value=prims.Struct((groups.value, self._indices)))


def _gathering(builder: PlanBuilder, routing: Routing, stage: Stage) -> Contraction:
    outer = builder.outer
    problem = _GatheringProblem(stage, as_matrix(outer, "src").of(outer.descs["src"]), routing.token_of_row)
    require_plain_operands(problem)
    return grouped_contraction(problem)._replace(prologue_bytes=builder.scratchpad_bytes)
