"""Dynamic scales, stochastic rounding and precomputed reductions, as a user calls them."""

import ml_dtypes
import numpy
import pytest
import torch
from numpy.testing import assert_array_equal

import prims
from prims import Attr, MemoryDesc, Scale, ops, post_ops, testing

D = MemoryDesc.parse
X = numpy.random.default_rng(0).normal(0, 3, (6, 64)).astype("f4")
STOCHASTIC = Attr(rounding="stochastic")


def dynamic(*form):
    return Attr(scales={"dst": Scale(*form)})


def values(tensor):
    return prims.Memory.of(tensor).to_numpy().astype("f8")


@pytest.mark.parametrize(
    ("element", "dtype", "rule", "amax", "scale"),
    [
        ("f4_e2m1", "e8m0", "floor", [4, 7.9, 8, 0.3, 0], [1, 1, 2, 2**-4, 2**-127]),
        ("f4_e2m1", "e8m0", "ceil", [3, 3.01, 6, 6.01, numpy.inf], [0.5, 1, 1, 2, numpy.nan]),
        ("f8_e4m3", "e8m0", "floor", [256, 511, 1], [1, 1, 2**-8]),
        ("f8_e5m2", "f32", "ceil", [57344, 57345], [1, 2]),
        ("s8", "f32", "amax", [127, 254, numpy.nan], [1, 2, numpy.nan]),
        ("f4_e2m1", "f8_e4m3", "amax", [6, 6.6, 0, 0.1875, 1e4], [1, 1.125, 2**-9, 2**-5, 448]),
    ],
)
def test_each_rule_gives_its_scales(element, dtype, rule, amax, scale):
    src = numpy.array(amax, "f4")[:, None] * numpy.float32([0.25, -1])
    assert_array_equal(values(ops.reorder(src, dtype=element, attr=dynamic(0, 1, dtype, rule)).dst_scale), scale)


def test_fp8_by_token_is_what_pytorch_computes(engine):
    x = torch.from_numpy(X)
    dst, scales = ops.reorder(x, dtype="f8_e4m3", attr=dynamic(0, 1, "f32", "amax"), engine=engine)
    assert torch.equal(scales, x.abs().amax(1) / 448)
    assert torch.equal(dst.float(), (x / scales[:, None]).to(torch.float8_e4m3fn).float())


def test_mxfp4_goes_to_a_layout_and_back():
    form, scales = Scale((0, 1), (1, 32), "e8m0"), numpy.empty((6, 2), ml_dtypes.float8_e8m0fnu)
    attr = Attr(scales={"dst": form.replace(dynamic="ceil")})
    packed = ops.reorder(X, D("6x64:f4_e2m1:ba"), attr=attr, dst_scale=scales)
    assert packed.dst_scale is scales and packed.dst.desc == D("6x64:f4_e2m1:ba")
    back = ops.reorder(packed.dst, attr=Attr(scales={"src": form}), src_scale=scales)
    assert back.dtype == "f4" and (abs(back - X) <= values(scales).repeat(32, 1)).all()


@pytest.mark.parametrize("dtype", ["f8_e4m3", "f4_e2m1"])
def test_jit_fuses_the_quantization_into_a_normalization(kernel_engine, dtype):
    def block(x):
        return ops.reorder(
            ops.layer_normalization(x, rms=True), dtype=dtype, attr=dynamic((0, 1), (1, 32), "e8m0", "ceil")
        )

    for got, wanted in zip(prims.jit(block, engine=kernel_engine)(X), block(X), strict=True):
        assert_array_equal(values(got), values(wanted))
    pd = prims.PrimitiveDesc(prims.Graph.trace(block, x=D("6x64:f32")), kernel_engine)
    assert len(list(pd.plan.launches())) == 1


def test_jit_keeps_a_stochastic_cast_and_the_scales_of_a_transposed_input(engine):
    def block(x, w):
        scaled = ops.reorder(x.T, dtype="s8", attr=dynamic((0, 1), (16, 1), "f32", "amax"))
        cast = ops.reorder(x @ w, dtype="bf16", attr=STOCHASTIC, rounding_seed=5)
        return *scaled, cast, ops.binary(x * 301, x, "add", dtype="bf16", attr=STOCHASTIC, rounding_seed=6)

    x, w = X.round(), X.T.round() * 9
    for got, wanted in zip(prims.jit(block, engine=engine)(x, w), block(x, w), strict=True):
        assert_array_equal(values(got), values(wanted))


@pytest.mark.parametrize(
    ("dtype", "value", "neighbours"),
    [
        ("bf16", 1 + 2.0**-9, (1, 1 + 2.0**-7)),
        ("f16", -(2.0**-26), (-(2.0**-24), 0)),
        ("f8_e4m3", 17.5, (16, 18)),
        ("f4_e2m1", 4.5, (4, 6)),
        ("s8", -2.25, (-3, -2)),
    ],
)
def test_stochastic_rounding_is_unbiased_and_follows_its_seed(dtype, value, neighbours):
    src = numpy.full(40_000, value, "f4")
    first, again, other = (values(ops.reorder(src, dtype=dtype, attr=STOCHASTIC, rounding_seed=s)) for s in (1, 1, 2))
    assert tuple(numpy.unique(first)) == neighbours and abs(first.mean() - value) < 0.01 * numpy.ptp(neighbours)
    assert (first == again).all() and (first != other).any()


@pytest.mark.parametrize("dtype", ["bf16", "f8_e5m2", "f4_e2m1", "u8"])
def test_kernels_round_stochastically_as_the_reference_does(kernel_engine, dtype):
    src = X * 10.0 ** numpy.arange(-4, 2)[:, None]
    src[0, :8] = 0, -0.0, 1e-40, 3.4e38, numpy.inf, -numpy.inf, numpy.nan, 2
    op, inputs = prims.Reorder(D("6x64:f32"), dst_dtype=dtype), {"src": src, "rounding_seed": -7}
    wanted = testing.run(prims.PrimitiveDesc(op, "cpu", STOCHASTIC), **inputs)["dst"].astype("f8")
    for impl in ("generic:reorder_streamed", "generic:reorder"):
        got = testing.run(prims.PrimitiveDesc(op, kernel_engine, STOCHASTIC, impl=impl), **inputs)["dst"]
        assert_array_equal(got.astype("f8"), wanted)


@pytest.mark.parametrize(
    ("op", "chain"),
    [
        (prims.Matmul(D("24x64:bf16"), D("64x40:bf16")), [post_ops.Sum(0.5)]),
        (prims.Binary(D("7x33:bf16"), D("33:f32"), "add", dst_dtype="bf16"), []),
        (prims.InnerProduct(D("5x3x4:f16"), D("6x3x4:f16"), prop="backward_weights"), []),
        pytest.param(prims.Eltwise(D("7x33:f16:ba"), "tanh"), [], marks=pytest.mark.exhaustive),
        pytest.param(prims.Gemm(D("24x64:f16"), D("64x40:f16"), beta=2), [], marks=pytest.mark.exhaustive),
        *[
            pytest.param(kind(D("2x8x5x5:bf16"), D("8x8x3x3:bf16"), prop=prop), [], marks=pytest.mark.exhaustive)
            for kind in (prims.Convolution, prims.Deconvolution)
            for prop in ("backward_data", "backward_weights")
        ],
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_other_kinds_round_stochastically(engine, op, chain):
    testing.assert_correct(op, engine, Attr(chain, rounding="stochastic"), every_instance=False)


@pytest.mark.parametrize("group", [32, 128])
def test_precomputed_reductions(engine, group):
    attr = Attr(zero_points={"weights": prims.ZeroPoint(1, dtype="u8")}, precomputed_reductions=group)
    op = prims.Matmul(D("2x20x128:s8"), D("128x48:u8:ba"))
    testing.assert_correct(op, engine, attr, every_instance=False)
    if engine.kind != "cpu":  # the sums of whole rows spare a kernel
        pd = prims.PrimitiveDesc(op, engine, attr, impl="mma:matmul")
        assert any(launch.entry == "zero_point_sums" for launch in pd.plan.launches()) == (group < 128)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
@pytest.mark.parametrize("scale", ["f16", "e8m0"])
def test_precomputed_reductions_change_no_choice_of_kernel(target, scale):
    zero_points = {"weights": prims.ZeroPoint(1, dtype="u8")} if scale == "f16" else {}
    attr = Attr(scales={"src": Scale((0, 1), (1, 128), scale)}, zero_points=zero_points)
    op, target = prims.Matmul(D("300x512:s8"), D("512x256:u8:ba")), prims.Target.named(target)
    with_sums = prims.PrimitiveDesc(op, target, attr.replace(precomputed_reductions=128))
    assert with_sums.instance_name == prims.PrimitiveDesc(op, target, attr).instance_name


BY_ROW = Scale(0, dynamic="amax")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Scale(dynamic="max"), "rule for a dynamic scale"),
        (lambda: Scale(dtype="e8m0", dynamic="amax"), "'floor' or 'ceil'"),
        (lambda: Scale(dtype="f8_e4m3", dynamic="ceil"), "f32's exponent"),
        (lambda: ops.reorder(X, attr=Attr(scales={"dst": BY_ROW})), "4 or 8 bits, but dst is f32"),
        (lambda: ops.reorder(X, attr=Attr(scales={"src": BY_ROW})), "src is an input"),
        (lambda: ops.softmax(X, dtype="s8", attr=Attr(scales={"dst": BY_ROW})), "only these compute scales"),
        (lambda: ops.reorder(X, dtype="s8", attr=dynamic((), (), "f32", "amax"), dst_scale=2), "not the number 2"),
        (lambda: ops.reorder(X, dtype="s8", attr=dynamic(1, 48, "f32", "amax")), "48 does not divide 64"),
        (lambda: ops.reorder(X, dtype="u8", attr=Attr([], {"dst": BY_ROW}, {"dst": prims.ZeroPoint()})), "symmetric"),
        (lambda: ops.reorder(X, out=X.astype("i1"), attr=Attr([post_ops.Sum()], {"dst": BY_ROW})), "other scales"),
        (lambda: ops.reorder(X, attr=STOCHASTIC, rounding_seed=1), "up to 16 bits"),
        (lambda: ops.reorder(X, dtype="bf16", attr=STOCHASTIC), "rounding_seed is missing"),
        (lambda: ops.softmax(X, dtype="bf16", attr=STOCHASTIC), "softmax has no stochastic rounding"),
        (lambda: ops.matmul(X, X.T, attr=Attr(precomputed_reductions=32)), "holds integers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors(call, message):
    with pytest.raises(prims.InvalidArguments, match=message):
        call()
