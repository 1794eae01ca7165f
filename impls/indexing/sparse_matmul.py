"""Sparse matmul, as a gather and a sum along each line. Entries in another order are sorted first."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import prims
from prims import codegen
from prims.memory import dtypes

from ..common.catch_all import BLOCK, CatchAll, launch_per_output, sum_type
from ..common.hardware import VECTOR_BYTES
from ..common.instanced import Instanced
from ..common.integers import ceil_div, divisors, doubled, ints, round_up
from ..compose.builder import PlanBuilder
from ..compose.views import TensorView
from .runs import indices_of
from .sorting import sort

_INDICES = ("rows", "columns")
_HEADERS = ("indexing/sparse.cuh",)
_SHARED = 20  # from a density of one in this many
_MAX_PARTIAL_SUMS = 2**12  # of a block's warps, in shared memory
_RESIDENT_THREADS = 1024  # of an SM, at 64 registers each
_MAX_RUN = 8  # accumulators of a lane
_LEAST_SHARE = 8  # entries for which one more group of lanes on a line repays its part in the reduction
_LONG_LINE = 256  # entries of one group, which take about as long as a launch does
_SIZE_LIMIT = 2**30


class Teams(NamedTuple):
    """How threads share the work. The fields are those that "indexing/sparse_matmul.cu" describes."""

    run: int
    across: int
    split: int
    threads: int

    @property
    def name(self) -> str:
        return f"strip{self.run * self.across}_split{self.split}_t{self.threads}"

    def grid(self, lines: int, width: int) -> tuple[int, int]:
        """Blocks along the lines, and strips."""
        return ceil_div(lines, self.threads // (self.across * self.split)), ceil_div(width, self.run * self.across)


class SparseMatmulCatchAll(CatchAll):
    name = "generic:sparse_matmul"
    kind = "sparse_matmul"

    def init(self, op: prims.SparseMatmul, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        dst, parameters = problem.descs["dst"], _entries(op, problem)
        parameters |= {"Dense": problem.input(op.dense), "Epilogue": problem.epilogue(), "Outputs": codegen.space(dst)}
        file, acc = "indexing/sparse_catch_all.cu", sum_type(problem)
        launch = launch_per_output(file, "sparse_matmul", dst, target, parameters, Acc=acc, kAxis=op.axis)
        return prims.Plan([launch], problem.descs)


class SparseMatmul(Instanced):
    name = "generic:sparse_matmul_lines"
    kind = "sparse_matmul"
    attrs = ("post_ops", "scales", "zero_points", "deterministic", "dropout", "rounding")

    def instances(self, op: prims.SparseMatmul, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        problem, builder = codegen.Problem(op, attr), PlanBuilder(op, attr, target)
        dst, lines, width = problem.descs["dst"], op.dst.dims[op.axis], op.dst.dims[1 - op.axis]
        prims.require(dst.padded_dims == dst.dims, "dst has padding: {}", dst)
        is_plain = op.dense not in attr.zero_points and not problem.scales_on_load(op.dense)
        prims.require(is_plain, "{} has a zero point, or a scale that varies along K", op.dense)
        prims.require(max(op.count, *op.shape, width) < _SIZE_LIMIT, "it has sizes beyond 30 bits")

        acc, entries = sum_type(problem), _entries(op, problem)
        if _order(op, op.axis) == "kAnyOrder":
            entries = _sorted(op, problem, builder, acc if isinstance(acc, prims.DType) else dtypes.s64)
        dense, run = _slices(op, problem, builder)
        prims.require(dense.desc.nbytes < 2**31 * dense.desc.dtype.itemsize, "{} needs 64-bit offsets", op.dense)
        strides = [stride if size > 1 else 0 for size, stride in zip(dense.dims, dense.desc.strides, strict=True)]
        parameters = entries | {"dense": dense.place, "Epilogue": problem.epilogue(runs=codegen.Runs(1 - op.axis, run))}
        for teams in _choices(op, run, target):
            blocks, strips = teams.grid(lines, width)
            prims.require(blocks * strips < _SIZE_LIMIT, "dst {} needs too many blocks", dst.dims)
            long_line = min(_SIZE_LIMIT, _LONG_LINE * teams.split + 4 * (op.count // lines))
            constants = {"Element": dense.desc.dtype, "Acc": acc, "kAxis": op.axis, "kThreads": teams.threads}
            launch = codegen.launch(
                "indexing/sparse_matmul.cu",
                "sparse_matmul",
                blocks * strips,
                teams.threads,
                parameters | {"sizes": ints([width, *strides, long_line, *divisors(blocks)])},
                constants | {"kRun": run, "kAcross": teams.across, "kSplit": teams.split},
                early_start=target.starts_early,
            )
            yield builder.plan(teams.name, [*builder.steps, launch])

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for dtype, width, encoding in (("f32", 256, "csr"), ("bf16", 100, "coo"), ("f64", 1, "csr"), ("s8", 64, "csr")):
            values, dense = prims.MemoryDesc((9000,), dtype), prims.MemoryDesc((500, width), dtype)
            rows, columns = (prims.MemoryDesc((n,), "s32") for n in (301 if encoding == "csr" else 9000, 9000))
            yield prims.SparseMatmul(values, dense, rows, columns, shape=(300, 500), encoding=encoding), prims.Attr()


def _order(op: prims.SparseMatmul, axis: int) -> str:
    return (
        "kCompressed" if op.pointers == _INDICES[axis] else "kAscending" if op.is_sorted and not axis else "kAnyOrder"
    )


def _axis(op: prims.SparseMatmul, axis: int, stored: codegen.Piece, order: str) -> codegen.Piece:
    value = prims.Struct((stored.value, codegen.longs([op.shape[axis], op.count])))
    return codegen.Piece(f"sparse::Axis<{stored.type}, sparse::{order}, {axis}>", value, _HEADERS)


def _entries(op: prims.SparseMatmul, problem: codegen.Problem) -> dict[str, codegen.Parameter]:
    axes = [_axis(op, axis, problem.input(name), _order(op, axis)) for axis, name in enumerate(_INDICES)]
    return {"Values": problem.input(op.sparse), "Lines": axes[op.axis], "Ks": axes[1 - op.axis]}


def _sorted(
    op: prims.SparseMatmul, problem: codegen.Problem, builder: PlanBuilder, acc: prims.DType
) -> dict[str, codegen.Parameter]:
    """Adds the launches that compress the entries by lines. A stable sort fixes the order of each sum."""
    name, lines, target = _INDICES[op.axis], op.shape[op.axis], builder.target
    found = sort(indices_of(name, problem.descs[name], op.axis, lines, False), op.count, lines, target)
    builder.temporary("sort", (found.scratchpad_bytes,), dtypes.u8)  # the first, so it starts the scratchpad
    values, ks = builder.temporary("values", (op.count,), acc), builder.temporary("ks", (op.count,), dtypes.s32)
    parameters = _entries(op, problem) | {"sorted": found.ordered, "new_values": values.place, "new_ks": ks.place}
    grid, constants = ceil_div(op.count, BLOCK), dict[str, codegen.Constant](Acc=acc, kAxis=op.axis)
    launch = codegen.launch("indexing/sparse_permute.cu", "sparse_permute", grid, BLOCK, parameters, constants)
    builder.steps += [*found.launches, launch._replace(early_start=target.starts_early)]
    return {
        "Values": codegen.tensor(values.place, values.desc),
        "Lines": _axis(op, op.axis, codegen.tensor(found.starts, prims.MemoryDesc((lines + 1,), "s32")), "kCompressed"),
        "Ks": _axis(op, 1 - op.axis, codegen.tensor(ks.place, ks.desc), "kAnyOrder"),
    }


def _slices(op: prims.SparseMatmul, problem: codegen.Problem, builder: PlanBuilder) -> tuple[TensorView, int]:
    """The dense factor as [K, width], and the length of its vectors. It is repacked if most slices are read twice."""
    view = TensorView(prims.Arg(op.dense), problem.descs[op.dense]).permute(op.axis, 1 - op.axis)
    desc, (k_size, width) = view.desc, view.dims
    dtype = desc.dtype if desc.dtype.bits >= 8 else dtypes.s8
    run = doubled(1, width, min(_MAX_RUN, VECTOR_BYTES // dtype.itemsize))
    if desc.is_plain and desc.dtype == dtype and min(desc.strides) >= 0:
        if run > 1 and codegen.holds_vectors(desc, codegen.Runs(1, run)):
            return TensorView(prims.Arg(op.dense, run * dtype.itemsize), desc), run
        if run == 1 or op.count < 2 * k_size:
            return view, 1
    copy = builder.temporary("dense", (k_size, round_up(width, run)), dtype)
    if width % run:  # the last vector's spare elements reach no result, but they are read
        builder.zero(copy[:, width:])
    builder.copy(view, copy.restrided([(k_size, copy.dims[1]), (width, 1)]))
    return copy, run


def _choices(op: prims.SparseMatmul, run: int, target: prims.Target) -> list[Teams]:
    """The best first, as the suite `sparse` finds them on an H100."""
    lines, width = op.dst.dims[op.axis], op.dst.dims[1 - op.axis]

    def teams(strip: int, threads: int) -> Teams:
        """Lines are split while the GPU has idle threads, and until the loads of their entries coalesce."""
        across = doubled(1, ceil_div(width, run), min(32, strip // run))
        busy = lines * ceil_div(width, run * across) * across
        wanted = max(ceil_div(_RESIDENT_THREADS * target.sm_count, 2 * busy), 32 // across * (across < 8))
        split = doubled(1, min(wanted, op.count // (lines * _LEAST_SHARE)), threads // across)
        return Teams(run, across, split, threads)

    # A whole SM's lines move in step only if they are one block, and that pays where they share many slices.
    found, whole_sm = [teams(64, 256), teams(32, 256)], teams(128, _RESIDENT_THREADS)
    is_shared = _SHARED * op.count >= math.prod(op.shape) and whole_sm.across == 32
    is_full = math.prod(whole_sm.grid(lines, width)) >= target.sm_count
    found.insert(0 if is_shared and is_full and run == 4 else 2, whole_sm)
    if found[0].split * found[0].across == found[0].threads and lines < target.sm_count:  # a few long lines
        found.insert(0, teams(32, _RESIDENT_THREADS))
    found += [found[0]._replace(split=min(4 * found[0].split, found[0].threads // found[0].across))]
    return list(dict.fromkeys(each for each in found if each.threads * each.across * run <= _MAX_PARTIAL_SUMS * 32))
