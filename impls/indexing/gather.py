"""Gather as a copy in runs, and its gradient as a segmented sum over radix-sorted indices."""

from collections.abc import Iterator

import prims
from prims import codegen
from prims.dispatch.plan import SCRATCH_ALIGNMENT

from ..common.catch_all import CatchAll
from ..common.integers import round_up
from ..elementwise.planner import Vectorized
from ..elementwise.reorder import moved_type
from .runs import Loop, LoopOver, any_layout, in_runs, index_tensor
from .sorting import sort

_CHUNK = 64  # sorted indices. Fewer than this are not worth sorting
_SORTED = "{ const SortedIndex* indices; const u32* starts; }"


class GatherCatchAll(CatchAll):
    name = "generic:gather"
    kind = "gather"

    def init(self, op: prims.Gather, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        return _one_launch(op, codegen.Problem(op, attr), any_layout(target))


class GatherVectorized(Vectorized):
    name = "generic:gather_vectorized"
    kind = "gather"

    def plan(self, op: prims.Gather, attr: prims.Attr, target: prims.Target, has_vectors: bool) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        counterpart = op.axis_in_indexed if op.is_forward else op.axis_in_slices
        loop_over = in_runs(problem, target, has_vectors, lambda axis: counterpart(axis) is not None)
        if op.is_forward or op.indices.size < _CHUNK:
            return _one_launch(op, problem, loop_over)
        return _segmented_sum(op, problem, loop_over, target)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        table, tokens = prims.MemoryDesc((50257, 768), "bf16"), prims.MemoryDesc((8, 1024), "s64")
        for prop in ("forward_inference", "backward_data"):
            yield prims.Gather(table, tokens, prop=prop), prims.Attr()


def _one_launch(op: prims.Gather, problem: codegen.Problem, loop_over: LoopOver) -> prims.Plan:
    loop = loop_over(problem.descs[op.result])
    if not op.is_forward:
        return prims.Plan([_launch_sum(op, problem, loop, problem.epilogue(runs=loop.runs(loop.axis)))], problem.descs)
    parameters = {
        "Src": problem.input("src", runs=loop.runs(op.axis_in_indexed(loop.axis))),
        "Indices": index_tensor(problem),
        "Epilogue": problem.epilogue(runs=loop.runs(loop.axis)),
        "Outputs": loop.space,
    }
    launch = loop.launch("indexing/gather.cu", "gather", parameters, Value=moved_type(problem, "src"))
    return prims.Plan([launch], problem.descs)


def _segmented_sum(op: prims.Gather, problem: codegen.Problem, loop_over: LoopOver, target: prims.Target) -> prims.Plan:
    count, rows, real, diff_src = op.indices.size, op.axis_size, op.real_dtype(), problem.descs["diff_src"]
    launches, ordered, starts, used = sort(index_tensor(problem), count, rows, target)
    prims.require(not op.is_exact(problem.attr), "its partial sums are floats, but this sum is exact in s64")
    loop = loop_over(diff_src)
    chunks = diff_src.like([count // _CHUNK if axis == op.axis else n for axis, n in enumerate(diff_src.dims)], real)

    sums, end = prims.Scratch(used), used + round_up(chunks.nbytes, SCRATCH_ALIGNMENT)

    segments, chunk_loop = codegen.Piece(_SORTED, prims.Struct((ordered, starts))), loop_over(chunks)
    stored = codegen.EpilogueWriter(
        real, codegen.tensor(sums, chunks, chunk_loop.runs(chunk_loop.axis), is_output=True)
    )
    epilogue, chunk_sums = (
        problem.epilogue(runs=loop.runs(loop.axis)),
        codegen.tensor(sums, chunks, loop.runs(loop.axis)),
    )
    launches.append(_launch_sum(op, problem, chunk_loop, stored.finish(), segments))
    launches.append(_launch_sum(op, problem, loop, epilogue, segments, chunk_sums))
    return prims.Plan(launches, problem.descs, end)


def _launch_sum(
    op: prims.Gather,
    problem: codegen.Problem,
    loop: Loop,
    epilogue: codegen.Piece,
    segments: codegen.Piece = codegen.ABSENT,
    chunk_sums: codegen.Piece = codegen.ABSENT,
) -> prims.Launch:
    parameters = {
        "DiffDst": problem.input("diff_dst", runs=loop.runs(op.axis_in_slices(loop.axis))),
        "Indices": index_tensor(problem),
        "Sorted": segments,
        "ChunkSums": chunk_sums,
        "Epilogue": epilogue,
        "Outputs": loop.space,
    }
    constants = {
        "kAxis": op.axis,
        "kChunk": _CHUNK,
        "kSumsChunks": segments is not codegen.ABSENT and chunk_sums is codegen.ABSENT,
    }
    return loop.launch("indexing/gather_backward.cu", "gather_gradient", parameters, **constants)
