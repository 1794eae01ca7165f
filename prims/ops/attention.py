"""Scaled dot-product attention."""

from typing import Any

from prims.kinds.operation import given_or
from prims.kinds.sdpa import FACTORS, PER_HEAD, Sdpa
from prims.kinds.sequences import INDICES
from prims.memory import DTypeLike
from prims.ops._call import Descs, call, forward, forward_prop, outputs

_GRADIENTS = tuple(f"diff_{name}" for name in FACTORS)
_OPTIONAL = (*INDICES, *PER_HEAD)
_CONSTANTS = ("scale", "causal", "max_seqlen_q", "max_seqlen_k", "window_size", "softcap")
_sdpa = forward(Sdpa, *_CONSTANTS, "prop")


def sdpa(
    queries: Any,
    keys: Any,
    values: Any,
    mask: Any = None,
    *,
    scale: float | None = None,
    causal: str | None = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqlens_k: Any = None,
    page_table: Any = None,
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    training: bool = False,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """softmax(scale * queries @ keys.T + mask) @ values, on arrays [batch, heads, length, head size].

    keys and values may have fewer heads than queries. `scale` defaults to 1 / sqrt(head size). A boolean mask keeps
    the scores where it is true. `causal` is "top_left" or "bottom_right". With `training`, it returns (dst, workspace).

    With `cu_seqlens_q` or `cu_seqlens_k`, that side is packed as [total, heads, head size]. With `page_table`, keys and
    values are [pages, heads, page size, head size]. `seqlens_k` has the keys that each sequence uses. Kernels read all
    of these, so a captured graph serves any values. `prims.Sdpa` defines the rest.
    """
    prop = forward_prop(training)
    results = outputs(out, "dst", "workspace") if training else {"dst": out}
    arrays = {"queries": queries, "keys": keys, "values": values, "mask": mask, **results}
    arrays |= _given(cu_seqlens_q, cu_seqlens_k, seqlens_k, page_table, sinks, alibi_slopes)
    constants = dtype, scale, causal, max_seqlen_q, max_seqlen_k, window_size, softcap, prop
    return call(_sdpa, constants, arrays, **options)


def sdpa_backward(
    diff_dst: Any,
    queries: Any,
    keys: Any,
    values: Any,
    mask: Any = None,
    *,
    dst: Any,
    workspace: Any,
    scale: float | None = None,
    causal: str | None = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqlens_k: Any = None,
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """(diff_queries, diff_keys, diff_values), given what `sdpa(..., training=True)` returned for the same arguments.

    Each gradient has its tensor's axis order and, unless `dtype` is given, its type. With `sinks`, diff_sinks follows.
    """
    arrays = {"diff_dst": diff_dst, "queries": queries, "keys": keys, "values": values, "mask": mask}
    arrays |= {"dst": dst, "workspace": workspace, **outputs(out, *_gradients(sinks is not None))}
    arrays |= _given(cu_seqlens_q, cu_seqlens_k, seqlens_k, options.pop("page_table", None), sinks, alibi_slopes)
    constants = dtype, scale, causal, max_seqlen_q, max_seqlen_k, window_size, softcap
    return call(_sdpa_backward, constants, arrays, **options)


def _given(*arrays: Any) -> dict[str, Any]:
    """Of the indices, the sinks and the slopes. An entry for each absent one would slow every call."""
    return {name: array for name, array in zip(_OPTIONAL, arrays, strict=True) if array is not None}


def _gradients(has_sinks: bool) -> tuple[str, ...]:
    return (*_GRADIENTS, "diff_sinks") if has_sinks else _GRADIENTS


def _sdpa_backward(descs: Descs, dtype: DTypeLike, *constants: Any) -> Sdpa:
    inputs: dict[str, Any] = {name: descs[name] for name in (*FACTORS, "dst", "workspace", "diff_dst")}
    inputs |= {name: descs.get(name) for name in ("mask", *_OPTIONAL)}
    op = Sdpa(**inputs, **dict(zip(_CONSTANTS, constants, strict=True)), prop="backward")
    names = _gradients("sinks" in descs)
    return op.with_tensors({name: given_or(name, descs.get(name), op.tensors()[name], dtype) for name in names})
