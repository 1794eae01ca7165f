"""NaN, infinities, subnormals, and the limits of each type."""

import ml_dtypes
import numpy
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal

import prims
from prims import Attr, Binary, Eltwise, Memory, Reduction, Reorder, Softmax, Sum, ops, post_ops
from prims.memory import dtypes


def f32(*values):
    return numpy.array(values, numpy.float32)


def like(array):
    return Memory.of(array).desc


def test_a_sum_post_op_of_scale_0_does_not_read_dst(expect):
    expect([4, 6], Binary, [f32(1, 2), f32(3, 4)], "add", attr=Attr([post_ops.Sum(0)]))


def test_nan_passes_through(expect):
    x = f32(nan, -1, 2)
    expect([nan, 0, 2], Eltwise, x, "relu")
    expect([nan, 0, 2], Reorder, x, attr=Attr([post_ops.Eltwise("relu")]))
    expect([nan, 0, 1], Eltwise, x, "clip", 0, 1)
    expect([nan, nan, 2], Binary, [x, f32(0, nan, 1)], "max")
    expect([nan, nan, 1], Binary, [x, f32(0, nan, 1)], "min")
    expect([nan, nan, 4], Reduction, f32([nan, 1], [1, nan], [3, 4]), "max", 1)
    expect([nan, nan, 3], Reduction, f32([nan, 1], [1, nan], [3, 4]), "min", 1)
    long_rows = numpy.ones((3, 3000), "f4")
    long_rows[0, 0] = long_rows[1, 2222] = nan
    expect([nan, nan, 1], Reduction, long_rows, "max", 1)


def test_infinities(expect):
    expect([0, inf], Eltwise, f32(-inf, inf), "relu")
    expect([-inf, -1], Reduction, f32([-inf, -inf], [-3, -1]), "max", 1)
    expect([[nan, nan], [0, 1]], Softmax, f32([-inf, -inf], [-inf, 5]))
    expect([[nan, nan], [-inf, 0]], Softmax, f32([-inf, -inf], [-inf, 5]), log=True)
    expect([0] * 299 + [1], Softmax, f32(*[-inf] * 299, 0))


@pytest.mark.parametrize(("log", "expected"), [(False, [[0, 0], [0, 1]]), (True, [[-inf, -inf], [-inf, 0]])])
def test_inf_as_zero_changes_only_the_rows_of_minus_infinity(expect, log, expected):
    rows = f32([-inf, -inf], [-inf, 5], [-inf, nan], [inf, 1])
    expect([*expected, [nan, nan], [nan, nan]], Softmax, rows, log=log, inf_as_zero=True)


def test_the_scale_of_a_softmaxs_src_multiplies_its_result(engine):
    x, attr = numpy.full(4, -3e38, "f4"), Attr(scales={"src": prims.Scale()})
    assert_array_equal(ops.softmax(x, attr=attr, src_scale=8, engine=engine), [2] * 4)


def test_activations_do_not_overflow(expect):
    x = f32(-100, -12, 12, 100)
    expect([0, 0, 12, 100], Eltwise, x, "gelu_tanh", atol=1e-30)
    expect([0, 6.14419e-6, 12.000006, 100], Eltwise, x, "soft_relu", rtol=1e-6, atol=1e-30)
    for alg in ("gelu_erf", "gelu_tanh", "mish", "soft_relu", "swish"):
        expect(f32(0, 3e38), Eltwise, f32(-3e38, 3e38), alg)


@pytest.mark.parametrize("alg", ["gelu_erf", "gelu_tanh", "mish", "soft_relu", "swish"])
def test_gradients_do_not_overflow(engine, alg):
    x = f32(-3e38, -1e20, 1e20, 3e38)
    assert_array_equal(ops.eltwise_backward(f32(2, 2, 2, 2), x, alg, engine=engine), [0, 0, 2, 2])


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("alg", "constants", "x", "slopes"),
    [
        ("relu", (0.25,), [0], [0.25]),
        ("abs", (), [0], [0]),
        ("clip", (0.1, 0.3), [0.1, 0.3], [0, 1]),
        ("clip_v2", (0.1, 0.3), [0.1, 0.3], [0, 0]),
        ("hardsigmoid", (), [-3, 3], [0, 0]),
        ("hardswish", (), [-3, 3], [0, 1]),
    ],
)
def test_gradients_at_corners(engine, alg, constants, x, slopes):
    for dtype in ("f4", "f8"):
        src = numpy.array(x, dtype)
        assert_array_equal(ops.eltwise_backward(numpy.ones_like(src), src, alg, *constants, engine=engine), slopes)


def test_subnormals_are_kept(expect):
    expect([2**-140], Reorder, f32(2**-140))
    expect([2**-127], Eltwise, f32(2**-126), "linear", 0.5)
    expect([2**-127], Binary, [f32(2**-126), f32(0.5)], "mul")
    expect([2**-127], Sum, [f32(2**-126)], [0.5])
    expect(2**-139, Reduction, f32(2**-140, 2**-140), "sum")


def test_conversion_to_integers_at_the_limits(expect):
    expect([0, 2, 2, -2, 127, -128, 0], Reorder, f32(0.5, 1.5, 2.5, -2.5, 300, -300, nan), dst_dtype="s8")
    expect([2**31 - 1, -(2**31)], Reorder, f32(3e9, -3e9), dst_dtype="s32")
    expect([-8, 7, 3], Reorder, numpy.int8([-9, 8, 3]), dst_dtype="s4")


def test_s32_and_f64_stay_exact(expect):
    big = numpy.int32([16777217])
    expect(big, Reorder, big)
    expect(big, Eltwise, big, "relu")
    expect(big, Sum, [big - 1, big // big])
    expect([1], Binary, [big, big - 1], "gt")
    expect([0], Binary, [numpy.float64([1 + 2**-52]), numpy.float64([1])], "eq")
    expect(big[0], Reduction, numpy.int32([16777216, 16777217]), "max")
    expect(255 * 70001, Reduction, numpy.full(70001, 255, "u1"), "sum", dst_dtype="s32")


def test_a_long_sum_does_not_drift(expect):
    length = 2**22 + 5
    expect(0.1 * length, Reduction, numpy.broadcast_to(numpy.float32(0.1), length), "sum", rtol=5e-6)


def test_integer_division_rounds(expect):
    expect(
        [2, 4, -1, 127, 0], Binary, [numpy.int8([5, 7, -2, 1, 0]), numpy.int8([2, 2, 3, 0, 0])], "div", dst_dtype="s8"
    )


@pytest.mark.parametrize(
    ("dtype", "values", "codes"),
    [
        ("f8_e4m3", [1, 448, 464, 500, -1e4], [0x38, 0x7E, 0x7E, 0x7E, 0xFE]),
        ("f8_e4m3fnuz", [1, 240, -0.0], [0x40, 0x7F, 0x00]),
    ],
)
def test_conversion_to_fp8(engine, dtype, values, codes, everywhere):
    for output in everywhere(engine, Reorder(like(f32(*values)), dst_dtype=dtype), src=f32(*values)):
        assert output.host_bytes().tolist() == codes


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_every_fp8_code(expect, name):
    codes = numpy.arange(256, dtype="u1").view(getattr(ml_dtypes, name))
    with numpy.errstate(invalid="ignore"):
        expect(codes.astype("f4"), Reorder, codes, dst_dtype="f32")


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", ["f64", "f32", "f16", "bf16", "f8_e5m2", "bool"])
def test_copies_of_one_type_keep_every_bit(engine, name):
    dtype = dtypes.as_dtype(name)
    words = numpy.random.default_rng(0).integers(256, size=(64, 64 * dtype.itemsize), dtype="u1")
    words = words.view(f"u{dtype.itemsize}")
    words[0] = ~(1 << numpy.arange(64, dtype=words.dtype) % dtype.bits)  # NaNs with payloads, one of them signalling
    x = words.view(dtype.numpy)
    assert_array_equal(ops.reorder(x, "ba", engine=engine).view(words.dtype), words)
    assert_array_equal(ops.concat([x[:5], x[5:]], engine=engine).view(words.dtype), words)


@pytest.mark.parametrize("two", [2, 2.0, numpy.float32(2), numpy.float64(2)], ids=repr)
def test_constants_of_any_width(engine, two):
    x, attr = f32(1, 2, 3), Attr(scales={"src": prims.Scale()})
    assert_array_equal(ops.eltwise(x, "linear", two, engine=engine), [2, 4, 6])
    assert_array_equal(ops.eltwise(x, "linear", 1, two, engine=engine), [3, 4, 5])
    assert_array_equal(ops.sum([x], [two], engine=engine), [2, 4, 6])
    assert_array_equal(ops.reorder(x, attr=attr, src_scale=two, engine=engine), [2, 4, 6])
    assert ops.reduction(x, "norm_lp_sum", p=two, eps=two, engine=engine) == 4
