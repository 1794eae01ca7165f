"""MXFP4, MXFP8 and NVFP4 in a matmul, on each implementation that has matrix cores."""

import numpy
import pytest

import prims
from prims import Attr, MemoryDesc, Scale, post_ops, testing
from prims.memory import as_dtype

FORMATS = {
    "mxfp4": ("f4_e2m1", 32, "e8m0"),
    "mxfp8": ("f8_e4m3", 32, "e8m0"),
    "nvfp4": ("f4_e2m1", 16, "f8_e4m3"),
    "fp4": ("f4_e2m1", 64, "f32"),
    "fp8_16": ("f8_e5m2", 16, "f8_e4m3"),
}
ENGINES = {"hopper:quantized": "emulator:sm_90a", "mma:quantized": "emulator", "mma:mixed_input": "emulator:gfx942"}


def problem(src, weights, tag="any", m=20, k=320, n=72, chain=()):
    scales, types = {}, []
    for name, form, groups in (("src", src, lambda size: (1, size)), ("weights", weights, lambda size: (size, 1))):
        dtype, size, scale = FORMATS.get(form, (form, 0, ""))
        types.append(dtype)
        scales |= {name: Scale((-2, -1), groups(size), scale)} if size else {}
    op = prims.Matmul(MemoryDesc((m, k), types[0]), MemoryDesc((k, n), types[1], tag), dst_dtype="f32")
    return op, Attr(chain, scales)


def cases(*usual):
    for impl in ENGINES:
        for src in ("bf16", "f16"):
            for weights in FORMATS:
                for tag in ("any", "ba", "ab"):
                    marks = () if (impl, src, weights, tag) in usual else pytest.mark.exhaustive
                    if (src, weights) != ("f16", "fp8_16") or impl == "hopper:quantized":  # which alone may round
                        yield pytest.param(impl, src, weights, tag, marks=marks)


@pytest.mark.parametrize(
    ("impl", "src", "weights", "tag"),
    [
        *cases(
            ("hopper:quantized", "bf16", "nvfp4", "any"),
            ("mma:quantized", "bf16", "mxfp4", "any"),
            ("mma:quantized", "f16", "nvfp4", "ba"),
            ("mma:mixed_input", "bf16", "nvfp4", "ba"),
        )
    ],
)
def test_weight_only(impl, src, weights, tag):
    op, attr = problem(src, weights, tag, n=96)
    testing.assert_correct(op, ENGINES[impl], attr, impl=impl, every_instance=False)


@pytest.mark.gpu
@pytest.mark.parametrize("tag", ["any", "ba"])
@pytest.mark.parametrize("form", ["mxfp4", "mxfp8", "nvfp4"])
@pytest.mark.parametrize(("is_weight_only", "m"), [(True, 5), (True, 300), (False, 70)])
def test_on_the_gpu(form, tag, is_weight_only, m):
    op, attr = problem("bf16" if is_weight_only else form, form, tag, m=m, k=2880, n=416)
    testing.assert_correct(op, "gpu", attr, skip="generic:*", every_instance=False)


@pytest.mark.parametrize(
    ("src", "weights", "first"),
    [
        ("mxfp4", "mxfp4", "nested:block_scaled"),
        *[
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("nvfp4", "nvfp4", "nested:block_scaled"),
                ("mxfp8", "mxfp8", "nested:block_scaled"),
                ("mxfp8", "bf16", "nested:block_scaled"),
                ("f8_e4m3", "mxfp4", "nested:block_scaled"),
                ("f4_e2m1", "f4_e2m1", "nested:block_scaled"),
                ("mxfp4", "f16", "mma:mixed_input"),
                ("mxfp8", "fp4", "mma:mixed_input"),
                ("s8", "fp4", "mma:mixed_input"),
                ("f32", "mxfp4", "generic:"),
            ]
        ],
    ],
)
def test_both_factors(kernel_engine, src, weights, first):
    op, attr = problem(src, weights, "ba", chain=[post_ops.Binary("mul", MemoryDesc((1, 1), "f32"))])
    if src in ("f8_e4m3", "f4_e2m1"):
        attr = attr.replace(scales={**attr.scales, "src": Scale(0)})
    names = testing.assert_correct(op, kernel_engine, attr, every_instance=False)
    assert names[0].startswith((first, "hopper:quantized")), names


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx90a", "gfx942", "gfx1100"])
@pytest.mark.parametrize("form", ["mxfp4", "mxfp8", "nvfp4"])
def test_every_format_reaches_the_matrix_cores_from_one_packing(target, form):
    layouts = set()
    for src in ("bf16", "f16", form):
        for m in (1, 64, 4096):
            op, attr = problem(src, form, m=m, k=2880, n=5760)
            pd = prims.PrimitiveDesc(op, prims.Target.named(target), attr)
            assert "mma:" in pd.instance_name or "hopper:" in pd.instance_name, pd.explain()
            layouts.add(pd.desc("weights"))
    assert len(layouts) == 1


@pytest.mark.parametrize("impl", ENGINES)
def test_every_code_of_a_weight_and_of_a_scale(impl):
    """One token for each k picks out the scaled weights, which are exact."""
    op, attr = problem("bf16", "mxfp4", "ba" if "mixed" in impl else "any", m=32, k=32, n=256)
    weights = (numpy.add.outer(range(32), range(256)) % 16).astype("u1").view(as_dtype("f4_e2m1").numpy).astype("f8")
    scales = numpy.arange(256, dtype="u1").view(as_dtype("e8m0").numpy).astype("f8")[None]
    weights[:, 253:255] = weights[:, 253:255].clip(-1.5, 1.5)  # an overflow would spread through its column
    pd = prims.PrimitiveDesc(op, ENGINES[impl], attr, impl=impl)
    result = testing.run(pd, src=numpy.eye(32), weights=weights, weights_scale=scales)["dst"]
    numpy.testing.assert_array_equal(result[:, 2:], (weights * scales)[:, 2:])
    numpy.testing.assert_allclose(result[:, :2], (weights * scales)[:, :2], atol=2.0**-126)


@pytest.mark.parametrize("src", ["bf16", pytest.param("f16", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("impl", ["hopper:quantized", "mma:quantized"])
def test_every_code_of_an_e4m3_scale(impl, src):
    op, attr = problem(src, "nvfp4", m=32, k=32, n=256)
    weights = (numpy.add.outer(range(32), range(256)) % 16).astype("u1").view(as_dtype("f4_e2m1").numpy).astype("f8")
    scales = numpy.arange(256, dtype="u1").view(as_dtype("f8_e4m3").numpy).astype("f8")
    scales = numpy.stack([scales, -scales])
    pd = prims.PrimitiveDesc(op, ENGINES[impl], attr, impl=impl)
    result = testing.run(pd, src=numpy.eye(32), weights=weights, weights_scale=scales)["dst"]
    numpy.testing.assert_array_equal(result, weights * scales.repeat(16, 0))
