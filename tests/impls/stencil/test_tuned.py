"""The kernels of pooling, resampling and lrn against their references, and which of them gets which problem."""

import numpy
import pytest

import prims
from prims import Attr, Lrn, MemoryDesc, Pooling, Resampling, Scale, ZeroPoint, ops, post_ops, testing
from prims.harness.readers import suites

D = MemoryDesc.parse
KINDS = ("pooling", "resampling", "lrn")
TRAIN, BACK = "forward_training", "backward_data"
H100 = prims.Target.named("sm_90a")


def pool(src, alg="max", kernel=3, stride=2, padding=1, **more):
    return Pooling(D(src), alg, kernel, stride=stride, padding=padding, **more)


def resample(src, alg, sizes, **more):
    return Resampling(D(src), alg, sizes, **more)


# For each instance, problems that reach another of its paths. Sizes leave partial tiles and several blocks.
PROBLEMS = [
    ("pooling_patches/8x2x1", pool("2x16x13x10:f16:nhwc")),
    ("pooling_patches/1x2x4", pool("2x3x13x24:bf16", prop=TRAIN)),
    ("pooling_patches/1x4x8", pool("2x3x13x24:f16", prop=BACK)),
    ("pooling_patches/4x2x2", pool("2x8x9x10:f32:nhwc", "avg_exclude_padding", ceil_mode=True, prop=BACK)),
    ("pooling_patches/1x16x2_staged", pool("3x7x19x27:f16", padding=0, prop=BACK)),
    ("pooling_patches/1x7x7_staged", pool("3x101x7x7:f16", "avg_include_padding", 7, 7, 0, prop=BACK)),
    ("pooling_patches/2x4x4", pool("1x8x7x9:f16:nhwc", kernel=5, stride=1, padding=2)),
    ("pooling_patches/*", pool("1x8x5x6x7:s8:ndhwc", "avg_include_padding", 2, (1, 2, 3), dilation=(2, 1, 1))),
    ("pooling_runs/8_channels", pool("2x16x9x9:f16:nChw8c", kernel=4, dilation=2, prop=TRAIN)),
    ("pooling_runs/8_channels", pool("2x11x9x9:f32", kernel=4, dilation=2, prop=BACK)),
    ("pooling_runs/4_channels", pool("2x8x30:f32:nwc", "avg_exclude_padding", 9, 4, 3, ceil_mode=True, prop=BACK)),
    ("resampling_patches/8x2x2", resample("2x16x5x7:f16:nhwc", "linear", (10, 14))),
    ("resampling_patches/1x2x4", resample("2x3x7x12:f16", "linear", (14, 24), prop=BACK)),
    ("resampling_patches/*_staged", resample("2x5x6x20:f16", "linear", (9, 30))),
    ("resampling_patches/*", resample("1x2x2x6x3:f32", "linear", (8, 2, 9), prop=BACK)),
    ("resampling_patches/*", resample("2x8x9x8:s8:nhwc", "nearest", (6, 2), prop=BACK)),
    ("resampling_rows/8_channels", resample("2x11x37x33:f16", "linear", (50, 19))),
    ("resampling_rows/8_channels", resample("1x9x3x9x33:f64", "linear", (5, 17, 65), prop=BACK)),
    ("resampling_runs/8_channels", resample("2x16x9x5:bf16:nhwc", "linear", (17, 13), prop=BACK)),
    ("resampling_runs/8_channels", resample("2x11x23:f32", "nearest", 10, prop=BACK)),
    ("lrn_patches/8x2", Lrn(D("2x24x3x5:f16:nhwc"))),
    ("lrn_patches/8x1", Lrn(D("2x24x3x5:bf16:nhwc"), local_size=7, alpha=1, prop=BACK)),
    ("lrn_patches/4x8", Lrn(D("2x7x6x4:f16"), alpha=1, prop=BACK)),
    ("lrn_patches/*", Lrn(D("1x3x9x12:f32"), "within_channel", 3, alpha=1, prop=BACK)),
    ("lrn_sliding/8_channels", Lrn(D("2x24x19x9:f16:nhwc"), "within_channel", alpha=1)),
    ("lrn_sliding/4_channels", Lrn(D("1x20x35x70:bf16:nhwc"), "within_channel", alpha=1, prop=BACK)),
    ("lrn_sliding/1_channels", Lrn(D("2x3x2x301:f32"), "within_channel", 7, alpha=1, prop=BACK)),
    ("pooling_runs/8_channels", pool("3x24x6x6:u8:ABcd2a16b", kernel=2, padding=0, prop=TRAIN)),
]


@pytest.mark.sampled(7)
@pytest.mark.parametrize(("name", "op"), PROBLEMS, ids=[name for name, _ in PROBLEMS])
def test_an_instance_is_right(kernel_engine, name, op):
    report = testing.check(prims.PrimitiveDesc(op, kernel_engine, impl=f"generic:{name}"))
    assert report, report.message


@pytest.mark.parametrize("name", ["pooling_patches/1x16x2_staged", "resampling_rows/8_channels"])
def test_shared_memory_at_64_lanes(name):
    op = next(op for other, op in PROBLEMS if other == name)
    testing.assert_correct(op, "emulator:gfx942", impl=f"generic:{name}", every_instance=False)


@pytest.mark.parametrize("kind", KINDS)
def test_random_problems(kernel_engine, kind, exhaustive):
    for op, attr, _ in testing.problems(kind, 60 if exhaustive else 2, seed=3):
        testing.assert_correct(op, kernel_engine, attr, every_instance=exhaustive)


@pytest.mark.parametrize("kind", KINDS)
def test_hard_cases(kernel_engine, kind, exhaustive):
    """By default those with values of their own, in one type."""
    for op, attr, inputs in testing.hard_cases(kind):
        if exhaustive or (inputs and op.src.dtype.name == "f16"):
            testing.assert_correct(op, kernel_engine, attr, inputs=inputs, every_instance=exhaustive)


@pytest.mark.parametrize("kind", KINDS)
def test_random_problems_of_16_and_64_bit_integers(kernel_engine, kind, exhaustive):
    for op, attr, _ in testing.problems(kind, 40 if exhaustive else 2, dtypes=["s16", "u16", "s64"]):
        testing.assert_correct(op, kernel_engine, attr, every_instance=exhaustive)


BIG = 2**60
EXACT = [
    (pool("1x1x4:s64", kernel=2, padding=0), {"src": BIG + numpy.array([1, 2, 4, 3])}, [BIG + 2, BIG + 4]),
    (pool("1x1x4:s64", kernel=4, padding=0), {"src": BIG + numpy.array([1, 2, 4, 3])}, [BIG + 4]),
    (pool("1x1x2:s64", kernel=2, padding=[(2, 0)], prop=TRAIN), {"src": -BIG - 1}, [-(2**63), -BIG - 1]),
    (
        pool("1x1x3:s64", kernel=2, stride=1, padding=0, prop=BACK),
        {"diff_dst": BIG + 1, "workspace": [1, 0]},
        [0, 2 * BIG + 2, 0],
    ),
    (resample("1x1x2:s64", "nearest", 4), {"src": [BIG + 1, -BIG - 1]}, [BIG + 1] * 2 + [-BIG - 1] * 2),
    (resample("1x1x2:s64", "nearest", 4, prop=BACK), {"diff_dst": [BIG, 1, 2**62, 2**62]}, [BIG + 1, 2**63 - 1]),
]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("op", "inputs", "expected"), EXACT)
def test_s64_is_exact(kernel_engine, op, inputs, expected):
    for pd in (prims.PrimitiveDesc(op, "cpu"), *prims.PrimitiveDesc(op, kernel_engine).alternatives()):
        assert testing.run(pd, **inputs)[op.result].ravel().tolist() == expected, pd.instance_name


def test_lrn_gives_nan_and_not_zeros_where_squares_overflow(kernel_engine):
    op = Lrn(D("1x16:f32"), local_size=3, alpha=1, beta=0.5)
    for pd in prims.PrimitiveDesc(op, kernel_engine).alternatives():
        dst = testing.run(pd, src=[3e19] + [1] * 15)["dst"][0]
        assert numpy.isnan(dst[:2]).all() and numpy.allclose(dst[2:-1], 0.5**0.5), pd.instance_name


def test_attributes(kernel_engine):
    op = pool("2x8x6x6:s8:nhwc", "avg_exclude_padding", dst_dtype="u8")
    chain = [post_ops.Binary("add", D("8x1x1:f32")), post_ops.Eltwise("relu"), post_ops.Sum(0.5)]
    for name, first in (("dst", "generic:pooling_patches"), ("src", "generic:pooling_runs")):
        pd = prims.PrimitiveDesc(op, kernel_engine, Attr(chain, {name: Scale((1,))}, {name: ZeroPoint()}))
        assert pd.impl_name == first and testing.check(pd)


def test_global_pooling_is_a_reduction(kernel_engine):
    for alg in ("max", "avg_include_padding"):
        op = Pooling(D("2x8x7x9:f16:nhwc"), alg, (7, 9))
        pd = prims.PrimitiveDesc(op, kernel_engine, Attr([post_ops.Binary("mul", op.dst.with_format("any"))]))
        assert pd.impl_name == "nested:pooling" and testing.check(pd)
    assert prims.PrimitiveDesc(op.replace(prop=BACK), H100).impl_name != "nested:pooling"


@pytest.mark.parametrize(
    "op",
    [
        pool("2x8x19x21:f16:nhwc", "avg_exclude_padding", (9, 10), (9, 10), 0),
        pool("1x20x20x11:s8:nChw8c", "max", 9, (3, 1), 0, dilation=(2, 1)),
    ],
)
def test_a_few_large_windows_are_a_reduction(kernel_engine, op):
    pd = prims.PrimitiveDesc(op, kernel_engine, Attr([post_ops.Binary("mul", op.dst)]))
    assert pd.impl_name == "nested:pooling" and testing.check(pd)


@pytest.mark.parametrize(
    "op",
    [
        pool("2x8x11x10:s8:nhwc", "max", 9, 1, 4),
        pool("1x3x20x31:f16", "avg_exclude_padding", (6, 12), (6, 11), [(0, 4), (1, 1)], ceil_mode=True),
    ],
)
def test_other_large_windows_take_two_passes(kernel_engine, op):
    pd = prims.PrimitiveDesc(op, kernel_engine, Attr([post_ops.Binary("mul", op.dst)]))
    assert pd.impl_name == "nested:pooling_separable" and testing.check(pd)


def test_misaligned_arrays_fall_back_and_a_stage_follows_them():
    buffer = numpy.random.default_rng(0).normal(size=2000).astype(numpy.float32)
    x = buffer[1:129].reshape(1, 2, 8, 8)
    numpy.testing.assert_array_equal(ops.pooling(x, "max", 2, engine="emulator"), ops.pooling(x, "max", 2))

    before, out, window = buffer.copy(), buffer[503:665].reshape(1, 2, 9, 9), (x[..., :4, :4], (1, 2, 9, 9))
    ops.pooling_backward(*window, "avg_include_padding", 2, out=out, engine="emulator", impl="*/*_staged")
    before[503:665] = ops.pooling_backward(*window, "avg_include_padding", 2).ravel()
    numpy.testing.assert_array_equal(buffer, before)


def test_the_suites_run_on_register_tiles():
    cases = [*suites.built_in("backward"), *suites.built_in("bandwidth")]
    names = {case.describe(H100).impl_name for case in cases if case.fields["kind"] in KINDS}
    assert names == {f"generic:{kind}_patches" for kind in KINDS}


def test_sizes_are_launch_arguments():
    for first, second in (
        (pool("2x64x56x56:f16:nhwc"), pool("5x128x30x77:f16:nhwc")),
        (resample("2x8x32x32:f16", "linear", 64), resample("3x5x24x80:f16", "linear", (48, 160))),
        (resample("2x64x33x33:f16", "linear", 65), resample("2x24x50x41:f16", "linear", (31, 100))),
        (Lrn(D("2x96x56x56:f32"), k=2), Lrn(D("7x256x28x28:f32"), beta=0.5)),
    ):
        sources = {next(prims.PrimitiveDesc(op, H100).plan.launches()).source for op in (first, second)}
        assert len(sources) == 1


@pytest.mark.parametrize(
    ("op", "impl"),
    [
        (pool("4096x64x112x112:f16:nhwc"), "pooling_patches"),  # only offsets within an image count
        (pool("1x3x32768x32768:f16"), "pooling_runs"),
        (pool(f"1x1x{2**31}:u8"), "pooling"),
        (pool(f"1x3x8:u8:strides=0,{2**30 + 4},1"), "pooling_runs"),
        (resample("1x8x50000:f16", "linear", 70001), "resampling"),
        (Lrn(D("1x3x32768x32768:f16")), "lrn"),
        (Lrn(D("1x8x8x8:f32"), k=0), "lrn"),
    ],
)
def test_what_a_fast_kernel_cannot_hold_goes_on_down_the_list(op, impl):
    assert prims.PrimitiveDesc(op, H100).impl_name == f"generic:{impl}"


def test_stores_are_staged_only_where_they_would_split_sectors():
    for width, is_staged in ((112, False), (56, True), (55, True)):
        pd = prims.PrimitiveDesc(pool(f"8x64x{width}x{width}:f16", prop=BACK), H100)
        assert pd.instance_name.endswith("_staged") == is_staged


@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_beyond_32_bits(axis):
    """Three rows of a buffer whose other pages are never touched."""
    rows = numpy.lib.stride_tricks.as_strided(numpy.zeros(2**31 + 16, numpy.uint8), (3, 8), (2**30 + 4, 1))
    rows[:] = [[1], [2], [3]]
    x = numpy.expand_dims(rows, 1 - axis)
    assert ops.pooling(x, "max", 8, stride=1, padding=[(1, 0)], engine="emulator").ravel().tolist() == [
        1,
        1,
        2,
        2,
        3,
        3,
    ]
    assert ops.resampling(x, "linear", 1, engine="emulator").ravel().tolist() == [1, 2, 3]
