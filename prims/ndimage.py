"""The filters of `scipy.ndimage`, with its signatures and results, on NumPy, CuPy and PyTorch arrays.

They also take `engine`, `impl` and `stream`, as the functions of `prims.ops` do.
"""

import functools
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy

from prims.errors import InvalidArguments
from prims.kinds.algorithms import choice
from prims.kinds.frozen import integer, plain, real
from prims.kinds.operation import axis_index
from prims.memory import Memory, host
from prims.memory.libraries import is_traced, untraced
from prims.memory.tags import MAX_RANK
from prims.ops import _array_like as array_like
from prims.ops.filters import bound

__all__ = ["convolve", "correlate"]

_MODES = {
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "mirror": "reflect",
    "nearest": "replicate",
    "wrap": "circular",
    "grid-wrap": "circular",
    "constant": "constant",
    "grid-constant": "constant",
}


def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
    **options: Any,
) -> Any:
    """Correlates `input` with the conjugate of `weights`, whose element `size // 2 + origin` meets each pixel.

    `output` is an array or a type, by default the input's. An integer one is truncated and wraps around.
    """
    return _filter(input, weights, output, mode, cval, origin, axes, False, options)


def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
    **options: Any,
) -> Any:
    """`correlate` with the weights reversed, and not conjugated."""
    return _filter(input, weights, output, mode, cval, origin, axes, True, options)


class _Window(NamedTuple):
    taps: tuple[int, ...]  # at the input's rank
    padding: tuple[tuple[int, int], ...]
    mode: str


def _filter(
    input: Any, weights: Any, output: Any, mode: Any, cval: Any, origin: Any, axes: Any, flip: bool, options: dict
) -> Any:
    if "torch._dynamo" in sys.modules and is_traced():
        return untraced(_filter)(input, weights, output, mode, cval, origin, axes, flip, options)
    input, weights = array_like.arrays(input, weights)
    if not isinstance(mode, str):
        raise InvalidArguments(f"mode must be one name for all axes, not {mode!r}")
    origin, axes = _integers("origin", origin), None if axes is None else _integers("axes", axes)
    taps, padding, mode = _window(input.shape, weights.shape, mode, origin, axes, flip)
    if len(taps) != len(weights.shape):
        weights = weights.reshape(taps)

    if isinstance(output, list):
        raise InvalidArguments("output must be an array or a type, not a list")
    out = output if hasattr(output, "shape") and not isinstance(output, type | numpy.dtype) else None
    if out is not None and tuple(out.shape) != tuple(input.shape):
        raise InvalidArguments(f"output has shape {tuple(out.shape)}, but input has {tuple(input.shape)}")
    dtype, asked, is_native = _types(input.dtype, weights.dtype, output if out is None else out.dtype)
    if output is not None and dtype != asked:
        if out is not None or isinstance(output, str):
            raise InvalidArguments(f"output is {asked}, but must be complex, as input or weights is")
        warnings.warn(f"output is {asked}, and becomes {dtype} to hold a complex result", stacklevel=3)

    value = _number(cval) if mode == "constant" else 0
    is_plain = is_native and 0 < len(taps) <= MAX_RANK
    if is_plain and (out is None or not (_overlaps(out, input) or _overlaps(out, weights))):
        return bound(dtype, padding, mode, value, flip, not flip, True)(input, weights, out, options)
    options |= {"mode": mode, "value": value, "flip": flip, "conjugate": not flip, "sparse": True}
    result = array_like.filtered(input, weights, padding, dtype, **options)
    if out is None:
        return result
    out[...] = result
    return out


def _number(cval: Any) -> complex:
    return value if isinstance(value := plain(cval), complex) else real("cval", value)


def _integers(name: str, value: Any) -> int | tuple[int, ...]:
    if type(value) is int:
        return value
    value = plain(value)
    return tuple([integer(name, item) for item in value]) if isinstance(value, Iterable) else integer(name, value)


@functools.lru_cache(maxsize=1024)
def _window(shape: tuple[int, ...], counts: tuple[int, ...], mode: str, origin: Any, axes: Any, flip: bool) -> _Window:
    listed = range(len(shape)) if axes is None else axes if isinstance(axes, tuple) else [axes]
    chosen = [axis_index("axes", axis, tuple(shape)) for axis in listed]
    if len(set(chosen)) < len(chosen):
        raise InvalidArguments(f"axes {axes} names an axis twice")
    if len(counts) != len(chosen) or 0 in counts:
        raise InvalidArguments(f"weights has shape {tuple(counts)}, but needs taps on each of {len(chosen)} axes")
    origins = origin if isinstance(origin, tuple) else [origin] * len(chosen)
    if len(origins) != len(chosen):
        raise InvalidArguments(f"origin {origin} must be one number, or one for each of {len(chosen)} axes")

    # As in SciPy, the weights' axes follow the input's whatever the order of `axes`. At full rank the origins do too.
    sizes = dict(zip(sorted(chosen), counts, strict=True))
    shifts = dict(zip(chosen if len(chosen) < len(shape) else sorted(chosen), origins, strict=True))
    taps, padding = tuple([sizes.get(axis, 1) for axis in range(len(shape))]), []
    for axis, count in enumerate(taps):
        low = count // 2 + shifts.get(axis, 0)
        if not 0 <= low < count:
            limits = f"from {-(count // 2)} to {(count - 1) // 2}"
            raise InvalidArguments(f"origin is {shifts[axis]} on axis {axis}, but for {count} taps must be {limits}")
        padding.append((count - 1 - low, low) if flip else (low, count - 1 - low))
    return _Window(taps, tuple(padding), _MODES[choice("mode", mode, _MODES)])


@functools.lru_cache(maxsize=256)
def _types(input: Any, weights: Any, output: Any) -> tuple[numpy.dtype, numpy.dtype, bool]:
    """That of the result, the one that was asked for, and whether the kernels take them all."""
    given = array_like.numpy_dtype("input", input), array_like.numpy_dtype("weights", weights)
    asked = given[0] if output is None else array_like.numpy_dtype("output", output)
    dtype = numpy.promote_types(asked, numpy.complex64) if "c" in (given[0].kind, given[1].kind) else asked
    return dtype, asked, array_like.is_native(*given, dtype)


def _overlaps(first: Any, second: Any) -> bool:
    a, b = Memory.of(first), Memory.of(second)
    return a.device == b.device and host.shares_bytes(a.desc, a.address, b.desc, b.address)
