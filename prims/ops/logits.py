"""The operations on rows of scores over a vocabulary, or over classes."""

from typing import Any

from prims.errors import InvalidArguments
from prims.kinds.frozen import flag
from prims.kinds.logits.cross_entropy import STATISTICS, CrossEntropy
from prims.kinds.operation import given_or
from prims.memory import DTypeLike
from prims.ops._call import Descs, call, forward, forward_prop, outputs

_cross_entropy = forward(CrossEntropy, "ignore_index", "label_smoothing", "prop")


def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0,
    training: bool = False,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """The loss of each row of `logits`, whose last axis is the classes. It is f32, or f64 for f64 logits.

    With `training` the result is (dst, row_max, row_sum), and the last two spare the backward pass a reduction.
    """
    arrays = {"logits": logits, "labels": labels, **outputs(out, "dst", *STATISTICS)}
    return call(_cross_entropy, (dtype, ignore_index, label_smoothing, forward_prop(training)), arrays, **options)


def cross_entropy_backward(
    diff_dst: Any,
    logits: Any,
    labels: Any,
    row_max: Any = None,
    row_sum: Any = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0,
    loss: bool = False,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """The gradient of `cross_entropy`. `diff_dst` broadcasts to the dims of `labels`, and `out` may be `logits`.

    With `loss` the result is (diff_logits, loss), so that a training step needs no forward pass.
    """
    arrays = {"logits": logits, "diff_dst": diff_dst, "labels": labels, "row_max": row_max, "row_sum": row_sum}
    constants = dtype, ignore_index, label_smoothing, flag("loss", loss)
    return call(_cross_entropy_backward, constants, arrays | outputs(out, "diff_logits", "loss"), **options)


def _cross_entropy_backward(
    descs: Descs, dtype: DTypeLike, ignore_index: int, label_smoothing: float, has_loss: bool
) -> CrossEntropy:
    if "loss" in descs and not has_loss:
        raise InvalidArguments("out has the key 'loss', so pass loss=True")
    op = CrossEntropy(
        descs["logits"],
        descs["labels"],
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        prop="backward_data",
        diff_dst=descs["diff_dst"],
        row_max=descs.get("row_max"),
        row_sum=descs.get("row_sum"),
    )
    diff_logits = given_or("out", descs.get("diff_logits"), op.tensors()["diff_logits"], dtype)
    return op.replace(diff_logits=diff_logits, loss=descs.get("loss", op.dst) if has_loss else None)
