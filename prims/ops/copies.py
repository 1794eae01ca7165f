"""The operations that move data, and rope, which reads its tables at indices."""

from collections.abc import Sequence
from typing import Any

from prims.dispatch.execution.arguments import as_argument
from prims.dispatch.execution.checks import same_layout
from prims.errors import InvalidArguments
from prims.kinds import post_ops
from prims.kinds.elementwise.concat import Concat
from prims.kinds.elementwise.reorder import Reorder
from prims.kinds.elementwise.variadic import by_name
from prims.kinds.indexing.gather import Gather
from prims.kinds.indexing.pad import Pad
from prims.kinds.indexing.rope import Rope
from prims.kinds.indexing.scatter import Scatter
from prims.kinds.operation import given_or
from prims.memory import DTypeLike, Memory, MemoryDesc
from prims.memory.desc import integers
from prims.memory.libraries import stream_handle
from prims.ops._call import Descs, StandIn, call, forward, gradients, sources, tracing
from prims.runtime.engine import Engine

_gather = forward(Gather, "axis")
_pad = forward(Pad, "pad_width", "mode", "value")
_rope = forward(Rope, "interleaved")


def reorder(
    src: Any, to: MemoryDesc | str | None = None, *, out: Any = None, dtype: DTypeLike = None, **options: Any
) -> Any:
    """A copy of src in another layout or type. `to` is a tag, or a `MemoryDesc`, and then the result is a `Memory`.

    To quantize, give dst a scale; to dequantize, src. Under a dynamic scale it returns `(dst, dst_scale)`.
    """
    if not isinstance(to, MemoryDesc) or tracing.tracer is not None:
        return call(_reorder, (dtype, to), {"src": src, "dst": out}, **options)
    if out is None and not _reads_output(options.get("attr")):
        home, stream = as_argument("src", src.array(None) if isinstance(src, StandIn) else src), options.get("stream")
        is_home = (engine := options.get("engine")) is None or Engine(engine).device == home.device
        handle = stream_handle(stream) if is_home and stream is not None else None  # a stream serves one device
        out = Memory.allocate(to, home.library, home.device, handle)
    result = call(_reorder, (dtype, to), {"src": src, "dst": out}, **options)
    return result._replace(dst=Memory.of(result.dst)) if hasattr(result, "dst_scale") else Memory.of(result)


def concat(srcs: Sequence[Any], axis: int = 0, *, out: Any = None, dtype: DTypeLike = None, **options: Any) -> Any:
    """Joins `srcs` along `axis`."""
    arrays = by_name(srcs) | {"dst": out}
    return call(_concat, (dtype, len(srcs), axis), arrays, **options)


def gather(src: Any, indices: Any, axis: int = 0, *, out: Any = None, dtype: DTypeLike = None, **options: Any) -> Any:
    """The slices of src at `indices` along `axis`, as `numpy.take` gives them. A negative index counts from the end."""
    return call(_gather, (dtype, axis), {"src": src, "indices": indices, "dst": out}, **options)


def gather_backward(
    diff_dst: Any,
    indices: Any,
    src_shape: Sequence[int],
    axis: int = 0,
    *,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """The gradient of `gather`. Slices that share an index are summed in a fixed order."""
    arrays = {"diff_dst": diff_dst, "indices": indices, "diff_src": out}
    return call(_gather_backward, (dtype, integers("src_shape", src_shape), axis), arrays, **options)


def scatter(src: Any, indices: Any, axis: int = 0, *, out: Any, **options: Any) -> Any:
    """Writes `out[indices] = src` along `axis`. A negative index skips its slice, and of equal ones the last wins."""
    return call(_scatter, (None, axis), {"src": src, "indices": indices, "dst": out}, **options)


def scatter_backward(
    diff_dst: Any, indices: Any, axis: int = 0, *, out: Any = None, dtype: DTypeLike = None, **options: Any
) -> Any:
    """The gradient of `scatter` for its src: the slices of diff_dst, and 0 for those skipped or overwritten."""
    return call(
        _scatter_backward, (dtype, axis), {"diff_dst": diff_dst, "indices": indices, "diff_src": out}, **options
    )


def rope(
    src: Any,
    cos: Any,
    sin: Any,
    *,
    positions: Any = None,
    interleaved: bool = False,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """Rotary position embeddings of src, [..., tokens, heads, head size]. `out` may be `src`.

    The tables have a column for each pair, and a row for each token, or for each value of `positions`.
    """
    arrays = {"src": src, "cos": cos, "sin": sin, "positions": positions, "dst": out}
    return call(_rope, (dtype, interleaved), arrays, **options)


def rope_backward(
    diff_dst: Any,
    cos: Any,
    sin: Any,
    *,
    positions: Any = None,
    interleaved: bool = False,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """The gradient of `rope` for its src."""
    arrays = {"diff_dst": diff_dst, "cos": cos, "sin": sin, "positions": positions, "diff_src": out}
    return call(_rope_backward, (dtype, interleaved), arrays, **options)


def pad(
    src: Any,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: str = "constant",
    value: float = 0,
    *,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """src with a border. `pad_width` is `numpy.pad`'s: a number, (before, after), or such a pair for each axis."""
    return call(_pad, (dtype, pad_width, mode, value), {"src": src, "dst": out}, **options)


def _reads_output(attr: Any) -> bool:
    return any(isinstance(post_op, post_ops.Sum) and post_op.scale for post_op in getattr(attr, "post_ops", ()))


def _reorder(descs: Descs, dtype: DTypeLike, to: MemoryDesc | str | None) -> Reorder:
    src, out = descs["src"], descs.get("dst")
    if out is None:
        return Reorder(src, to, dst_dtype=dtype)
    if to is not None:
        wanted = Reorder(src, to, dst_dtype=out.dtype if dtype is None and isinstance(to, str) else dtype).dst
        if not (wanted.is_any or same_layout(out, wanted)):
            raise InvalidArguments(f"out is {out}, but to asks for {wanted}")
    return Reorder(src, dst=out, dst_dtype=dtype)


def _concat(descs: Descs, dtype: DTypeLike, count: int, axis: int) -> Concat:
    return Concat(sources(descs, count), axis, dst=descs.get("dst"), dst_dtype=dtype)


def _gather_backward(descs: Descs, dtype: DTypeLike, src_shape: tuple[int, ...], axis: int) -> Gather:
    diff_dst, out = descs["diff_dst"], descs.get("diff_src")
    src = MemoryDesc(src_shape, diff_dst.dtype)
    diff_src = None if out is None and dtype is None else given_or("out", out, src, dtype)
    return Gather(src, descs["indices"], axis, prop="backward_data", diff_dst=diff_dst, diff_src=diff_src)


def _scatter(descs: Descs, dtype: None, axis: int) -> Scatter:
    return Scatter(descs["src"], descs["indices"], axis, dst=descs["dst"])


def _scatter_backward(descs: Descs, dtype: DTypeLike, axis: int) -> Scatter:
    diff_dst, out = descs["diff_dst"], descs.get("diff_src")
    src = Gather(diff_dst, descs["indices"], axis).dst
    diff_src = None if out is None and dtype is None else given_or("out", out, src, dtype)
    options: dict[str, Any] = {"prop": "backward_data", "diff_dst": diff_dst, "diff_src": diff_src}
    return Scatter(src, descs["indices"], axis, dst=diff_dst, **options)


def _rope_backward(descs: Descs, dtype: DTypeLike, interleaved: bool) -> Rope:
    tables = descs["cos"], descs["sin"]
    options = {"positions": descs.get("positions"), "interleaved": interleaved, **gradients(descs, dtype)}
    return Rope(descs["diff_dst"], *tables, **options)
