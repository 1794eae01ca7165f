"""Direct convolution: every way to treat an axis and the channels, in all passes; the choice of tiling; the limits."""

import random

import numpy
import pytest

import prims
from prims import Attr, Scale, ZeroPoint, post_ops, testing
from prims.dispatch import registry
from prims.dispatch.program import kernel_source
from prims.impls.conv.direct.candidates import all_tilings
from prims.impls.conv.direct.geometry import DirectProblem
from prims.impls.conv.direct.planner import direct_plan
from prims.impls.conv.direct.tiles import Tiling
from prims.impls.conv.size_class import SizeClass
from prims.runtime.compilers import compile_kernel

D = prims.MemoryDesc.parse
BOTH = "generic:depthwise,generic:conv_direct"
H100, A100 = prims.Target.named("sm_90a"), prims.Target.named("sm_80")
PASSES = ["forward_inference", "backward_data", "backward_weights"]


def conv(src, weights, bias=None, **fields):
    """Depthwise unless `groups` says otherwise."""
    return prims.Convolution(D(src), D(weights), bias and D(bias), **{"groups": D(src).dims[1], **fields})


def exact_shape(op):
    return DirectProblem(op, Attr(), H100).shape.within(SizeClass(op.src.dims[0], op.window_counts, True))


def assert_tiling_correct(op, engine, tiling, attr=None):
    class Fixed(prims.Impl):
        name, kind, attrs = "test:fixed", "convolution", ("post_ops",)

        def init(self, op, attr, target):
            few_sms = prims.Target(**vars(target) | {"sm_count": 2})  # so that a thread takes several tiles
            return direct_plan(DirectProblem(op, attr, target), exact_shape(op), tiling, few_sms)

    with registry.registered(Fixed):
        testing.assert_correct(op, engine, attr, impl=Fixed.name)


def strip(op, tiling):
    """`tiling` with the thread tile and the prefetch buffer that a strip of this pass needs."""
    problem, tile = exact_shape(op), list(tiling.tile)
    tile[3 - problem.rank] = problem.axes[3 - problem.rank].down
    z, y, _ = (tiling := tiling._replace(tile=tuple(tile))).axes(problem)
    return tiling._replace(prefetch_rows=z.slots * y.slots)


TILINGS = {
    "whole patches": (conv("3x24x8x8:f16:nhwc", "24x1x3x3:f16", "24:f16", padding=1), Tiling((1, 2, 4), 4)),
    "ragged and strided": (
        conv("2x6x9x11:bf16:nhwc", "6x1x5x4:f32", "6:f32", stride=(2, 3), padding=((1, 2), (3, 0)), flip=True),
        Tiling((1, 2, 6), 2, prefetch_rows=2),
    ),
    "dilated": (conv("2x4x40:f32:nwc", "4x1x3:f32", dilation=3, padding=((6, 0),)), Tiling((1, 1, 4), 2)),
    "columns": (
        conv("2x5x6x16:f16:nchw", "5x1x3x3:f16", "5:f16", stride=(1, 2), padding=1),
        Tiling((1, 2, 8), input_columns=4, output_columns=4, channel_lanes=4),
    ),
    "strips": (
        conv("2x4x21x9:bf16:nhwc", "4x1x5x3:bf16", "4:f32", dilation=(2, 1), padding=((5, 3), (1, 1))),
        Tiling((1, 1, 4), strip_length=4),
    ),
    "strided strips": (
        conv("1x4x13x4x6:f32:ndhwc", "4x1x5x3x3:f32", "4:f32", stride=(2, 1, 1), padding=(2, 1, 1)),
        Tiling((1, 2, 2), 2, strip_length=3),
    ),
    "rolled groups": (
        conv(
            "1x16x5x6x7:f32:ndhwc", "24x8x3x2x3:f32:odhwi", "24:f32", groups=2, stride=2, dilation=(3, 1, 1), padding=2
        ),
        Tiling((1, 2, 4), 4, 2, rolled=1),
    ),
    "a long filter in vectors": (
        conv("2x3x40:f16", "3x1x13:f16", stride=2, padding=((5, 6),)),
        Tiling((1, 1, 8), input_columns=4, output_columns=4, channel_lanes=4),
    ),
    "planes": (
        conv("2x8x5x12:f16:nchw", "8x4x2x2:f16", "8:f32", groups=2, padding=((1, 0), (0, 1))),
        Tiling((1, 2, 4), 2, 4, input_columns=2, output_columns=2, channel_lanes=4),
    ),
    "tap phases": (
        conv("2x3x3x61:f16:nchw", "3x1x2x21:f16", "3:f32", dilation=(1, 2), padding=((0, 1), (9, 4)), flip=True),
        Tiling((1, 1, 4), rolled=2, tap_phases=4),
    ),
    "a step for each column in f64": (
        conv("1x4x13x9:f64:nchw", "4x2x5x4:f64", "4:f64", groups=2, stride=(2, 1), padding=2),
        Tiling((1, 4, 1), 2, tap_phases=4, prefetch_rows=3),
    ),
    "whole groups": (conv("2x8x6x6:f16:nhwc", "4x2x2x3x3:f16", groups=4, padding=1), Tiling((1, 2, 2), 4, 2)),
}


@pytest.mark.sampled(9)
@pytest.mark.parametrize("prop", PASSES)
@pytest.mark.parametrize("name", TILINGS)
def test_tilings_against_the_reference(kernel_engine, name, prop):
    op, tiling = TILINGS[name]
    op = op.replace(prop=prop)
    tiling = strip(op, tiling) if tiling.strip_length > 1 else tiling
    assert_tiling_correct(op, kernel_engine, tiling, Attr([post_ops.Sum(0.5)]))


FUSED = Attr([post_ops.Binary("add", D("2x8x7x7:f32:nchw"), "skip"), post_ops.Eltwise("hardswish")])
SCALED = Attr(scales={"src": Scale(), "weights": Scale((0,)), "dst": Scale()}, zero_points={"dst": ZeroPoint()})
PACKED = Attr(scales={"weights": Scale((0, 2))}, zero_points={"weights": ZeroPoint((0,), dtype="u4")})


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "op, attr",
    [
        (conv("2x8x7x7:f16:nhwc", "8x1x3x3:f16:any", "8:f32", padding=1, alpha=0.5, beta=2), FUSED),
        (conv("1x8x9x9:u8:nhwc", "8x1x3x3:s8", "8:f32", stride=2, dst_dtype="s8"), SCALED),
        (conv("1x8x6x6:s8:nChw4c", "8x1x3x3:s8", padding=1), None),
        (conv("1x4x6x6:f8_e4m3:nchw", "4x1x3x3:u4", dst_dtype="f32"), PACKED),
        (conv("1x3x6x6:f32:nhwc", "12x1x3x3:f32"), None),
        (conv("1x3x6x6:f32:nchw", "12x1x3x3:f32", prop="backward_data"), None),
        (conv("1x2x12x12:bf16:nhwc", "2x1x31x31:bf16", padding=15), None),
        (conv("1x2x12x12:bf16:nchw", "2x1x31x31:bf16", "2:f32", padding=15, prop="backward_weights"), None),
        (conv("1x2x70:f32", "2x1x3:f32", stride=20, prop="backward_data"), None),
        (conv("1x4x5x6:f32:strides=0,1,-48,8:offset=192", "4x1x2x2:f32", padding=1), None),
        (conv("1x16x3x4x4:f32:Bacde8b", "16x8x3x3x3:f32:any", groups=2, padding=1), None),
        (conv("1x3x12x12:f32:nchw", "40x3x5x5:f32", groups=1, stride=2, padding=2), None),
    ],
    ids=lambda value: str(value.src) if isinstance(value, prims.Convolution) else "",
)
def test_default_tilings_against_the_reference(kernel_engine, op, attr):
    testing.assert_correct(op, kernel_engine, attr, impl=BOTH, every_instance=False)


@pytest.mark.parametrize("prop", PASSES[::2])
def test_the_unaligned_instance_on_64_lanes(prop):
    op = conv("2x8x6x6:f16:nhwc:offset=1", "8x1x3x3:f16", "8:f16", prop=prop)
    testing.assert_correct(op, "emulator:gfx942", impl="generic:depthwise/*_unaligned")
    assert set(prims.PrimitiveDesc(op, H100, impl="generic:depthwise/*_unaligned").plan.alignments().values()) == {1}


def test_a_window_does_not_reach_into_the_next_row_image_or_channel(kernel_engine):
    src = numpy.ones((2, 2, 4, 4))
    src[0, 0, 3, 3] = numpy.inf
    pd = prims.PrimitiveDesc(conv("2x2x4x4:f32:nchw", "2x1x3x3:f32", padding=1), kernel_engine, impl=BOTH)
    infinite = ~numpy.isfinite(testing.run(pd, src=src, weights=1)["dst"])
    assert numpy.argwhere(infinite).tolist() == [[0, 0, 2, 2], [0, 0, 2, 3], [0, 0, 3, 2], [0, 0, 3, 3]]


@pytest.mark.gpu
def test_wgrad_gives_the_same_bits_on_every_run():
    op = conv("64x32x32x32:f32:nhwc", "32x1x3x3:f32", "32:f32", padding=1, prop="backward_weights")
    pd = prims.PrimitiveDesc(op, prims.Engine("gpu"), impl=BOTH)
    inputs = testing.make_inputs(pd)
    assert len({b"".join(x.tobytes() for x in testing.run(pd, **inputs).values()) for _ in range(10)}) == 1


@pytest.mark.gpu
def test_an_image_beyond_32_bit_offsets():
    cupy = pytest.importorskip("cupy")
    src = cupy.ones((33, 4, 4096, 4096), "i1")
    src[-1] = 2
    dst = prims.ops.convolution(src, cupy.ones((4, 1, 3, 3), "i1"), groups=4, padding=1, dtype="s8", impl=BOTH)
    assert dst[[0, -1], -1, -2:, -2:].tolist() == [[[9, 6], [6, 4]], [[18, 12], [12, 8]]]


@pytest.mark.parametrize("prop", PASSES)
def test_who_takes_which_groups(prop):
    def chosen(dtype, group_inputs, groups=32):
        op = conv(f"8x{groups * group_inputs}x28x28:{dtype}:nhwc", f"256x{group_inputs}x3x3:{dtype}", groups=groups)
        return prims.PrimitiveDesc(op.replace(prop=prop), A100).impl_name

    assert chosen("f16", 1) == chosen("f32", 1, 256) == "generic:depthwise"
    assert chosen("f32", 8) == chosen("f32", 3, 1) == "generic:conv_direct"
    assert chosen("f32", 64, 4) == "generic:conv_tiled"


def test_images_of_many_sizes_share_a_few_kernels():
    ops = [conv(f"8x32x{size}x{size + 3}:f16:nhwc", "32x1x3x3:f16", padding=1) for size in range(200, 240)]
    assert len({launch.source for op in ops for launch in prims.PrimitiveDesc(op, H100).plan.launches()}) <= 4


def test_wgrad_keeps_its_scratchpad_small_and_can_do_without():
    op = conv("64x2048x32x32:f16:nhwc", "2048x1x31x31:f16", padding=15, prop="backward_weights")
    assert 0 < prims.PrimitiveDesc(op, H100).scratchpad_bytes <= 32 << 20
    assert prims.PrimitiveDesc(op, H100, Attr(max_scratchpad=0)).scratchpad_bytes == 0


def test_it_declines_what_it_cannot_do():
    for op, attr, reason in [
        (conv("1x8x4x4:s32", "8x1x1x1:s8"), None, "fit in s32"),
        (conv("1x8x4x4:u8", "8x1x1x1:f16"), Attr(zero_points={"src": ZeroPoint()}), "zero point"),
        (conv("1x6x4x4:f32:nChw4c", "6x1x1x1:f32"), None, "padding"),
        (conv("1x8x4x4:f32:abCd2c", "8x1x1x1:f32"), None, "blocks of other axes"),
        (conv("1x2x65536x32768:f16", "2x1x1x1:f16"), None, "32 bits"),
        (conv("1x2x70000:f16", "2x1x70000:f16"), None, "shared memory"),
    ]:
        with pytest.raises(prims.Unimplemented, match=reason):
            prims.PrimitiveDesc(op, H100, attr, impl=BOTH)


@pytest.mark.parametrize("prop, arch", [(PASSES[0], "sm_90a"), (PASSES[2], "sm_90a"), (PASSES[1], "gfx942")])
def test_a_large_filter_slides_along_strips_and_does_not_spill(prop, arch):
    target, op = prims.Target.named(arch), conv("128x256x56x56:bf16:nhwc", "256x1x7x7:bf16", padding=3, prop=prop)
    plan = prims.PrimitiveDesc(op, target).plan
    launch = next(plan.launches())
    assert "_strip" in plan.name
    assert compile_kernel(kernel_source(launch), target).resources(launch.entry).stack_bytes == 0


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(2, 200))])
def test_any_tiling_that_the_cost_model_ranks(kernel_engine, seed):
    dice = random.Random(seed)
    pick, rank = dice.choice, dice.choice([1, 2, 2, 3])
    groups, (inputs, outputs) = pick([2, 4, 6, 8]), pick([(1, 1), (1, 1), (1, 2), (2, 2), (4, 8), (3, 2)])
    filter, stride, dilation = ([pick(n) for _ in range(rank)] for n in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 1, 2]))
    padding = [(dice.randint(0, taps), dice.randint(0, taps)) for taps in filter]
    sizes = [max((taps - 1) * gap + 1, pick([1, 7, 8, 13, 16])) for taps, gap in zip(filter, dilation, strict=True)]
    dtype, tag = pick(["f16", "bf16", "f32"]), pick(["abcde"[: rank + 2], "a" + "cde"[:rank] + "b"])
    op = prims.Convolution(
        prims.MemoryDesc((pick([1, 2]), groups * inputs, *sizes), dtype, tag),
        prims.MemoryDesc((groups * outputs, inputs, *filter), dtype, tag),
        prims.MemoryDesc((groups * outputs,), dtype),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        flip=pick([False, True]),
        prop=pick(PASSES),
    )
    assert_tiling_correct(op, kernel_engine, pick(all_tilings(exact_shape(op), kernel_engine.target)))
