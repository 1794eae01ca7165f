"""Sampling: one pass over the logits summarizes their segments, and a block for each row reads those that matter."""

from collections.abc import Iterator

import prims
from prims import codegen
from prims.codegen import ABSENT
from prims.kinds.logits.sample import INTEGERS, SETTINGS

from ..common.catch_all import CatchAll
from ..common.padding import zero_padding
from ..elementwise.planner import Vectorized
from .search import Search, Unaligned

_ONE = codegen.Piece(
    "{ template <class To, class At> PRIMS_INLINE To load(const At&) const { return 1; } }", ABSENT.value
)


class SampleCatchAll(CatchAll):
    name = "generic:sample"
    kind = "sample"

    def init(self, op: prims.Sample, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        plan = _plan(op, Unaligned(op, attr), target, False)
        return plan._replace(
            steps=[*plan.steps, *zero_padding("dst", plan.descs["dst"], target)] if op.dst.size else []
        )


class Sample(Vectorized):
    name = "generic:sample_vectorized"
    kind = "sample"

    def plan(self, op: prims.Sample, attr: prims.Attr, target: prims.Target, has_vectors: bool) -> prims.Plan:
        problem = (codegen.Problem if has_vectors else Unaligned)(op, attr)
        prims.require(not any(desc.blocks for desc in problem.descs.values()), "a tensor has blocks")
        return _plan(op, problem, target, True)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        settings = {name: prims.MemoryDesc((8,), "s32" if name in INTEGERS else "f32") for name in SETTINGS}
        for tokens, dtype in ((1000, "f32"), (50257, "f32"), (128256, "bf16")):
            yield prims.Sample(prims.MemoryDesc((8, tokens), dtype), **settings), prims.Attr()  # type: ignore[arg-type]


def _plan(op: prims.Sample, problem: codegen.Problem, target: prims.Target, is_tuned: bool) -> prims.Plan:
    def setting(name: str) -> codegen.Piece:
        if (desc := op.tensors().get(name)) is None:
            return ABSENT
        return (
            codegen.single(name, prims.MemoryDesc((), desc.dtype))
            if desc.size == 1
            else problem.input(name, op.dst.ndim)
        )

    names = {"TopK": "top_k", "TopP": "top_p", "MinP": "min_p", "Seed": "seed", "Offset": "offset"}
    parameters: dict[str, codegen.Parameter] = {key: setting(name) for key, name in names.items()}
    parameters |= {"numbering": codegen.longs([*op.numbering, 0]), "Dst": problem.epilogue()}
    search = Search(problem, "logits", op.dst.ndim, op.real_dtype(), target, is_tuned)
    return search.plan("sample", parameters, setting("temperature") if op.temperature else _ONE)
