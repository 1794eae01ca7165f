"""The convolutions of `scipy.signal`, with its signatures and results, on NumPy, CuPy and PyTorch arrays.

They also take `engine`, `impl` and `stream`, as the functions of `prims.ops` do. "auto" is then always direct.
"""

import functools
import math
import sys
from typing import Any, NamedTuple

import numpy

from prims.errors import InvalidArguments
from prims.kinds.algorithms import choice
from prims.memory import as_dtype, dtypes
from prims.memory.libraries import is_traced, untraced
from prims.memory.tags import MAX_RANK
from prims.ops import _array_like as array_like
from prims.ops._call import tracing
from prims.ops.filters import bound
from prims.ops.pointwise import eltwise
from prims.ops.products import matmul

__all__ = ["convolve", "correlate"]


class _Costs(NamedTuple):
    """Of a convolution by FFT, in the real multiply-adds that the direct form does in that time."""

    per_element: int
    per_call: int
    most_taps: int  # with more, the direct form's tile leaves shared memory, or a few threads do all the work


_ON_GPU = _Costs(1100, 2_500_000_000, 4096)  # on an H100, by examples/filter_time.py
_ON_HOST = _Costs(32, 50_000, 256)
_FEW_ROWS, _LARGE = 64, 2**21  # of the weights and the transform, where a matmul beats the weights' last FFT


def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto", **options: Any) -> Any:
    """The convolution of two arrays of one rank: "full", "same" (the centre, in `in1`'s shape) or "valid".

    `method` is "direct", "fft" (the array library's) or "auto", which is the faster one, and exact for integers.
    """
    return _convolve(in1, in2, mode, method, False, options)


def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto", **options: Any) -> Any:
    """The cross-correlation: `convolve` with `in2` reversed and conjugated."""
    return _convolve(in1, in2, mode, method, True, options)


class _Call(NamedTuple):
    swaps: bool  # in2 is the larger one, so in1 slides over it
    padding: tuple[tuple[int, int], ...]
    dtype: numpy.dtype
    is_plain: bool  # `ops.filter` takes it as it is
    method: str
    is_long_on_host: bool
    is_long_on_gpu: bool


def _convolve(in1: Any, in2: Any, mode: Any, method: Any, correlates: bool, options: dict) -> Any:
    if "torch._dynamo" in sys.modules and is_traced():
        return untraced(_convolve)(in1, in2, mode, method, correlates, options)
    in1, in2 = array_like.arrays(in1, in2)
    if not isinstance(mode, str) or not isinstance(method, str):
        raise InvalidArguments(f"mode and method must be names, not {mode!r} and {method!r}")
    call = _describe(in1.shape, in2.shape, in1.dtype, in2.dtype, mode, method)
    uses_fft = call.method == "fft"
    if call.method == "auto" and not options and tracing.tracer is None:
        uses_fft = call.is_long_on_host if _is_on_host(in1) else call.is_long_on_gpu
    if uses_fft and options:
        raise InvalidArguments(f"{min(options)} is for the direct method: the FFT is the array library's")

    if correlates and (uses_fft or call.swaps):
        in2, correlates = _reversed_conjugate(in2), False
    src, weights = (in2, in1) if call.swaps else (in1, in2)
    if uses_fft:
        return _by_fft(src, weights, call)
    if call.is_plain:
        run = bound(call.dtype, call.padding, "constant", 0, not correlates, correlates, False)
        return run(src, weights, None, options)
    return array_like.filtered(
        src, weights, call.padding, call.dtype, flip=not correlates, conjugate=correlates, **options
    )


@functools.lru_cache(maxsize=1024)
def _describe(shape1: tuple, shape2: tuple, dtype1: Any, dtype2: Any, mode: str, method: str) -> _Call:
    mode, method = choice("mode", mode, ("full", "same", "valid")), choice("method", method, ("auto", "direct", "fft"))
    shapes = f"in1 has shape {tuple(shape1)} and in2 has {tuple(shape2)}"
    if len(shape1) != len(shape2):
        raise InvalidArguments(f"{shapes}, but they must have one rank")
    if 0 in (*shape1, *shape2):
        raise InvalidArguments(f"{shapes}, but neither may be empty")
    swaps = mode != "same" and math.prod(shape2) > math.prod(shape1)
    sizes, taps = (shape2, shape1) if swaps else (shape1, shape2)
    if mode == "valid" and any(size < count for size, count in zip(sizes, taps, strict=True)):
        raise InvalidArguments(f"{shapes}, but for mode 'valid' one must be at least as large on every axis")
    padding = tuple([{"full": (n - 1, n - 1), "same": (n // 2, (n - 1) // 2), "valid": (0, 0)}[mode] for n in taps])

    given = array_like.numpy_dtype("in1", dtype1), array_like.numpy_dtype("in2", dtype2)
    try:
        dtype = numpy.result_type(*given)
    except TypeError:  # NumPy promotes few pairs with bf16 or fp8
        dtype = dtypes.promote(*map(as_dtype, given)).numpy
    outputs = math.prod([size + sum(pair) - count + 1 for size, count, pair in zip(sizes, taps, padding, strict=True)])
    transformed = math.prod([size + count - 1 for size, count in zip(sizes, taps, strict=True)])
    products = outputs * math.prod(taps) * math.prod([1 + (each.kind == "c") for each in given])

    def is_long(costs: _Costs) -> bool:
        by_fft = transformed * costs.per_element * (2 if dtype.kind == "c" else 1) + costs.per_call
        return (
            dtype.kind not in "biu" and math.prod(taps) > 1 and (products > by_fft or math.prod(taps) > costs.most_taps)
        )

    is_plain = array_like.is_native(*given, dtype) and 0 < len(taps) <= MAX_RANK
    method = method if math.prod(taps) > 1 else "direct"
    return _Call(swaps, padding, dtype, is_plain, method, is_long(_ON_HOST), is_long(_ON_GPU))


def _is_on_host(array: Any) -> bool:
    return isinstance(array, numpy.ndarray) or getattr(array, "is_cpu", False)


def _reversed_conjugate(array: Any) -> Any:
    array = array_like.library(array).flip(array, tuple(range(array.ndim)))
    return eltwise(array, "conj") if array_like.numpy_dtype("in2", array.dtype).kind == "c" else array


def _by_fft(src: Any, weights: Any, call: _Call) -> Any:
    """A circular convolution that is just long enough for the wrapped part to miss the outputs that are kept."""
    module, dtype = array_like.library(src), call.dtype
    real = numpy.dtype("f8") if dtype.kind in "biu" else numpy.dtype("f4") if dtype.itemsize < 4 else dtype
    axes = tuple([axis for axis, count in enumerate(weights.shape) if count > 1])
    lengths = [_smooth(max(src.shape[axis] + max(call.padding[axis]), weights.shape[axis])) for axis in axes]
    fft = module.fft
    forward, inverse = (fft.fftn, fft.ifftn) if dtype.kind == "c" else (fft.rfftn, fft.irfftn)

    spectrum = forward(array_like.cast(src, real), lengths, axes)
    weights, taps = array_like.cast(weights, real) * (1 / math.prod(lengths)), weights.shape  # the inverse's factor
    if len(axes) == len(taps) > 1 and taps[0] <= _FEW_ROWS and math.prod(lengths) >= _LARGE:
        spectrum *= _first_axis_transformed(forward(weights, lengths[1:], axes[1:]), lengths[0])
    else:
        spectrum *= forward(weights, lengths, axes)
    kept = [slice(m - 1 - low, n + high) for n, m, (low, high) in zip(src.shape, taps, call.padding, strict=True)]
    result = inverse(spectrum, lengths, axes, norm="forward")[tuple(kept)]
    if dtype.kind in "biu":
        result = array_like.cast(module.round(result), numpy.dtype("i8"))
    return array_like.cast(result, dtype)


def _first_axis_transformed(rows: Any, length: int) -> Any:
    """The FFT of a few rows padded to `length`, as a thin matmul. It writes the result once, and reads no zeros."""
    module, flat = array_like.library(rows), rows.reshape(len(rows), -1)
    basis = module.fft.fft(module.diag(module.ones_like(flat[:, 0])), length)
    return matmul(basis.T, flat).reshape(length, *rows.shape[1:])


@functools.lru_cache(maxsize=256)
def _smooth(least: int) -> int:
    """The first even length from `least` on that has no prime factor above 7."""
    odd = [1]
    for prime in (3, 5, 7):
        odd = [n * prime**power for n in odd for power in range(least.bit_length()) if n * prime**power < 2 * least]
    return min([n << max(1, (-(-least // n) - 1).bit_length()) for n in odd])
