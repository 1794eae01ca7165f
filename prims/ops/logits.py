"""The operations on rows of scores over a vocabulary, or over classes."""

from collections.abc import Sequence
from typing import Any

from prims.errors import InvalidArguments
from prims.kinds.frozen import flag
from prims.kinds.logits.cross_entropy import STATISTICS, CrossEntropy
from prims.kinds.logits.sample import INTEGERS, SETTINGS, Sample
from prims.kinds.logits.top_k import TopK
from prims.kinds.operation import axis_index, given_or
from prims.memory import DTypeLike, MemoryDesc
from prims.memory.desc import integers
from prims.ops._call import Descs, call, forward, forward_prop, outputs

_cross_entropy = forward(CrossEntropy, "ignore_index", "label_smoothing", "prop")
_top_k = forward(TopK, "k", "axis")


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


def top_k(src: Any, k: int, axis: int = -1, *, out: Any = None, dtype: DTypeLike = None, **options: Any) -> Any:
    """(dst, indices): the `k` largest along `axis`, in descending order. Ties take the lowest index."""
    return call(_top_k, (dtype, k, axis), {"src": src, **outputs(out, "dst", "indices")}, **options)


def top_k_backward(
    diff_dst: Any,
    indices: Any,
    src_shape: Sequence[int],
    axis: int = -1,
    *,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """The gradient of `top_k`: diff_dst at `indices`, and zeros elsewhere."""
    arrays = {"diff_dst": diff_dst, "indices": indices, "diff_src": out}
    return call(_top_k_backward, (dtype, integers("src_shape", src_shape), axis), arrays, **options)


def sample(
    logits: Any,
    *,
    temperature: Any = 1,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    seed: Any,
    offset: Any = 0,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """A token for each row, drawn from softmax(logits / temperature) after the filters. Temperature 0 is greedy.

    Each setting is a number, or an array that broadcasts to the rows. Equal `seed` and `offset` give equal draws, so
    advance `offset` at every step.
    """
    if seed is None:
        raise InvalidArguments("seed must be an integer or an array of them, not None")
    settings = dict(zip(SETTINGS, (seed, offset, temperature, top_k, top_p, min_p), strict=True))
    given = tuple([name for name, value in settings.items() if value is not None])
    return call(_sample, (dtype, given), {"logits": logits, **settings, "dst": out}, **options)


def _top_k_backward(descs: Descs, dtype: DTypeLike, src_shape: tuple[int, ...], axis: int) -> TopK:
    diff_dst, out = descs["diff_dst"], descs.get("diff_src")
    src, k = MemoryDesc(src_shape, diff_dst.dtype), diff_dst.dims[axis_index("axis", axis, diff_dst.dims)]
    diff_src = None if out is None and dtype is None else given_or("out", out, src, dtype)
    return TopK(src, k, axis, prop="backward_data", indices=descs["indices"], diff_dst=diff_dst, diff_src=diff_src)


def _sample(descs: Descs, dtype: DTypeLike, given: tuple[str, ...]) -> Sample:
    """A setting with no descriptor is a number."""
    settings: dict[str, Any] = {n: descs.get(n) or MemoryDesc((), "s64" if n in INTEGERS else "f32") for n in given}
    return Sample(descs["logits"], **settings, dst=descs.get("dst"), dst_dtype=dtype)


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
