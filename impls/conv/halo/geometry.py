"""The geometry of the halo kernels, in the terms of "conv/halo/geometry.cuh".

Axes are x, y, z and w: the spatial ones from the innermost, then the batch, then axes of size 1.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy

import prims
from prims import codegen

from ...common.integers import ceil_div, ints, round_up
from ...gemm.mma.params import shape_words
from ..geometry import AxisWindow

PIECE, PIECE_BYTES, ATOM_ROWS = 8, 16, 16
INDEX_LIMIT = 2**30

_HEADERS = ("conv/halo/input_tile.cuh",)

Extents = tuple[int, int, int]


class NarrowAtom(NamedTuple):
    """The shape of a `NarrowAtom` in "arch/mma_narrow_atoms.cuh"."""

    columns: int
    pieces: int
    vector: int
    has_half_steps: bool

    @staticmethod
    def of(target: prims.Target) -> "NarrowAtom":
        if (family := target.features.matrix_cores) == "sync":
            return NarrowAtom(8, 2, 2, True)
        return NarrowAtom(16, 4 if family == "xdl" else 2, 1 if target.features.interleaved_columns else 4, False)


class Taps(NamedTuple):
    """Evenly spaced taps of one axis."""

    first: int = 0
    taps: int = 1
    gap: int = 1

    @staticmethod
    def covering(phases: Iterable[Iterable[int]]) -> "Taps":
        """The fewest taps that include the offsets of all these phases."""
        offsets = sorted(set(itertools.chain(*phases)))
        if not offsets:
            return Taps(taps=0)
        gap = math.gcd(*[offset - offsets[0] for offset in offsets]) or 1
        return Taps(offsets[0], (offsets[-1] - offsets[0]) // gap + 1, gap)

    def rows_read(self, positions: int, step: int) -> int:
        """How many different pixels some neighbouring positions read."""
        common = math.gcd(step, self.gap)
        return positions * self.taps - max(positions - self.gap // common, 0) * max(self.taps - step // common, 0)

    def __str__(self) -> str:
        return f"mma::Taps<{self.first}, {self.taps}, {self.gap}>"


class Axis(NamedTuple):
    """In stride phase f, position p reads the pixels start + (p * step + offset) * skip, for `phases[f]`'s offsets."""

    positions: int
    start: int = 0
    step: int = 1
    skip: int = 1
    phases: tuple[tuple[int, ...], ...] = ((0,),)
    window: Taps = Taps()  # of all phases

    @staticmethod
    def fprop(window: AxisWindow) -> "Axis":
        skip = math.gcd(window.stride, window.gap) if len(window.taps) > 1 else window.stride
        phases = (tuple([tap * window.gap // skip for tap in window.taps]),)
        return Axis(window.positions, window.start, window.stride // skip, skip, phases, Taps.covering(phases))

    @staticmethod
    def dgrad(window: AxisWindow) -> "Axis":
        """It has every stride phase, even one without pixels."""
        reads = [window.stride_phase(origin).offsets for origin in range(window.stride)]
        start = min(itertools.chain(*reads))
        phases = tuple([tuple([pixel - start for pixel in pixels]) for pixels in reads])
        return Axis(ceil_div(window.size, window.stride), start, 1, 1, phases, Taps.covering(phases))

    def extent(self, positions: int) -> int:
        """The pixels of a halo tile that this many positions read."""
        return (positions - 1) * self.step + (self.window.taps - 1) * self.window.gap + 1


class Bundling(NamedTuple):
    """A bundle turns `inputs` channels into `outputs`. Without groups, all bundles share their inputs."""

    bundles: int
    inputs: int
    outputs: int
    shares_inputs: bool

    @staticmethod
    def of(groups: int, inputs: int, outputs: int, max_outputs: int) -> "Bundling":
        """Groups are bundled until both sides are whole pieces. `inputs` and `outputs` are those of all groups."""
        if groups == 1:
            count = ceil_div(outputs, max_outputs)
            return Bundling(count, inputs, outputs if count == 1 else round_up(ceil_div(outputs, count), PIECE), True)
        together = PIECE // math.gcd(inputs // groups, outputs // groups, PIECE)
        return Bundling(ceil_div(groups, together), inputs // groups * together, outputs // groups * together, False)


def on_axes(values: Sequence[int], fill: int) -> list[int]:
    """An activation's dims or strides as x, y, z and w."""
    return [*values[:1:-1], values[0], *[fill] * (5 - len(values))]


def per_axis(prefix: str, values: Iterable[int]) -> dict[str, int]:
    """A constant for each of x, y and z."""
    return {prefix + name: value for name, value in zip("XYZ", values, strict=False)}


def struct(types: Mapping[str, object], constants: Mapping[str, object]) -> codegen.Piece:
    """A struct that has only types and constants."""
    rows_read = [f"using {name} = {value};" for name, value in types.items()]
    rows_read += [f"static constexpr int {name} = {value};" for name, value in constants.items()]
    return codegen.Piece("{\n    " + "\n    ".join(rows_read) + "\n}", prims.Struct(()), _HEADERS)


def tile_counts(axes: Sequence[Axis], tile: Extents) -> list[int]:
    return [ceil_div(axis.positions, extent) for axis, extent in zip(axes, (*tile, 1), strict=True)]


def tiles_argument(axes: Sequence[Axis], tile: Extents) -> prims.Struct:
    """The `TileScheduler` struct."""
    counts = tile_counts(axes, tile)
    prims.require(math.prod(counts) < INDEX_LIMIT, "it has {} tiles, which 30 bits cannot count", math.prod(counts))
    return prims.Struct((codegen.words([*shape_words(counts), math.prod(counts)], numpy.uint32),))


def filter_piece(op: prims.Convolution) -> codegen.Piece:
    rows = (op.filter, 1), (op.dilation, 1), (op.stride, 1), ([low for low, _ in op.padding], 0)
    *constant, padding = [[*values[::-1], *[fill] * (3 - op.spatial_rank)] for values, fill in rows]
    traits = [op.spatial_rank, int(op.has_group_axis), op.src.dims[1] // op.groups, op.dst.dims[1] // op.groups]
    arguments = [*map(str, traits), *[f"mma::PerAxis<{x}, {y}, {z}>" for x, y, z in constant]]
    return codegen.Piece(f"mma::FilterOf<{', '.join(arguments)}>", ints([op.groups, op.flip, *padding]), _HEADERS)
