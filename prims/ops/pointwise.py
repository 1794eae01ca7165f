"""The operations in which an element of the result depends on one element of each input."""

from collections.abc import Sequence
from typing import Any

import numpy

from prims.dispatch.execution.arguments import as_argument
from prims.errors import InvalidArguments
from prims.kinds.algorithms import USE_DST
from prims.kinds.elementwise.binary import Binary
from prims.kinds.elementwise.eltwise import Eltwise
from prims.kinds.elementwise.sum import Sum
from prims.kinds.elementwise.variadic import by_name
from prims.kinds.frozen import plain, real
from prims.memory import DType, DTypeLike, Memory, as_dtype, dtypes
from prims.memory.libraries import stream_handle
from prims.memory.rounding import convert
from prims.ops._call import Descs, StandIn, call, desc_of, forward, gradients, sources, tracing

_NUMBERS = (int, float, complex, numpy.number, numpy.bool_)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_eltwise = forward(Eltwise, "alg", "alpha", "beta")
_binary = forward(Binary, "alg")


def eltwise(
    src: Any,
    alg: str,
    alpha: float | None = None,
    beta: float | None = None,
    *,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """alg(src), for an algorithm such as "relu" or "gelu_erf". `out` may be `src`."""
    return call(_eltwise, (dtype, alg, alpha, beta), {"src": src, "dst": out}, **options)


def eltwise_backward(
    diff_dst: Any,
    src: Any,
    alg: str,
    alpha: float | None = None,
    beta: float | None = None,
    *,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """The gradient of `eltwise`. For a "..._use_dst_for_bwd" algorithm, pass the forward result in place of src."""
    saved = "dst" if USE_DST in str(alg).lower() else "src"
    arrays = {"diff_dst": diff_dst, saved: src, "diff_src": out}
    return call(_eltwise_backward, (dtype, saved, alg, alpha, beta), arrays, **options)


def binary(
    src0: Any, src1: Any, alg: str, *, src2: Any = None, out: Any = None, dtype: DTypeLike = None, **options: Any
) -> Any:
    """src0 `alg` src1, broadcast by NumPy's rules. "select" takes src0 where src2 is not zero, and src1 elsewhere.

    Either may be a number. As in PyTorch, it changes the result's type only if it is a float and the array is not.
    """
    if isinstance(src0, _NUMBERS) != isinstance(src1, _NUMBERS):
        arrays, inferred = _with_number(src0, src1, alg, options.get("stream") if "engine" not in options else None)
        dtype = inferred if dtype is None and out is None else dtype
        return call(_binary, (dtype, alg), arrays | {"src2": src2, "dst": out}, **options)
    return call(_binary, (dtype, alg), {"src0": src0, "src1": src1, "src2": src2, "dst": out}, **options)


def where(condition: Any, x: Any, y: Any, *, out: Any = None, dtype: DTypeLike = None, **options: Any) -> Any:
    """x where `condition` is not zero, and y elsewhere, broadcast by NumPy's rules. Either or both may be numbers."""
    if not (isinstance(x, _NUMBERS) and isinstance(y, _NUMBERS)):
        return binary(x, y, "select", src2=condition, out=out, dtype=dtype, **options)
    values = numpy.array([plain(x), plain(y)])
    if values.dtype.kind not in "bifc":
        raise InvalidArguments(f"x and y are {x} and {y}, of which one is beyond the range of s64")
    if dtype is None and out is None and values.dtype.kind == "f":
        dtype = dtypes.f32
    if dtype is None and out is None and values.dtype.kind == "c":
        dtype = dtypes.c64
    if values.dtype.kind == "f" and (desc_of("out", out).dtype if dtype is None else as_dtype(dtype)).bits < 64:
        with numpy.errstate(over="ignore"):
            values = values.astype(numpy.float32)
    stream = options.get("stream") if "engine" not in options else None
    numbers = {f"src{index}": _beside(condition, numpy.array(values[index]), stream) for index in range(2)}
    return call(_binary, (dtype, "select"), {"src2": condition, **numbers, "dst": out}, **options)


def sum(
    srcs: Sequence[Any],
    scales: Sequence[float] | None = None,
    *,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """scales[0] * srcs[0] + scales[1] * srcs[1] + ..., rounded once. `out` may be `srcs[0]`."""
    arrays = by_name(srcs) | {"dst": out}
    return call(_sum, (dtype, len(srcs), scales), arrays, **options)


def _with_number(src0: Any, src1: Any, alg: str, stream: Any) -> tuple[dict[str, Any], DType]:
    """The operands, the array first and the number as one element beside it, and the type of the result."""
    operands = [("src0", src0), ("src1", src1)]
    (name, array), (other, number) = reversed(operands) if isinstance(src0, _NUMBERS) else operands
    number, alg = plain(number), str(alg).strip().lower()
    result = stored = desc_of(name, array).dtype
    if isinstance(number, complex):
        result = dtypes.promote(stored, dtypes.c64)
        return {name: array, other: _beside(array, convert(number, result), stream)}, result
    if not result.is_float and (isinstance(number, float) or alg == "div"):
        result = dtypes.f32
    elif result == dtypes.boolean and not isinstance(number, bool):
        result = dtypes.s64
    if not result.is_float:
        if not -(2**63) <= number < 2**63:
            raise InvalidArguments(f"{other} is {number}, which is beyond the range of s64")
        stored = dtypes.s64 if abs(number) >= 2**31 else dtypes.s32 if not 0 <= number < 128 else dtypes.s8
    elif result.component != dtypes.f64 and not (alg in _COMPARISONS and stored.is_float):  # f16(0.1) equals 0.1
        stored = dtypes.f32
    with numpy.errstate(over="ignore"):
        value = numpy.array(real(other, number) if stored.is_float else number).astype(stored.numpy)
    return {name: array, other: _beside(array, value, stream)}, result


def _beside(array: Any, value: numpy.ndarray, stream: Any) -> Any:
    """A number as one element on the array's device, or as a literal of the graph that is being traced."""
    if tracing.tracer is not None:
        return tracing.tracer.number(value)
    memory = as_argument("the array", array.array(None) if isinstance(array, StandIn) else array)
    handle = memory.library.current_stream(memory.device) if stream is None else stream_handle(stream)
    return Memory.constant(value, memory.library, memory.device, handle)


def _eltwise_backward(descs: Descs, dtype: DTypeLike, saved: str, *algorithm: Any) -> Eltwise:
    return Eltwise(descs[saved], *algorithm, dst=descs.get("dst"), **gradients(descs, dtype))


def _sum(descs: Descs, dtype: DTypeLike, count: int, scales: Sequence[float] | None) -> Sum:
    return Sum(sources(descs, count), scales, dst=descs.get("dst"), dst_dtype=dtype)
