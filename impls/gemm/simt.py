"""SIMT GEMM: matmul in f32, f64, c64 or c128 on the CUDA cores, from any storage types, with workspace split-K."""

import math
from collections.abc import Iterator

import prims
from prims import codegen
from prims.codegen import holds_vectors, longs

from ..common import split_k
from ..common.catch_all import sum_type
from ..common.fallback import FallbackFlags, flags_value
from ..common.hardware import VECTOR_BYTES
from ..common.instanced import Instanced
from ..common.integers import ceil_div, ints, round_up
from .groups import GroupedProblem
from .simt_tiles import THREADS, TILES, Choice, Read, Work, rank

_TINY = 16  # outputs in a matrix. Many such are better off with the catch-all
_SPLITS_IN_FLIGHT, _MAX_TEAM = 8, 16
_EXAMPLES = (("f32", 512, "ab", "ab"), ("f64", 511, "ba", "ba"), ("c64", 2048, "ab", "ab"), ("c128", 512, "ab", "ba"))
_FALLBACK = Choice(TILES[1])  # it seldom runs, so one kernel serves every size


class MatmulTiled(Instanced):
    name = "generic:matmul_tiled"
    kind = "matmul"
    attrs = ("post_ops", "scales", "zero_points", "deterministic", "dropout", "complex")

    def instances(self, op: prims.Matmul, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        problem, (m, n, _) = codegen.Problem(op, attr), op.mnk
        fills_the_gpu = op.dst.size >= THREADS * target.sm_count  # at one thread for each output
        prims.require(m * n > _TINY or not fills_the_gpu, "a {} x {} matrix would leave its tile almost empty", m, n)
        work = work_of(problem)
        for choice in split_k.whole_and_best(rank(work, target, "matmul")):
            yield prims.Plan(launches(problem, target, choice), problem.descs, work.partial_bytes(choice), choice.name)
        whole = next(choice for choice in rank(work, target, "matmul") if choice.splits == 1)
        yield prims.Plan(launches(problem, target, whole, aligned=False), problem.descs, name=f"{whole.name}_unaligned")

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for dtype, size, src_tag, weights_tag in _EXAMPLES:
            src, weights = (prims.MemoryDesc((size, size), dtype, tag) for tag in (src_tag, weights_tag))
            yield prims.Matmul(src, weights), prims.Attr()
        yield prims.Matmul(prims.MemoryDesc((40, 8192), "f32"), prims.MemoryDesc((8192, 40), "f32")), prims.Attr()


def fallback_launch(problem: codegen.Problem, target: prims.Target, flags: FallbackFlags) -> prims.Launch:
    """One that returns at once unless a flag is set. It is never split, since a launch costs even then."""
    return launches(problem, target, _FALLBACK, flags=flags)[0]


def launches(
    problem: codegen.Problem,
    target: prims.Target,
    choice: Choice,
    aligned: bool = True,
    flags: FallbackFlags | None = None,
) -> list[prims.Launch]:
    """Declines what the kernel cannot do. With `aligned` it takes 16-byte accesses wherever the layouts allow them."""
    real, dst = sum_type(problem), problem.descs["dst"]
    prims.require(isinstance(real, prims.DType), "src and weights are both integers, whose sums must be exact")
    prims.require(dst.padded_dims == dst.dims, "dst {} has padding", dst)
    (tile, splits), (_, m, n, k, vector, _) = choice, work_of(problem)
    row_axis, column_axis = _axes(problem)
    counts = list(dst.dims)
    counts[row_axis], counts[column_axis] = ceil_div(m, tile.m), ceil_div(n, tile.n)
    if grouped := problem if isinstance(problem, GroupedProblem) else None:
        counts[0], counts[row_axis] = counts[0] if grouped.op.groups_k else 1, grouped.row_tiles(m, tile.m)
        prims.require(max(m, n) < 2**30, "it counts in 32 bits, but dst is {}", dst)
    blocks, offsets = math.prod(counts), grouped.groups() if grouped else codegen.ABSENT
    prims.require(max(blocks, k) < 2**31, "it counts in 32 bits, but has {} tiles and K is {}", blocks, k)

    a, read_a = _operand(problem, row_axis, column_axis, aligned)
    b, read_b = _operand(problem, column_axis, row_axis, aligned)
    epilogue = problem.epilogue(runs=codegen.Runs(column_axis, vector) if aligned else None)
    tiles, sizes = codegen.space(prims.MemoryDesc(counts, "u8")), longs([m, n, k])
    # Two blocks leave a thread 128 registers: too few for 8 x 8 in f64, a fallback's loop, or groups' slower loads.
    is_crowded = flags or (grouped and (problem.attr.scales or not aligned))
    blocks_per_sm = 1 if is_crowded or tile.thread_tile * problem.op.real_dtype().itemsize >= 64 else 2
    constants: dict[str, codegen.Constant] = {
        **tile.constants(vector, read_a, read_b),
        "A": a,
        "B": b,
        "Epilogue": epilogue,
        "Tiles": tiles,
        "Real": real,
        "kRowAxis": row_axis,
        "kColumnAxis": column_axis,
        "kBlocksPerSm": blocks_per_sm,
        "kStoresVectors": aligned,
        "kIsFallback": flags is not None,
        "kSplitK": splits > 1,
        "Offsets": offsets,
    }
    source, early = codegen.source("gemm/simt.cu", constants), target.starts_early
    if grouped:
        args = [a.value, b.value, epilogue.value, tiles.value, sizes, offsets.value]
        return [prims.Launch(source, "grouped_tiled", blocks, THREADS, args, early_start=early)]
    if splits == 1:
        grid = min(blocks, target.sm_count) if flags else blocks
        args = [a.value, b.value, epilogue.value, tiles.value, sizes, flags_value(flags)]
        return [prims.Launch(source, "matmul_tiled", grid, THREADS, args, early_start=early)]

    k_per_split = round_up(ceil_div(k, splits), tile.k_vectors * vector)
    splits = ceil_div(k, k_per_split)  # rounding may leave the last ones empty
    team = split_k.team_size(splits, _SPLITS_IN_FLIGHT, _MAX_TEAM)
    partials = [tiles.value, sizes, prims.Scratch()]
    first = [a.value, b.value, *partials, ints([k_per_split])]
    second = [epilogue.value, *partials, ints([splits]), ints([team])]
    reducers = ceil_div(blocks * tile.m * tile.n // vector * team, THREADS)
    return [
        prims.Launch(source, "split_k_partials", (blocks, splits), THREADS, first, early_start=early),
        prims.Launch(source, "split_k_reduce", reducers, THREADS, second, early_start=early),
    ]


def _vector_length(problem: codegen.Problem) -> int:
    return VECTOR_BYTES // problem.op.real_dtype().itemsize


def _axes(problem: codegen.Problem) -> tuple[int, int]:
    """The axes of a tile's rows and columns. Vectors are stored along columns, so a column-major dst is transposed."""
    dst = problem.descs["dst"]
    if isinstance(problem, GroupedProblem) and not problem.op.groups_k:
        return 1, 2
    rows, columns = sorted((dst.ndim - 2, dst.ndim - 1), key=dst.axis_order.index)
    return rows, columns


def work_of(problem: codegen.Problem) -> Work:
    dst = problem.descs["dst"]
    m, n = (dst.dims[axis] for axis in _axes(problem))
    k, is_complex = problem.descs["src"].dims[-1], problem.op.real_dtype().is_complex
    return Work(math.prod(dst.dims[:-2]), m, n, k, _vector_length(problem), is_complex)


def _operand(problem: codegen.Problem, mn_axis: int, k_axis: int, aligned: bool) -> tuple[codegen.Piece, Read]:
    """The accessor of the operand that has dst's `mn_axis`, and how to read it."""
    name, rank = "src" if mn_axis < k_axis else "weights", problem.descs["dst"].ndim
    desc = problem.descs[name].expand_rank(rank)
    divided = None  # a group starts anywhere along it
    if isinstance(problem, GroupedProblem):
        divided = k_axis if problem.op.groups_k else mn_axis if name == "src" else None
    for axis, read in ((k_axis, Read.VECTORS_ALONG_K), (mn_axis, Read.VECTORS_ALONG_MN)):
        if aligned and axis != divided and holds_vectors(desc, runs := codegen.Runs(axis, _vector_length(problem))):
            return problem.input(name, rank, runs), read
    is_along_k = desc.dims[mn_axis] == 1 or abs(desc.strides[k_axis]) <= abs(desc.strides[mn_axis])
    return problem.input(name, rank), Read.ELEMENTS_ALONG_K if is_along_k else Read.ELEMENTS_ALONG_MN
