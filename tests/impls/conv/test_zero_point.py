"""Zero points on an integer convolution's factors, on the kernels that multiply the stored values."""

import numpy
import pytest

import prims
from prims import Attr, Convolution, MemoryDesc, Scale, ZeroPoint
from prims.testing import assert_correct

D = MemoryDesc.parse


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("impl", "src", "weights", "options", "axes"),
    [
        ("generic:depthwise", "2x8x9x7:u8:nhwc", "8x1x3x3:s8", {"groups": 8, "padding": ((2, 0), (1, 3))}, (1,)),
        ("generic:depthwise", "1x2x5x16:u8:nchw", "2x1x1x3x3:s8", {"padding": 1, "flip": True, "dilation": 2}, ()),
        ("mma:conv", "2x32x11:s8:nwc", "16x16x4:s8:any", {"groups": 2, "stride": 3, "padding": ((5, 2),)}, (1,)),
        ("mma:conv", "1x400x5:u8:nwc", "8x400x2:s8", {"padding": 1}, (1,)),
        ("mma:conv", "1x16x2x3x4:u8:ncdhw", "8x16x3x3x3:s8", {"padding": 1}, ()),
    ],
)
@pytest.mark.parametrize("scales", [{}, {"src": Scale()}], ids=["exact", "scaled"])
def test_it_matches_the_reference(kernel_engine, impl, src, weights, options, axes, scales):
    op, attr = Convolution(D(src), D(weights), **options), Attr(scales=scales, zero_points={"src": ZeroPoint(axes)})
    assert assert_correct(op, kernel_engine, attr, impl=impl, every_instance=False)


def test_padding_is_a_real_zero(kernel_engine):
    op = Convolution(D("1x2x5:u8:nwc"), D("2x1x3:s8"), groups=2, padding=1)
    pd = prims.PrimitiveDesc(op, kernel_engine, Attr(zero_points={"src": ZeroPoint()}), impl="generic:depthwise")
    dst = prims.testing.run(pd, src=130, weights=[1, 10, 100], src_zero_point=128)["dst"]
    numpy.testing.assert_array_equal(dst[0], [[220, 222, 222, 222, 22]] * 2)


def test_the_table_does_not_grow_with_the_image():
    op = Convolution(D("1x64x2000x2000:u8:nhwc"), D("64x64x3x3:s8:any"), padding=1)
    pd = prims.PrimitiveDesc(op, prims.Target.named("sm_90a"), Attr(zero_points={"src": ZeroPoint()}))
    assert (pd.impl_name, pd.scratchpad_bytes) == ("hopper:conv", 3 * 3 * 64 * 8)


def test_the_table_shares_the_scratchpad_with_copies_and_partials(kernel_engine):
    op = Convolution(D("1x512x3x3:u8:nchw"), D("16x512x3x3:s8:oihw"), padding=1)
    attr = Attr(zero_points={"src": ZeroPoint((1,))})
    assert assert_correct(op, kernel_engine, attr, impl="mma:conv/*transpose*_split*", every_instance=False)


@pytest.mark.parametrize(
    ("impl", "src", "weights", "options", "zero_points"),
    [
        ("mma:conv", "2x64x9:u8:nwc", "2x8x32x3:u8", {"padding": 1}, {"src": (1,), "weights": (0, 1)}),
        ("mma:conv", "1x5x6x7:s8:nchw", "8x5x2x3:s8", {"stride": 2, "padding": 1}, {"weights": (0,)}),
        ("mma:narrow_conv", "1x3x9x9:u8:nhwc", "16x3x3x3:u8", {"padding": 1}, {"src": (), "weights": ()}),
        ("generic:depthwise", "1x8x9:u8:nwc", "8x1x3:u8", {"groups": 8, "padding": 1}, {"src": (), "weights": (0,)}),
    ],
)
@pytest.mark.parametrize("dtype", ["u8", pytest.param("s32", marks=pytest.mark.exhaustive)])
def test_a_zero_point_on_the_weights(kernel_engine, impl, src, weights, options, zero_points, dtype):
    attr = Attr(zero_points={name: ZeroPoint(axes, dtype=dtype) for name, axes in zero_points.items()})
    assert assert_correct(
        Convolution(D(src), D(weights), **options), kernel_engine, attr, impl=impl, every_instance=False
    )


@pytest.mark.parametrize(
    ("weights", "options", "zero_points"),
    [
        ("8x16x4x5:s8", {"stride": (2, 3), "padding": ((1, 0), (2, 3))}, {"src": (1,)}),
        ("2x40x8x2x3:u8", {"stride": (3, 2), "dilation": (1, 2), "flip": True}, {"src": (), "weights": (0, 1)}),
    ],
)
def test_a_strided_deconvolution(kernel_engine, weights, options, zero_points):
    op = prims.Deconvolution(D("1x16x7x8:u8:nhwc"), D(weights), **options)
    attr = Attr(zero_points={name: ZeroPoint(axes) for name, axes in zero_points.items()})
    assert assert_correct(op, kernel_engine, attr, impl="nested:deconv", every_instance=False)


def test_both_zero_points_on_hopper(sm90_engine):
    op = Convolution(D("1x64x6x6:u8:nhwc"), D("32x64x3x3:u8:any"), D("32:f32"), padding=1, dst_dtype="f16")
    attr = Attr(scales={"src": Scale()}, zero_points={"src": ZeroPoint(), "weights": ZeroPoint((0,))})
    assert assert_correct(op, sm90_engine, attr, impl="hopper:conv", every_instance=False)
