"""A convolution's windows one axis at a time, the stride phases of dgrad, and both as TMA im2col describes them.

Axes are listed W first. A *position* is where a window lies: in fprop, a pixel of dst.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import prims
from prims.kinds.conv.convolution import Filtering
from prims.kinds.window import is_within_one_image
from prims.runtime.tensor_map import Window

from ..common.integers import ceil_div

PASSES = ("forward_inference", "backward_data", "backward_weights")

MAX_IM2COL_STRIDE, _MAX_PHASES = 8, 64
_WINDOW_BITS = {1: 16, 2: 8, 3: 5}  # by spatial rank: the width of a corner (signed) and of a tap's offset


class AxisWindow(NamedTuple):
    """On one axis, position p reads the image at start + p * stride + i * gap with the filter's tap `taps[i]`."""

    size: int  # of the image
    positions: int
    start: int = 0
    stride: int = 1
    gap: int = 1
    taps: range = range(1)  # before any flip
    origin: int = 0  # the result's pixel at position 0

    @property
    def offsets(self) -> range:
        """What each tap reads at position 0."""
        return range(self.start, self.start + len(self.taps) * self.gap, self.gap)

    def stride_phase(self, origin: int) -> "AxisWindow":
        """dgrad of the pixels that equal `origin` modulo the stride, given fprop's window.

        They meet the same taps, which may be none, and so form a convolution of stride 1 over diff_dst.
        """
        size, positions, start, stride, gap, taps, _ = self
        common = math.gcd(stride, gap)
        first = next((tap for tap in taps if (origin - start - tap * gap) % stride == 0), taps.stop)
        used, start = range(first, taps.stop, stride // common), (origin - start - first * gap) // stride
        return AxisWindow(positions, max(0, ceil_div(size - origin, stride)), start, 1, -gap // common, used, origin)

    def stride_phases(self) -> list["AxisWindow"]:
        """Those that have pixels."""
        return [self.stride_phase(origin) for origin in range(min(self.stride, self.size))]


def fprop_windows(op: prims.Convolution) -> list[AxisWindow]:
    """They are wgrad's too."""
    starts, taps = [-low for low, _ in op.padding], map(range, op.filter)
    return [*map(AxisWindow, op.image_sizes, op.window_counts, starts, op.stride, op.dilation, taps)][::-1]


def padded_range(op: Filtering) -> list[int]:
    """The first index of the padded image on each axis, in dims' order, and then the end of each."""
    ends = [size + max(high, 0) for size, (_, high) in zip(op.image_sizes, op.padding, strict=True)]
    return [*[-low for low, _ in op.padding], *ends]


def require_near_border(op: prims.Convolution) -> None:
    """For a kernel that handles a `padding_mode` by moving each load's address, with `border::near_source`."""
    if op.border != "constant":
        prims.require(op.prop != "backward_data", "dgrad sums over a pixel's images in the border")
        is_near = is_within_one_image(op.border, op.image_sizes, op.padding) and max(op.image_sizes) < 2**29
        prims.require(is_near, "padding {} repeats an image of {} more than once", op.padding, op.image_sizes)


class StridePhase(NamedTuple):
    """One stride phase on one axis of a `ConvGeometry`."""

    origin: int  # its first pixel of the result
    taps: int
    first_offset: int = 0  # of its first tap, from the window's start
    first_tap: int = 0  # that tap's index in the filter


class ConvAxis(NamedTuple):
    """Tap t of position p reads the image at start + p * stride + first_offset + t * gap."""

    size: int  # of the image
    positions: int
    start: int
    stride: int
    gap: int
    tap_step: int  # in the filter, from one tap to the next
    phases: Sequence[StridePhase]
    results: int  # pixels; position p of a stride phase is pixel origin + p * len(phases)

    @property
    def span(self) -> int:
        """The largest offset of a tap."""
        return max([phase.first_offset + (phase.taps - 1) * self.gap for phase in self.phases if phase.taps], default=0)


class ConvGeometry(NamedTuple):
    """A pass in which all stride phases share one grid of positions, and tap offsets are never negative."""

    axes: Sequence[ConvAxis]
    phases: Sequence[Sequence[StridePhase]]  # on each axis; those with the most taps first

    @staticmethod
    def of(op: prims.Convolution) -> "ConvGeometry":
        is_dgrad, count = op.prop == "backward_data", math.prod(map(min, op.stride, op.image_sizes))
        reason = "stride {} has {} phases, but the most is {}"
        prims.require(not is_dgrad or count <= _MAX_PHASES, reason, op.stride, count, _MAX_PHASES)
        return _geometry([(_dgrad_axis if is_dgrad else _fprop_axis)(window, op.flip) for window in fprop_windows(op)])

    @property
    def positions(self) -> int:
        """On one image."""
        return math.prod([axis.positions for axis in self.axes])

    @property
    def has_holes(self) -> bool:
        """Some positions have no pixel in the result."""
        return any(axis.positions * len(axis.phases) > axis.results for axis in self.axes)

    @property
    def is_pointwise(self) -> bool:
        """Each position reads its own pixel and no other."""
        return all((a.start, a.span, a.stride, a.positions) == (0, 0, 1, a.size) for a in self.axes)

    @property
    def window(self) -> Window:
        axes = self.axes
        uppers = tuple([axis.start + (axis.positions - 1) * axis.stride + 1 - axis.size for axis in axes])
        return Window(tuple([axis.start for axis in axes]), uppers, tuple([axis.stride for axis in axes]))

    def why_not_im2col(self) -> str:
        """Why an im2col tensor map cannot describe these windows, if it cannot."""
        limit = 2 ** (_WINDOW_BITS[len(self.axes)] - 1)
        for axis, upper in zip(self.axes, self.window.upper, strict=True):
            if axis.stride > MAX_IM2COL_STRIDE:
                return f"the stride is {axis.stride}, but the most is {MAX_IM2COL_STRIDE}"
            if min(axis.start, upper) < -limit or max(axis.start, upper) >= limit or axis.span >= 2 * limit - 1:
                ends = f"{axis.start} from the image's start to {upper} from its end"
                return f"windows of {axis.span + 1} start from {ends}, but the reach is {limit}"
        return ""

    def with_halo(self) -> "ConvGeometry":
        """For halo reuse: one tap along W, in rows so much longer that the other taps are neighbouring positions.

        The zeros that pad the start of a row also serve as those that end the row before it.
        """
        w, *others = self.axes
        before, behind = -w.start, w.start + w.positions + w.span - w.size
        positions = w.positions + w.span - max(0, min(before, behind, w.span))
        return _geometry([w._replace(positions=positions, phases=[w.phases[0]._replace(taps=1)]), *others])


def tap_count(phase: Sequence[StridePhase]) -> int:
    return math.prod([on_axis.taps for on_axis in phase])


def _geometry(axes: Sequence[ConvAxis]) -> ConvGeometry:
    return ConvGeometry(axes, sorted(itertools.product(*[axis.phases for axis in axes]), key=tap_count, reverse=True))


def _fprop_axis(window: AxisWindow, flip: bool) -> ConvAxis:
    size, positions, start, stride, gap, taps, _ = window
    stride, gap = stride if positions > 1 else 1, gap if len(taps) > 1 else 1
    phases = [StridePhase(0, len(taps), 0, taps[-1] * flip)]
    return ConvAxis(size, positions, start, stride, gap, -1 if flip else 1, phases, positions)


def _dgrad_axis(window: AxisWindow, flip: bool) -> ConvAxis:
    """The last tap of a stride phase reads furthest back in diff_dst, so it comes first."""
    first, *_ = windows = window.stride_phases()
    start, stored = min([w.offsets[-1] for w in windows if w.taps], default=0), window.taps[:: -1 if flip else 1]
    phases = [
        StridePhase(w.origin, len(w.taps), *((w.offsets[-1] - start, stored[w.taps[-1]]) if w.taps else ()))
        for w in windows
    ]
    tap_step = -first.taps.step * stored.step
    return ConvAxis(first.size, first.positions, start, 1, -first.gap, tap_step, phases, window.size)
