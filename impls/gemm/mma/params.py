"""Kernel parameters for the hierarchical layouts of "gemm/mma/layout.cuh": types as text, and values as words."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy

import prims
from prims import DType, codegen
from prims.dispatch.plan import Struct, leaves

from ...common.param_bytes import PARAMETER_BYTES
from .contraction import Access, OperandView, OutputLayout, Phase
from .layout import Mode, SubMode

INDEX_LIMIT = 2**31 - 2**16  # an index stays below 2^31 even some tiles past its end
HEADERS = ("gemm/mma/loaders.cuh",)

_FIXED_PARAMETER_BYTES = 256


class Ranks(NamedTuple):
    """How many submodes each mode of an operand has in the kernel."""

    batch: int
    mn: int
    k: int


def ranks_of(views: Sequence[OperandView]) -> Ranks:
    by_mode = zip(*[view.modes for view in views], strict=True)
    return Ranks(*[max([len(mode.submodes) for mode in modes]) for modes in by_mode])


def word_type(views: Sequence[OperandView]) -> str:
    """u32 if every offset that the kernel follows, and every key, provably fits. Declines if an index is too long."""
    fits = True
    for view in views:
        reach = abs(view.offset)
        for mode in view.modes:
            prims.require(mode.size < INDEX_LIMIT, "an index has {} values, which 31 bits cannot hold", mode.size)
            reach += sum([submode.size * abs(submode.stride) for submode in mode.submodes if submode.size > 1])
        prims.require(view.halo.guards < 2**64, "a position in the padded image needs more than 64 bits")
        fits = fits and reach < 2**31 and view.halo.guards < 2**32
    return "u32" if fits else "u64"


def as_words(values: Sequence[int], word: str) -> numpy.ndarray:
    modulus, dtype = (2**32, numpy.uint32) if word == "u32" else (2**64, numpy.uint64)
    return codegen.words([value % modulus for value in values], dtype)


def operand_traits(
    views: Sequence[OperandView],
    dtype: DType,
    word: str,
    access: Access,
    tile_k: int,
    loader: str = "SmemLoader",
    **more: bool,
) -> codegen.Piece:
    """The constants that a loader is specialized for."""
    ranks = ranks_of(views)
    is_even = all(len(view.k.submodes) == 1 or view.k.submodes[0].size % tile_k == 0 for view in views)
    flags = {
        "kKMajor": access.is_k_major,
        "kHasHalo": any(view.halo.guards for view in views),
        "kEvenTiles": is_even,
        **more,
    }
    text = f"""{{
    using Element = {dtype};
    using Word = {word};
    template <class Traits, class Shape, class Atom> using Loader = mma::{loader}<Traits, Shape, Atom>;
    static constexpr int kBatchModes = {ranks.batch}, kMnModes = {ranks.mn}, kKModes = {ranks.k};
    static constexpr int kVector = {access.vector};
    static constexpr int kBorder = {views[0].border.mode}, kBorderAxes = {len(views[0].border.axes)};
    static constexpr bool {", ".join([f"{name} = {str(flag).lower()}" for name, flag in flags.items()])};
}}"""
    return codegen.Piece(text, Struct(()), HEADERS)


def outputs_type(phase: Phase, word: str) -> codegen.Piece:
    layouts = [
        f"mma::OutputLayout<{word}, {', '.join([str(mode.axis) for mode in layout.modes])}>"
        for layout in (phase.batches, phase.rows, phase.columns)
    ]
    return codegen.Piece(f"mma::OutputMap<{word}, {len(phase.origin)}, {', '.join(layouts)}>", Struct(()), HEADERS)


def view_words(view: OperandView, ranks: Ranks) -> list[int]:
    modes = [word for mode, rank in zip(view.modes, ranks, strict=True) for word in _mode_words(mode, rank)]
    return [*[word for axis in view.border.axes for word in axis], *modes, view.offset, *view.halo]


def phase_structs(phases: Sequence[Phase], word: str, rest: Callable[[Phase], Sequence[int]]) -> list[numpy.ndarray]:
    """A kernel's `Phase` for each: both views, the `OutputMap`, and then `rest(phase)`."""
    ranks_a, ranks_b = ranks_of([phase.a for phase in phases]), ranks_of([phase.b for phase in phases])
    structs = []
    for phase in phases:
        views = [*view_words(phase.a, ranks_a), *view_words(phase.b, ranks_b)]
        outputs = [word for layout in (phase.batches, phase.rows, phase.columns) for word in _output_words(layout)]
        structs.append(as_words([*views, *outputs, *phase.origin, *rest(phase)], word))
    return structs


def most_phases(struct: numpy.ndarray, epilogue: codegen.Piece) -> int:
    """How many such structs one launch has room for. Declines if that is none."""
    epilogue_bytes = sum([max(8, getattr(value, "nbytes", 8)) for value in leaves([epilogue.value])])
    room = PARAMETER_BYTES - _FIXED_PARAMETER_BYTES - epilogue_bytes
    prims.require(room >= struct.nbytes, "the post-ops' operands do not fit among a kernel's parameters")
    return room // struct.nbytes


def shape_words(sizes: Sequence[int]) -> list[int]:
    return [word for size in sizes for word in (*divisor(size), size)]


def divisor(size: int) -> tuple[int, int]:
    """(magic, shift), with which n // size is ((n * magic >> 32) + n) >> shift for every n below 2^31."""
    _, magic, shift = codegen.divisor(size)
    return magic % 2**32, shift


def _mode_words(mode: Mode, rank: int) -> list[int]:
    lower, higher = mode.submodes[0], [*mode.submodes[1:], *[SubMode(1, 0)] * (rank - len(mode.submodes))]
    words = [mode.size, lower.stride, lower.key]
    for upper in higher:
        words += [*divisor(lower.size), upper.stride - lower.size * lower.stride, upper.key - lower.size * lower.key]
        lower = upper
    return words


def _output_words(layout: OutputLayout) -> list[int]:
    sizes = shape_words([mode.size for mode in layout.modes])
    return [*sizes, *[mode.step for mode in layout.modes], layout.size, layout.width]
