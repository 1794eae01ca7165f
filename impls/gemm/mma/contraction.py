"""GEMM as a tensor contraction: out[batch, row, column] = sum over k of a[batch, row, k] * b[batch, column, k].

Matmul and the implicit GEMM of each pass of a convolution are this one operation, with other submodes.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import prims
from prims import codegen

from ...common.hardware import VECTOR_BYTES
from ...common.integers import widest_dividing
from ..groups import GroupedProblem
from .layout import Mode, Operand


class Halo(NamedTuple):
    """The test for a convolution's padding. `OperandView` in "gemm/mma/layout.cuh" explains the bit fields."""

    key: int = 0  # of the first element
    guards: int = 0
    slack: int = 0


class Border(NamedTuple):
    """Padding that repeats the image. `Borders` in "gemm/mma/layout.cuh" explains the words of an axis."""

    mode: int = 0  # a `border::Mode`
    axes: tuple[tuple[int, int, int, int], ...] = ()


class OperandView(NamedTuple):
    """How the contraction reads one operand. `mn` is the row of A or the column of B."""

    batch: Mode
    mn: Mode
    k: Mode
    offset: int = 0
    halo: Halo = Halo()
    border: Border = Border()

    @property
    def modes(self) -> tuple[Mode, Mode, Mode]:
        return self.batch, self.mn, self.k


class OutputMode(NamedTuple):
    """A submode of the batch, the row or the column, as it moves along an axis of the output."""

    axis: int
    size: int
    step: int = 1


class OutputLayout(NamedTuple):
    """The batch, the row or the column in the output, its fastest submode first."""

    modes: tuple[OutputMode, ...]
    width: int  # how many values of the first submode exist; a repacked operand may pad it to more

    @property
    def size(self) -> int:
        return math.prod([mode.size for mode in self.modes])


def output_layout(*modes: OutputMode, width: int | None = None) -> OutputLayout:
    modes = modes or (OutputMode(0, 1, 0),)
    return OutputLayout(modes, modes[0].size if width is None else width)


class Phase(NamedTuple):
    """One contraction. A strided dgrad has one for each stride phase, which is its own part of the output."""

    a: OperandView
    b: OperandView
    batches: OutputLayout
    rows: OutputLayout
    columns: OutputLayout
    origin: tuple[int, ...]  # the output's first index

    @property
    def length(self) -> int:
        """K. Where a repacked operand is longer than the other, its excess is zeros."""
        return min(self.a.k.size, self.b.k.size)

    def transposed(self) -> "Phase":
        return Phase(self.b, self.a, self.batches, self.columns, self.rows, self.origin)


class Contraction(NamedTuple):
    """An output of a problem, and how it follows from two operands in whichever layouts they end up."""

    problem: codegen.Problem
    output: str
    a: Operand
    b: Operand
    describe: Callable[[Operand, Operand], list[Phase]]  # the longest K first
    shares_padding: bool = False  # the inner modes are a lower submode of k, so padding one means padding both
    b_loader: str = "SmemLoader"  # a class of "gemm/mma/loaders.cuh"
    packed_size: int | None = None  # of the atom that a PreshuffledLoader's data is stored for
    prologue: Sequence[prims.Launch] = ()  # fills the first `prologue_bytes` of the scratchpad, for the epilogue
    prologue_bytes: int = 0

    @property
    def grouped(self) -> GroupedProblem | None:
        """The problem, if the batches are its groups."""
        return self.problem if isinstance(self.problem, GroupedProblem) else None


class Access(NamedTuple):
    """How threads load an operand: `vector` elements at once, which are neighbours along K, or along M or N."""

    vector: int
    is_k_major: bool


def widest_access(views: Sequence[OperandView], itemsize: int, divided: str = "") -> Access:
    """A group starts anywhere, so no vector lies along the mode that groups divide, "k" or "mn"."""
    views = [view for view in views if view.k.size] or views
    along_k = min([_vector(view, view.k, view.mn, itemsize) for view in views])
    along_mn = min([_vector(view, view.mn, view.k, itemsize) for view in views])
    along_k, along_mn = 1 if divided == "k" else along_k, 1 if divided == "mn" else along_mn
    if along_k != along_mn:
        return Access(max(along_k, along_mn), along_k > along_mn)
    k, mn = views[0].k.submodes[0], views[0].mn.submodes[0]
    return Access(along_k, not 0 < abs(mn.stride) < abs(k.stride))  # neighbouring lanes stay close


def _vector(view: OperandView, along: Mode, across: Mode, itemsize: int) -> int:
    first, *higher = along.submodes
    if first.stride != 1 or first.key:
        return 1
    strides = [submode.stride for submode in (*higher, *across.submodes, *view.batch.submodes) if submode.size > 1]
    return widest_dividing(VECTOR_BYTES // itemsize, first.size, along.size, view.offset, *strides)
