"""Scatter as a copy in runs. Equal indices are found by a scan if there are few, and else through a hash table."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import prims
from prims import codegen

from ..common.catch_all import BLOCK, CatchAll
from ..common.integers import ceil_div, ints
from ..elementwise.planner import Vectorized
from ..elementwise.reorder import moved_type
from .runs import LoopOver, any_layout, in_runs, index_tensor

_HEADERS = ("indexing/last_writers.cuh",)
_MAX_SCANNED = 32  # indices for each lane, which take less time than the table's two launches do


class LastWriters(NamedTuple):
    """What tells a kernel which of equal indices comes last, and the launches that prepare it."""

    launches: Sequence[prims.Launch]
    piece: codegen.Piece
    scratchpad_bytes: int

    @staticmethod
    def by_scan(lanes: int = 1) -> "LastWriters":
        return LastWriters([], codegen.Piece(f"LastByScan<{lanes}>", prims.Struct(()), _HEADERS), 0)

    @staticmethod
    def of(indices: codegen.Piece, count: int, threads: int, target: prims.Target) -> "LastWriters":
        """Each so many `threads` have the same position among the indices."""
        lanes = 1 if threads % target.lanes else target.lanes
        if count <= _MAX_SCANNED * lanes:
            return LastWriters.by_scan(lanes)
        prims.require(count <= 2**29, "its table has 32-bit slots, but there are {} indices", count)
        bits = (2 * count - 1).bit_length()
        slots, flags = prims.Scratch(), prims.Scratch(4 << bits)
        parameters: dict[str, codegen.Parameter] = {"Indices": indices, "slots": slots}
        parameters |= {"is_overwritten": flags, "slot_bits": ints([bits])}
        launches = [
            codegen.launch(
                "indexing/last_writers.cu",
                "last_writers",
                ceil_div(threads, BLOCK),
                BLOCK,
                parameters,
                {"kInserts": inserts},
                early_start=target.starts_early,
            )
            for inserts, threads in ((False, 1 << bits), (True, count))
        ]
        return LastWriters(
            launches, codegen.Piece("LastByFlag", prims.Struct((flags,)), _HEADERS), flags.offset + count
        )


class ScatterCatchAll(CatchAll):
    name = "generic:scatter"
    kind = "scatter"

    def init(self, op: prims.Scatter, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        launch = _launch(op, problem, any_layout(target), LastWriters.by_scan().piece)
        return prims.Plan([launch] if op.src.size else [], problem.descs)


class ScatterVectorized(Vectorized):
    name = "generic:scatter_vectorized"
    kind = "scatter"

    def plan(self, op: prims.Scatter, attr: prims.Attr, target: prims.Target, has_vectors: bool) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        loop_over = in_runs(problem, target, has_vectors, lambda axis: op.axis_in_indexed(axis) is not None)
        loop = loop_over(slices := problem.descs["src" if op.is_forward else "diff_src"])
        order = [loop.axis, *[axis for axis in reversed(slices.axis_order) if axis != loop.axis]]
        inner = itertools.takewhile(lambda axis: op.axis_in_indexed(axis) is not None, order)
        threads = math.prod([slices.dims[axis] for axis in inner]) // loop.length
        launches, writers, nbytes = LastWriters.of(index_tensor(problem), op.indices.size, threads, target)
        return prims.Plan([*launches, _launch(op, problem, loop_over, writers)], problem.descs, nbytes)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        keys, cache = (prims.MemoryDesc((tokens, 8, 128), "bf16") for tokens in (4096, 65536))
        for prop in ("forward_inference", "backward_data"):
            yield prims.Scatter(keys, prims.MemoryDesc((4096,), "s64"), dst=cache, prop=prop), prims.Attr()


def _launch(op: prims.Scatter, problem: codegen.Problem, loop_over: LoopOver, writers: codegen.Piece) -> prims.Launch:
    """Its threads follow the slices: src, or diff_src."""
    name = "src" if op.is_forward else "diff_dst"
    loop = loop_over(problem.descs["src" if op.is_forward else "diff_src"])
    in_slices, in_indexed = loop.runs(loop.axis), loop.runs(op.axis_in_indexed(loop.axis))
    parameters = {
        "Src" if op.is_forward else "DiffDst": problem.input(name, runs=in_slices if op.is_forward else in_indexed),
        "Indices": index_tensor(problem),
        "Writers": writers,
        "Epilogue": problem.epilogue(runs=in_indexed if op.is_forward else in_slices),
        "Inputs" if op.is_forward else "Outputs": loop.space,
    }
    file, entry = ("scatter", "scatter") if op.is_forward else ("scatter_backward", "scatter_gradient")
    return loop.launch(f"indexing/{file}.cu", entry, parameters, Value=moved_type(problem, name))
