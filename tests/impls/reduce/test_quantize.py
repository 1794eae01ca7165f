"""Dynamic scales in a reorder, a normalization and a product, on every implementation that takes them."""

import numpy
import pytest

import prims
from prims import Attr, MemoryDesc, Scale, post_ops, testing

D = MemoryDesc.parse
MX, NVFP4 = Scale((0, 1), (1, 32), "e8m0", "floor"), Scale((0, 1), (1, 16), "f8_e4m3", "amax")
BY_ROW, WHOLE = Scale(0, dynamic="amax"), Scale(dynamic="amax")


def check(op, engine, form, first, **more):
    attr = Attr(scales={"dst": form, **more.pop("scales", {})}, **more)
    names = testing.assert_correct(op, engine, attr, impl=None)
    assert names[0].startswith(first), names


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("src", "dst", "form", "first"),
    [
        ("37x96:bf16", "f4_e2m1", MX, "single_pass"),
        ("96x37:f32:ba", "f8_e5m2", Scale((0, 1), (32, 1), "e8m0", "ceil"), "single_pass"),
        ("5x1000:f16", "s8", BY_ROW, "single_pass"),
        ("256x40:bf16", "s4", Scale((0, 1), (128, 1), "bf16", "amax"), "single_pass"),
        ("300x300:bf16", "f8_e4m3", WHOLE, "two_passes"),
        *[
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("7x3x256:f16", "s4", Scale((0, 1, 2), (1, 1, 128), "f16", "amax"), "single_pass"),
                ("256x384:bf16", "f8_e4m3", Scale((0, 1), (128, 128), "f32", "ceil"), "single_pass"),
                ("9x35:f32", "f4_e2m1", Scale((0, 1), (3, 5), "f8_e4m3", "amax"), "two_passes"),
                ("5000x24:f32", "u8", Scale(1, dynamic="amax"), "two_passes"),
                ("3x197:f16", "s8", BY_ROW, "single_pass"),
                ("scalar:f32", "s8", WHOLE, ""),
            ]
        ],
    ],
    ids=str,
)
def test_reorder(kernel_engine, src, dst, form, first):
    check(prims.Reorder(D(src), dst_dtype=dst), kernel_engine, form, f"generic:quantize/{first}" if first else "")


def test_nvfp4_takes_its_global_scale_on_src_or_as_a_post_op(engine):
    op = prims.Reorder(D("19x48:bf16"), dst_dtype="f4_e2m1")
    first = "reference" if engine.kind == "cpu" else "generic:quantize/single_pass"
    check(op, engine, NVFP4, first, scales={"src": Scale()}, post_ops=[post_ops.Binary("mul", D("1x1:f32"))])


@pytest.mark.parametrize(("rounding", "first"), [("nearest", "staged"), ("stochastic", "two_passes")])
def test_reorder_into_a_packed_layout(kernel_engine, rounding, first):
    op, form = prims.Reorder(D("64x40:bf16:ba"), D("64x40:f4_e2m1:Ba32b")), MX.replace(groups=(32, 1))
    check(op, kernel_engine, form, f"generic:quantize/{first}", rounding=rounding)


@pytest.mark.parametrize("src", ["0x8:f32", "3x0:f32", "5x12:f64", "5x12:s4", "5x12:f32:aB8b"])
def test_the_catch_all_takes_the_rest(engine, src):
    check(prims.Reorder(D(src), dst_dtype="s8"), engine, BY_ROW, ("generic:reorder", "reference"))


@pytest.mark.parametrize("rule", ["floor", "ceil", "amax"])
def test_zeros_extremes_and_non_finite_groups(kernel_engine, rule):
    src = numpy.zeros((8, 32), "f4")
    src[1:, 3] = [1e-45, 1e-38, 3.4e38, numpy.inf, numpy.nan, -6, 6.0000005]
    op, form = prims.Reorder(D("8x32:f32"), dst_dtype="f4_e2m1"), NVFP4 if rule == "amax" else MX.replace(dynamic=rule)
    expected = testing.run(prims.PrimitiveDesc(op, "cpu", attr := Attr(scales={"dst": form})), src=src)
    for pd in prims.PrimitiveDesc(op, kernel_engine, attr).alternatives():
        for name, values in testing.run(pd, src=src).items():
            numpy.testing.assert_array_equal(values.astype("f8"), expected[name].astype("f8"), pd.instance_name)


@pytest.mark.parametrize(
    ("length", "dst", "form", "first"),
    [
        (768, "f8_e4m3", BY_ROW, "generic:normalization_lines"),
        (2880, "f4_e2m1", MX, "generic:normalization_lines"),
        (35, "s8", WHOLE, "nested:requantize"),
        pytest.param(
            4096,
            "s8",
            Scale((0, 1), (1, 128), dynamic="amax"),
            "generic:normalization_lines",
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=str,
)
def test_layer_normalization(kernel_engine, length, dst, form, first):
    op = prims.LayerNormalization(D(f"5x{length}:bf16"), D(f"{length}:bf16"), rms=dst != "s8", dst_dtype=dst)
    check(op, kernel_engine, form, first)


@pytest.mark.parametrize("kind", [prims.Matmul, pytest.param(prims.InnerProduct, marks=pytest.mark.exhaustive)])
def test_products(kernel_engine, kind):
    op = kind(D("24x64:f16"), D("64x64:f16:any"), D("64:f32"), dst_dtype="f8_e4m3")
    attr = Attr([post_ops.Eltwise("relu")], scales={"dst": MX})
    names = testing.assert_correct(op, kernel_engine, attr, every_instance=False)
    assert [name.partition("/")[0] for name in names] == ["nested:requantize", "generic:requantize"]


def test_the_checker_sees_a_wrong_scale_and_a_wrong_element():
    pd = prims.PrimitiveDesc(prims.Reorder(D("4x64:f32"), dst_dtype="f4_e2m1"), "cpu", Attr(scales={"dst": MX}))

    def under(rule, flips=False):
        def execute(_, inputs):
            other = prims.PrimitiveDesc(pd.op, "cpu", Attr(scales={"dst": MX.replace(dynamic=rule)}))
            outputs = testing.run(other, **inputs)
            return outputs | {"dst": outputs["dst"][::-1] if flips else outputs["dst"]}

        return testing.Checker(pd).check(pd, execute=execute)

    assert under("floor")
    assert under("ceil").message.startswith("dst_scale[") and under("floor", flips=True).message.startswith("dst[")
