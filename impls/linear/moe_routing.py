"""The two ends of a mixture of experts: sorting the tokens' choices by expert, and summing each token's results."""

from collections.abc import Iterator
from itertools import chain

import prims
from prims import codegen
from prims.memory import dtypes

from ..common.hardware import VECTOR_BYTES
from ..common.integers import ceil_div, divisors, ints, round_up
from ..compose.builder import PlanBuilder
from ..compose.nesting import variants
from ..compose.views import Stage, TensorView, View
from ..gemm.sm90.launches import Instance
from .gated_mlp_nested import as_matrix

_FEW_SLOTS, _ROUTE_THREADS = 2048, (256, 1024)  # for up to that many, and for more
_COMBINE_THREADS = 128
_MAX_GRID_Y = 2**16 - 1


class Routing:
    """A *slot* is one choice of one token. Sorted by expert, the slots are the rows of grouped matmuls."""

    def __init__(self, builder: PlanBuilder, op: prims.Moe) -> None:
        self._builder, self._op, (self._tokens, channels, hidden) = builder, op, op.sizes
        outer, self.rows, dst = builder.outer, self._tokens * op.top_k, builder.outer.descs["dst"]
        prims.require(self.rows < 2**30, "{} slots need 64-bit indices", self.rows)
        prims.require(channels <= _MAX_GRID_Y * _COMBINE_THREADS, "{} channels are too many for a grid", channels)
        prims.require(dst.padded_dims == dst.dims, "dst has padding: {}", dst)
        self._ids, self._shares = (
            codegen.tensor(name, as_matrix(outer, name).of(outer.descs[name]))
            for name in ("expert_ids", "expert_weights")
        )
        self.ends = builder.temporary("ends", [op.experts], dtypes.s32)
        self.token_of_row = builder.temporary("token_of_row", [self.rows], dtypes.s32)
        self._row_of_slot = builder.temporary("row_of_slot", [self.rows], dtypes.s32)
        self.gated = builder.rows("gated", [self.rows, hidden], op.intermediate_dtype)
        self._results = builder.rows("results", [self.rows, channels], op.intermediate_dtype)

    def stage(
        self,
        src: TensorView,
        weights: str,
        dst: TensorView,
        post_op: prims.post_ops.PostOp | None = None,
        **operands: TensorView,
    ) -> Stage:
        """The grouped matmul with one of the experts' three matrices."""
        outer, first = self._builder.outer, [post_op] if post_op else []
        places: dict[str, View | TensorView] = {
            "src": src,
            "weights": outer.whole(weights),
            "offsets": self.ends,
            "dst": dst,
        }
        return outer.stage(prims.GroupedMatmul, places, first, operands)

    def down_stage(self) -> Stage:
        return self.stage(self.gated, "weights_down", self._results)

    def plans(self, firsts: Iterator[Instance], family: str) -> Iterator[prims.Plan]:
        """Given the ways to the gated product: each with the default down projection, then the first with its others.

        Those are the instances whose names begin with `family`.
        """
        self._builder.run(self.down_stage())
        downs, route = variants(self._builder), self.route()
        default, down = next(firsts), next(downs)
        others = ((default, each, f"+{each.name}") for each in downs if each.name.startswith(family))
        for first, second, suffix in chain([(default, down, "")], ((each, down, "") for each in firsts), others):
            steps = [route, *first.steps, *second.steps, self.combine(not suffix.endswith("unaligned"))]
            used = max(first.scratchpad_bytes, second.scratchpad_bytes)
            yield second._replace(steps=steps, scratchpad_bytes=used, name=first.name + suffix)

    def route(self) -> prims.Launch:
        op, threads = self._op, _ROUTE_THREADS[bool(self.rows > _FEW_SLOTS)]
        places = [view.place for view in (self.ends, self.token_of_row, self._row_of_slot)]
        routing = prims.Struct((*places, ints([self.rows, op.experts, *divisors(op.top_k)])))
        parameters: dict[str, codegen.Parameter] = {"Ids": self._ids, "routing": routing}
        constants, early = {"kThreads": threads}, self._builder.target.starts_early
        return codegen.launch(
            "linear/moe_route.cu", "route", op.experts, threads, parameters, constants, early_start=early
        )

    def combine(self, is_aligned: bool = True) -> prims.Launch:
        """With the operation's epilogue."""
        op, target, results = self._op, self._builder.target, self._results
        problem = codegen.Problem(op, self._builder.outer.attr)
        dst, channels = problem.descs["dst"], op.sizes[1]
        vector = VECTOR_BYTES // results.desc.dtype.itemsize if is_aligned else 1
        while vector > 1 and not codegen.holds_vectors(dst, codegen.Runs(dst.ndim - 1, vector)):
            vector //= 2
        parameters: dict[str, codegen.Parameter] = {
            "Ids": self._ids,
            "Shares": self._shares,
            "row_of_slot": self._row_of_slot.place,
            "Results": codegen.tensor(results.place, results.desc, codegen.Runs(1, vector)),
            "Epilogue": problem.epilogue(runs=codegen.Runs(dst.ndim - 1, vector)),
            "sizes": ints([self._tokens, channels, op.top_k, op.experts, *dst.dims[:-1]]),
        }
        threads = min(_COMBINE_THREADS, round_up(channels // vector, target.lanes))
        grid, constants = (
            (self._tokens, ceil_div(channels // vector, threads)),
            {"kVectorSize": vector, "kRank": dst.ndim},
        )
        early = target.starts_early
        return codegen.launch(
            "linear/moe_combine.cu", "combine", grid, threads, parameters, constants, early_start=early
        )


def example(tokens: int, dtype: str) -> tuple[prims.Operation, prims.Attr]:
    """Two of eight experts for each token."""
    weights, ids = prims.MemoryDesc((8, 256, 256), dtype, "any"), prims.MemoryDesc((tokens, 2), "s32")
    src = prims.MemoryDesc((tokens, 256), dtype)
    return prims.Moe(src, weights, weights, weights, ids, ids.with_dtype("f32")), prims.Attr()
