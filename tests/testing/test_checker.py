"""The checker fails for each planted fault, and passes for arithmetic that is merely inexact."""

import contextlib
import ctypes
import re

import numpy
import pytest

import prims
from prims import MemoryDesc as Desc
from prims import post_ops, testing
from prims.dispatch.registry import registered
from prims.kinds.catalog import BUILT_IN
from prims.memory.rounding import convert, limits, nearest
from prims.testing.expected import Expectations
from prims.testing.rule import rule_for
from prims.testing.sampling import everything, gather


@contextlib.contextmanager
def planted(op, steps, engine="cpu", attr=None, name="planted:fault", scratchpad_bytes=0):
    """A PrimitiveDesc on a plugin that runs `steps`."""
    fields = {"name": name, "kind": op.kind, "engines": ("cpu", "emulator", "gpu"), "attrs": ("post_ops", "scales")}
    fields["init"] = lambda *_: prims.Plan(steps, scratchpad_bytes=scratchpad_bytes)
    with registered(type("Planted", (prims.Impl,), fields)):
        yield prims.PrimitiveDesc(op, engine, attr, impl=name)


def check_python(op, compute, tamper=None, attr=None, **options):
    """Checks a CPU plugin that stores `compute(src, weights)`, then lets `tamper` at the memory."""

    def call(args, stream):
        factors = [args[name].to_numpy().astype(numpy.float64) for name in op.factors]
        args[op.result].assign(convert(compute(*factors), args[op.result].desc.dtype))
        if tamper:
            tamper(args)

    with planted(op, [prims.Call(call)], attr=attr, **options) as pd:
        return testing.check(pd)


def matmul(m, n, k, dtype="f32", **options):
    return prims.Matmul(Desc((m, k), dtype), Desc((k, n), dtype), **options)


def poke(memory, offset):
    ctypes.memset(memory.address + offset, 1, 1)


def fails(report, pattern):
    assert not report.passed and not report and re.search(pattern, report.message), report.message


@pytest.mark.parametrize("dtype", ["f64", "f32", "f16", "bf16", "f8_e4m3", "s8"])
@pytest.mark.parametrize("k", [7, 4099])
def test_one_term_dropped_from_one_element(dtype, k):
    def dropped(a, b):
        product = a @ b
        product[4, 6] -= a[4, -1] * b[-1, 6]
        return product

    assert check_python(matmul(5, 7, k, dtype), numpy.matmul).passed
    fails(check_python(matmul(5, 7, k, dtype), dropped), r"dst\[4, 6\] is .*, expected .* with tolerance .* 1 of 35")


def test_swapped_axes():
    fails(check_python(matmul(6, 6, 6, "bf16"), lambda a, b: a @ b.T), "values compared are wrong")


@pytest.mark.parametrize("k", [4, 64, 4096])
def test_tf32_needs_permission(k):
    def tf32(a, b):
        return numpy.matmul(*(nearest(x * 64, prims.memory.dtypes.f16) / 64 for x in (a, b)))

    fails(check_python(matmul(16, 16, k), tf32), "with tolerance")
    assert check_python(matmul(16, 16, k), tf32, attr=prims.Attr(fpmath="tf32")).passed


def test_partial_sums_in_f16_need_permission():
    def in_f16(a, b):
        total = 0
        for k in range(0, a.shape[1], 16):
            total = nearest(total + a[:, k : k + 16] @ b[k : k + 16], prims.memory.dtypes.f16)
        return total

    op = matmul(32, 32, 2048, "f16")
    fails(check_python(op, in_f16), "with tolerance")
    assert check_python(op, in_f16, attr=prims.Attr(accumulation="relaxed")).passed


def tensor_core(a, b, step, bits):
    """Each instruction aligns its products and the running sum to the largest of them, and truncates."""

    def cut(x, largest, bits):
        spacing = numpy.ldexp(1.0, numpy.frexp(largest)[1] - 1 - bits)
        return numpy.trunc(x / spacing) * spacing

    total = numpy.zeros((len(a), 1, b.shape[1]))
    for k in range(0, len(b), step):
        terms = numpy.concatenate([total, a[:, k : k + step, None] * b[k : k + step]], axis=1)
        total = cut(terms, abs(terms).max(1, keepdims=True), bits).sum(1, keepdims=True)
        total = cut(total, total, min(bits, 23))
    return total[:, 0]


@pytest.mark.parametrize("k", [16, 256, 8192])
@pytest.mark.parametrize("step, bits", [(16, 25), (8, 24)], ids=["hopper", "ampere"])
def test_truncating_tensor_cores_pass(k, step, bits):
    op = matmul(24, 24, k, "f16", dst_dtype="f32")
    assert check_python(op, lambda a, b: tensor_core(a, b, step, bits)).passed


@pytest.mark.parametrize("k", [32, 128, 8192])
def test_fp8_tensor_cores_pass_if_they_promote(k):
    def promoted(a, b):
        return sum(tensor_core(a[:, i : i + 128], b[i : i + 128], 32, 13) for i in range(0, k, 128))

    op = matmul(24, 24, k, "f8_e4m3", dst_dtype="f32")
    assert check_python(op, promoted).passed
    relaxed = prims.Attr(accumulation="relaxed")
    assert check_python(op, lambda a, b: tensor_core(a, b, 32, 13), attr=relaxed).passed


@pytest.mark.parametrize("dtype", ["s32", "s8"])
def test_an_integer_off_by_one(dtype):
    def nudge(args):
        args["dst"].to_numpy()[2, 3] ^= 1

    fails(check_python(matmul(4, 4, 300, "s8", dst_dtype=dtype), numpy.matmul, nudge), r"dst\[2, 3\]")


@pytest.mark.parametrize("wrong", [numpy.nan, numpy.inf])
def test_a_value_that_is_not_finite(wrong):
    def spoil(args):
        args["dst"].to_numpy()[1, 0] = wrong

    fails(check_python(matmul(3, 3, 3), numpy.matmul, spoil), rf"dst\[1, 0\] is {wrong}")


@pytest.mark.parametrize("special, stored", [(numpy.nan, 0), (numpy.inf, 3e38), (numpy.inf, -numpy.inf)])
def test_nan_and_infinity_must_arrive(special, stored):
    op, inputs = prims.Reorder(Desc((1,), "f32")), {"src": special}
    assert testing.check(prims.PrimitiveDesc(op, "cpu"), inputs=inputs).passed
    with planted(op, [prims.Call(lambda args, _: args["dst"].assign(numpy.float32([stored])))]) as pd:
        fails(testing.check(pd, inputs=inputs), f"expected {special}")


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f8_e4m3fnuz", "s32", "s8", "u4", "bool"])
def test_an_unwritten_output(dtype):
    def all_but_the_last(args, stream):
        values = args["dst"].to_numpy().copy()
        values[:-1] = args["src"].to_numpy()[:-1]
        args["dst"].assign(values)

    with planted(prims.Reorder(Desc((9,), dtype)), [prims.Call(all_but_the_last)]) as pd:
        fails(testing.check(pd), r"dst\[8\] was never written")
        with pytest.raises(AssertionError, match="never written"):
            testing.run(pd, src=1)


def test_a_right_value_that_equals_the_poison_passes():
    pd = prims.PrimitiveDesc(prims.Reorder(Desc((256,), "u8")), "cpu")
    assert testing.check(pd, inputs={"src": numpy.arange(256)}).passed


@pytest.mark.parametrize(
    "dst, name, offset, complaint",
    [
        (Desc((4, 3), "f32"), "dst", 48, "0 bytes past the end of dst"),
        (Desc((4, 3), "f32"), "dst", -1, "1 bytes before the start of dst"),
        (Desc((4, 3), "f32"), "weights", 3, "byte 3 of weights, an input"),
        (Desc((4, 3), "f32"), "scratchpad", 64, "past the end of scratchpad"),
        (Desc((4, 3), "f32", strides=(4, 1)), "dst", 12, "byte 12 of dst, a gap"),
        (Desc((4, 3), "u4", strides=(6, 1)), "dst", 2, "byte 2 of dst, a gap"),
        (Desc((4, 3), "f32", "aB4b"), "dst", 12, r"dst\[0, 3\] is padding and must be 0"),
    ],
)
def test_a_stray_write(dst, name, offset, complaint):
    op = matmul(4, 3, 5, dst=dst)
    assert check_python(op, numpy.matmul, scratchpad_bytes=64).passed
    fails(check_python(op, numpy.matmul, lambda args: poke(args[name], offset), scratchpad_bytes=64), complaint)


KERNEL = """
extern "C" __global__ void product(const float* a, const float* b, float* c, const float* scratch) {
    const int row = threadIdx.x / 8, column = threadIdx.x % 8;  // 6 x 6 outputs in rows of 8, each of 37 terms
    float sum = START;
    for (int k = 0; k < LENGTH && row < 6 && column < 6; ++k) sum += a[row * 37 + k] * b[k * 6 + column];
    if (STORES) c[PLACE] = sum;
}"""
RIGHT = {"START": "0", "LENGTH": "37", "STORES": "row < 6 && column < 6", "PLACE": "row * 8 + column"}
ROWS, BLOCKED = Desc((6, 6), "f32", strides=(8, 1)), Desc((6, 6), "f32", "aB8b")


@pytest.mark.parametrize(
    "dst, change, complaint",
    [
        (ROWS, {}, None),
        (ROWS, {"LENGTH": "37 - (row == 5 && column == 5)"}, r"dst\[5, 5\]"),
        (ROWS, {"PLACE": "column * 8 + row"}, "values compared are wrong"),
        (ROWS, {"STORES": "row < 6 && column < 5"}, r"dst\[0, 5\] was never written"),
        (ROWS, {"STORES": "row < 7 && column < 6"}, "past the end of dst|out of bounds"),
        (ROWS, {"STORES": "threadIdx.x < 46"}, "a gap"),
        (ROWS, {"START": "scratch[0] * 0"}, "is nan"),
        (BLOCKED, {}, "is padding"),
    ],
    ids=["right", "tail", "swapped", "unwritten", "past the end", "gap", "stale scratchpad", "padding"],
)
def test_faulty_kernels(kernel_engine, dst, change, complaint):
    args = [prims.Arg("src"), prims.Arg("weights"), prims.Arg("dst"), prims.Scratch()]
    launch = prims.Launch(KERNEL, "product", 1, 64, args, defines=RIGHT | change)
    with planted(matmul(6, 6, 37, dst=dst), [launch], kernel_engine, scratchpad_bytes=4) as pd:
        report = testing.check(pd)
    if complaint:
        fails(report, complaint)
    else:
        assert report.passed, report.message


def test_a_cpu_plugin_cannot_stand_in_for_the_reference():
    fails(check_python(matmul(3, 3, 3), lambda a, b: -a @ b, name="reference:faster"), "values compared are wrong")
    with pytest.raises(prims.InvalidArguments, match="built-in"):
        check_python(matmul(3, 3, 3), numpy.matmul, name="reference:matmul")


def test_a_stand_in_earns_no_pass(monkeypatch):
    monkeypatch.setattr(prims.Primitive, "impl_name", "reference:matmul")  # as after a failed self-test
    fails(check_python(matmul(3, 3, 3), numpy.matmul), "reference:matmul would run in its place")


def test_assert_correct_covers_every_implementation():
    op = matmul(3, 3, 3)
    assert testing.assert_correct(op, "cpu") == ["reference:matmul"]
    with planted(op, []), pytest.raises(AssertionError, match=r"planted:fault on cpu: .* never written.*\ncase: "):
        testing.assert_correct(op, "cpu")


# Sampling

LARGE = matmul(1100, 1030, 40, "bf16")


def spoiled(where, change):
    def compute(a, b):
        product = a @ b
        product[where] = change(product[where])
        return product

    return compute


def test_a_large_problem_is_sampled():
    report = check_python(LARGE, numpy.matmul)
    assert report.passed and report.sampled


@pytest.mark.parametrize("where", [(0, 0), (-1, -1), (0, -1), (slice(512, 528), slice(256, 272))], ids=str)
def test_a_sample_has_the_corners_and_every_tile(where):
    fails(check_python(LARGE, spoiled(where, lambda x: x + 1)), "values compared are wrong")


def test_a_sample_shows_a_dropped_tail_tf32_and_an_integer_off_by_one():
    fails(check_python(LARGE, lambda a, b: a[:, :-1] @ b[:-1]), "values compared are wrong")
    fails(check_python(matmul(1100, 1030, 40), lambda a, b: a.astype("f2") @ b), "values compared are wrong")
    fails(check_python(matmul(1100, 1030, 40, "s8"), spoiled((-1, 0), lambda x: x + 1)), r"dst\[1099, 0\]")


@pytest.mark.parametrize("row", [500, 501, 502])
def test_poison_and_nan_show_outside_a_sample(row):
    def skip_one(args, stream):
        values = convert(args["src"].to_numpy().astype("f8") @ args["weights"].to_numpy(), LARGE.dst.dtype)
        values[row, row] = args["dst"].to_numpy()[row, row]
        args["dst"].assign(values)

    with planted(LARGE, [prims.Call(skip_one)]) as pd:
        fails(testing.check(pd), rf"dst\[{row}, {row}\] was never written")
    fails(check_python(LARGE, spoiled((row, row), lambda x: numpy.nan)), rf"dst\[{row}, {row}\] is nan")


@pytest.mark.parametrize("prop", ["forward_inference", "backward_data", "backward_weights"])
def test_a_sampled_convolution_shows_a_wrong_edge(prop):
    op = prims.Convolution(Desc((6, 16, 128, 128), "f32"), Desc((16, 16, 5, 5), "f32"), padding=2, prop=prop)
    reference = prims.PrimitiveDesc(op, "cpu")
    right = prims.Nested(reference, {name: prims.Arg(name) for name in reference.parameters})

    def spoil(args, stream):
        args[op.result].to_numpy()[-1, -1, -1, -1] += 1

    with planted(op, [right, prims.Call(spoil)]) as pd:
        report = testing.check(pd)
    assert report.sampled
    fails(report, re.escape(f"{op.result}{[size - 1 for size in pd.desc(op.result).dims]}"))


def assembled(pieces, pd):
    """Each output's estimate. Where it comes in several pieces, they must cover it once."""
    whole = {}
    for name in {piece.name for piece in pieces}:
        own = [piece for piece in pieces if piece.name == name]
        if len(own) == 1:
            whole[name] = own[0].estimate
            continue
        whole[name], count = numpy.zeros((2, *pd.desc(name).dims)), numpy.zeros(pd.desc(name).dims)
        for piece in own:
            at = numpy.ix_(*[numpy.asarray(indices, int) for indices in piece.picks])
            (whole[name][0][at], whole[name][1][at]), count[at] = piece.estimate, count[at] + 1
        assert (count == 1).all(), pd.case_line()
    return whole


@pytest.mark.sampled(12)
@pytest.mark.parametrize("kind", BUILT_IN)
def test_a_part_has_the_values_of_the_whole(kind):
    rng = numpy.random.default_rng(0)
    for op, attr, _ in testing.problems(kind, 150 if kind == "convolution" else 25, seed=1):
        pd = prims.PrimitiveDesc(op, "cpu", attr)
        rule, dims = rule_for(pd.op, attr), pd.desc(op.result).dims
        expectations = Expectations(rule, testing.make_inputs(pd))
        whole = assembled(expectations.at(everything(dims)), pd)
        ends = [sorted(rng.integers(size, size=2)) for size in dims]
        box = [range(low, high + 1) for low, high in ends]
        rule.cost = lambda _: 2  # so that samples are as thin as they get
        for picks in (box, *rule.samples(rng)):
            for name, at, (value, _), *_ in expectations.at(picks):
                expected, error = (gather(x, at) for x in whole[name])
                agrees = numpy.isclose(value, expected, rtol=1e-9, atol=1e-9, equal_nan=True)
                with numpy.errstate(invalid="ignore"):
                    assert (agrees | ~(abs(value - expected) > error)).all(), pd.case_line()


# Data and tolerances


@pytest.mark.sampled(12)
@pytest.mark.parametrize("kind", BUILT_IN)
def test_references_pass_and_tolerances_are_not_vacuous(kind):
    """On most problems, nearly every element is finite and has a bound under a thousandth of its value."""
    sharp = []
    for op, attr, _ in testing.problems(kind, 60):
        pd = prims.PrimitiveDesc(op, "cpu", attr)
        report = testing.check(pd)
        assert report.passed, f"{report.message}\n{pd.case_line()}"
        if kind == "sdpa" and op.factor_dtype.bits == 16:  # it may round its weights; test_sdpa_rule.py has its bound
            continue
        if kind == "rnn" and op.operand_dtype(attr).bits == 16:
            continue  # each step rounds its state by more than that; test_rnn_results.py holds those bounds
        if kind == "moe" and op.intermediate_dtype.bits == 16:
            continue  # it may round each expert's result; ops/test_grouped.py holds that bound
        expectations = Expectations(rule_for(pd.op, attr), testing.make_inputs(pd))
        value, error = expectations.at(everything(pd.desc(op.result).dims))[0].estimate
        rounding = 0  # the gated product is rounded once, and the sum after it may cancel
        if kind == "gated_mlp" and op.intermediate_dtype.bits == 16:
            rounding = 16 * 2.0 ** -limits(op.intermediate_dtype).digits
        sharp.append(numpy.mean(numpy.isfinite(value) & (error <= (1e-3 + rounding) * abs(value) + 1e-6)) > 0.9)
    assert numpy.mean(sharp) > 0.8


@pytest.mark.parametrize(
    "types, attr",
    [
        (("f16", "f16", "f16"), prims.Attr([post_ops.Eltwise("tanh")])),
        (("u8", "u8", "f16"), None),
        (("s8", "s8", "s8"), None),
        (("f32", "f32", "s8"), None),
        (("f8_e4m3", "f8_e4m3", "f8_e4m3"), None),
        (("bf16", "u4", "bf16"), prims.Attr(scales={"weights": prims.Scale((0,), (32,))})),
        (
            ("u8", "s8", "u8"),
            prims.Attr(
                scales=dict.fromkeys(("src", "weights", "dst"), prims.Scale()),
                zero_points=dict.fromkeys(("src", "dst"), prims.ZeroPoint()),
            ),
        ),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, tuple) else "",
)
def test_inputs_have_no_zeros_and_outputs_do_not_saturate(types, attr):
    op = prims.Matmul(Desc((32, 2048), types[0]), Desc((2048, 32), types[1]), dst_dtype=types[2])
    pd = prims.PrimitiveDesc(op, "cpu", attr)
    inputs = testing.make_inputs(pd)
    assert (inputs["src"].astype("f8") != inputs.get("src_zero_point", 0)).all() and inputs["weights"].astype(
        "f8"
    ).all()
    values, counts = numpy.unique(testing.run(pd, **inputs)["dst"].astype("f8"), return_counts=True)
    assert numpy.isfinite(values).all() and len(values) > 40 and counts.max() < 0.1 * counts.sum()


def test_the_seed_decides_the_inputs():
    pd = prims.PrimitiveDesc(matmul(4, 4, 4), "cpu")
    first, again, other = (testing.make_inputs(pd, seed)["src"] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).all()


@pytest.mark.parametrize(
    "inputs, complaint",
    [
        ({"src": 1}, "weights is missing"),
        ({"src": 1, "weights": 1, "weight": 1}, "unknown input 'weight'"),
        ({"src": [1, 2, 3], "weights": 1}, r"src has shape \(3,\)"),
    ],
)
def test_bad_inputs_are_named(inputs, complaint):
    with pytest.raises(prims.InvalidArguments, match=complaint):
        testing.run(prims.PrimitiveDesc(matmul(2, 2, 2), "cpu"), **inputs)


def test_the_data_for_inf_as_zero_has_rows_of_minus_infinity():
    class Plain(prims.Impl):
        name, kind, engines = "t:plain", "softmax", ("cpu",)

        def init(self, op, attr, target):
            def softmax(args, stream):
                args["dst"].assign(prims.ops.softmax(args["src"].to_numpy(), impl="reference:*"))

            return prims.Plan([prims.Call(softmax)])

    op = prims.Softmax(prims.MemoryDesc((16, 300), "f16"))
    with registered(Plain):
        pds = [prims.PrimitiveDesc(op.replace(inf_as_zero=flag), "cpu", impl="t:plain") for flag in (False, True)]
        assert [testing.Checker(pd).check(pd).passed for pd in pds] == [True, False]
