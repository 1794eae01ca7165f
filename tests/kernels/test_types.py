"""`convert` and `pack2` of common/types.cuh, against a search for the nearest value that ml_dtypes can hold."""

import functools

import ml_dtypes
import numpy as np
import pytest

FLOATS = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8_e4m3": ml_dtypes.float8_e4m3fn,
    "f8_e5m2": ml_dtypes.float8_e5m2,
    "f8_e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "f8_e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "f4_e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}
INTEGERS = {
    "i64": np.int64,
    "s32": np.int32,
    "s8": np.int8,
    "u8": np.uint8,
    "s4": ml_dtypes.int4,
    "u4": ml_dtypes.uint4,
}
TYPES = {name: np.dtype(kind) for name, kind in {**FLOATS, **INTEGERS, "boolean": np.bool_}.items()}
NARROW = [name for name in FLOATS if TYPES[name].itemsize <= 2 and name != "e8m0"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for casting NaN and for overflow


@pytest.fixture
def convert(kernel_engine, run_kernel):
    """Converts an array of the named type to every type."""

    def run(source, values):
        parameters = ", ".join(f"{name}* to_{name}" for name in TYPES)
        stores = " ".join(f"to_{name}[i] = convert<{name}>(from[i]);" for name in TYPES)
        text = f"""#include "common/types.cuh"
            using namespace prims;
            extern "C" __global__ void k(int n, const {source}* from, {parameters}) {{
                const int i = blockIdx.x * 256 + threadIdx.x;
                if (i < n) {{ {stores} }}
            }}"""
        values = np.array(values, TYPES[source])
        results = {name: np.empty(len(values), dtype) for name, dtype in TYPES.items()}
        run_kernel(
            kernel_engine, text, grid=len(values) // 256 + 1, block=256, n=np.int32(len(values)), x=values, **results
        )
        return results

    return run


def bits(array):
    return array.view(f"u{array.itemsize}")


def every_value(name):
    count = 2 if name == "boolean" else 16 if name in ("s4", "u4", "f4_e2m1") else 256 ** TYPES[name].itemsize
    return np.arange(count).astype(f"u{TYPES[name].itemsize}").view(TYPES[name])


@functools.cache
def magnitudes(name):
    """The non-negative finite values of a narrow float. A value's position is its code."""
    values = every_value(name).astype(np.float64)
    values = values[: len(values) // 2]
    return values[np.isfinite(values)]


def hard_cases(name):
    """Every tie of every narrower type with its two neighbours, the limits of the integers, and random patterns."""
    dtype = TYPES[name]
    ties = [(table[1:] + table[:-1]) / 2 for table in map(magnitudes, NARROW)]
    powers = 2.0 ** np.arange(-160, 140)
    points = np.concatenate([*ties, np.arange(0, 300, 0.5), powers, 1.5 * powers, [65520, 2**31 - 0.5, 3e9]])
    if name in INTEGERS:
        limits = np.iinfo(dtype)
        points = points[(points >= 1) & (points < limits.max)].astype(dtype)
        points = np.concatenate([points - 1, points, points + 1])
        special = [limits.min, limits.max]
    else:
        points = points.astype(dtype)
        points = np.concatenate([np.nextafter(points, dtype.type(0)), points, np.nextafter(points, dtype.type(np.inf))])
        special = [np.inf, -np.inf, np.nan, np.finfo(dtype).max]
    patterns = np.frombuffer(np.random.default_rng(0).bytes(4096 * dtype.itemsize), dtype)
    return np.concatenate([points, -points, np.array(special, dtype), patterns])


def nearest_narrow(exact, name):
    table = magnitudes(name)
    if TYPES[name].itemsize == 2:  # infinity takes the place of the next power of two; fp8 saturates instead
        table = np.append(table, 2 * table[-1] - table[-2])
    size = np.minimum(np.abs(np.nan_to_num(exact)), table[-1])
    above = np.searchsorted(table, size).clip(1)
    middle = (table[above - 1] + table[above]) / 2
    code = np.where((size > middle) | ((size == middle) & (above % 2 == 0)), above, above - 1)
    magnitude = every_value(name)[code].astype(np.float64)
    nan = 0 if name == "f4_e2m1" else np.nan
    return np.where(np.isnan(exact), nan, np.copysign(magnitude, exact)).astype(np.float32).astype(TYPES[name])


def expected(values, name):
    # A long double holds every f64 and every i64.
    exact = (values if values.itemsize == 8 else values.astype(np.float64)).astype(np.longdouble)
    if name == "boolean":
        return exact != 0
    if name in INTEGERS:
        limits = ml_dtypes.iinfo(TYPES[name])
        return np.rint(np.nan_to_num(exact)).clip(limits.min, limits.max).astype(np.int64).astype(TYPES[name])
    if name == "e8m0":
        codes = np.searchsorted(1.5 * 2.0 ** np.arange(-127, 127), exact, side="right")
        return np.where(np.isnan(exact), 255, codes).astype(np.uint8).view(TYPES[name])
    return nearest_narrow(exact, name) if name in NARROW else exact.astype(TYPES[name])


@pytest.mark.parametrize("source", TYPES)
def test_every_conversion_is_correctly_rounded(convert, source):
    values = every_value(source) if TYPES[source].itemsize <= 2 else hard_cases(source)
    for name, got in convert(source, values).items():
        want = values if name == source else expected(values, name)
        wrong = bits(got) != bits(want)
        if name in FLOATS and name != source:  # any NaN will do
            wrong &= ~(np.isnan(got.astype(np.float32)) & np.isnan(want.astype(np.float32)))
        assert not wrong.any(), f"{source} {values[wrong][:4]} became {name} {got[wrong][:4]}, not {want[wrong][:4]}"


@pytest.mark.parametrize("name", NARROW)
def test_the_oracle_agrees_with_ml_dtypes_in_range(name):
    values = hard_cases("f32")
    values = values[np.abs(values) <= magnitudes(name)[-1]]
    np.testing.assert_array_equal(bits(expected(values, name)), bits(values.astype(TYPES[name])))


def test_integers_round_half_to_even_and_saturate_exactly(convert):
    assert convert("f32", [0.5, 1.5, 2.5, -2.5, 300, -300, np.nan])["s8"].tolist() == [0, 2, 2, -2, 127, -128, 0]
    assert convert("f32", [3e9, -3e9])["s32"].tolist() == [2147483647, -2147483648]
    assert convert("s32", [16777217])["s32"].tolist() == [16777217]


def test_fp8_saturates(convert):
    result = convert("f32", [1, 448, 464, 500, -1e4, np.inf])
    assert bits(result["f8_e4m3"]).tolist() == [0x38, 0x7E, 0x7E, 0x7E, 0xFE, 0x7E]
    assert bits(result["f8_e5m2"])[-1] == 0x7B


def test_fnuz_has_one_zero_and_one_nan(convert):
    assert bits(convert("f32", [1, 240, -0.0, -1e-9, np.nan])["f8_e4m3fnuz"]).tolist() == [0x40, 0x7F, 0, 0, 0x80]
    sign_bit = np.uint8([0x80])
    assert np.isnan(convert("f8_e4m3fnuz", sign_bit.view(TYPES["f8_e4m3fnuz"]))["f32"][0])
    assert bits(convert("f8_e4m3", sign_bit.view(TYPES["f8_e4m3"]))["f32"])[0] == 0x80000000


def test_pack2_puts_its_first_value_at_the_lower_address(kernel_engine, run_kernel):
    text = """#include "common/types.cuh"
        extern "C" __global__ void k(const float2* x, unsigned* halves, unsigned* brains) {
            const float2 pair = x[threadIdx.x];
            halves[threadIdx.x] = prims::pack2<prims::f16>(pair.x, pair.y);
            brains[threadIdx.x] = prims::pack2<prims::bf16>(pair.x, pair.y);
        }"""
    x = np.random.default_rng(0).normal(size=64).astype(np.float32)
    halves, brains = np.empty(64, TYPES["f16"]), np.empty(64, TYPES["bf16"])
    run_kernel(kernel_engine, text, x=x, halves=halves, brains=brains)
    np.testing.assert_array_equal(bits(halves), bits(x.astype(halves.dtype)))
    np.testing.assert_array_equal(bits(brains), bits(x.astype(brains.dtype)))
