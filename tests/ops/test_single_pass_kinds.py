"""Eltwise, softmax, reduction, reorder, concat, sum and binary on inputs whose results are known exactly."""

import functools
import mmap

import ml_dtypes
import numpy
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import prims
from prims import Attr, Binary, Concat, Eltwise, Memory, MemoryDesc, Reduction, Reorder, Softmax, Sum, ops, post_ops
from prims.memory import dtypes
from prims.memory.libraries import default_library
from prims.runtime.compilers import compile_count

T = MemoryDesc.parse


def f32(*values):
    return numpy.array(values, numpy.float32)


def like(array):
    return Memory.of(array).desc


def poisoned(desc, engine):
    """Memory whose every bit is set, which is NaN in the common float types."""
    memory = Memory.allocate(desc, default_library(engine.device), engine.device)
    memory.buffer.fill(255)
    return memory


def everywhere(engine, op, attr=None, **inputs):
    """The result, as a `Memory`, of each implementation that accepts the problem."""
    inputs = {name: Memory.of(value).to(engine.device) for name, value in inputs.items()}
    pds = prims.PrimitiveDesc(op, engine, attr).alternatives()
    outputs = [prims.Primitive(pd).execute(**inputs, dst=poisoned(op.dst, engine))["dst"] for pd in pds]
    assert outputs
    return outputs


@pytest.fixture
def expect(engine):
    """Checks the result of `kind(src..., *args)` on every implementation."""

    def check(expected, kind, arrays, *args, attr=None, rtol=0, atol=0, **keywords):
        if kind in (Concat, Sum):
            inputs, descs = {f"src{i}": x for i, x in enumerate(arrays)}, [[like(x) for x in arrays]]
        elif kind is Binary:
            inputs, descs = {"src0": arrays[0], "src1": arrays[1]}, [like(x) for x in arrays]
        else:
            inputs, descs = {"src": arrays}, [like(arrays)]
        for output in everywhere(engine, kind(*descs, *args, **keywords), attr, **inputs):
            values = output.to_numpy().astype(numpy.float64)
            assert_allclose(values, numpy.array(expected, numpy.float64), rtol, atol, strict=True)

    return check


@pytest.fixture
def put(engine):
    """A copy of a host array on the engine's device, as that device's kind of array."""
    return lambda array: Memory.of(array.copy()).to(engine.device).to_array()


def get(array):
    return Memory.of(array).to_numpy()


# Sizes


def test_a_few_elements_more_than_2_gib_apart(engine):
    desc = T(f"3x8:u8:strides={2**30 + 4},1")
    if engine.device == prims.memory.HOST:  # only the pages that are touched get memory
        src = Memory(desc, numpy.frombuffer(mmap.mmap(-1, desc.nbytes), numpy.uint8))
    else:
        src = Memory.empty(desc, engine)
    for index in range(3):
        src.to_array()[index] = index + 1
    for output in everywhere(engine, Reorder(desc, "ab"), src=src):
        assert_array_equal(output.to_numpy(), [[1] * 8, [2] * 8, [3] * 8])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::prims.PerformanceWarning")
def test_softmax_of_more_than_2_to_the_31_elements():
    import cupy

    if cupy.cuda.Device().mem_info[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of GPU memory")
    x = cupy.zeros((2**21 + 1, 1024), "f2")
    y = cupy.empty_like(x)
    for pd in prims.PrimitiveDesc(Softmax(like(x)), "gpu").alternatives():
        y.fill(nan)
        prims.Primitive(pd).execute(src=x, dst=y)
        assert all((part == 2**-10).all() for part in cupy.array_split(y, 8))


def test_more_rows_than_a_grid_has_on_y(expect):
    x = numpy.arange(65537, dtype="f4").reshape(-1, 1, 1)
    expect(2 * x, Binary, [x, f32(2)], "mul")
    expect(2 * x[:, 0], Reduction, numpy.repeat(x, 2, 2), "sum", 2)
    expect(numpy.ones(x.shape), Softmax, x)


def test_empty_tensors(expect, engine):
    empty = numpy.zeros((0, 5, 2, 2), "f4")
    for kind, arrays, *args in [
        (Reorder, empty, "nhwc"),
        (Eltwise, empty, "exp"),
        (Softmax, empty, 0),
        (Softmax, empty, 1),
        (Sum, [empty, empty]),
        (Concat, [empty, empty]),
        (Binary, [empty, f32(1)], "add"),
    ]:
        expect(empty, kind, arrays, *args)
    assert not prims.PrimitiveDesc(Reorder(like(empty), "nhwc"), engine).plan.steps
    expect([[1], [2]], Concat, [numpy.zeros((2, 0), "f4"), f32([1], [2])], 1)


def test_a_reduction_over_an_empty_axis_writes_its_identity(expect):
    empty = numpy.zeros((2, 0), "f4")
    expect([0, 0], Reduction, empty, "sum", 1)
    expect([1, 1], Reduction, empty, "mul", 1)
    expect([nan, nan], Reduction, empty, "mean", 1)
    expect([3, 3], Reduction, empty, "norm_lp_max", 1, eps=9)
    expect([5, 5], Reduction, empty, "sum", 1, attr=Attr([post_ops.Eltwise("linear", 2, 5)]))
    expect([], Reduction, empty, "max", 0)


@pytest.mark.parametrize("dtype", [dtypes.f64, dtypes.f32, dtypes.f16, dtypes.bf16], ids=str)
def test_softmax_of_odd_widths(expect, dtype):
    for width in (1, 31, 33, 515, 769, 1023, 1025, 65539):
        expect(numpy.full((3, width), 1 / width).astype(dtype.numpy), Softmax, numpy.zeros((3, width), dtype.numpy))


@pytest.mark.parametrize("name", ["cpu", "emulator", "emulator:gfx942", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_sums_across_the_width_of_a_wave(name):
    for n, total in ((33, 561), (64, 2080), (65, 2145), (129, 8385), (513, 131841), (5000, 12502500)):
        x = numpy.arange(1, n + 1, dtype="f4")
        for output in everywhere(prims.Engine(name), Reduction(like(x), "sum"), src=x):
            assert output.to_numpy() == total


# Views and aliasing


def test_misaligned_views_after_aligned_ones(engine, put):
    for pd in prims.PrimitiveDesc(Eltwise(T("64:f16"), "relu"), engine).alternatives():
        for src_start, dst_start in ((0, 0), (1, 0), (0, 1), (1, 1)):
            x, y = put(numpy.arange(65, dtype="f2")), put(numpy.full(65, -1, "f2"))
            prims.Primitive(pd).execute(src=x[src_start:][:64], dst=y[dst_start:][:64])
            assert_array_equal(get(y), numpy.roll([*range(src_start, src_start + 64), -1], dst_start))


def test_strides_are_followed(expect):
    expect([[1, 0], [0, 5], [3, 0]], Eltwise, f32([1, -2, 3], [-4, 5, -6]).T, "relu")
    expect(2000, Reduction, numpy.broadcast_to(numpy.float32(2), 1000), "sum")
    expect([3, 2, 1, 1, 3], Concat, [f32(1, 2, 3)[::-1], f32(1, 2, 3)[::2]])


def test_padding_stays_zero(engine):
    src = numpy.zeros((1, 3, 1, 1), "f4")
    for blocked in everywhere(engine, Reorder(like(src), "nChw16c"), src=src):
        assert_array_equal(blocked.host_bytes().view("f4"), [0] * 16)
        for output in everywhere(engine, Eltwise(blocked.desc, "logistic"), src=blocked):
            assert_array_equal(output.host_bytes().view("f4"), [0.5] * 3 + [0] * 13)
            weights = Memory.of(numpy.ones((1, 3, 1, 1), "f4")).to(engine.device)
            assert get(ops.convolution(output, weights, engine=engine)).item() == 1.5


def test_sources_that_begin_inside_a_block(engine):
    parts = {"src0": f32([1, 2, 3]), "src1": f32([4, 5]), "src2": numpy.zeros((1, 0), "f4")}
    op = Concat([like(x) for x in parts.values()], 1, dst=T("1x5:f32:aB4b"))
    for output in everywhere(engine, op, **parts):
        assert_array_equal(output.host_bytes().view("f4"), [1, 2, 3, 4, 5, 0, 0, 0])


IN_PLACE = {
    "eltwise": lambda x, y, **k: ops.eltwise(x, "tanh", **k),
    "eltwise_backward": lambda x, y, **k: ops.eltwise_backward(x, y, "tanh", **k),
    "softmax": lambda x, y, **k: ops.softmax(x, **k),
    "softmax_backward": lambda x, y, **k: ops.softmax_backward(x, y, **k),
    "binary_src0": lambda x, y, **k: ops.binary(x, y, "sub", **k),
    "binary_src1": lambda x, y, **k: ops.binary(y, x, "sub", **k),
    "sum": lambda x, y, **k: ops.sum([x, y], [2, 3], **k),
    "long_sum": lambda x, y, **k: ops.sum([x, *[y] * 200], **k),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place(engine, put, name):
    x, y = map(put, numpy.random.default_rng(0).standard_normal((2, 3, 700), "f4"))
    expected = get(IN_PLACE[name](x, y, engine=engine))
    assert IN_PLACE[name](x, y, out=x, engine=engine) is x
    assert_array_equal(get(x), expected)


def test_other_overlaps_are_refused_before_anything_is_written(engine, put):
    x, other = put(f32(-1, 2, -3, 4)), put(f32(1, 1, 1, 1))
    for run in (
        lambda **k: ops.eltwise(x[:-1], "relu", out=x[1:], **k),
        lambda **k: ops.reorder(x.reshape(2, 2), out=x.reshape(2, 2).T, **k),
        lambda **k: ops.binary(x[:1], other, "add", out=x, **k),
        lambda **k: ops.sum([other, x], out=x, **k),
        lambda **k: ops.concat([x[2:], x[:2]], out=x, **k),
        lambda **k: ops.reduction(x, "sum", keepdims=True, out=x[:1], **k),
    ):
        with pytest.raises(prims.InvalidArguments, match="dst overlaps src"):
            run(engine=engine)
        assert_array_equal(get(x), [-1, 2, -3, 4])


def test_dst_may_be_the_operand_of_a_post_op(engine, put):
    d, x = put(f32([10, 20], [30, 40])), put(f32([3, 3], [7, 7]))
    attr = Attr([post_ops.Binary("mul", like(d), "d")])
    assert_array_equal(get(ops.eltwise(x, "relu", attr=attr, d=d, out=d, engine=engine)), [[30, 60], [210, 280]])


# Numerics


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
    expect([2, 4, -1, 127, 0], Binary, [numpy.int8([5, 7, -2, 1, 0]), numpy.int8([2, 2, 3, 0, 0])], "div")


@pytest.mark.parametrize(
    ("dtype", "values", "codes"),
    [
        ("f8_e4m3", [1, 448, 464, 500, -1e4], [0x38, 0x7E, 0x7E, 0x7E, 0xFE]),
        ("f8_e4m3fnuz", [1, 240, -0.0], [0x40, 0x7F, 0x00]),
    ],
)
def test_conversion_to_fp8(engine, dtype, values, codes):
    for output in everywhere(engine, Reorder(like(f32(*values)), dst_dtype=dtype), src=f32(*values)):
        assert output.host_bytes().tolist() == codes


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_every_fp8_code(expect, name):
    codes = numpy.arange(256, dtype="u1").view(getattr(ml_dtypes, name))
    with numpy.errstate(invalid="ignore"):
        expect(codes.astype("f4"), Reorder, codes, dst_dtype="f32")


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


# Many sources


@pytest.mark.parametrize("count", [3, 700])
def test_a_sum_rounds_once(expect, count):
    first, rest = numpy.full(5, 2048, "f2"), [numpy.ones(5, "f2")] * (count - 1)
    expect(numpy.full(5, 2048 + count - 1).astype("f2"), Sum, [first, *rest])
    expect([100] * 5, Sum, [numpy.full(5, 100, "i1")] * count, [2 - count] + [1] * (count - 1))


def test_a_long_sum_still_has_the_old_dst(engine):
    x, out = f32(1, 2), f32(1000, 2000)
    assert_array_equal(ops.sum([x] * 300, attr=Attr([post_ops.Sum()]), out=out, engine=engine), [1300, 2600])


@pytest.mark.parametrize("function", [ops.concat, ops.sum])
def test_other_counts_and_sizes_compile_nothing(kernel_engine, function):
    peer = numpy.concatenate if function is ops.concat else functools.partial(numpy.sum, axis=0)

    def run(count, size):
        parts = [numpy.full((size, 3), index, "f4") for index in range(count)]
        assert_array_equal(function(parts, engine=kernel_engine), peer(parts))

    run(2, 2), run(300, 2)
    before = compile_count()
    run(1, 7), run(17, 5), run(555, 3)
    assert compile_count() == before


# The functions themselves


def test_reorder_to_a_descriptor_gives_a_memory_with_that_descriptor(engine):
    x = numpy.arange(6, dtype="f4").reshape(2, 3)
    for to in map(T, ["2x3:f32", "2x3:f16:ba:offset=5", "2x3:u4:aB2b", "2x3:s8:strides=-10,2:offset=10"]):
        y = ops.reorder(x, to, engine=engine)
        assert y.desc == to
        assert_array_equal(Memory(to, y.buffer).to_numpy(), x)
    assert ops.reorder(x, "ba", engine=engine).strides == (4, 8)
    assert isinstance(ops.reorder(x, like(x), out=numpy.empty_like(x), engine=engine), Memory)


def test_gradients_follow_the_axis_order_of_diff_dst():
    x, dy = numpy.ones((2, 3), "f4"), numpy.ones((3, 2), "f2").T
    for dx in (ops.eltwise_backward(dy, x, "relu"), ops.softmax_backward(dy, x)):
        assert (dx.strides, dx.dtype) == (dy.strides, dy.dtype)


X = numpy.ones((2, 3), "f4")


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: ops.reorder(X, "ba", out=X.copy()), "out is 2x3:f32:ab, but to asks for 2x3:f32:ba"),
        (lambda: ops.reorder(X, T("2x3:f16"), out=X.copy()), "out is 2x3:f32:ab, but to asks for 2x3:f16:ab"),
        (lambda: ops.reorder(X, T("2x3:f16"), dtype="s8"), "to is f16.*s8"),
        (lambda: ops.reorder(X, T("2x3:f16:any")), r"ask the PrimitiveDesc with pd.desc"),
        (lambda: ops.reorder(X, like(X), attr=Attr([post_ops.Sum()])), "dst is missing: its old value is read"),
        (lambda: ops.reduction(X, "sum", out=X.copy()), r"dst has dims \(2, 3\), but the operation needs \(\)"),
        (lambda: ops.concat(X), "srcs must be a list or a tuple, not a ndarray"),
        (lambda: ops.sum([]), "srcs is empty"),
        (lambda: ops.sum([X, None]), "src1 must be an array"),
        (lambda: ops.binary(X, 2.0, "mul"), "src1 must be an array"),
        (lambda: ops.eltwise_backward(X.T, X, "relu"), r"diff_dst has dims \(3, 2\).*\(2, 3\)"),
        (lambda: ops.softmax_backward(X, X, out=X.T.copy()), r"out has dims \(3, 2\)"),
    ],
)
def test_bad_calls(run, message):
    with pytest.raises(prims.InvalidArguments, match=message):
        run()
