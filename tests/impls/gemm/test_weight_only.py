"""Matmul on quantized weights. With a GPU the same tests run there."""

import ml_dtypes
import numpy
import pytest

import prims
from prims import MemoryDesc, Scale, ZeroPoint, testing
from prims.dispatch import blocklist, self_test
from prims.impls.gemm.weight_only import matmul as quantized
from prims.impls.gemm.weight_only.tiles import all_tiles
from prims.memory import as_dtype

IMPL = "mma:quantized"
H100 = prims.Target.named("sm_90a")


def matmul(src, weights, **more):
    return prims.Matmul(MemoryDesc.parse(src), MemoryDesc.parse(weights), **more)


def quantization(scale=None, zero_point=None, **more):
    scales, zero_points = [{"weights": form} if form else {} for form in (scale, zero_point)]
    return prims.Attr(scales=scales, zero_points=zero_points, **more)


def groups(size, dtype=None, form=Scale, columns=1):
    return form((-2, -1), (size, columns), dtype)


def zeros(size, dtype=None):
    return groups(size, dtype, ZeroPoint)


def assert_passes(pd):
    report = testing.check(pd)
    assert report, f"{pd.instance_name}: {report.message}"


def every_value(name):
    if name.startswith("f8"):
        return numpy.arange(256, dtype="u1").view(as_dtype(name).numpy).astype("f8")
    count = 2 ** int(name[1])
    return numpy.arange(count) - (count // 2 if name[0] == "s" else 0)


@pytest.mark.sampled(4)
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("src", ["f16", "bf16"])
@pytest.mark.parametrize("dtype", ["s4", "u4", "s8", "u8", "f8_e4m3", "f8_e5m2"])
def test_every_value_is_dequantized_exactly(kernel_engine, src, dtype):
    """Token m picks out row m, and every value comes by in each place of a word.

    A value that is not finite spoils the rest of its column, so those have columns of their own.
    """
    values = every_value(dtype)
    finite = numpy.resize(values[numpy.isfinite(values)], (4, len(values) // 4)).repeat(2, 0)
    others = [numpy.where(numpy.eye(8, 2), value, 0) for value in values[~numpy.isfinite(values)]]
    weights = numpy.hstack([finite, *others]).repeat(16 // as_dtype(dtype).bits, 1)
    op = matmul(f"8x8:{src}", f"8x{weights.shape[1]}:{dtype}:any", dst_dtype="f32")
    pd = prims.PrimitiveDesc(op, kernel_engine, impl=f"{IMPL}/8x32x512*")
    result = testing.run(pd, src=numpy.eye(8), weights=weights.astype(op.weights.dtype.numpy))["dst"]
    numpy.testing.assert_array_equal(result, (numpy.eye(8)[:, :, None] * weights).sum(1))


@pytest.mark.parametrize(("src", "dtype"), [("bf16", "s4"), ("f16", "u4"), ("bf16", "u8"), ("f16", "s8")])
def test_any_zero_point_is_subtracted_exactly(kernel_engine, src, dtype):
    """Those outside the weights' own range too, of which the dequantizer takes only a part."""
    points = numpy.array([-(2**20), -257, -129, -128, -9, -8, -1, 0, 7, 16, 55, 56, 63, 64, 127, 128, 255, 256, 2049])
    points = numpy.resize(points, (2, 32))
    weights = numpy.resize(every_value(dtype)[::-1], (32, 64)).T
    src_values = numpy.eye(64)[5::8] * 2
    op = matmul(f"8x64:{src}", f"64x32:{dtype}:any", dst_dtype="f32")
    pd = prims.PrimitiveDesc(op, kernel_engine, quantization(groups(64), zeros(32)), impl=f"{IMPL}/8x32x512*")
    result = testing.run(pd, src=src_values, weights=weights, weights_scale=0.25, weights_zero_point=points)["dst"]
    numpy.testing.assert_array_equal(result, src_values @ (weights - points.repeat(32, 0)) / 4)


FUSED = [prims.post_ops.Binary("add", MemoryDesc((2, 3, 50), "f32")), prims.post_ops.Eltwise("relu")]
FORMS = {
    "packed, 4-bit zero points": (
        "13x1152:bf16",
        "1152x80:u4:any",
        quantization(groups(128, "bf16"), zeros(128, "u4")),
    ),
    "K-major, unequal groups": ("9x1152:f16", "1152x72:s4:ba", quantization(groups(96, "f16"), zeros(384, "s4"))),
    "K-major, 8 bits": ("3x592:bf16", "592x37:u8:ba", quantization(Scale((1,)), ZeroPoint((1,), dtype="u8"))),
    "N-major": ("20x320:bf16", "320x96:u4:ab", quantization(groups(32, "f8_e4m3"), ZeroPoint())),
    "N-major, 8 bits": ("7x576:f16", "576x48:f8_e4m3:ab", quantization(groups(64, "f64", columns=16))),
    "copied operands": ("5x77:f16:ba", "77x35:s4:ab", quantization(Scale(), ZeroPoint((1,), dtype="s4"))),
    "batched and fused": ("2x3x128:bf16", "1x128x50:s8:any", quantization(Scale((1,), (32,)), post_ops=FUSED)),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("form", FORMS)
def test_forms(kernel_engine, form):
    src, weights, attr = FORMS[form]
    assert_passes(prims.PrimitiveDesc(matmul(src, weights, dst_dtype="f32"), kernel_engine, attr, impl=IMPL))


def test_the_ring_turns_and_the_sum_splits(kernel_engine):
    op = matmul("17x2944:bf16", "2944x34:s4:any", bias=MemoryDesc((34,), "f32"))
    attr = prims.Attr(scales={"src": Scale((0,)), "weights": groups(128, "bf16")})
    found = prims.PrimitiveDesc(op, kernel_engine, attr, impl=f"{IMPL}/16x128x256*").alternatives()
    whole, split = sorted(found, key=lambda pd: pd.plan.name)[:2]
    assert "split" in split.plan.name and "split" not in whole.plan.name
    assert_passes(whole)
    assert_passes(split)


def test_tiles(sample):
    for tile in sample(all_tiles(), 2):
        op = matmul(f"{tile.m - 1}x{tile.k + 128}:bf16", f"{tile.k + 128}x{tile.n + 8}:s4:any")
        target = "emulator:sm_100"  # it has room for every tile
        assert_passes(prims.PrimitiveDesc(op, target, quantization(groups(128)), impl=f"{IMPL}/{tile.name}"))


def test_more_tokens_than_one_rasterization_group():
    op = matmul("1100x32:f16", "32x16:s8:any")
    pd = prims.PrimitiveDesc(op, "emulator", impl=f"{IMPL}/16x64*")
    assert next(pd.plan.launches()).grid[2] > 1
    assert_passes(pd)


def test_packing_once_serves_any_address():
    rng, engine = numpy.random.default_rng(0), prims.Engine("emulator")
    weights, scales = rng.integers(-8, 8, (64, 32), "i1"), rng.integers(1, 4, 65).astype("f4")[1:].reshape(2, 32)
    src = rng.integers(-3, 4, 129).astype(ml_dtypes.bfloat16)[1:].reshape(2, 64)
    op = matmul("2x64:bf16", "64x32:s4:any", dst_dtype="f32")
    pd = prims.PrimitiveDesc(op, engine, quantization(groups(32)), impl=IMPL)
    packed = prims.ops.reorder(weights, pd.desc("weights"))
    result = prims.Primitive(pd).execute(src=src, weights=packed, weights_scale=scales)["dst"]
    numpy.testing.assert_array_equal(result, src.astype("f4") @ (weights * scales.repeat(32, 0)))


@pytest.mark.parametrize(("n", "k"), [(14336, 4096), (4096, 14336), (1024, 4096)])
def test_one_packing_and_few_kernels_serve_every_m(n, k):
    layouts, sources = set(), set()
    for m in [*range(1, 130, 3), 200, 256, 500, 1024, 4096]:
        pd = prims.PrimitiveDesc(matmul(f"{m}x{k}:bf16", f"{k}x{n}:s4:any"), H100, quantization(groups(128)))
        assert pd.impl_name == (IMPL if m <= 16 else "hopper:quantized")
        assert all(isinstance(step, prims.Launch) for step in pd.plan.steps)
        layouts.add(pd.desc("weights"))
        sources |= {launch.source for launch in pd.plan.launches()}
    assert layouts == {MemoryDesc((k, n), "s4", "Ba32b")}
    assert len(sources) <= 10


def test_its_trial_passes_and_finds_a_wrong_dequantizer(monkeypatch, with_fault):
    monkeypatch.setattr(quantized, "is_proven", lambda target: False)
    monkeypatch.setattr(blocklist, "add", lambda *failure: failures.append(failure))
    pd, failures = prims.PrimitiveDesc(matmul("3x64:bf16", "64x32:s4:any"), "emulator", impl=IMPL), []
    monkeypatch.setattr(self_test, "_passed", set())
    assert self_test.passes(pd, pd.engine) and not failures
    monkeypatch.setattr(self_test, "_passed", set())
    with with_fault("gemm/weight_only/dequantize.cuh", "u32(zero + kSignBit)", "u32(zero)"):
        self_test.passes(pd, pd.engine)
    assert "values of dst wrong" in failures[0][2]


@pytest.mark.parametrize("tag", ["any", "ab", "ba"])
@pytest.mark.parametrize("m", [1, 500])
def test_the_bulkiest_form_fits_the_least_shared_memory(m, tag):
    op, target = matmul(f"{m}x4096:f16", f"4096x4096:u8:{tag}"), prims.Target.named("sm_86")
    pd = prims.PrimitiveDesc(op, target, quantization(groups(32, "f64"), zeros(32)))
    assert pd.impl_name == IMPL and all(launch.shared_bytes <= target.shared_bytes for launch in pd.plan.launches())


def test_no_scratchpad_means_no_split():
    op = matmul("8x8192:f16", "8192x256:u4:ba")
    assert prims.PrimitiveDesc(op, H100).scratchpad_bytes > 0
    pd = prims.PrimitiveDesc(op, H100, prims.Attr(max_scratchpad=0))
    assert (pd.impl_name, pd.scratchpad_bytes) == (IMPL, 0)


def test_the_examples_reach_every_tile():
    found = [prims.PrimitiveDesc(op, H100, attr, impl=IMPL) for op, attr in quantized.Quantized().examples(H100)]
    names = {each.plan.name for pd in found for each in pd.alternatives()}
    assert {tile.name for tile in all_tiles()} <= names


@pytest.mark.parametrize(
    ("src", "weights", "attr", "reason"),
    [
        ("4x64:f32", "64x32:s4", quantization(), "src is f32, but needs f16 or bf16"),
        ("4x64:f16", "64x32:s4", quantization(groups(16)), "weights_scale has groups of 16 along K"),
        ("4x64:f16", "64x32:f8_e4m3", quantization(None, ZeroPoint()), "weights is f8_e4m3 with a zero point"),
        ("2x4x64:f16", "2x64x32:s8", quantization(), "has batch dims"),
        ("4x64:f16", "64x32:s8", prims.Attr(scales={"src": groups(1)}), "src's scale varies along K"),
    ],
)
def test_what_it_declines_still_runs(src, weights, attr, reason):
    pd = prims.PrimitiveDesc(matmul(src, weights), "emulator", attr)
    assert pd.impl_name.startswith(("generic:", "mma:mixed_input")) and reason in str(pd.explain())


def test_bad_scales_name_the_argument_and_both_values():
    op = matmul("4x256:f16", "256x32:s8")
    with pytest.raises(prims.InvalidArguments, match="weights_scale: the group size 96 does not divide 256"):
        prims.PrimitiveDesc(op, H100, quantization(groups(96)))
    with pytest.raises(prims.InvalidArguments, match="weights_zero_point: the group size 96 does not divide 256"):
        prims.PrimitiveDesc(op, H100, quantization(None, zeros(96)))
    src, weights, transposed = numpy.ones((4, 256), "f2"), numpy.ones((256, 32), "i1"), numpy.ones((32, 2), "f4")
    with pytest.raises(prims.InvalidArguments, match=r"weights_scale(?=.*\(32, 2\))(?=.*\(2, 32\))"):
        prims.ops.matmul(src, weights, attr=quantization(groups(128)), weights_scale=transposed)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100", "sm_120"])
def test_it_starts_early_only_where_the_target_does(arch):
    target = prims.Target.named(arch)
    pd = prims.PrimitiveDesc(matmul("8x8192:f16", "8192x256:s8:any"), target, impl="mma:quantized/*_split*")
    assert [launch.early_start for launch in pd.plan.launches()] == [arch == "sm_90a"] * 2
