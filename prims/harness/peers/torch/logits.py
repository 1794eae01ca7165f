"""Cross-entropy, top-k and sampling."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from prims.dispatch.impl import require
from prims.harness.peers.torch.formula import (
    EAGER,
    FLOATS,
    Descs,
    Formula,
    Tensors,
    require_one_float_type,
    torch_dtype,
    with_post_ops,
)
from prims.kinds.attr import Attr


def cross_entropy(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    """The arithmetic is f32, as ours is. A gradient is what autograd would run, or with the loss both passes."""
    require(op.logits.dtype in FLOATS, "PyTorch has no cross_entropy in {}", op.logits.dtype)
    real, classes, smoothing = torch_dtype(op.real_dtype()), op.sum_length, op.label_smoothing

    def loss(t: Tensors) -> Any:
        rows, labels = t["logits"].reshape(-1, classes).to(real), t["labels"].flatten().long()
        options = {"ignore_index": op.ignore_index, "label_smoothing": smoothing, "reduction": "none"}
        return functional.cross_entropy(rows, labels, **options)

    def gradient(t: Tensors) -> Any:
        x, labels = t["logits"].to(real), t["labels"][..., None]
        shares = (x - t["row_max"][..., None]).exp() / t["row_sum"][..., None] if op.row_max else x.softmax(-1)
        target = (labels == torch.arange(classes, device=x.device)) * (1 - smoothing) + smoothing / classes
        return torch.where(labels != op.ignore_index, (shares - target) * t["diff_dst"][..., None], 0)

    yield with_post_ops(Formula(EAGER, (lambda t: loss(t).view(op.dst.dims)) if op.is_forward else gradient), attr)


def top_k(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    require_one_float_type(op, but="indices")

    def gradient(t: Tensors) -> Any:
        return t["diff_dst"].new_zeros(op.src.dims).scatter_(op.axis, t["indices"].long(), t["diff_dst"])

    function = (lambda t: t["src"].topk(op.k, op.axis).values) if op.is_forward else gradient
    yield with_post_ops(Formula(EAGER, function), attr)
