import numpy
import pytest
from numpy.testing import assert_array_equal

from prims.memory import as_dtype, dtypes
from prims.memory.rounding import convert, nearest

NARROW_FLOATS = [dtype for dtype in dtypes.ALL if dtype.is_float and dtype.bits <= 16 and dtype != dtypes.e8m0]


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_every_value_stays_and_every_midpoint_rounds_once_to_even(dtype):
    with numpy.errstate(invalid="ignore"):
        values = numpy.arange(2 ** (dtype.bits - 1), dtype=f"u{dtype.itemsize}").view(dtype.numpy).astype("f8")
    values = values[numpy.isfinite(values)]
    middles, even = (values[:-1] + values[1:]) / 2, values[(numpy.arange(len(values) - 1) + 1) // 2 * 2]
    assert_array_equal(nearest(-values, dtype), -values)
    assert_array_equal(nearest(middles, dtype), even)
    assert_array_equal(nearest(numpy.nextafter(middles, numpy.inf), dtype), values[1:])
    assert_array_equal(nearest(numpy.nextafter(middles, 0), dtype), values[:-1])


@pytest.mark.parametrize(
    "dtype, given, expected",
    [
        ("s8", [0.5, 1.5, 2.5, -2.5, 300, -300, numpy.nan], [0, 2, 2, -2, 127, -128, 0]),
        ("s32", [3e9, -3e9, 16777217], [2**31 - 1, -(2**31), 16777217]),
        ("s4", numpy.int8([9, -9]), [7, -8]),
        ("u4", [-1, 16], [0, 15]),
        ("bool", [0, 0.1, numpy.nan], [0, 1, 1]),
        ("f8_e4m3", [464, 500, -numpy.inf, numpy.nan], [448, 448, -448, numpy.nan]),
        ("f4_e2m1", [0.25, 0.75, 5, -7, numpy.inf, numpy.nan], [0, 1, 4, -6, 6, 0]),
        ("e8m0", [1.49, 1.5, 3, 0, -1, numpy.inf, numpy.nan], [1, 2, 4, 2.0**-127, 2.0**-127, 2.0**127, numpy.nan]),
        ("f16", [65519, 65520], [65504, numpy.inf]),
    ],
)
def test_limits(dtype, given, expected):
    assert_array_equal(convert(given, as_dtype(dtype)).astype("f8"), expected)
