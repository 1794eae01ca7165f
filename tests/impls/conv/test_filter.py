"""The tiled filter kernel, for the filter kind and for convolutions of one channel."""

import numpy as np
import pytest

import prims
from prims import Attr, Convolution, Filter, PrimitiveDesc, Target, post_ops
from prims.testing import assert_correct, make_inputs, run

T = prims.MemoryDesc.parse


def filter(src, weights, padding="same", **keywords):
    return Filter(T(src), T(weights), padding=padding, **keywords)


PROBLEMS = {
    "a line, in several chunks of taps": filter("5000:f32", "75:f32", "full", flip=True),
    "ragged tiles": filter("70x150:f32", "5x4:f32", mode="reflect"),
    "planes": filter("7x19x70:f64", "3x2x5:f64", mode="circular", flip=True),
    "complex": filter("20x70:c64", "7x19:c64", value=1, value_imag=-2, conjugate=True),
    "complex with real taps": filter("9x9x40:c128", "2x3x3:f32", mode="symmetric"),
    "real with complex taps": filter("300:f16", "9:c64", "valid"),
    "columns of a batch": filter("3x40x50:f32", "1x9x1:f32", mode="replicate"),
    "interleaved colours": filter("30x40x3:u8", "3x3x1:f64", mode="symmetric", dst_dtype="u8"),
    "column-major integers": filter("50x20:s16:ba", "3x5:s8", value=-7),
    "too tall for a tile": filter("6x40:c128", "201x40:f64"),
    "padding without taps": filter("5x6x20:s64", "1x1x3:s64", ((1, 2), 0, 1), mode="circular"),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("op", PROBLEMS.values(), ids=PROBLEMS)
def test_filters(kernel_engine, exhaustive, op):
    assert_correct(op, kernel_engine, impl="generic:filter_tiled", every_instance=exhaustive)


@pytest.mark.parametrize(
    ("dims", "taps", "small"),
    [("4096x4096", "5x5", "40x150"), ("16777216", "63", "2500"), ("256x256x256", "5x5x5", "6x20x140")],
)
def test_the_tiles_of_large_problems_give_the_catch_alls_bits(kernel_engine, monkeypatch, dims, taps, small):
    from prims.impls.conv.filter import tiled

    large = tiled.Sliding.of(filter(f"{dims}:f32", f"{taps}:f32"), Attr())
    shape = tiled._shape(large, next(tiled._arrangements(large)))
    monkeypatch.setattr(tiled, "_shape", lambda *_: shape)
    op = filter(f"{small}:f32", f"{taps}:f32", mode="reflect")
    fast, plain = (PrimitiveDesc(op, kernel_engine, impl=name) for name in ("generic:filter_tiled", "generic:filter"))
    assert "x16_" in fast.instance_name or "x8_" in fast.instance_name
    inputs = make_inputs(fast)
    np.testing.assert_array_equal(run(fast, **inputs)["dst"], run(plain, **inputs)["dst"])


@pytest.mark.parametrize("op", [filter("2x3:f32", "7x9:f32", mode="reflect"), filter("4x4x4x4:u8", "2x2x2x2:u8")])
def test_the_catch_all_takes_the_rest(kernel_engine, op):
    assert assert_correct(op, kernel_engine) == ["generic:filter"]


@pytest.mark.parametrize(
    ("op", "attr"),
    [
        (
            Convolution(T("2x1x20x70:f16"), T("1x1x5x3:f16"), T("1:f32"), padding="full", flip=True, beta=1),
            Attr([post_ops.Eltwise("relu")], {"weights": prims.Scale()}),
        ),
        (Convolution(T("2x1x300:c64"), T("1x1x20:c64"), padding=((3, 30),), prop="backward_data"), Attr()),
        (Convolution(T("2x3x9x40:u16"), T("3x1x3x3:s8"), padding=1, padding_mode="circular", groups=3), Attr()),
    ],
    ids=["epilogue", "dgrad", "depthwise"],
)
def test_convolutions(kernel_engine, op, attr):
    assert_correct(op, kernel_engine, attr, impl="generic:conv_filter", every_instance=False)


@pytest.mark.parametrize("arch", ["sm_86", "sm_90a", "gfx942", "gfx1100"])
@pytest.mark.parametrize("dtype", ["f16", "f32", "f64", "c64", "u8", "s16"])
def test_one_channel_takes_a_direct_kernel_everywhere(arch, dtype):
    for sizes, taps in (("1000000", "255"), ("1024x1024", "31x31"), ("128x128x128", "11x11x11")):
        op = Convolution(T(f"1x1x{sizes}:{dtype}"), T(f"1x1x{taps}:{dtype}"), padding="same")
        assert PrimitiveDesc(op, Target.named(arch)).impl_name == "generic:conv_filter"
        op = filter(f"{sizes}:{dtype}", f"{taps}:{dtype}", mode="symmetric")
        assert PrimitiveDesc(op, Target.named(arch)).impl_name == "generic:filter_tiled"
