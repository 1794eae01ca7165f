"""Implicit GEMM convolution on `mma.sync`, MFMA and WMMA. A group is a batch of the contraction.

    pass    M                  N                      K
    fprop   pixel of dst       channel of dst         (channel of src, tap)
    dgrad   pixel of src       channel of src         (channel of dst, tap), for each stride phase
    wgrad   channel of dst     (channel of src, tap)  pixel of dst

Spatial axes count from the innermost here, as the modes of a layout do.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import prims
from prims import MemoryDesc, codegen
from prims.kinds.window import BORDERS

from ...common.mma_atoms import Atom
from ...gemm.mma.contraction import Border, Contraction, Halo, OperandView, OutputMode, Phase, output_layout
from ...gemm.mma.examples import Example, operand_types
from ...gemm.mma.launches import OperandPath, launches
from ...gemm.mma.layout import UNIT, Mode, Operand, axis_mode, chain, linear
from ...gemm.mma.planner import ContractionImpl, candidates
from ...gemm.mma.tiles import MmaTile
from ..geometry import PASSES, AxisWindow, fprop_windows, require_near_border
from ..zero_point import fold_zero_point

_MIN_CHANNELS = 4  # of a group; with fewer, nearly all of an MMA tile would be padding
_MAX_PHASES = 256


class Convolution(ContractionImpl):
    name = "mma:conv"
    kind = "convolution"
    attrs = (*ContractionImpl.attrs, "padding_mode")

    def contraction(self, op: prims.Convolution, attr: prims.Attr, target: prims.Target) -> Contraction:
        require_near_border(op)
        channels = max(op.src.dims[1], op.dst.dims[1]) // op.groups
        prims.require(op.groups == 1 or channels >= _MIN_CHANNELS, "a group has only {} channels", channels)
        problem = codegen.Problem(op, attr)
        if op.prop == "backward_weights":
            a, b = _activation(problem, "diff_dst"), _activation(problem, "src")
            return Contraction(problem, "diff_weights", a, b, functools.partial(_wgrad, op))
        phases = 1 if op.is_forward else math.prod(op.stride)
        prims.require(phases <= _MAX_PHASES, "stride {} has {} phases", op.stride, phases)
        a, b = _activation(problem, op.factors[0]), _weights(problem, inner="in" if op.is_forward else "out")
        problem, table, table_bytes = fold_zero_point(problem, target)
        gemm = Contraction(problem, op.result, a, b, functools.partial(_fprop_dgrad, op), shares_padding=True)
        return gemm._replace(prologue=table, prologue_bytes=table_bytes)

    def variant(self, contraction: Contraction, path: OperandPath, tile: MmaTile) -> str:
        op = contraction.problem.op
        assert isinstance(op, prims.Convolution)
        return "1x1s1p0" if {*op.filter, *op.stride} == {1} and set(op.padding) == {(0, 0)} else ""

    def further_steps(self, contraction: Contraction, atom: Atom, target: prims.Target) -> prims.Plan:
        if "diff_bias" not in contraction.problem.op.tensors():
            return prims.Plan([])
        bias = bias_contraction(contraction)
        path, tile, splits = next(candidates(bias, atom, target))
        steps, scratch_bytes = launches(bias, path, atom, tile, splits, target)
        return prims.Plan(steps, scratchpad_bytes=scratch_bytes)

    def examples(self, target: prims.Target) -> Iterator[Example]:
        for a, b, attr in operand_types(target):
            for prop in PASSES if a == "f16" else ["backward_data"] * (a in ("bf16", "f32")) or PASSES[:1]:
                src, weights = MemoryDesc((8, 4096, 6, 10, 12), a, "ndhwc"), MemoryDesc((4096, 256, 3, 3, 3), b, "any")
                yield prims.Convolution(src, weights, stride=(1, 1, 2), padding=1, groups=16, prop=prop), attr
        for channels in (3, 64):  # repacked, and a plain GEMM
            src = MemoryDesc((1, channels, 4, 4), "f16", "nhwc")
            weights = MemoryDesc((16, channels, 1, 1), "f16", "any")
            yield prims.Convolution(src, weights), prims.Attr()
        src, weights = MemoryDesc((1, 32, 4, 4), "s8", "nhwc"), MemoryDesc((16, 32, 3, 3), "s8", "any")
        zero_points = {"src": prims.ZeroPoint(), "weights": prims.ZeroPoint()}
        yield prims.Convolution(src, weights, padding=1), prims.Attr(zero_points=zero_points)
        src, weights = MemoryDesc((8, 256, 64, 64), "f16", "nhwc"), MemoryDesc((256, 256, 3, 3), "f16", "any")
        for prop in PASSES[::2]:
            yield prims.Convolution(src, weights, padding=1, padding_mode="reflect", prop=prop), prims.Attr()
        for prop in PASSES:  # channels first, with diff_bias
            src, weights = MemoryDesc((1, 24, 4, 4), "f16"), MemoryDesc((24, 24, 3, 3), "f16")
            yield prims.Convolution(src, weights, MemoryDesc((24,), "f16"), padding=1, prop=prop), prims.Attr()


def bias_contraction(weights: Contraction) -> Contraction:
    """diff_bias is diff_dst times a column of ones. `weights` is the contraction of diff_weights."""
    op, a = weights.problem.op, weights.a
    assert isinstance(op, prims.Convolution)
    return Contraction(weights.problem, "diff_bias", a, a, functools.partial(_bias, op), b_loader="OnesLoader")


def _activation(problem: codegen.Problem, name: str) -> Operand:
    desc, op = problem.descs[name], problem.op
    assert isinstance(op, prims.Convolution)
    channel, group = axis_mode(desc, 1).split(desc.dims[1] // op.groups)
    modes = {"image": axis_mode(desc, 0), "group": group, "channel": channel} | _spatial_modes(desc, op)
    return Operand(prims.Arg(name), desc.dtype, modes, "channel")


def _weights(problem: codegen.Problem, inner: str) -> Operand:
    desc, op = problem.descs["weights"], problem.op
    assert isinstance(op, prims.Convolution)
    if op.has_group_axis:
        out, group = axis_mode(desc, 1), axis_mode(desc, 0)
    else:
        out, group = axis_mode(desc, 0).split(desc.dims[0] // op.groups)
    modes = {"group": group, "out": out, "in": axis_mode(desc, 1 + op.has_group_axis)} | _spatial_modes(desc, op)
    return Operand(prims.Arg("weights"), desc.dtype, modes, inner)


def _spatial_modes(desc: MemoryDesc, op: prims.Convolution) -> dict[str, Mode]:
    return {"xyz"[i]: axis_mode(desc, desc.ndim - 1 - i) for i in range(op.spatial_rank)}


def _im2col(image: Operand, windows: Sequence[AxisWindow], border: str) -> OperandView:
    """Positions by (channel, tap). Only the axes on which a window leaves the image get a bit field in the key."""
    positions, taps, offset, key, guards, slack, shift = [], [], 0, 0, 0, 0, 0
    edges = []
    for name, (size, count, start, step, gap, used, _) in zip("xyz", windows, strict=False):
        stride, unit, span = image.modes[name].stride, 0, (len(used) - 1) * gap
        low, high = start + min(span, 0), start + (count - 1) * step + max(span, 0)
        if used and (low < 0 or high >= size):
            bits = (max(size, -low, high + 1) - 1).bit_length()
            unit, guard = 1 << shift, 1 << shift + bits
            key, guards, slack = key + guard + start * unit, guards + guard, slack + guard - size * unit
            edges += [(shift, 1 << bits, size, stride)] * (border != "constant")
            shift += bits + 1
        positions.append(linear(count, stride * step, unit * step))
        taps += [] if len(used) == 1 else [linear(len(used), stride * gap, unit * gap)]
        offset += start * stride
    mn, k = chain([*positions, image.modes["image"]]), chain([image.modes["channel"], *taps])
    repeated = Border(BORDERS.index(border), tuple(edges))
    return OperandView(chain([image.modes["group"]]), mn, k, offset, Halo(key, guards, slack), repeated)


def _filter(op: prims.Convolution, weights: Operand, windows: Sequence[AxisWindow]) -> OperandView:
    """The result's channels by (the other channels, the taps that these windows use)."""
    taps, offset, (n, k) = [], 0, ("out", "in") if op.is_forward else ("in", "out")
    for name, window in zip("xyz", windows, strict=False):
        size, stride, used = weights.modes[name].size, weights.modes[name].stride, window.taps
        taps.append(linear(len(used), used.step * (-stride if op.flip else stride)))
        offset += (size - 1 - used.start if op.flip else used.start) * stride
    group, mn = chain([weights.modes["group"]]), chain([weights.modes[n]])
    return OperandView(group, mn, chain([weights.modes[k], *taps]), offset)


def _fprop_dgrad(op: prims.Convolution, image: Operand, weights: Operand) -> list[Phase]:
    """fprop has one stride phase. One of dgrad that meets no tap has an empty K, but still has to be written."""
    result, phases = op.tensors()[op.result], []
    channels, steps = result.dims[1] // op.groups, [1] * op.spatial_rank if op.is_forward else op.stride[::-1]
    groups, columns = output_layout(OutputMode(1, op.groups, channels)), output_layout(OutputMode(1, channels))
    for windows in itertools.product(*[[w] if op.is_forward else w.stride_phases() for w in fprop_windows(op)]):
        pixels = [OutputMode(result.ndim - 1 - i, window.positions, steps[i]) for i, window in enumerate(windows)]
        rows, origin = output_layout(*pixels, OutputMode(0, result.dims[0])), [w.origin for w in windows[::-1]]
        a, b = _im2col(image, windows, op.border), _filter(op, weights, windows)
        phases.append(Phase(a, b, groups, rows, columns, (0, 0, *origin)))
    return sorted(phases, key=lambda phase: -phase.length)


def _gradients(op: prims.Convolution, diff_dst: Operand) -> OperandView:
    """diff_dst, with its pixels along K."""
    positions = chain([diff_dst.modes[name] for name in (*"xyz"[: op.spatial_rank], "image")])
    return OperandView(chain([diff_dst.modes["group"]]), chain([diff_dst.modes["channel"]]), positions)


def _wgrad(op: prims.Convolution, diff_dst: Operand, src: Operand) -> list[Phase]:
    im2col, rank, lead = _im2col(src, fprop_windows(op), op.border), op.weights.ndim, int(op.has_group_axis)
    outputs, inputs = op.dst.dims[1] // op.groups, op.src.dims[1] // op.groups
    taps = [OutputMode(rank - 1 - i, size, -1 if op.flip else 1) for i, size in enumerate(op.filter[::-1]) if size > 1]
    phase = Phase(
        _gradients(op, diff_dst),
        im2col._replace(mn=im2col.k, k=im2col.mn),
        output_layout(OutputMode(0, op.groups, 1 if lead else outputs)),
        output_layout(OutputMode(lead, outputs)),
        output_layout(OutputMode(lead + 1, src.modes["channel"].size), *taps, width=inputs),
        (0,) * (lead + 2) + tuple([size - 1 if op.flip else 0 for size in op.filter]),
    )
    return [phase]


def _bias(op: prims.Convolution, diff_dst: Operand, ones: Operand) -> list[Phase]:
    a, outputs = _gradients(op, diff_dst), op.dst.dims[1] // op.groups
    b = OperandView(UNIT, UNIT, linear(a.k.size, 0))
    groups, rows = output_layout(OutputMode(0, op.groups, outputs)), output_layout(OutputMode(0, outputs))
    return [Phase(a, b, groups, rows, output_layout(), (0,))]
