"""Dropout: the arguments that `Attr.dropout` adds, and the mask that they give. "common/philox.cuh" is its twin."""

from collections.abc import Sequence
from typing import Any

import numpy
from numpy.typing import ArrayLike, NDArray

from prims.errors import InvalidArguments
from prims.kinds.attr import Attr
from prims.kinds.operation import Operation
from prims.memory import MemoryDesc
from prims.memory.tags import Tag

PROBABILITY, SEED, OFFSET, MASK = "dropout_probability", "dropout_seed", "dropout_offset", "dropout_mask"
SCALARS = {PROBABILITY: MemoryDesc((), "f32"), SEED: MemoryDesc((), "s32"), OFFSET: MemoryDesc((), "s32")}
DEFAULTS, LIMITS = {OFFSET: 0}, {PROBABILITY: (0, 1)}
WITH_MASK = "with_mask"  # the value of `Attr.dropout` that makes the mask an output

_ON_RESULT = ("eltwise", "gemm", "matmul", "softmax")
_ON_PROBABILITIES = ("sdpa",)
_WORD = 0xFFFFFFFF


def is_in_epilogue(op: Operation, attr: Attr, output: str) -> bool:
    """Whether `output` is dropped out, just before its post-ops."""
    return bool(attr.dropout) and op.kind in _ON_RESULT and output == op.result


def arguments(op: Operation, attr: Attr) -> dict[str, MemoryDesc]:
    """The arguments that dropout adds. Raises `InvalidArguments` if `op` has no dropout."""
    if not attr.dropout:
        return {}
    if op.kind not in _ON_RESULT + _ON_PROBABILITIES:
        raise InvalidArguments(f"{op.kind} has no dropout; these have: {', '.join(_ON_RESULT + _ON_PROBABILITIES)}")
    if op.kind == "softmax" and not op.is_forward:
        raise InvalidArguments("softmax has no dropout backward: drop diff_dst out first, with a 'linear' eltwise")
    if attr.dropout != WITH_MASK:
        return dict(SCALARS)
    if op.kind in _ON_PROBABILITIES:
        raise InvalidArguments(f"{op.kind} stores no dropout mask: its backward pass takes the same seed and offset")
    result = op.tensors()[op.result]
    return SCALARS | {MASK: MemoryDesc(result.dims, "u8", Tag(result.axis_order))}


def philox(counter: Sequence[ArrayLike], key: tuple[Any, Any]) -> NDArray[numpy.uint32]:
    """Philox4x32-10 of the four words of `counter`, which broadcast. The result's first axis has its four words."""
    c0, c1, c2, c3 = numpy.broadcast_arrays(*[numpy.asarray(word, numpy.uint64) for word in counter])
    for step in range(10):
        key0, key1 = (key[0] + step * 0x9E3779B9) & _WORD, (key[1] + step * 0xBB67AE85) & _WORD
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (b >> 32) ^ c1 ^ key0, b & _WORD, (a >> 32) ^ c3 ^ key1, a & _WORD
    return numpy.array([c0, c1, c2, c3], numpy.uint32)


def draws(indices: ArrayLike, seed: int, offset: int, stream: int = 0) -> NDArray[numpy.uint32]:
    """The random word of each row-major logical index."""
    index = numpy.asarray(indices, numpy.int64)
    words = philox([(index >> 2) & _WORD, index >> 34, int(offset) & _WORD, stream], (int(seed), 0))
    return numpy.choose(index & 3, words)


def keeps(indices: ArrayLike, probability: float, seed: int, offset: int = 0) -> NDArray[numpy.bool_]:
    """Whether the elements with these row-major logical indices are kept."""
    p = _clamped(probability)
    return numpy.asarray((draws(indices, seed, offset) > p * _WORD) | (p == 0))


def gain(probability: float) -> float:
    """What a kept value is multiplied by."""
    p = _clamped(probability)
    return 1 / (1 - p) if p < 1 else 0.0


def _clamped(probability: float) -> float:
    """A probability in device memory cannot be checked, so it is brought into [0, 1], and NaN counts as 0."""
    return min(float(numpy.float32(probability)), 1.0) if probability > 0 else 0.0
