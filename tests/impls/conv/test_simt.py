"""The SIMT implicit GEMM: every pass and way of reading an operand, stride phases, split-K, and what it declines."""

import numpy
import pytest

import prims
from prims import Attr, Scale, ZeroPoint, post_ops, testing
from prims.dispatch.program import kernel_source
from prims.runtime.compilers import compile_kernel

D = prims.MemoryDesc.parse
NAME = "generic:conv_tiled"
A100 = prims.Target.named("sm_80")
DATA, WEIGHTS = {"prop": "backward_data"}, {"prop": "backward_weights"}
FUSED = Attr([post_ops.Sum(0.5), post_ops.Eltwise("relu")], scales={"weights": Scale((0,))})


def conv(src, weights, bias=None, **fields):
    return prims.Convolution(D(src), D(weights), bias and D(bias), **fields)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "instance, op, attr",
    [
        ("128x128*", conv("2x12x9x10:f32:nhwc", "136x12x3x3:f32:ohwi", "136:f32", padding=1), FUSED),
        ("128x64", conv("3x5x11x8:f32:nchw", "7x5x3x2:f16:oihw", stride=2, padding=((2, 0), (1, 1)), flip=True), None),
        ("64x64", conv("1x16x4x5x6:f32:ndhwc", "24x8x3x3x3:f32:any", stride=2, padding=1, groups=2, **DATA), None),
        ("32x32", conv("2x6x20:f32", "5x6x2:f32", stride=3, dilation=2, **DATA), Attr([post_ops.Sum()])),
        ("32x8", conv("1x8x12x12:f32:nChw4c", "8x8x5x5:f32", stride=5, padding=2, **DATA), None),
        ("*_split*", conv("9x8x40x40:f32:nhwc", "12x8x2x2:f32:ohwi", "12:f32", beta=0.5, **WEIGHTS), None),
        ("8x32", conv("2x5x7x7:f32:nchw", "6x5x3x3:f32:oihw", "6:f32", dilation=2, padding=2, **WEIGHTS), None),
        ("64x64", conv("2x6x7x8:f64:nhwc", "10x6x3x3:f64:ohwi", "10:f64", padding=1), FUSED),
        ("*_split*", conv("9x3x30x30:f64:nchw", "4x3x2x2:f64", "4:f64", **WEIGHTS), None),
        ("*_unaligned", conv("1x8x5x5:f32:nhwc:offset=1", "8x8x3x3:f32:ohwi:offset=3"), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_against_the_reference(kernel_engine, instance, op, attr):
    testing.assert_correct(op, kernel_engine, attr, impl=f"{NAME}/{instance}", every_instance=False)


def test_split_k_with_stride_phases_on_64_lanes():
    op = conv("1x4x5x5:f32:nhwc", "2048x4x3x3:f32:ohwi", stride=2, padding=1, **DATA)
    testing.assert_correct(op, "emulator:gfx942", impl=f"{NAME}/*_split*", every_instance=False)


def test_it_keeps_the_bits_that_tf32_drops(kernel_engine):
    pd = prims.PrimitiveDesc(conv("1x64x4x4:f32:nhwc", "64x64x1x1:f32"), kernel_engine, impl=NAME)
    assert (testing.run(pd, src=1 + 2.0**-20, weights=numpy.eye(64)[..., None, None])["dst"] == 1 + 2.0**-20).all()


@pytest.mark.parametrize("fields", [{}, DATA, WEIGHTS])
def test_strict_f32_lands_on_it_within_any_scratchpad_limit(fields):
    op = conv("1x256x14x14:f32:nchw", "256x256x3x3:f32", padding=1, **fields)
    assert prims.PrimitiveDesc(op, A100).impl_name == NAME
    assert prims.PrimitiveDesc(op, A100).scratchpad_bytes <= 32 << 20
    assert prims.PrimitiveDesc(op, A100, Attr(max_scratchpad=0)).impl_name == NAME


def test_it_declines_other_sums_zero_points_and_padding():
    for op, attr, reason in [
        (conv("1x8x4x4:s8", "8x8x1x1:s8"), None, "are integers"),
        (conv("1x8x4x4:f32", "8x8x1x1:s4"), None, "4-bit"),
        (conv("1x8x4x4:u8", "8x8x1x1:f32"), Attr(zero_points={"src": ZeroPoint()}), "zero point"),
        (conv("1x8x4x4:f32:nChw4c", "6x8x1x1:f32"), None, "padded"),
    ]:
        with pytest.raises(prims.Unimplemented, match=reason):
            prims.PrimitiveDesc(op, A100, attr, impl=NAME)


@pytest.mark.parametrize("arch", ["sm_80", "gfx1100"])
def test_the_largest_tile_does_not_spill(arch):
    target, op = prims.Target.named(arch), conv("64x256x28x28:f32:nhwc", "256x256x3x3:f32:any", padding=1)
    launch = next(prims.PrimitiveDesc(op, target, impl=f"{NAME}/128x128*").plan.launches())
    assert compile_kernel(kernel_source(launch), target).resources(launch.entry).stack_bytes == 0
