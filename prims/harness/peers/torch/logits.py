"""Cross-entropy, top-k and sampling: PyTorch, and Liger and FlashInfer where they are installed."""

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
    if op.logits.ndim == 2 and op.logits.strides[1] == 1 and (op.is_forward or op.loss) and not attr.post_ops:
        yield _liger_cross_entropy(op)


def _liger_cross_entropy(op: Any) -> Formula:
    """Its kernel alone, since its function waits for the GPU. It overwrites the logits with the gradient of a sum."""
    rows, classes = op.logits.dims
    unused: dict[str, Any] = dict.fromkeys(
        ["weight_ptr", "z_loss_ptr", "token_accuracy_ptr", "predicted_tokens_ptr", "softcap"]
    )
    unused |= dict.fromkeys(["token_accuracy_stride", "predicted_tokens_stride", "weight_sum", "lse_square_scale"], 0)
    unused |= dict.fromkeys(["RETURN_Z_LOSS", "RETURN_TOKEN_ACCURACY", "RETURN_PREDICTED_TOKENS"], False)

    def run(t: Tensors) -> Any:
        from liger_kernel.ops.cross_entropy import MAX_FUSED_SIZE, liger_cross_entropy_kernel

        x, losses = t["logits"], torch.empty_like(t["labels"], dtype=torch.float32)
        liger_cross_entropy_kernel[(rows,)](
            *(x, x.stride(0), t["labels"], 1),
            **{"loss_ptr": losses, "loss_stride": 1, "n_cols": classes, "reduction": "sum", **unused},
            n_non_ignore=rows,
            sum_non_ignore_weight=rows,
            HAS_WEIGHT=False,
            HAS_SOFTCAPPING=False,
            ignore_index=op.ignore_index,
            label_smoothing=op.label_smoothing,
            HAS_GRADIENTS=not op.is_forward,
            BLOCK_SIZE=min(MAX_FUSED_SIZE, 1 << (classes - 1).bit_length()),
            num_warps=32,
        )
        return losses if op.is_forward else x

    if op.is_forward:
        return Formula("Liger", run, worth_compiling=False)
    return Formula(
        "Liger", run, False, lambda t: {**t, "logits": t["logits"].clone()}, lambda x, t: x * t["diff_dst"][..., None]
    )


def top_k(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    require_one_float_type(op, but="indices")

    def gradient(t: Tensors) -> Any:
        return t["diff_dst"].new_zeros(op.src.dims).scatter_(op.axis, t["indices"].long(), t["diff_dst"])

    function = (lambda t: t["src"].topk(op.k, op.axis).values) if op.is_forward else gradient
    yield with_post_ops(Formula(EAGER, function), attr)

    def radix_select(t: Tensors) -> Any:
        import flashinfer

        return flashinfer.top_k(t["src"], op.k, sorted=True)[0]

    if op.is_forward and op.src.ndim == 2 and op.axis == 1 and not attr.post_ops:
        yield Formula("FlashInfer", radix_select, worth_compiling=False)


def sample(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    """In PyTorch as servers write it: a sort for the filters, and a race of exponentials, which waits for nothing."""
    is_plain = op.logits.ndim == 2 and op.logits.dtype in FLOATS and not attr.post_ops and not op.min_p
    require(is_plain, "none is written for min_p, post-ops, or logits that are no matrix of floats")
    rows, names = op.logits.dims[0], [name for name in ("temperature", "top_k", "top_p") if getattr(op, name)]

    def for_each_row(t: Tensors) -> Tensors:
        return {"logits": t["logits"], **{name: t[name].expand(rows).contiguous() for name in names}}

    def by_sorting(t: Tensors) -> Any:
        x, order = t["logits"].float() / (t["temperature"][:, None] if op.temperature else 1), None
        if op.top_k or op.top_p:
            x, order = x.sort(descending=True)
        if op.top_k:
            x = x.masked_fill(x < x.gather(1, t["top_k"][:, None].long() - 1), -torch.inf)
        shares = x.softmax(-1)
        if op.top_p:
            shares = shares.masked_fill(shares.cumsum(-1) - shares >= t["top_p"][:, None], 0)
        drawn = (shares / torch.empty_like(shares).exponential_()).argmax(-1)
        return drawn if order is None else order.gather(1, drawn[:, None])[:, 0]

    def by_rejection(t: Tensors) -> Any:
        from flashinfer import sampling

        shares, state = sampling.softmax(t["logits"], t.get("temperature")), {"seed": 0, "offset": 0}
        if op.top_k and op.top_p:
            return sampling.top_k_top_p_sampling_from_probs(shares, t["top_k"], t["top_p"], **state)
        if op.top_k:
            return sampling.top_k_sampling_from_probs(shares, t["top_k"], **state)
        if op.top_p:
            return sampling.top_p_sampling_from_probs(shares, t["top_p"], **state)
        return sampling.sampling_from_probs(shares, **state)

    yield Formula(EAGER, by_sorting, prepare=for_each_row, is_random=True)
    yield Formula("FlashInfer", by_rejection, False, for_each_row, lambda tokens, t: tokens, is_random=True)
