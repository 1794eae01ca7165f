"""The filter over an array of any rank."""

from typing import Any

from prims.kinds.conv.filter import Filter
from prims.kinds.frozen import plain
from prims.kinds.window import Padding
from prims.memory import DTypeLike
from prims.ops._call import call, forward

_filter = forward(Filter, "padding", "mode", "value", "value_imag", "flip", "conjugate", "sparse")


def filter(
    src: Any,
    weights: Any,
    *,
    padding: Padding = 0,
    mode: str = "constant",
    value: complex = 0,
    flip: bool = False,
    conjugate: bool = False,
    sparse: bool = False,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """Cross-correlates src with weights of the same rank. `prims.signal` and `prims.ndimage` are built on it.

    `mode` and `value` fill the padding, as in `pad`. An integer result is truncated and wraps around.
    """
    value = plain(value)
    parts = (value.real, value.imag) if isinstance(value, complex) else (value, 0)
    constants = (dtype, padding, mode, *parts, flip, conjugate, sparse)
    return call(_filter, constants, {"src": src, "weights": weights, "dst": out}, **options)
