"""Direct convolution's view of fprop, dgrad or wgrad: one input, one output, and three axes in up/down form."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import prims
from prims import codegen
from prims.codegen import holds_vectors
from prims.memory import dtypes

from ...common.catch_all import sum_type
from ...common.hardware import SECTOR_BYTES, VECTOR_BYTES
from ...common.integers import ceil_div
from ..geometry import AxisWindow, fprop_windows, require_near_border
from ..size_class import SizeClass
from ..zero_point import fold_zero_point

_MAX_COUNT = 2**30  # leaves room for a sum of two, and for a grid's stride
_GRANULE = 8
MAX_THREAD_TILE = 16


class UpDownAxis(NamedTuple):
    """One axis. Tap k of output o reads input (o * up + k * dilation + shift) / down, if that is a whole number."""

    inputs: int = 1
    outputs: int = 1
    taps: int = 1
    up: int = 1
    down: int = 1
    dilation: int = 1
    shift: int = 0
    granule: int = 1  # it divides the outputs of every size that shares the kernel
    is_exact: bool = False  # no other size does

    @property
    def can_unroll(self) -> bool:
        """Whether the taps that an output meets can follow from its position in a thread tile."""
        return self.down == 1 or (self.dilation == 1 and self.down <= MAX_THREAD_TILE)

    @property
    def overlaps(self) -> bool:
        """Whether the windows of neighbouring thread tiles have inputs in common."""
        return self.taps > max(self.up, self.down)


class TiledAxis(NamedTuple):
    """An axis cut into thread tiles. `TiledAxis` in "conv/direct/direct.cuh" explains the terms."""

    dim: UpDownAxis
    tile: int = 1
    is_rolled: bool = True
    gap: int = 1
    lead: int = 0
    slots: int = 1
    live: int = 1
    strip_length: int = 1
    tap_phases: int = 1

    @staticmethod
    def cut(
        dim: UpDownAxis, tile: int, is_rolled: bool, columns: int = 1, strip_length: int = 1, tap_phases: int = 1
    ) -> "TiledAxis":
        """`columns` slots are loaded at a time."""
        if is_rolled:
            return TiledAxis(dim)
        taps, dilation = ceil_div(dim.taps, tap_phases), dim.dilation * tap_phases
        gap = dilation // math.gcd(dim.up, dilation) if tile * strip_length > 1 else 1
        lead, slots_per_output = dim.shift % (dim.down * columns), dim.up * gap // dilation
        slots = ((tile - 1) * slots_per_output + taps - 1 + lead) // dim.down + 1
        if strip_length == 1:
            return TiledAxis(dim, tile, False, gap, lead, slots, tile, 1, tap_phases)
        fresh, live = tile * slots_per_output // dim.down, ((slots - 1) * dim.down - lead) // slots_per_output + 1
        return TiledAxis(dim, tile, False, gap, lead - (slots - fresh) * dim.down, fresh, live, strip_length)

    @property
    def rolled_taps(self) -> int:
        return self.dim.taps if self.is_rolled else self.tap_phases

    @property
    def unrolled_taps(self) -> int:
        return ceil_div(self.dim.taps, self.rolled_taps)

    @property
    def even_length(self) -> int:
        """Of the strips that cut this axis evenly and are nearest to `strip_length`, which was chosen for a model."""
        if self.strip_length == 1:
            return 1
        tiles = ceil_div(self.dim.outputs, self.tile * self.gap)
        return ceil_div(tiles, max(1, (tiles + self.strip_length // 2) // self.strip_length))

    @property
    def tiles(self) -> int:
        """A strip counts as one."""
        return ceil_div(self.dim.outputs, self.tile * self.gap * self.even_length) * self.gap

    @property
    def is_whole(self) -> bool:
        """Whether the kernel may rely on the image's ending with a tile."""
        return self.dim.granule % (self.tile * self.gap) == 0

    @property
    def inside(self) -> range:
        """The slots that every tile finds inside the image. Images that end within a tile all get the same: none."""
        dim = self.dim
        if self.is_rolled or self.strip_length > 1 or self.tap_phases > 1 or not self.is_whole:
            return range(self.is_rolled)
        last_origin = dim.outputs - 1 - (self.tile - 1) * self.gap
        first, last = ((origin * dim.up + dim.shift - self.lead) // dim.down for origin in (0, last_origin))
        inputs = dim.inputs
        if not dim.is_exact:  # the least of the sizes that give these outputs, if the padding is symmetric
            inputs -= (inputs - 1 - (dim.taps - 1) * dim.dilation - 2 * dim.shift) % dim.up
        start, stop = max(0, -(first // dim.dilation)), min(self.slots, -((last - inputs) // dim.dilation))
        return range(start, stop) if start < stop else range(0)

    def piece(self) -> codegen.Piece:
        dim = self.dim
        values = {
            "kTaps": dim.taps,
            "kUp": dim.up,
            "kDown": dim.down,
            "kTapPhases": self.tap_phases,
            "kDilation": dim.dilation * self.tap_phases,
            "kShift": dim.shift,
            "kTile": self.tile,
            "kGap": self.gap,
            "kLead": self.lead,
            "kSlots": self.slots,
            "kLive": self.live,
            "kFirstInside": self.inside.start,
            "kEndInside": self.inside.stop,
            "kIsRolled": self.is_rolled,
            "kIsWhole": self.is_whole,
        }
        members = ", ".join(f"{name} = {value:d}" for name, value in values.items())
        return codegen.Piece(f"{{ static constexpr int {members}; }}", prims.Struct(()), ())


class Vectors(NamedTuple):
    """The most neighbours that one access to a tensor can take."""

    channels: int = 1
    columns: int = 1


class DirectShape(NamedTuple):
    """What the choice of a tiling knows of a problem."""

    batch: int
    axes: tuple[UpDownAxis, ...]
    rank: int
    groups: int
    group_inputs: int
    group_outputs: int
    is_wgrad: bool
    is_channels_first: bool
    has_planes: bool  # the input's channels are evenly spaced, and each takes its own loads
    input_size: int  # in bytes, as are the next two
    output_size: int
    acc_size: int
    input_vectors: Vectors
    output_vectors: Vectors
    has_border: bool = False  # the padding repeats the image

    @property
    def taps(self) -> int:
        return math.prod([dim.taps for dim in self.axes])

    @property
    def channels(self) -> int:
        """Of the output."""
        return self.groups * self.group_outputs

    @property
    def input_bytes(self) -> int:
        return self.batch * self.groups * self.group_inputs * math.prod([d.inputs for d in self.axes]) * self.input_size

    @property
    def output_bytes(self) -> int:
        return self.batch * self.channels * math.prod([dim.outputs for dim in self.axes]) * self.output_size

    def tile_count(self, axes: Sequence[TiledAxis]) -> int:
        return self.batch * math.prod([axis.tiles for axis in axes])

    def within(self, sizes: SizeClass) -> "DirectShape":
        """Without what sets this problem apart from the others of its class, since each difference is a kernel."""
        if sizes.is_exact:
            return self._replace(axes=tuple([dim._replace(granule=dim.outputs, is_exact=True) for dim in self.axes]))
        loaded, stored = self.input_vectors, self.output_vectors
        if (loaded.columns * self.input_size, stored.columns * self.output_size) != (VECTOR_BYTES,) * 2:
            columns = min(2, loaded.columns)
            loaded, stored = loaded._replace(columns=columns), stored._replace(columns=min(columns, stored.columns))
        if self.is_channels_first:
            granules = [1, 1, stored.columns]
        else:
            is_even = all(dim.outputs % _GRANULE == 0 for dim in self.axes[3 - min(self.rank, 2) :])
            granules = [_GRANULE if is_even and axis >= 3 - min(self.rank, 2) else 1 for axis in range(3)]
        axes = tuple([dim._replace(granule=n) for dim, n in zip(self.axes, granules, strict=True)])
        return self._replace(axes=axes, input_vectors=loaded, output_vectors=stored)

    def model(self, sizes: SizeClass) -> "DirectShape":
        """At the sizes of its class's model."""
        axes = list(self.axes)
        for index, count in enumerate(() if sizes.is_exact else sizes.positions, 3 - self.rank):
            dim = axes[index]
            axes[index] = dim._replace(inputs=count * dim.up, outputs=count * dim.down, granule=1)
        return self._replace(batch=sizes.batch, axes=tuple(axes))


class DirectProblem:
    """Declines what the direct kernels cannot do. Without `aligned`, no tensor is accessed in vectors."""

    def __init__(self, op: prims.Convolution, attr: prims.Attr, target: prims.Target, aligned: bool = True) -> None:
        require_near_border(op)
        form = attr.zero_points.get("weights")
        keeps_weights = form is not None and form.dtype.bits <= 8  # it subtracts that as it loads them
        self.op, self.zero_point = op, fold_zero_point(codegen.Problem(op, attr), target, keeps_weights=keeps_weights)
        self.problem = self.zero_point.problem
        self.rank, self.is_wgrad = op.spatial_rank, op.prop == "backward_weights"
        self.input_name, self.output_name = op.factors[0], "diff_dst" if self.is_wgrad else op.result
        self.input, self.output = (self.problem.descs[name] for name in (self.input_name, self.output_name))
        self.axes = (UpDownAxis(),) * (3 - self.rank) + tuple(map(self._axis, fprop_windows(op)[::-1]))
        self.acc = self._acc_type()
        self._require_simple_tensors()
        self._require_32_bits()

        is_channels_first, has_border = _is_channels_first(self.input), op.border != "constant"
        loaded = _vectors(self.input) if aligned else Vectors()
        self.shape = DirectShape(
            self.output.dims[0],
            self.axes,
            self.rank,
            op.groups,
            self.input.dims[1] // op.groups,
            self.output.dims[1] // op.groups,
            self.is_wgrad,
            is_channels_first,
            is_channels_first and not self.input.blocks and not (aligned and _vectors(self.input).channels > 1),
            self.input.dtype.itemsize,
            self.output.dtype.itemsize,
            self.acc.itemsize,
            loaded._replace(columns=1) if has_border else loaded,
            _vectors(self.output) if aligned else Vectors(),
            has_border,
        )

    def _axis(self, window: AxisWindow) -> UpDownAxis:
        taps, dilation = len(window.taps), window.gap if len(window.taps) > 1 else 1
        if self.op.prop == "backward_data":  # its taps run backwards
            return UpDownAxis(window.positions, window.size, taps, 1, window.stride, dilation, -window.offsets[-1])
        return UpDownAxis(window.size, window.positions, taps, window.stride, 1, dilation, window.start)

    def _acc_type(self) -> prims.DType:
        real = sum_type(self.problem)
        if isinstance(real, prims.DType):
            return real
        are_bytes = all(self.problem.descs[name].dtype.bits <= 8 for name in self.op.factors)
        if not self.is_wgrad and any(self.problem.descs[name].dtype.bits == 16 for name in self.op.factors):
            return dtypes.s64
        is_short = self.op.sum_length * 255 * (383 if "weights" in self.problem.attr.zero_points else 255) < 2**31
        prims.require(are_bytes and is_short and not self.is_wgrad, "its integer accumulators might not fit in s32")
        return dtypes.s32

    def _require_simple_tensors(self) -> None:
        op, problem = self.op, self.problem
        for name in op.factors if self.is_wgrad else op.factors[:1]:
            is_bare = name not in problem.attr.zero_points and not problem.scales_on_load(name)
            prims.require(is_bare, "{} has a zero point, or a scale that varies along K", name)
        for name, desc in ((self.input_name, self.input), (self.output_name, self.output)):
            prims.require(desc.dtype.bits >= 8, "{} is {}", name, desc.dtype)
            prims.require(all(block.axis == 1 for block in desc.blocks), "{} has blocks of other axes than C", name)
        for name, desc in problem.descs.items():
            is_output = name in (op.result, "diff_bias")
            prims.require(not is_output or desc.padded_dims == desc.dims, "{} {} has padding", name, desc)

    def _require_32_bits(self) -> None:
        """Addresses have 64 bits, but positions, spatial strides and the numbers of tiles do not."""
        counts = [self.input.dims[1], self.output.dims[1], self.output.size // self.output.dims[1]]
        for axis, dim in enumerate(self.axes[3 - self.rank :], 2):
            span = 2 * (MAX_THREAD_TILE * dim.up + dim.taps) * dim.dilation
            counts.append((2 * dim.outputs * dim.up + dim.inputs + span) * dim.down + abs(dim.shift))
            counts += [abs(desc.strides[axis]) for desc in (self.input, self.output) if desc.dims[axis] > 1]
        prims.require(max(counts) < _MAX_COUNT, "it counts in 32 bits, but might need to reach {}", max(counts))


def _is_channels_first(desc: prims.MemoryDesc) -> bool:
    """Whether a warp finds more neighbours along a row than across the channels."""
    if desc.blocks:
        return desc.blocks[-1].size * desc.dtype.itemsize < SECTOR_BYTES
    spatial = [abs(stride) for stride, size in zip(desc.strides[2:], desc.dims[2:], strict=True) if size > 1]
    return bool(spatial) and (desc.dims[1] == 1 or min(spatial) < abs(desc.strides[1]))


def _vectors(desc: prims.MemoryDesc) -> Vectors:
    def longest(axis: int) -> int:
        lengths = [n for n in (8, 4, 2) if n * desc.dtype.itemsize <= VECTOR_BYTES]
        return next((n for n in lengths if holds_vectors(desc, codegen.Runs(axis, n))), 1)

    channels = longest(1)
    return Vectors(channels, longest(desc.ndim - 1) if channels == 1 else 1)
