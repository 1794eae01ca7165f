"""A mixture of experts on Hopper: a grouped dual GEMM that gathers the tokens and gates, then a grouped matmul."""

from collections.abc import Iterator

import prims
from prims import codegen

from ..common.hardware import VECTOR_BYTES
from ..common.integers import ints
from ..compose.builder import PlanBuilder
from ..gemm.grouped.sm90 import instances
from ..gemm.groups import groups
from ..gemm.sm90.launches import Grouping, HopperImpl
from .gated_mlp_sm90 import dual_gemm
from .moe_routing import Routing, example


class Moe(HopperImpl):
    name = "hopper:moe"
    kind = "moe"

    def instances(self, op: prims.Moe, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        builder = PlanBuilder(op, attr, target)
        routing = Routing(builder, op)
        gemm, src = dual_gemm(op, builder, routing.gated)
        (tokens, pitch), (channels, _), per_piece = src.mn, src.k, VECTOR_BYTES // gemm.mma.itemsize
        is_whole = src.major(gemm.mma) == "k" and channels % per_piece == 0 and tokens * pitch < per_piece * 2**31
        prims.require(is_whole, "src is {}, needs rows of whole 16-byte pieces", builder.outer.descs["src"])
        sizes = ints([pitch // per_piece if tokens > 1 else 0, channels // per_piece])
        gathering = prims.Struct((prims.Arg("src", VECTOR_BYTES), routing.token_of_row.place, sizes))
        gemm = gemm._replace(
            tables=("grouped_gated",),
            rows=lambda extent, _: codegen.Piece(f"GatheringLoader<{extent}>", gathering),
            output=gemm.output._replace(clips_rows=True),
            grouping=Grouping(groups(routing.ends.place, routing.ends.desc, routing.rows), op.experts, False, True),
        )
        return routing.plans(instances(gemm, target), "hopper:")

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        yield example(600, "bf16")
