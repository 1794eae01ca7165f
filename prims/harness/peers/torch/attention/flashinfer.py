"""Packed prefill, paged decoding and MLA through FlashInfer. Its planning, which runs on the host, is not timed."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch

from prims.harness.peers.torch.formula import Formula, Tensors
from prims.kinds.attr import Attr
from prims.kinds.sdpa import FACTORS, Sdpa
from prims.tuning import gpu_lock

_WORKSPACE_BYTES = 2**28

Run = Callable[[], Any]


def formulas(op: Sdpa, attr: Attr) -> Iterator[Formula]:
    is_plain_scale = all(not form.axes for form in attr.scales.values()) and attr.scales.keys() <= {"keys", "values"}
    if not (importlib.util.find_spec("flashinfer") and op.is_forward and not op.reach[1] and is_plain_scale):
        return
    is_step = op.page_table and op.seqlens_k and not op.cu_seqlens_q and op.sizes.queries == 1 and not op.sinks
    is_packed = op.cu_seqlens_q and op.cu_seqlens_k and not (op.seqlens_k or attr.scales)
    if is_step or is_packed:
        plan = (_latent if op.is_latent else _decode) if is_step else _with_sinks if op.sinks else _prefill
        yield Formula("FlashInfer", lambda t: t["run"](), False, functools.partial(_prepare, plan, op))


def _prepare(plan: Callable[[Any, Sdpa, Tensors, Any], Run], op: Sdpa, t: Tensors) -> Tensors:
    workspace = t["queries"].new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)
    with gpu_lock.released():  # it may compile
        return {"run": plan(importlib.import_module("flashinfer"), op, t, workspace)}


def _options(op: Sdpa, t: Tensors) -> dict[str, Any]:
    left, types = op.reach[0], {"q_data_type": t["queries"].dtype, "kv_data_type": t["keys"].dtype}
    return {"sm_scale": op.scale, "window_left": -1 if left is None else left, "logits_soft_cap": op.softcap, **types}


def _prefill(flashinfer: Any, op: Sdpa, t: Tensors, workspace: Any) -> Run:
    wrapper, sizes = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace), op.sizes
    heads = op.queries.dims[1], sizes.kv_heads, sizes.head_size, sizes.value_size
    wrapper.plan(t["cu_seqlens_q"].int(), t["cu_seqlens_k"].int(), *heads, causal=op.reach[1] == 0, **_options(op, t))
    return lambda: wrapper.run(*[t[name] for name in FACTORS])


def _with_sinks(flashinfer: Any, op: Sdpa, t: Tensors, workspace: Any) -> Run:
    """Only its paged kernel has them, so each row is a page."""
    options, (_, kv_heads, group, _, _, head_size, value_size) = _options(op, t), op.sizes
    known = {name: options[name] for name in ("q_data_type", "kv_data_type", "window_left")}
    wrapper = flashinfer.BatchAttentionWithAttentionSinkWrapper(
        workspace, head_dim_qk=head_size, head_dim_vo=value_size, **known
    )
    offsets, sinks = t["cu_seqlens_k"].int(), t["sinks"].float()
    pages = offsets, torch.arange(op.keys.dims[0]).to(offsets), torch.ones_like(offsets[1:])
    heads = kv_heads * group, kv_heads, head_size
    wrapper.plan(t["cu_seqlens_q"].int(), *pages, *heads, 1, causal=op.reach[1] == 0, **options)
    return lambda: wrapper.run(t["queries"], (t["keys"][:, None], t["values"][:, None]), sinks, op.scale)


def _pages(op: Sdpa, t: Tensors) -> tuple[Any, Any, Any]:
    """Where each sequence starts in the list of the pages in use, that list, and the keys in each last page."""
    size, lengths, table = op.keys.dims[2], t["seqlens_k"].int(), t["page_table"].int()
    counts = (lengths + size - 1) // size
    used = table[torch.arange(table.shape[1], device=table.device) < counts[:, None]]
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(), used, lengths - (counts - 1).clamp(min=0) * size


def _decode(flashinfer: Any, op: Sdpa, t: Tensors, workspace: Any) -> Run:
    _, kv_heads, group, _, _, head_size, _ = op.sizes
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True, backend="fa2")
    wrapper.plan(*_pages(op, t), kv_heads * group, kv_heads, head_size, op.keys.dims[2], **_options(op, t))
    queries, cache = t["queries"][:, :, 0], (t["keys"].transpose(1, 2), t["values"].transpose(1, 2))
    scales = {f"{name[0]}_scale": t[f"{name}_scale"].item() for name in ("keys", "values") if f"{name}_scale" in t}
    return lambda: wrapper.run(queries, cache, **scales)[:, :, None]


def _latent(flashinfer: Any, op: Sdpa, t: Tensors, workspace: Any) -> Run:
    batch, _, heads, _, _, head_size, value_size = op.sizes
    wrapper, (starts, pages, _) = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace), _pages(op, t)
    parts, dtype = (value_size, head_size - value_size), t["queries"].dtype
    lists = torch.arange(batch + 1).to(starts), starts, pages, t["seqlens_k"].int()
    wrapper.plan(*lists, heads, *parts, op.keys.dims[2], False, op.scale, dtype, dtype)
    tensors = *t["queries"][:, :, 0].split(parts, 2), *t["keys"][:, 0].split(parts, 2)
    return lambda: wrapper.run(*tensors)[:, :, None]
