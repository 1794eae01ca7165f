"""Quantized matmul beyond mma:quantized: narrow weights on wgmma, zero points in 8 bits, and the mixed-input GEMM."""

import itertools

import numpy
import pytest

import prims
from prims import MemoryDesc, Scale, ZeroPoint, testing
from prims.dispatch import blocklist, self_test
from prims.impls.gemm import mixed_input
from prims.memory import as_dtype
from prims.memory.rounding import limits, nearest
from prims.tuning.workload import Workload

H100 = prims.Target.named("sm_90a")
exhaustive = pytest.mark.exhaustive


def matmul(src, weights, dst=None, **more):
    dst = {"dst": MemoryDesc.parse(dst)} if dst and ":" in dst else {"dst_dtype": dst}
    return prims.Matmul(MemoryDesc.parse(src), MemoryDesc.parse(weights), **dst, **more)


def quantization(scale=None, zero=None, src_scale=None, src_zero=None, **more):
    def given(src, weights):
        return {name: form for name, form in (("src", src), ("weights", weights)) if form}

    return prims.Attr(scales=given(src_scale, scale), zero_points=given(src_zero, zero), **more)


def scales(group, dtype=None):
    return Scale((-2, -1), (group, 1), dtype)


def zeros(group, dtype=None):
    return ZeroPoint((-2, -1), (group, 1), dtype)


def residual(desc):
    return [prims.post_ops.Binary("add", MemoryDesc.parse(desc))]


def assert_passes(pd):
    report = testing.check(pd)
    assert report, f"{pd.instance_name}: {report.message}"


ON_WGMMA = {
    "packed": (matmul("40x384:bf16", "384x160:s4:any"), quantization(scales(128, "bf16")), "128x32_swapped"),
    "packed, 8 bits, ragged K": (matmul("33x77:f16", "77x40:f8_e4m3:any"), quantization(Scale((1,))), "128x64_swapped"),
    "K-major, split": (
        matmul("40x384:f16", "384x160:u4:ba", "f32"),
        quantization(scales(64, "f16"), zeros(128, "u8")),
        "128x64_swapped_split2",
    ),
    "K-major, 8 bits": (
        matmul("270x208:bf16", "208x136:u8:ba"),
        quantization(Scale((1,)), ZeroPoint((1,), dtype="u8")),
        "128x256_swapped*",
    ),
    "N-major, batches": (
        matmul("2x20x256:bf16", "256x96:u4:ab", "2x20x96:bf16:bac"),
        quantization(scales(32, "bf16"), zeros(32, "u4")),
        "128x128_swapped_split2",
    ),
    "N-major, f32 scales, a residual": (
        matmul("40x320:f16", "320x160:u8:ab"),
        quantization(scales(32), zeros(32), post_ops=residual("40x160:f16")),
        "128x64_swapped",
    ),
    "scales along K on both": (
        matmul("40x1x512:s8", "1x512x136:u4:cab", "f16"),
        quantization(scales(64, "f16"), zeros(64, "u8"), Scale((0, 2), (1, 256), "f16")),
        "128x128_swapped*",
    ),
    "4-bit packed weights in 8 bits": (
        matmul("20x320:u8", "320x136:s4:any", "f32"),
        quantization(scales(32), None, Scale((0,))),
        "128x32_swapped",
    ),
    "8-bit weights, scales along K on src": (
        matmul("40x512:s8", "512x72:u8:ba", "f16"),
        quantization(Scale((1,)), ZeroPoint((1,), dtype="u8"), Scale((0, 1), (1, 64))),
        "128x64_swapped",
    ),
    "a zero point by token": (
        matmul("3x256:u8", "256x50:s8:any", "f32"),
        quantization(scales(128), None, Scale((0,)), ZeroPoint((0,), dtype="u8")),
        "*_split2",
    ),
    "an integer sum": (
        matmul("20x160:s8", "160x64:s4:ba"),
        quantization(None, ZeroPoint(dtype="s8")),
        "128x32_swapped",
    ),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("form", ON_WGMMA)
def test_forms_on_wgmma(sm90_engine, form):
    op, attr, instance = ON_WGMMA[form]
    assert_passes(prims.PrimitiveDesc(op, sm90_engine, attr, impl=f"hopper:quantized/{instance}"))


@pytest.mark.parametrize(("src", "attr"), [("bf16", quantization(scales(64))), ("s8", quantization(scales(128)))])
def test_a_block_takes_several_tiles(few_sms, sample, src, attr):
    op = matmul(f"264x1664:{src}", "1664x264:s4:any", "bf16")
    with few_sms("emulator:sm_90a", 2):
        found = prims.PrimitiveDesc(op, "emulator:sm_90a", attr, impl="hopper:quantized").alternatives()
        for pd in sample(list(found), 1):
            assert_passes(pd)


@pytest.mark.hopper
@pytest.mark.parametrize("weights", ["u4", "u8"])
def test_scales_are_read_before_their_stage_is_refilled(few_sms, weights):
    """The scattered stores of a column-major dst hold up the shared loads of the other warpgroup."""
    op = matmul("832x768:s8", f"768x384:{weights}:any", "832x384:f16:ba")
    with few_sms("gpu"):
        attr = quantization(scales(128), None, Scale((0, 1), (1, 256)))
        testing.assert_correct(op, "gpu", attr, impl="hopper:quantized")


@pytest.mark.parametrize(
    ("src", "dtype", "tag", "scale_type", "zero_type"),
    [
        ("bf16", "u4", "ba", "bf16", "u8"),
        ("f16", "s8", "any", "f32", "s32"),
        *[
            pytest.param(src, dtype, tag, src, "s8" if dtype[0] == "s" else "u8", marks=exhaustive)
            for src, dtype, tag in itertools.product(("f16", "bf16"), ("s4", "u4", "s8", "u8"), ("any", "ab", "ba"))
        ],
    ],
)
def test_wgmma_rounds_each_scaled_weight_once(sm90_engine, src, dtype, tag, scale_type, zero_type):
    """Token m picks out row m. The zero points go beyond the weights' own range."""
    token, stored, scale, zero = map(as_dtype, (src, dtype, scale_type, zero_type))
    rng, (lowest, highest, *_), (least, most, *_) = numpy.random.default_rng(0), limits(stored), limits(zero)
    weights = rng.integers(lowest, highest, (64, 32), endpoint=True)
    points = rng.integers(max(least, -1000), min(most, 1000), (2, 32), endpoint=True)
    factors = nearest(rng.uniform(0.01, 1, (2, 32)), scale)
    attr = quantization(scales(32, scale), zeros(32, zero))
    pd = prims.PrimitiveDesc(matmul(f"64x64:{src}", f"64x32:{dtype}:{tag}", "f32"), sm90_engine, attr)
    result = testing.run(pd, src=numpy.eye(64), weights=weights, weights_scale=factors, weights_zero_point=points)
    scaled = ((weights - points.repeat(32, 0)) * factors.repeat(32, 0)).astype("f4").astype("f8")
    assert pd.impl_name == "hopper:quantized"
    numpy.testing.assert_array_equal(result["dst"], nearest(scaled, token))


@pytest.mark.parametrize(("dtype", "tag"), [("u4", "ab"), pytest.param("s4", "ba", marks=exhaustive)])
def test_the_integer_wgmma_takes_any_zero_point(sm90_engine, dtype, tag):
    rng = numpy.random.default_rng(0)
    src, weights = rng.integers(-128, 128, (20, 256)), rng.integers(0, 8, (256, 32))
    points = numpy.resize([-300, -121, -120, -113, -112, 0, 8, 120, 121, 128, 129, 255, 1000], (4, 32))
    op, attr = matmul("20x256:s8", f"256x32:{dtype}:{tag}", "f32"), quantization(scales(128), zeros(64))
    pd = prims.PrimitiveDesc(op, sm90_engine, attr, impl="hopper:quantized/128x32_swapped")
    result = testing.run(pd, src=src, weights=weights, weights_scale=0.5, weights_zero_point=points)["dst"]
    numpy.testing.assert_array_equal(result, src @ (weights - points.repeat(64, 0)) / 2)


def test_the_checker_allows_that_rounding_and_no_coarser_one():
    op, attr = matmul("4x128:f16", "128x64:s8", "f32"), quantization(scales(64))
    pd = prims.PrimitiveDesc(op, "cpu", attr)
    inputs = testing.make_inputs(pd)
    weights = inputs["weights"] * inputs["weights_scale"].repeat(64, 0)

    def passes(pd, dtype):
        dst = (inputs["src"].astype("f8") @ nearest(weights.astype("f8"), as_dtype(dtype))).astype("f4")
        return bool(testing.Checker(pd, inputs=inputs).check(pd, execute=lambda *_: {"dst": dst}))

    assert [passes(pd, dtype) for dtype in ("f32", "f16", "bf16")] == [True, True, False]


@pytest.mark.parametrize(("impl", "engine"), [("mma:quantized", "emulator"), ("mma:mixed_input", "emulator:gfx942")])
def test_the_other_kernels_round_no_weight(impl, engine):
    pd = prims.PrimitiveDesc(matmul("8x64:bf16", "64x32:s8:any", "f32"), engine, quantization(scales(32)), impl=impl)
    result = testing.run(pd, src=numpy.eye(8, 64), weights=127, weights_scale=1.0078125)
    assert (result["dst"] == 127 * 1.0078125).all()


BY_COLUMN, BY_TOKEN = ZeroPoint((-1,), dtype="u8"), ZeroPoint((0,), dtype="u8")
COMPENSATED = {
    "weights": (matmul("40x1x272:s8", "1x272x72:u8:cab", "f16"), quantization(Scale((2,)), BY_COLUMN, Scale((0,)))),
    "both, N-major": (matmul("300x200:u8", "200x160:u8:ab"), quantization(None, BY_COLUMN, None, BY_TOKEN)),
    "src, batches": (matmul("2x9x96:u8", "2x96x30:s8:acb", "f32"), quantization(Scale(), None, Scale(), ZeroPoint())),
}


@pytest.mark.parametrize("form", COMPENSATED)
def test_zero_points_on_wgmma(sm90_engine, form):
    op, attr = COMPENSATED[form]
    assert_passes(prims.PrimitiveDesc(op, sm90_engine, attr, impl="hopper:matmul"))


@pytest.mark.parametrize(("form", "arch"), [*zip(COMPENSATED, ("gfx1100", "gfx942", "sm_80"), strict=True)])
def test_zero_points_on_the_atoms(form, arch):
    op, attr = COMPENSATED[form]
    assert_passes(prims.PrimitiveDesc(op, f"emulator:{arch}", attr, impl="mma:matmul"))


@pytest.mark.parametrize(
    ("impl", "weights", "dtype", "points"),
    [
        ("mma:matmul", "u8", "u8", (255, 255)),  # the compensation wraps in s32
        ("mma:matmul", "u8", "s32", (-(2**31), 2**31 - 1)),
        ("mma:mixed_input", "u4", "s32", (-70_000, 300)),
    ],
)
def test_any_zero_points_give_the_exact_sum(kernel_engine, impl, weights, dtype, points):
    """The rows of src start at odd addresses."""
    k, rng = 20_001, numpy.random.default_rng(0)
    a, b = rng.integers(200, 256, (3, k)), rng.integers(0, 16, (k, 5))
    attr = quantization(None, ZeroPoint(dtype=dtype), None, ZeroPoint(dtype=dtype))
    op = matmul(f"3x{k}:u8", f"{k}x5:{weights}:ba", "s32" if dtype == "u8" else "f32")
    pd = prims.PrimitiveDesc(op, kernel_engine, attr, impl=impl)
    result = testing.run(pd, src=a, weights=b, src_zero_point=points[0], weights_zero_point=points[1])["dst"]
    exact = (a.astype(object) - points[0]) @ (b.astype(object) - points[1])
    numpy.testing.assert_array_equal(result, exact.astype("f8").astype(result.dtype))


@pytest.mark.parametrize("src", ["3x24x256:f8_e4m3", pytest.param("70x1x256:f8_e4m3", marks=exhaustive)])
def test_block_scaled_batches_are_one_matrix(sm90_engine, src):
    attr = quantization(Scale((0, 1), (128, 128)), None, Scale((0, 1, 2), (1, 1, 128)))
    assert_passes(prims.PrimitiveDesc(matmul(src, "256x128:f8_e4m3:any"), sm90_engine, attr, impl="hopper:matmul"))


BLOCKS = quantization(Scale((0, 1), (128, 128)), None, Scale((0, 1), (1, 128)))
MIXED = {
    "weight-only": (
        "gfx942",
        matmul("5x1152:f16", "1152x72:u4:ba"),
        quantization(scales(128, "f16"), zeros(64, "u8")),
        "*",
    ),
    "packed weights": ("gfx1201", matmul("40x96:bf16", "96x64:s4:Ba32b"), quantization(scales(32), zeros(32)), "*"),
    "scales on both": ("gfx1100", *ON_WGMMA["scales along K on both"][:2], "128x128x64"),
    "fp8 on MFMA": ("gfx942", matmul("48x256:f8_e4m3:ba", "256x128:f8_e4m3:ab"), BLOCKS, "*"),
    "fp8 without an instruction": ("sm_80", matmul("48x256:f8_e5m2", "256x128:f8_e4m3:ba"), BLOCKS, "*"),
    "int8 in blocks": ("sm_89", matmul("40x256:s8", "256x128:s8:ba", "f32"), BLOCKS, "*_unaligned"),
    "odd sizes, batches": (
        "sm_80",
        matmul("2x3x7x77:u8", "2x1x77x35:s4"),
        quantization(None, ZeroPoint((-1,), dtype="s4"), None, ZeroPoint()),
        "*",
    ),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("form", MIXED)
@pytest.mark.parametrize("engine", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_mixed_inputs(form, engine):
    arch, op, attr, instance = MIXED[form]
    engine = f"emulator:{arch}" if engine == "emulator" else engine
    assert_passes(prims.PrimitiveDesc(op, engine, attr, impl=f"mma:mixed_input/{instance}"))


@pytest.mark.parametrize("form", ["weight-only", pytest.param("fp8 on MFMA", marks=exhaustive)])
def test_the_mixed_input_trial_passes_and_finds_a_wrong_lane(monkeypatch, with_fault, form):
    arch, op, attr, _ = MIXED[form]
    pd, failures = prims.PrimitiveDesc(op, f"emulator:{arch}", attr, impl="mma:mixed_input"), []
    monkeypatch.setattr(mixed_input, "is_proven", lambda target: False)
    monkeypatch.setattr(blocklist, "add", lambda *failure: failures.append(failure))
    monkeypatch.setattr(self_test, "_passed", set())
    assert self_test.passes(pd, pd.engine) and not failures
    monkeypatch.setattr(self_test, "_passed", set())
    with with_fault("arch/mma_atoms.cuh", "lane / kSize * 4 + slot % 4", "lane / kSize * 4 + 3 - slot % 4"):
        self_test.passes(pd, pd.engine)
    assert "values of dst wrong" in failures[0][2]


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a", "sm_120", "gfx90a", "gfx942", "gfx1100", "gfx1201"])
def test_every_quantized_form_runs_on_matrix_cores_from_one_layout(arch):
    by_token, in_groups = Scale((0,), dtype="f16"), Scale((0, 2), (1, 256), "f16")
    forms = [
        ("f16", "u4", quantization(scales(128, "f16"), ZeroPoint(dtype="s8"))),
        ("bf16", "u8", quantization(Scale((2,)), BY_COLUMN)),
        ("bf16", "f8_e4m3", quantization(Scale((2,)))),
        ("u8", "s8", quantization(Scale(), None, Scale(), ZeroPoint())),
        ("u8", "u8", quantization(Scale((2,)), BY_COLUMN, by_token, BY_TOKEN)),
        ("s8", "u8", quantization(Scale((2,)), BY_COLUMN, in_groups)),
        ("s8", "s4", quantization(scales(128), None, in_groups)),
        ("u8", "u4", quantization(scales(64), zeros(64, "u8"), by_token, BY_TOKEN)),
        ("f8_e4m3", "f8_e4m3", quantization(Scale((1, 2), (128, 128)), None, Scale((0, 2), (1, 128)))),
        ("f8_e5m2", "f8_e4m3", quantization()),
    ]
    for (src, weights, attr), tag in itertools.product(forms, ("cab", "any")):
        ops = [matmul(f"{m}x1x1024:{src}", f"1x1024x512:{weights}:{tag}", "f16") for m in (1, 31, 700)]
        pds = [prims.PrimitiveDesc(op, prims.Target.named(arch), attr) for op in ops]
        assert all(pd.impl_name.startswith(("hopper:", "mma:")) for pd in pds), pds[-1].explain()
        assert len({pd.desc("weights") for pd in pds}) == 1, (src, weights)


@pytest.mark.parametrize(
    ("impl", "op", "attr", "reason"),
    [
        ("hopper:quantized", matmul("16x256:f16", "256x64:s4"), quantization(), "src has 16 rows"),
        ("hopper:quantized", matmul("64x384:f16", "384x64:s4"), quantization(scales(96)), "groups of 96 along K"),
        ("hopper:quantized", matmul("64x256:bf16", "256x64:u8"), quantization(None, zeros(64, "s8")), "not fit bf16"),
        ("hopper:quantized", matmul("64x32768:s8", "32768x64:s4"), quantization(), "adds only 16384 such"),
        ("hopper:matmul", matmul("64x256:s8", "256x64:s8:ba"), quantization(None, zeros(64)), "varies along K"),
        ("mma:mixed_input", matmul("64x256:s8", "256x64:s4"), quantization(scales(16)), "groups of 16 along K"),
        ("mma:mixed_input", matmul("64x256:f32", "256x64:s4"), quantization(), "src is f32"),
    ],
)
def test_a_refusal_gives_the_values(impl, op, attr, reason):
    with pytest.raises(prims.Unimplemented, match=reason):
        prims.PrimitiveDesc(op, H100, attr, impl=impl)


def test_timed_zero_points_lie_among_the_weights():
    pd = prims.PrimitiveDesc(matmul("4x256:s8", "256x64:u4"), "cpu", quantization(scales(64), zeros(64, "u8")))
    points = Workload(pd, pd.engine).sets("weights_zero_point", pd.desc("weights_zero_point"))[0].to_numpy()
    assert 0 < points.min() < points.max() <= 15
