"""Converting host values between element types, by the rules that the kernels follow.

To an integer: half to even, saturating, and NaN gives 0. To a float: half to even, once; 8 bits and fewer
saturate, and the wider types overflow to infinity. f4_e2m1 has no NaN, which gives 0. To bool: whether the value is
not 0. `convert` is exact for any integers, also for Python's in an array of objects.
"""

import functools
import importlib
from typing import NamedTuple

import numpy
from numpy.typing import ArrayLike, NDArray

from prims.errors import InvalidArguments
from prims.memory import dtypes
from prims.memory.dtypes import DType


class Limits(NamedTuple):
    """The finite values of a type."""

    lowest: float
    highest: float
    digits: int  # of the significand, in bits
    least: float  # the smallest positive value

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding to a float type."""
        return 2.0**-self.digits


@functools.cache
def limits(dtype: DType) -> Limits:
    if dtype.is_float:
        # Importing ml_dtypes takes longer than the rest of a first call.
        info = (numpy if dtype.numpy.isbuiltin == 1 else importlib.import_module("ml_dtypes")).finfo(dtype.numpy)
        return Limits(float(info.min), float(info.max), info.nmant + 1, float(info.smallest_subnormal))
    is_signed = dtype.name.startswith("s")
    digits = dtype.bits - is_signed if dtype.is_integer else 1
    return Limits(-(2.0**digits) if is_signed else 0.0, 2.0**digits - 1, digits, 1.0)


def nearest(values: ArrayLike, dtype: DType) -> NDArray[numpy.float64]:
    """What `values` become in `dtype`, as float64; or for a complex type as complex128."""
    if dtype.is_complex:
        return as_float(convert(values, dtype))
    lowest, highest, digits, least = limits(dtype)
    with numpy.errstate(all="ignore"):
        x = numpy.asarray(values, numpy.float64)
        if dtype == dtypes.boolean:
            x = x != 0
        elif dtype.is_integer:
            x = numpy.where(numpy.isnan(x), 0, numpy.clip(numpy.rint(x), lowest, highest))
        elif dtype.bits >= 32:
            x = x.astype(dtype.numpy)
        else:  # ml_dtypes would round twice, by way of f32, and does not saturate
            spacing = numpy.maximum(numpy.ldexp(1.0, numpy.frexp(x)[1] - digits), least)
            x = numpy.rint(x / spacing) * spacing
            x = x.clip(lowest, highest) if dtype.bits <= 8 else numpy.where(abs(x) > highest, x * numpy.inf, x)
            x = numpy.where(numpy.isnan(x), 0, x) if dtype == dtypes.f4_e2m1 else x
        return numpy.asarray(x, numpy.float64)


def convert(values: ArrayLike, dtype: DType) -> NDArray:
    """`values` as an array of `dtype.numpy`. Values that have the type already keep every bit."""
    values = numpy.asarray(values)
    if values.dtype == dtype.numpy and dtype not in (dtypes.s4, dtypes.u4):
        return values
    if dtype.is_complex:
        with numpy.errstate(over="ignore"):
            return (values if values.dtype.kind == "c" else convert(values, dtype.component)).astype(dtype.numpy)
    if values.dtype.kind == "c":
        if values.imag.any():
            raise InvalidArguments(f"the values are complex, and {dtype} would drop their imaginary parts")
        return convert(values.real, dtype)
    with numpy.errstate(invalid="ignore"):
        is_wide = values.dtype.kind in "iuO" and values.itemsize == 8
        if dtype == dtypes.s64:  # float64 does not hold its highest value
            x = nearest(as_float(values), dtype)
            result = numpy.where(x < 2**63, x.astype(numpy.int64), 2**63 - 1)
            if is_wide and (is_large := abs(x) >= 2**53).any():
                result[is_large] = numpy.clip(values[is_large].astype(object), -(2**63), 2**63 - 1)
            return result
        x = as_float(values)
        if is_wide and dtype != dtypes.f64 and (is_large := (abs(x) >= 2**53) & (abs(x) < 2**64)).any():
            low_bits = values[is_large] & 2047  # they become one sticky bit, so that `nearest` alone rounds
            x[is_large] = values[is_large] - low_bits | (low_bits + 2047) & 2048
        return nearest(x, dtype).astype(dtype.numpy)


def as_float(values: ArrayLike) -> NDArray[numpy.float64]:
    """`values` in float64, or complex128. Python integers beyond its range become infinite."""
    values = numpy.asarray(values)
    if values.dtype == object:
        values = numpy.where(values >= 2**1023, numpy.inf, numpy.where(values <= -(2**1023), -numpy.inf, values))
    return numpy.asarray(values, numpy.complex128 if values.dtype.kind == "c" else numpy.float64)
