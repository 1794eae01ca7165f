"""Views, the operators that write a view of a copy, and the other ways of moving data."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from prims import ops
from prims.dispatch.impl import require
from prims.graph.tensors import Traced
from prims.graph.views import Strided
from prims.memory import MemoryDesc
from prims.ops._call import tracing
from prims.torch.backend.layouts import Layout
from prims.torch.backend.lowering.pointwise import converted
from prims.torch.backend.lowering.table import Context, aten, blank, copy_of, filled, index, lowers

RESHAPES = (
    *(aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)
ALIASES = (aten.alias.default, aten.detach.default)


@lowers(*RESHAPES)
def _reshape(ctx: Context, x: Traced, *_: Any) -> Traced:
    return x.reshape(ctx.shape)


@lowers(*ALIASES, aten.lift_fresh_copy.default)
def _alias(ctx: Context, x: Traced) -> Traced:
    return x


@lowers(aten.clone.default)
def _clone(ctx: Context, x: Traced, memory_format: Any = None) -> Any:
    """Values are immutable and layouts are the planner's to choose, so there is nothing to copy."""
    return x


@lowers(aten.permute.default)
def _permute(ctx: Context, x: Traced, axes: Sequence[int]) -> Traced:
    return x.transpose(axes) if axes else x


@lowers(aten.transpose.int, aten.t.default)
def _transpose(ctx: Context, x: Traced, first: int = 0, second: int = -1) -> Traced:
    return x.swapaxes(first, second) if x.ndim else x


@lowers(aten.expand.default)
def _expand(ctx: Context, x: Traced, *_: Any, **__: Any) -> Traced:
    return x.broadcast_to(ctx.shape)


@lowers(aten.slice.Tensor)
def _slice(ctx: Context, x: Traced, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Traced:
    return x[index(x, axis, slice(start, end, step))]


@lowers(aten.select.int)
def _select(ctx: Context, x: Traced, axis: int, position: int) -> Traced:
    return x[index(x, axis, position)]


@lowers(aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor)
def _split(ctx: Context, x: Traced, sizes: int | Sequence[int], axis: int = 0) -> list[Traced]:
    sizes = [sizes] * -(-x.shape[axis] // sizes) if isinstance(sizes, int) else sizes
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_slice(ctx, x, axis, start, end) for start, end in bounds]


@lowers(aten.unbind.int)
def _unbind(ctx: Context, x: Traced, axis: int = 0) -> list[Traced]:
    return [_select(ctx, x, axis, position) for position in range(x.shape[axis])]


@lowers(aten.flip.default)
def _flip(ctx: Context, x: Traced, axes: Sequence[int]) -> Any:
    for axis in axes if x.ndim else ():
        x = _slice(ctx, x, axis, step=-1)
    return ops.reorder(x)  # PyTorch could not read negative strides


@lowers(aten.repeat.default)
def _repeat(ctx: Context, x: Traced, counts: Sequence[int]) -> Traced:
    sizes = (1,) * (len(counts) - x.ndim) + x.shape
    spaced = x.reshape([each for size in sizes for each in (1, size)])
    return spaced.broadcast_to([each for pair in zip(counts, sizes, strict=True) for each in pair]).reshape(ctx.shape)


def _in_memory_order(x: Traced, layout: Layout) -> Traced:
    require(layout.desc.is_dense, "its input has gaps, which strides could reach into")
    return x.transpose(layout.desc.axis_order) if x.ndim else x


def _strided(flat: Traced, layout: Layout, shape: Sequence[int], strides: Sequence[int], offset: Any) -> Traced:
    """A view of a dense tensor of `layout`, given in memory order. Fusions see through a reshape and a transpose."""
    view = MemoryDesc(shape, flat.dtype, strides=strides)
    offset = 0 if offset is None else offset - layout.offset
    require(0 <= offset <= flat.size - view.reach[1], "it reaches outside its input")
    if not view.is_dense:
        return tracing.tracer.view(flat.reshape(-1), Strided(tuple(shape), tuple(strides), offset))
    part = flat if view.size == flat.size else flat.reshape(-1)[offset : offset + view.size]
    order = view.axis_order
    part = part.reshape([shape[axis] for axis in order])
    return part.transpose([order.index(axis) for axis in range(view.ndim)]) if order else part


@lowers(aten.as_strided.default)
def _as_strided(ctx: Context, x: Traced, shape: Sequence[int], strides: Sequence[int], offset: Any = None) -> Traced:
    return restrided(x, ctx.argument(0), shape, strides, offset)


def restrided(x: Traced, layout: Layout, shape: Sequence[int], strides: Sequence[int], offset: Any) -> Traced:
    """The view with these strides, if `x` had `layout`."""
    if layout.desc == MemoryDesc(shape, x.dtype, strides=strides) and offset in (None, layout.offset):
        return x
    return _strided(_in_memory_order(x, layout), layout, shape, strides, offset)


@lowers(aten.as_strided_scatter.default)
def _as_strided_scatter(
    ctx: Context, x: Traced, src: Traced, shape: Sequence[int], strides: Sequence[int], offset: Any = None
) -> Traced:
    layout, view = ctx.argument(0), MemoryDesc(shape, x.dtype, strides=strides)
    require(not view.may_overlap_itself, "it writes an element twice")
    ordered = _in_memory_order(x, layout)
    if view.size == x.size and view.is_dense and offset in (None, layout.offset):
        flat = converted(src, x.dtype).transpose(view.axis_order) if src.ndim else converted(src, x.dtype)
    else:
        flat = ops.reorder(ordered, out=blank(MemoryDesc(ordered.shape, x.dtype)))
        _strided(flat, layout, shape, strides, offset)[...] = converted(src, x.dtype)
    return _strided(flat, layout, layout.shape, layout.strides, None)


def _scattering(view: Callable[..., Traced]) -> Callable[..., Traced]:
    def scatter(ctx: Context, x: Traced, src: Traced, *args: Any, **kwargs: Any) -> Traced:
        src = converted(src, x.dtype)
        if src.size == x.size:
            return src.reshape(x.shape)
        view(ctx, whole := copy_of(x), *args, **kwargs)[...] = src
        return whole

    return scatter


lowers(aten.slice_scatter.default)(_scattering(_slice))
lowers(aten.select_scatter.default)(_scattering(_select))


@lowers(aten.slice_backward.default)
def _slice_backward(ctx: Context, gradient: Traced, shape: Any, axis: int, start: int, end: int, step: int) -> Any:
    start, end, _ = slice(start, end).indices(shape[axis])
    if step != 1:
        return _scattering(_slice)(ctx, filled(0, ctx.dtype, shape), gradient, axis, start, end, step)
    widths = [(start, size - end) if each == axis % len(shape) else (0, 0) for each, size in enumerate(shape)]
    return gradient if gradient.shape == ctx.shape else ops.pad(gradient, widths)


@lowers(aten.select_backward.default)
def _select_backward(ctx: Context, gradient: Traced, shape: Any, axis: int, position: int) -> Any:
    position, kept = position % shape[axis], [1 if each == axis % len(shape) else n for each, n in enumerate(shape)]
    return _slice_backward(ctx, gradient.reshape(kept), shape, axis, position, position + 1, 1)


@lowers(aten.copy.default)
def _copy(ctx: Context, x: Traced, src: Traced, non_blocking: bool = False) -> Traced:
    return converted(src, x.dtype).broadcast_to(x.shape)


@lowers(aten.copy_.default)
def _store(ctx: Context, x: Traced, src: Traced, non_blocking: bool = False) -> Traced:
    """AOTAutograd's last word on an input that the model changes in place."""
    require(isinstance(target := ctx.node.args[0], torch.fx.Node) and target.op == "placeholder", "it writes a view")
    return ops.reorder(_copy(ctx, x, src), out=x)


@lowers(aten.cat.default)
def _cat(ctx: Context, sources: Sequence[Traced], axis: int = 0) -> Any:
    sources = [converted(x, ctx.dtype) for x in sources if x.size]
    return sources[0] if len(sources) == 1 else ops.concat(sources, axis)


@lowers(aten.roll.default)
def _roll(ctx: Context, x: Traced, shifts: Sequence[int], axes: Sequence[int] = ()) -> Any:
    x = x if axes else x.reshape(-1)
    for shift, axis in zip(shifts, axes or [0], strict=True):
        if cut := -shift % x.shape[axis]:
            x = ops.concat([_slice(ctx, x, axis, cut), _slice(ctx, x, axis, 0, cut)], axis)
    return x.reshape(ctx.shape)


def _pad(mode: str) -> Callable[..., Any]:
    def pad(ctx: Context, x: Traced, widths: Sequence[int], value: float = 0) -> Any:
        pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
        is_exact = x.dtype.is_float or value in (0, 1) or (x.dtype.bits >= 32 and value % 1 == 0 and abs(value) < 2**24)
        require(is_exact, "PyTorch truncates or wraps the value {}", value)
        return ops.pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, mode, value) if any(widths) else x

    return pad


lowers(aten.constant_pad_nd.default)(_pad("constant"))
for _rank in (1, 2, 3):
    lowers(getattr(aten, f"reflection_pad{_rank}d").default)(_pad("reflect"))
    lowers(getattr(aten, f"replication_pad{_rank}d").default)(_pad("replicate"))
