"""s64, s16 and u16 in every implementation, against Python's integers."""

import operator

import numpy
import pytest

import prims
from prims import Attr, MemoryDesc, PrimitiveDesc, ZeroPoint, post_ops, testing
from prims.memory import dtypes
from prims.memory.rounding import convert

VALUES = [0, 1, -3, 2**31, 2**53, 2**53 + 1, -(2**53) - 1, 3037000500, 2**62, -(2**62) - 1, 2**63 - 2, 2**63 - 1]
VALUES += [-(2**63), 1 - 2**63, 2**63 - 513, -3037000499]
A, B = numpy.meshgrid(VALUES, VALUES)
LARGE = MemoryDesc(A.shape, "s64")


@pytest.fixture
def expect(engine):
    """Every implementation gives `function` of the inputs' elements, saturated."""

    def check(function, op, attr=None, **inputs):
        exact = numpy.frompyfunc(function, len(inputs), 1)(*[numpy.asarray(x).astype(object) for x in inputs.values()])
        for pd in PrimitiveDesc(op, engine, attr).alternatives():
            if not pd.instance_name.endswith("scalar"):
                result = testing.run(pd, **inputs)[op.result]
                info = numpy.iinfo(result.dtype)
                assert result.tolist() == numpy.clip(exact, info.min, info.max).tolist(), pd.instance_name

    return check


@pytest.mark.sampled(6)
@pytest.mark.parametrize("alg", ["add", "sub", "mul", "max", "min", "lt", "ge", "eq"])
def test_binary(expect, alg):
    function = {"max": max, "min": min}.get(alg) or getattr(operator, alg)
    expect(function, prims.Binary(LARGE, LARGE, alg), src0=A, src1=B)


def test_a_condition_is_true_however_small(expect):
    op, condition = prims.Binary(LARGE, LARGE, "select", src2=MemoryDesc((16,), "f32")), [0, 0.25, numpy.nan, -0.0] * 4
    expect(lambda a, b, c: a if c else b, op, src0=A, src1=B, src2=condition)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("alg", "alpha", "beta", "function", "slope"),
    [
        ("abs", None, None, abs, lambda x: (x > 0) - (x < 0)),
        ("relu", 2, None, lambda x: x if x > 0 else 2 * x, lambda x: 1 if x > 0 else 2),
        ("linear", -1, 1, lambda x: 1 - x, lambda x: -1),
        ("clip", None, 2**53, lambda x: min(x, 2**53), lambda x: x <= 2**53),
        ("square", None, None, lambda x: x * x, lambda x: 2 * x),
        ("pow", -1, 3, lambda x: -(x**3), lambda x: -3 * x * x),
    ],
)
def test_eltwise(expect, alg, alpha, beta, function, slope):
    op = prims.Eltwise(LARGE, alg, alpha, beta)
    expect(function, op, src=A)
    expect(lambda dy, x: dy * slope(x), op.replace(prop="backward"), diff_dst=B, src=A)


def test_only_the_result_saturates(expect):
    expect(lambda a, b, c: 3 * a + b - 3 * c, prims.Sum([LARGE] * 3, [3, 1, -3]), src0=A, src1=B, src2=A)
    attr = Attr([post_ops.Binary("mul", LARGE, "c"), post_ops.Sum(-2, 1)], zero_points={"dst": ZeroPoint()})
    inputs = {"src0": A, "src1": B, "c": A[::-1, ::-1], "dst": B, "dst_zero_point": 5}
    expect(lambda a, b, c, old, z: (a - b) * c - 2 * (old - 1) + z, prims.Binary(LARGE, LARGE, "sub"), attr, **inputs)


def test_a_sum_of_16_bit_integers_may_pass_what_f32_holds(expect):
    op = prims.Sum([MemoryDesc((2,), "u16")] * 3, [1001, 1, -1001])
    expect(lambda a, b, c: b, op, src0=[65535, 65533], src1=[1, 3], src2=[65535, 65533])


def test_a_sum_of_more_sources_than_a_launch_takes(engine):
    inputs = {f"src{index}": VALUES for index in range(400)}
    op = prims.Sum([MemoryDesc((16,), "s64")] * 400, [1] * 200 + [-1] * 199 + [0])
    assert testing.run(PrimitiveDesc(op, engine), **inputs)["dst"].tolist() == VALUES


def test_a_float_post_op_follows_the_exact_operation(engine):
    op, attr = prims.Binary(LARGE, LARGE, "sub"), Attr([post_ops.Eltwise("linear", 0.5)])
    assert (testing.run(PrimitiveDesc(op, engine, attr), src0=2**62 + 1, src1=2**62)["dst"] == 0.5).all()


def test_prelu(expect, engine):
    expect(lambda x, w: x if x > 0 else x * w, prims.Prelu(LARGE, LARGE), src=A, weights=B)
    pd = PrimitiveDesc(prims.Prelu(MemoryDesc((300,), "s64"), MemoryDesc((), "s8"), prop="backward"), engine)
    gradients = testing.run(pd, diff_dst=2**53 + 1, src=-1, weights=3)
    assert (gradients["diff_src"][0], gradients["diff_weights"]) == (3 * (2**53 + 1), -300 * (2**53 + 1))


def test_copies(expect, engine):
    for dtype in ("s64", "s32", "s16", "u16"):
        expect(int, prims.Reorder(LARGE, "ba", dst_dtype=dtype), src=A)
    attr = Attr(zero_points={"src": ZeroPoint()})
    expect(operator.sub, prims.Reorder(LARGE, "aB3b"), attr, src=A, src_zero_point=-1)

    row, shuffled = MemoryDesc((16,), "s64"), VALUES[::2] + VALUES[1::2]
    assert testing.run(PrimitiveDesc(prims.Shuffle(row, 2, 0), engine), src=VALUES)["dst"].tolist() == shuffled
    padded = PrimitiveDesc(prims.ZeroPad(row.with_format("A3a")), engine)
    assert testing.run(padded, dst=VALUES)["dst"].tolist() == VALUES
    joined = PrimitiveDesc(prims.Concat([row, MemoryDesc((1,), "f32")], dst_dtype="s64"), engine)
    assert testing.run(joined, src0=VALUES, src1=1e30)["dst"].tolist() == [*VALUES, 2**63 - 1]


@pytest.mark.parametrize(("dtype", "digits"), [("f32", 24), ("bf16", 8)])
def test_an_s64_is_rounded_once(engine, dtype, digits):
    tie, step = 2**60 + 2 ** (60 - digits), 2 ** (61 - digits)
    pd = PrimitiveDesc(prims.Reorder(MemoryDesc((4,), "s64"), dst_dtype=dtype), engine)
    result = testing.run(pd, src=[tie, tie + 1, -tie - 1, tie + step - 1])["dst"].astype("f8")
    assert result.tolist() == [2**60, 2**60 + step, -(2**60) - step, 2**60 + step]


def test_floats_saturate(engine):
    values = [2.5, -40_000, 70_000, 2.0**63, -1e30, numpy.nan, numpy.inf, -0.5]
    for dtype, (low, high) in {
        "s16": (-(2**15), 2**15 - 1),
        "u16": (0, 2**16 - 1),
        "s64": (-(2**63), 2**63 - 1),
    }.items():
        pd = PrimitiveDesc(prims.Reorder(MemoryDesc((8,), "f32"), dst_dtype=dtype), engine)
        expected = [2, max(low, -40_000), min(high, 70_000), high, low, 0, high, 0]
        assert testing.run(pd, src=values)["dst"].tolist() == expected


def test_python_integers_of_any_size_convert():
    huge = numpy.array([10**400, -(2**64), 2**63 - 1], object)
    assert convert(huge, dtypes.s64).tolist() == [2**63 - 1, -(2**63), 2**63 - 1]
    assert convert(huge, dtypes.f32).tolist() == [numpy.inf, -(2.0**64), 2.0**63]


def test_the_checker_sees_an_s64_that_passed_through_f64():
    pd = PrimitiveDesc(prims.Reorder(LARGE), "cpu")
    report = testing.Checker(pd).check(pd, execute=lambda _, x: {"dst": x["src"].astype("f8").astype("i8")})
    assert not report and "values compared are wrong" in report.message


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", ["binary", "concat", "eltwise", "prelu", "reorder", "shuffle", "sum", "zero_pad"])
def test_random_problems(kernel_engine, kind, exhaustive):
    for op, attr, _ in testing.problems(kind, 60 if exhaustive else 3, dtypes=["s64", "s64", "s16", "u16"]):
        testing.assert_correct(op, kernel_engine, attr)
