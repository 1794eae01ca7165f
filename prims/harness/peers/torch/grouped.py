"""Grouped matmul and the mixture of experts: PyTorch's grouped GEMMs, and Liger's layer where it is installed."""

import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from prims.dispatch.impl import require
from prims.harness.peers.torch.formula import EAGER, FLOATS, Descs, Formula, Prepare, Tensors, activation, with_post_ops
from prims.kinds.attr import Attr
from prims.memory import dtypes


def grouped_matmul(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    descs |= {name: op.default_layout(name, {}) for name in op.factors if op.tensors()[name].is_any}
    is_by_group = op.bias is not None or any(desc.ndim > op.dst.ndim for desc in attr.operands().values())
    require(not is_by_group, "torch._grouped_mm has no bias or operand for each group")

    def narrow_offsets(t: Tensors) -> Tensors:
        return {**t, "offsets": t["offsets"].int()}

    def multiply(t: Tensors) -> Any:
        return torch._grouped_mm(t["src"], t["weights"], t["offsets"])

    def scaled(t: Tensors) -> Any:
        tensors = [t[name] for name in ("src", "weights", "src_scale", "weights_scale", "offsets")]
        is_fast = attr.accumulation in ("relaxed", "any")
        return torch._scaled_grouped_mm(*tensors, out_dtype=torch.bfloat16, use_fast_accum=is_fast)

    if op.src.dtype == op.weights.dtype == dtypes.f8_e4m3:
        forms = {name: scale.groups_by_axis(name, descs[name]) for name, scale in attr.scales.items()}
        is_by_row = forms == {"src": {0: 1}, "weights": {0: 1, 2: 1}} and op.dst.dtype == dtypes.bf16
        require(is_by_row, "torch._scaled_grouped_mm needs a scale for each row and column, and gives bf16")
        yield with_post_ops(Formula("torch._scaled_grouped_mm", scaled, False, narrow_offsets), attr)
        return
    require(not attr.scales, "none takes scales with wide operands")
    _require_one_type(op)
    yield with_post_ops(Formula("torch._grouped_mm", multiply, False, narrow_offsets), attr)


def moe(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    """Weights are as transformers keeps them: [E, 2 * OC, IC] and [E, IC, OC]."""
    _require_one_type(op)
    descs |= {name: op.default_layout(name, {}) for name in op.factors if op.tensors()[name].is_any}
    (tokens, channels, hidden), top_k, experts, gate = op.sizes, op.top_k, op.experts, activation(op.gate)
    joined: dict[int, Any] = {}  # input sets may share their weights

    def prepare(t: Tensors) -> Tensors:
        if (key := t["weights_gate"].data_ptr()) not in joined:
            joined[key] = torch.cat([t["weights_gate"].mT, t["weights_up"].mT], 1).contiguous()
        ids, shares = (t[name].reshape(tokens, top_k) for name in ("expert_ids", "expert_weights"))
        changed = {"src": t["src"].reshape(tokens, channels), "expert_ids": ids.int(), "expert_weights": shares}
        return {**t, **changed, "gate_up": joined[key], "down": t["weights_down"].mT.contiguous()}

    def layer(t: Tensors) -> Any:
        ids, order = t["expert_ids"].flatten().sort()
        ends = torch.searchsorted(ids, torch.arange(experts, device=ids.device), right=True, out_int32=True)
        both = torch._grouped_mm(t["src"][order // top_k], t["gate_up"].mT, ends)
        results = torch._grouped_mm(gate(both[:, :hidden]) * both[:, hidden:], t["down"].mT, ends)
        rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
        terms = results[rows].view(tokens, top_k, channels) * t["expert_weights"][..., None]
        return terms.sum(1).view(dims)

    dims = op.dst.dims
    yield with_post_ops(Formula(EAGER, layer, prepare=prepare), attr)
    if op.activation == "swish" and not attr.post_ops and importlib.util.find_spec("liger_kernel"):
        yield _liger(prepare)


def _require_one_type(op: Any) -> None:
    types = {op.tensors()[name].dtype for name in (*op.factors, "dst")}
    require(len(types) == 1 and types <= FLOATS - {dtypes.f64}, "torch._grouped_mm takes one of bf16, f16 and f32")


def _liger(prepare: Prepare) -> Formula:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    def layer(t: Tensors) -> Any:
        with t["items"]:
            return LigerFusedMoEFunction.apply(
                *[t[n] for n in ("src", "gate_up", "down", "expert_ids", "expert_weights")]
            )

    def recorded(t: Tensors) -> Tensors:
        layer(t := {**prepare(t), "items": _RecordedItems()})
        return t

    return Formula("Liger", layer, False, recorded)


class _RecordedItems(TorchFunctionMode):  # type: ignore[misc]
    """Liger waits for the GPU to learn its grid, which no graph can capture. So it gets its first answer again."""

    _answer: int | None = None

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.item:
            return function(*args, **kwargs or {})
        if self._answer is None:
            self._answer = function(*args)
        return self._answer
