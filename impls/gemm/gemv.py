"""Batched GEMV: matmul of a few rows or columns, as in decoding a token, and products too small for a tile."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import prims
from prims import codegen
from prims.codegen import ABSENT, holds_vectors

from ..common.hardware import CACHE_LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES
from ..common.instanced import Instanced
from ..common.integers import ceil_div, divisors, doubled, ints

_TYPES = ("f64", "f32", "f16", "bf16")
_ROWS = 4  # of a team, unless there is only one
_SOME_ROWS = 32  # what any more count as, so that a layer keeps one kernel for them
_MAX_ROWS = {32: 4, 64: 4}  # by the matrix's bits, and else one. On an H100, the tensor cores win beyond that
_MAX_SHARING = 8  # batches that read one matrix of a batch, as the query heads of a group do
# Up to these, any shape is done before a tile's pipeline fills: on the tensor cores, and on the CUDA cores.
_TINY_OPERATIONS, _SMALL_OPERATIONS, _SMALL_OUTPUTS = 10**6, 2**25, 2**14
_MIN_THREADS, _MAX_THREADS = 128, 256
_RESIDENT_THREADS = 1024  # of an SM, at 64 registers each
_MAX_SUM_BYTES = 32  # of a thread's accumulators for one row. More would not fit in the reduction's shared memory
_FEW_COLUMNS = 32  # for each SM. With more, a team takes two, and so loads src half as often
_SHORT_K = 4  # rounds of loads
_SIZE_LIMIT = 2**30


class Work(NamedTuple):
    """A batch of products of `rows` and a matrix."""

    batch: int
    rows: int
    columns: int
    k: int
    is_k_major: bool  # the matrix is
    vector: int  # of the matrix
    itemsize: int


class Teams(NamedTuple):
    """How threads share the work. The fields are those that "gemm/gemv.cu" describes."""

    size: int
    across: int
    rows: int
    columns: int
    depth: int
    unroll: int

    @property
    def name(self) -> str:
        return f"columns{self.across * self.columns}"

    @property
    def threads(self) -> int:
        return max(self.size * self.across, _MIN_THREADS)

    def strips(self, work: Work) -> tuple[int, int, int]:
        """Along the columns, along the rows, and in all."""
        along = ceil_div(work.columns, self.across * self.columns), ceil_div(work.rows, self.rows)
        return *along, work.batch * math.prod(along)

    def blocks_per_sm(self, work: Work, target: prims.Target) -> int:
        """Left alone, an N-major thread takes over 64 registers. That is faster, until blocks must wait."""
        threads = self.strips(work)[2] * self.size * self.across
        is_crowded = not work.is_k_major and self.rows == 1 and 2 * threads > _RESIDENT_THREADS * target.sm_count
        return _RESIDENT_THREADS // self.threads if is_crowded and work.itemsize < 8 else 1

    def rounds(self, work: Work) -> int:
        return ceil_div(work.k, self.size * self.depth * self.unroll)


class Gemv(Instanced):
    name = "generic:gemv"
    kind = "matmul"
    attrs = ("post_ops", "scales", "deterministic", "dropout")

    def instances(self, op: prims.Matmul, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        for name, desc in (("src", op.src), ("weights", op.weights)):
            prims.require(desc.dtype.name in _TYPES, "{} is {}, needs f64, f32, f16 or bf16", name, desc.dtype)
            prims.require(not op.scales_on_load(name, attr), "the scale of {} varies along K", name)
        is_swapped, is_reused = _roles(op, attr)
        # Weights given as `any` have one layout for every M, and on CDNA that is `mma:preshuffled`'s.
        is_packed = op.weights.is_any and target.lanes == 64 and op.src.dtype == op.weights.dtype
        is_packed = is_packed and op.src.dtype.bits == 16 and op.weights.ndim == 2
        prims.require(not is_packed, "on {}, weights given as any are packed for the matrix cores", target.arch)
        problem, rank = codegen.Problem(op, attr), op.dst.ndim
        dst = problem.descs["dst"]
        prims.require(dst.padded_dims == dst.dims, "dst has padding: {}", dst)

        names = ("weights", "src") if is_swapped else ("src", "weights")
        row_axis, column_axis = (rank - 1, rank - 2) if is_swapped else (rank - 2, rank - 1)
        rows, matrix = (problem.descs[name].expand_rank(rank) for name in names)
        work = _work(dst, rows, matrix, row_axis, column_axis, op.real_dtype())
        choices = _choices(work._replace(rows=work.rows if work.rows <= _ROWS else _SOME_ROWS), target)
        if op.operation_count() > _TINY_OPERATIONS and _has_vectors(matrix):
            _require_full_width(work, choices[0], _has_vectors(rows))
        has_bias = op.bias is not None and op.bias.dtype.bits > 4
        parameters: dict[str, codegen.Parameter] = {
            "Rows": problem.input(names[0], rank, codegen.Runs(column_axis, work.vector if work.is_k_major else 1)),
            "Matrix": problem.input(
                names[1], rank, codegen.Runs(row_axis if work.is_k_major else column_axis, work.vector)
            ),
            "Bias": codegen.tensor("bias", op.bias_view(problem.descs["bias"])) if has_bias else ABSENT,
            "Epilogue": problem.epilogue(),
        }
        for teams in choices:
            *along, strips = teams.strips(work)
            prims.require(max(*work[:4], strips) < _SIZE_LIMIT, "dst {} needs 64-bit coordinates", dst.dims)
            sizes = ints([work.rows, work.columns, work.k, strips, *divisors(*along, *(dst.dims[:-2] or [1]))])
            constants: dict[str, codegen.Constant] = {
                "Real": op.real_dtype(),
                "kThreads": teams.threads,
                "kBlocksPerSm": teams.blocks_per_sm(work, target),
                "kSwapped": is_swapped,
                "kTeam": teams.size,
                "kAcross": teams.across,
                "kRows": teams.rows,
                "kColumns": teams.columns,
                "kKMajor": work.is_k_major,
                "kDepth": teams.depth,
                "kUnroll": teams.unroll,
                "kReadsOnce": not is_reused and (work.rows == 1 or op.operation_count() > _SMALL_OPERATIONS),
            }
            blocks = ceil_div(strips, teams.threads // (teams.size * teams.across))
            arguments, early = parameters | {"sizes": sizes}, target.starts_early
            launch = codegen.launch(
                "gemm/gemv.cu", "gemv", blocks, teams.threads, arguments, constants, early_start=early
            )
            yield prims.Plan([launch], problem.descs, name=teams.name)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for dtype, rows, k_size in (("f16", 1, 768), ("bf16", 1, 4096), ("f32", 3, 200)):
            src, weights = prims.MemoryDesc((rows, k_size), dtype), prims.MemoryDesc((k_size, 37), dtype, "any")
            yield prims.Matmul(src, weights, prims.MemoryDesc((37,), "f32")), prims.Attr()
        for dtype, src_dims, weights_dims in (("f16", (8, 1, 141), (8, 141, 64)), ("f64", (2, 99, 36), (2, 36, 1))):
            yield prims.Matmul(prims.MemoryDesc(src_dims, dtype), prims.MemoryDesc(weights_dims, dtype)), prims.Attr()


def _roles(op: prims.Matmul, attr: prims.Attr) -> tuple[bool, bool]:
    """Whether src is the matrix, and whether several teams read each part of the matrix. Declines a real GEMM."""
    (m, n, _), batch = op.mnk, math.prod(op.dst.dims[:-2])
    for is_swapped, rows, matrix in ((False, m, op.weights), (True, n, op.src)):
        matrices = math.prod(matrix.dims[:-2])
        if rows <= _MAX_ROWS.get(matrix.dtype.bits, 1) and batch <= (_MAX_SHARING * matrices if matrices > 1 else 1):
            return is_swapped, batch > matrices
    if op.weights.dtype.bits == 32 and attr.fpmath == "strict":
        is_n_major = not op.weights.is_any and op.weights.axis_order[-1] == op.weights.ndim - 1
        suits_a_tile = op.dst.size > _SMALL_OUTPUTS or (is_n_major and _has_vectors(op.weights))
        is_small = op.operation_count() <= (2 * _TINY_OPERATIONS if suits_a_tile else _SMALL_OPERATIONS)
    else:  # the tensor cores are as quick, where they can load vectors
        is_small = op.operation_count() <= _TINY_OPERATIONS and not (_has_vectors(op.src) and _has_vectors(op.weights))
    prims.require(is_small, "src has {} rows for {} columns, which pay for a tile", m * batch, n)
    return False, True


def _has_vectors(desc: prims.MemoryDesc) -> bool:
    """Of 16 bytes, along its innermost axis."""
    if desc.is_any:
        return True
    runs = codegen.Runs(desc.axis_order[-1], VECTOR_BYTES // desc.dtype.itemsize)
    return bool(desc.blocks) or holds_vectors(desc, runs)


def _work(
    dst: prims.MemoryDesc,
    rows: prims.MemoryDesc,
    matrix: prims.MemoryDesc,
    row_axis: int,
    column_axis: int,
    real: prims.DType,
) -> Work:
    """K is the column axis of `rows`, and the row axis of `matrix`."""
    k, columns = matrix.dims[row_axis], dst.dims[column_axis]
    widest = min(VECTOR_BYTES // matrix.dtype.itemsize, _MAX_SUM_BYTES // real.itemsize)
    prims.require(k, "K is 0")

    def vector(*sides: tuple[prims.MemoryDesc, int]) -> int:
        lengths = [length for length in (8, 4, 2) if length <= widest]
        return next((n for n in lengths if all(holds_vectors(desc, codegen.Runs(a, n)) for desc, a in sides)), 1)

    is_k_major = bool(matrix.blocks) or columns == 1 or (k > 1 and abs(matrix.strides[row_axis]) == 1)
    length = vector((matrix, row_axis), (rows, column_axis)) if is_k_major else vector((matrix, column_axis))
    prims.require(length == widest or not matrix.blocks, "{} has blocks, but no whole vectors along K", matrix)
    return Work(math.prod(dst.dims[:-2]), dst.dims[row_axis], columns, k, is_k_major, length, matrix.dtype.itemsize)


def _choices(work: Work, target: prims.Target) -> list[Teams]:
    """The best first. Declines if that would leave most of the GPU waiting for a few long sums."""
    choices = _along_k(work, target) if work.is_k_major else _across_columns(work, target)
    best = choices[0]
    per_sm = 1 if work.rows > _ROWS else 2  # a small product's other choice has two launches
    is_parallel = best.strips(work)[2] >= per_sm * target.sm_count or best.rounds(work) <= _SHORT_K
    prims.require(is_parallel, "{} dot products of {} terms would leave most of the GPU idle", work.columns, work.k)
    return choices


def _require_full_width(work: Work, teams: Teams, rows_have_vectors: bool) -> None:
    """Declines a matrix that a tile would read in whole cache lines, and these teams in small pieces."""
    if work.is_k_major:
        prims.require(work.vector * work.itemsize >= 8, "its few rows have no vectors along K")
    elif rows_have_vectors and work.itemsize < 8:
        is_wide = teams.across * VECTOR_BYTES >= CACHE_LINE_BYTES or teams.rounds(work) == 1
        prims.require(is_wide, "{} columns with a K of {} fill the GPU only with split-K", work.columns, work.k)


def _along_k(work: Work, target: prims.Target) -> list[Teams]:
    """A team loads a whole cache line at least, and all of K at once if it can."""
    nbytes, rows = work.vector * work.itemsize, 1 if work.rows == 1 else _ROWS
    line = doubled(1, ceil_div(work.k, work.vector), min(16, 2 * CACHE_LINE_BYTES // nbytes))
    unroll = doubled(1, ceil_div(work.k, work.vector * line), 4 if nbytes == VECTOR_BYTES or rows > 1 else 8)
    size = doubled(line, ceil_div(work.k, work.vector * unroll), _MAX_THREADS)
    is_few = rows == 1 and work.batch * work.columns <= _FEW_COLUMNS * target.sm_count
    counts = (1, 2) if is_few else (2, 1) if unroll > 2 else (4, 2, 1)
    return [Teams(size, 1, rows, columns, work.vector, unroll) for columns in counts]


def _across_columns(work: Work, target: prims.Target) -> list[Teams]:
    """Strips as wide as leave every SM one, and teams as large as the GPU has threads for."""
    nbytes, rows = work.vector * work.itemsize, 1 if work.rows == 1 else _ROWS
    unroll = 8 if rows == 1 else 4

    def teams(across: int) -> Teams:
        alone = Teams(1, across, rows, work.vector, 1, unroll)
        room = ceil_div(_RESIDENT_THREADS * target.sm_count, alone.strips(work)[2] * across)
        return alone._replace(size=doubled(1, min(ceil_div(work.k, unroll), room), _MAX_THREADS // across))

    widest = doubled(1, ceil_div(work.columns, work.vector), 32)
    choices = [
        teams(across) for across in (32, 16, 8, 4, 2, 1) if min(SECTOR_BYTES // nbytes, widest) <= across <= widest
    ]
    fitting = (each for each in choices if each.rounds(work) == 1 or each.strips(work)[2] >= 2 * target.sm_count)
    best = next(fitting, choices[-1])
    return [best, *[each for each in choices if each is not best]]
