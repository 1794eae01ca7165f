"""What SciPy's functions take beyond the arrays of `prims.ops`: lists, any rank, and the wide unsigned types."""

import functools
import sys
from types import ModuleType
from typing import Any

import numpy

from prims.errors import InvalidArguments
from prims.memory import Memory, as_dtype, foreign
from prims.memory.libraries import library_of
from prims.memory.tags import MAX_RANK
from prims.ops._call import StandIn, tracing
from prims.ops.filters import filter

_UNSIGNED = ("uint32", "uint64")


def arrays(first: Any, second: Any) -> tuple[Any, Any]:
    """Both as arrays of one library. A list or a NumPy array joins the other one on its device."""
    if type(first) is type(second) and library_of(first) and not isinstance(first, numpy.ndarray):
        return first, second
    first, second = _array(first), _array(second)
    if isinstance(first, StandIn) or isinstance(second, StandIn):
        return first, second
    if isinstance(first, numpy.ndarray):
        return _beside(first, second), second
    return first, _beside(second, first)


def library(array: Any) -> ModuleType:
    """The module of an array: numpy, cupy or torch."""
    if (own := library_of(array)) is None:
        raise InvalidArguments("this call needs the array library's own functions, which a traced tensor does not have")
    return sys.modules[own.name.lower().removeprefix("py" if own.name == "PyTorch" else "")]


@functools.lru_cache(maxsize=256)
def numpy_dtype(name: str, dtype: Any) -> numpy.dtype:
    """NumPy's equivalent of any library's type. Text is read as NumPy reads it, so "f4" has four bytes."""
    try:
        found = numpy.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    except TypeError:
        found = None
    try:
        return found if found is not None and found.name in _UNSIGNED else as_dtype(found or dtype).numpy
    except InvalidArguments as error:
        raise InvalidArguments(f"{name}: {error}") from None


def cast(array: Any, dtype: numpy.dtype) -> Any:
    module = library(array)
    return module.asarray(array, dtype=getattr(module, dtype.name) if module.__name__ == "torch" else dtype)


def is_native(*types: numpy.dtype) -> bool:
    """Whether the kernels take them all."""
    return not any(dtype.name in _UNSIGNED for dtype in types)


def filtered(src: Any, weights: Any, padding: tuple, dtype: numpy.dtype, **keywords: Any) -> Any:
    """`ops.filter` at any rank, and with u32 and u64, which pass through s64 or beside floats through f64."""
    given = [numpy_dtype("an input", each.dtype) for each in (src, weights)]
    wide = numpy.dtype("i8" if all(each.kind in "biu" for each in (*given, dtype)) else "f8")
    src, weights = (x if is_native(own) else cast(x, wide) for x, own in zip((src, weights), given, strict=True))

    # Neighbouring axes that have no taps are one axis, and so is one of size 1 with its neighbour.
    shape = [
        n + sum(pair) - taps + 1 if n else 0 for n, taps, pair in zip(src.shape, weights.shape, padding, strict=True)
    ]
    axes: list[tuple[int, int, tuple[int, int]]] = []
    for size, taps, pair in zip(src.shape, weights.shape, padding, strict=True):
        if len(shape) > MAX_RANK and taps == 1 and axes and (size == 1 or axes[-1][1] == 1):
            axes[-1] = (axes[-1][0] * size, *axes[-1][1:])
        else:
            axes.append((size, taps, pair))
    sizes, counts, pairs = zip(*axes or [(1, 1, (0, 0))], strict=True)
    own = dtype if is_native(dtype) else wide if dtype.itemsize == 8 else numpy.dtype("i8")
    result = filter(src.reshape(sizes), weights.reshape(counts), padding=pairs, dtype=own, **keywords).reshape(shape)
    if own != dtype and own.kind == "f":  # the upper half of u64 lies beyond s64
        result = cast(result - (result >= 2.0**63) * 2.0**64, numpy.dtype("i8"))
    return result if own == dtype else cast(result, dtype)


def _array(value: Any) -> Any:
    if isinstance(value, StandIn) or (library_of(value) and not isinstance(value, numpy.ndarray)):
        return value
    if isinstance(value, Memory) or (not library_of(value) and foreign.device_of(value) is not None):
        return Memory.of(value).to_array()
    try:
        array = numpy.asarray(value)
    except ValueError as error:
        raise InvalidArguments(f"an input is no array: {error}") from None
    is_readable = array.dtype.isnative and not any(stride % (array.itemsize or 1) for stride in array.strides)
    if not is_readable:
        return array.astype(array.dtype.newbyteorder("="))
    is_literal = tracing.tracer is not None and isinstance(value, list | tuple)
    return tracing.tracer.number(array) if is_literal else array


def _beside(array: Any, model: Any) -> Any:
    module = library(model)
    if module is library(array) or not isinstance(array, numpy.ndarray):
        return array
    if module.__name__ == "torch":
        return module.asarray(array.copy(), device=model.device)
    with model.device:
        return module.asarray(array)
