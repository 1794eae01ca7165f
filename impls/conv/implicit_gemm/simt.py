"""SIMT implicit GEMM convolution in f32, f64, c64 or c128, with workspace split-K: fprop, dgrad and wgrad.

The contraction is the one that `mma:conv` runs, and the tiles are those of `generic:matmul_tiled`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy

import prims
from prims import codegen
from prims.dispatch.plan import Value

from ...common import split_k
from ...common.catch_all import sum_type
from ...common.fallback import FallbackFlags, flags_value
from ...common.hardware import VECTOR_BYTES
from ...common.instanced import Instanced
from ...common.integers import ceil_div
from ...gemm.mma import params
from ...gemm.mma.contraction import Access, Contraction, OperandView, Phase, widest_access
from ...gemm.mma.launches import rows_are_closer, vector_length
from ...gemm.mma.layout import Operand
from ...gemm.mma.planner import require_plain_operands
from ...gemm.simt_tiles import THREADS, Choice, Read, Work, rank
from . import mma as conv


class ImplicitGemm(NamedTuple):
    """A contraction whose columns are the output's nearer neighbours, since a thread stores vectors of them."""

    contraction: Contraction
    a: Operand
    b: Operand
    phases: Sequence[Phase]
    work: Work  # of the largest stride phase, but with the mean K


class ConvTiled(Instanced):
    name = "generic:conv_tiled"
    kind = "convolution"
    attrs = ("post_ops", "scales", "zero_points", "deterministic", "complex", "padding_mode", "16-bit integers")

    def instances(self, op: prims.Convolution, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        """Every tile, then the best that needs no scratchpad, then that one for any pointers."""
        main = conv.Convolution().contraction(op, attr, target)
        prims.require(isinstance(sum_type(main.problem), prims.DType), "its accumulators are integers")
        prims.require(min(main.a.dtype.bits, main.b.dtype.bits) >= 8, "an operand has a 4-bit type")
        require_plain_operands(main.problem, allows_f64=True)
        gemms = [_orient(main), *([] if op.diff_bias is None else [_orient(conv.bias_contraction(main))])]
        ranked, *others = (list(rank(gemm.work, target, "conv")) for gemm in gemms)

        def plan(name: str, choices: Sequence[Choice], aligned: bool = True) -> prims.Plan:
            pairs = list(zip(gemms, choices, strict=True))
            steps = [step for gemm, choice in pairs for step in _launches(gemm, choice, aligned, target)]
            return prims.Plan(steps, main.problem.descs, max(g.work.partial_bytes(choice) for g, choice in pairs), name)

        names = set()
        for tile in dict.fromkeys(choice.tile for choice in ranked):
            best = next(choice for choice in ranked if choice.tile == tile)
            names.add(best.name)
            yield plan(best.name, [best, *(choices[0] for choices in others)])
        unsplit = [next(choice for choice in choices if choice.splits == 1) for choices in (ranked, *others)]
        if unsplit[0].name not in names:
            yield plan(unsplit[0].name, unsplit)
        yield plan(f"{unsplit[0].name}_unaligned", unsplit, aligned=False)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for dtype, mode in (
            ("f32", "zeros"),
            ("f64", "zeros"),
            ("f32", "reflect"),
            ("c64", "zeros"),
            ("c128", "circular"),
        ):
            src = prims.MemoryDesc((8, 64, 28, 28), dtype, "nhwc")
            weights = prims.MemoryDesc((64, 64, 3, 3), dtype, "any")
            yield prims.Convolution(src, weights, padding=1, padding_mode=mode), prims.Attr()


def fallback_plan(
    op: prims.Convolution, attr: prims.Attr, target: prims.Target, flags: FallbackFlags, offset: int, aligned: bool
) -> prims.Plan:
    """Launches that compute the result, but no diff_bias, only if a flag is set. Their scratchpad is at `offset`."""
    gemm = _orient(conv.Convolution().contraction(op, attr, target))
    # Each launch costs even when it has nothing to do, so only wgrad uses split-K.
    choice = next(c for c in rank(gemm.work, target, "conv") if c.splits == 1 or op.prop == "backward_weights")
    steps = list(_launches(gemm, choice, aligned, target, flags, offset))
    return prims.Plan(steps, scratchpad_bytes=offset + gemm.work.partial_bytes(choice))


def _orient(contraction: Contraction) -> ImplicitGemm:
    a, b = contraction.a, contraction.b
    phases = contraction.describe(a, b)
    if contraction.output != "diff_bias" and rows_are_closer(phases[0], contraction.problem.descs[contraction.output]):
        a, b, phases = b, a, [phase.transposed() for phase in phases]
    m, n = max(phase.rows.size for phase in phases), max(phase.columns.size for phase in phases)
    k = ceil_div(sum(phase.length for phase in phases), len(phases))
    real = contraction.problem.op.real_dtype()
    work = Work(len(phases) * phases[0].batches.size, m, n, k, VECTOR_BYTES // real.itemsize, real.is_complex)
    return ImplicitGemm(contraction, a, b, phases, work)


def _launches(
    gemm: ImplicitGemm,
    choice: Choice,
    aligned: bool,
    target: prims.Target,
    flags: FallbackFlags | None = None,
    offset: int = 0,
) -> Iterator[prims.Launch]:
    (contraction, a, b, phases, work), (tile, splits) = gemm, choice
    output, vector = contraction.problem.descs[contraction.output], work.vector
    k_tile, stored = tile.k_vectors * vector, vector_length(phases, output, vector) if aligned else 1
    epilogue = contraction.problem.epilogue(contraction.output, codegen.Runs(phases[0].columns.modes[0].axis, stored))
    views_a, views_b = [phase.a for phase in phases], [phase.b for phase in phases]
    op, word = contraction.problem.op, params.word_type(views_a + views_b)
    pointer_a, traits_a, read_a = _operand(op, a, views_a, word, vector, aligned, is_ones=False)
    pointer_b, traits_b, read_b = _operand(
        op, b, views_b, word, vector, aligned, is_ones=contraction.output == "diff_bias"
    )
    constants: dict[str, codegen.Constant] = {
        **tile.constants(vector, read_a, read_b),
        "Real": contraction.problem.op.real_dtype(),
        "TraitsA": traits_a,
        "TraitsB": traits_b,
        "Outputs": params.outputs_type(phases[0], word),
        "Epilogue": epilogue,
        "kBlocksPerSm": 2 if word == "u32" and vector == 4 and not flags else 1,
        "kIsFallback": flags is not None,
        "kStored": stored,
        "kSplitK": splits > 1,
    }

    def lengths(phase: Phase) -> tuple[int, int]:
        """K, and a split's share of it."""
        return phase.length, ceil_div(phase.length, splits * k_tile) * k_tile

    encoded = params.phase_structs(phases, word, lengths)
    per_launch = params.most_phases(encoded[0], epilogue)
    grid_tiles = ceil_div(work.n, tile.n), ceil_div(work.m, tile.m), phases[0].batches.size
    tiles = math.prod(grid_tiles)
    prims.require(tiles * splits < 2**31, "it would take {} blocks", tiles * splits)
    counts = numpy.array([*grid_tiles, splits], numpy.uint32)
    scratch = split_k.partials(splits, offset)

    for first in range(0, len(phases), per_launch):
        some = encoded[first : first + per_launch]
        source = codegen.source("conv/implicit_gemm/simt.cu", constants | {"kPhases": len(some)})
        args: list[Value] = [prims.Struct(some), counts, scratch, epilogue.value, flags_value(flags)]
        kernels = [("conv_tiled", tiles * splits, [pointer_a, pointer_b, *args])]
        kernels += [("split_k_reduce", ceil_div(tiles * tile.m * tile.n, vector * THREADS), args)] * (splits > 1)
        for entry, blocks, values in kernels:
            grid = min(blocks, ceil_div(target.sm_count, len(some))) if flags else blocks, len(some)
            yield prims.Launch(source, entry, grid, THREADS, values, early_start=target.starts_early)


def _operand(
    op: prims.Operation,
    operand: Operand,
    views: Sequence[OperandView],
    word: str,
    vector: int,
    aligned: bool,
    is_ones: bool,
) -> tuple[prims.Arg, codegen.Piece, Read]:
    """Its pointer, its traits, and how to read it."""
    access = widest_access(views, VECTOR_BYTES // vector)
    if aligned and access.vector == vector:
        read = Read.VECTORS_ALONG_K if access.is_k_major else Read.VECTORS_ALONG_MN
    else:
        read = Read.ELEMENTS_ALONG_K if access.is_k_major else Read.ELEMENTS_ALONG_MN
        access = Access(1, access.is_k_major)
    assert isinstance(operand.place, prims.Arg)
    pointer = operand.place._replace(align=access.vector * operand.dtype.itemsize)
    flags = {"kIsOnes": is_ones, "kConjugates": op.conjugates(pointer.name)}
    return pointer, params.operand_traits(views, operand.dtype, word, access, vector, "SmemLoader", **flags), read
