"""Scaled dot-product attention, whichever of its kernels PyTorch had picked."""

import math
from typing import Any

from prims import ops
from prims.graph.tensors import Traced
from prims.torch.backend.layouts import unexpanded
from prims.torch.backend.lowering.pointwise import seeded
from prims.torch.backend.lowering.table import Context, paired

Optional = Traced | None


def _dropout(seed: Optional, number: int, probability: float) -> dict[str, Any]:
    return {} if seed is None else seeded(seed, number, probability)


def _unexpanded(mask: Optional) -> Optional:
    """The kernels read a mask that is the same for all heads or queries once."""
    return None if mask is None else mask[unexpanded(mask.desc.strides)]


@paired
def attention(
    ctx: Context, q: Traced, k: Traced, v: Traced, mask: Optional, *dropout: Any, is_training: bool, **options: Any
) -> Any:
    """The result, and the log-sum-exp of each row."""
    found = ops.sdpa(q, k, v, _unexpanded(mask), training=is_training, **options, **_dropout(*dropout))
    return found if is_training else (found, None)


@paired
def attention_backward(
    ctx: Context, gradient: Traced, y: Traced, lse: Traced, *inputs: Any, for_mask: bool, **options: Any
) -> Any:
    q, k, v, mask, *dropout = inputs
    keywords = options | _dropout(*dropout)
    gradients = ops.sdpa_backward(gradient, q, k, v, _unexpanded(mask), dst=y, workspace=lse, **keywords)
    return *gradients, _mask_gradient(gradient, lse, *inputs, **options) if for_mask else None


def _mask_gradient(gradient: Traced, lse: Traced, *inputs: Any, scale: float | None, causal: None) -> Any:
    """That of the whole score matrix, which the attention kernels never store."""
    q, k, v, mask, *dropout = inputs
    scores = ops.matmul(q, k.mT, dtype=lse.dtype) * (1 / math.sqrt(q.shape[3]) if scale is None else scale) + mask
    probabilities = ops.softmax(scores, inf_as_zero=True)
    # A matmul numbers its results as attention does its probabilities, so dropout hits the same ones.
    weighted = ops.matmul(gradient, v.mT, dtype=lse.dtype, **_dropout(*dropout)) * probabilities
    whole = weighted - probabilities * ops.reduction(weighted, "sum", -1, keepdims=True)
    sizes = (1,) * (whole.ndim - mask.ndim) + mask.shape
    repeated = [axis for axis, size in enumerate(sizes) if size != whole.shape[axis]]
    return (ops.reduction(whole, "sum", repeated) if repeated else whole).reshape(mask.shape)
