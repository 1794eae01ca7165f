"""The filter over an array of any rank."""

import functools
from collections.abc import Callable
from typing import Any

from prims.kinds.conv.filter import Filter
from prims.kinds.frozen import plain
from prims.kinds.window import Padding
from prims.memory import DTypeLike, as_dtype
from prims.ops._call import Descs, call, forward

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
    constants = (dtype, padding, mode, *_parts(plain(value)), flip, conjugate, sparse)
    return call(_filter, constants, {"src": src, "weights": weights, "dst": out}, **options)


@functools.lru_cache(maxsize=1024)
def bound(dtype: DTypeLike, padding: tuple, mode: str, value: complex, *flags: bool) -> Callable[..., Any]:
    """`filter` with its constants fixed, for a caller that has normalized them. Its cache key is quicker to make."""

    def describe(descs: Descs, own: DTypeLike) -> Any:
        return _filter(descs, own, padding, mode, *_parts(value), *flags)

    constants = (as_dtype(dtype),)
    return lambda src, weights, out, options: call(
        describe, constants, {"src": src, "weights": weights, "dst": out}, **options
    )


def _parts(value: Any) -> tuple[Any, Any]:
    return (value.real, value.imag) if isinstance(value, complex) else (value, 0)
