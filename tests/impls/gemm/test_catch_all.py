"""The catch-all matmul and convolution against the reference."""

import pytest

import prims
from prims import MemoryDesc as Desc
from prims import post_ops, testing

PASSES = ("forward_inference", "backward_data", "backward_weights")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("plain", [True, False], ids=["plain", "mixed"])
@pytest.mark.parametrize("kind, count", [("matmul", 12), ("convolution", 20)])
def test_random_problems(kernel_engine, kind, count, plain):
    for op, attr, _ in testing.problems(kind, count, plain=plain):
        testing.assert_correct(op, kernel_engine, attr, impl="generic:matmul,generic:conv")


@pytest.mark.parametrize("engine_name", ["emulator", "emulator:gfx942", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("width", [3, 40, 300, 700, 5000])
def test_every_team_size_on_32_and_64_lanes(engine_name, width):
    src, weights = Desc((2, 3, width), "f32"), Desc((5, 3, 2), "f32", "Abc4a")
    op = prims.Convolution(src, weights, Desc((5,), "f32", "A4a"), prop="backward_weights")
    testing.assert_correct(op, engine_name, impl="generic:conv")


@pytest.mark.parametrize("prop", PASSES)
@pytest.mark.parametrize(
    "src, weights", [((0, 2, 4), (3, 2, 2)), ((2, 0, 4), (3, 0, 2)), ((2, 2, 4), (0, 2, 2)), ((2, 2, 0), (3, 2, 2))]
)
def test_empty_convolutions(engine, prop, src, weights):
    op = prims.Convolution(Desc(src, "f32"), Desc(weights, "f32"), Desc(weights[:1], "f32"), padding=1, prop=prop)
    testing.assert_correct(op, engine)


@pytest.mark.parametrize("m, n, k", [(0, 3, 2), (2, 0, 3), (2, 3, 0)])
def test_empty_matmuls(engine, m, n, k):
    op = prims.Matmul(Desc((m, k), "f32"), Desc((k, n), "f32"), Desc((n,), "f32"))
    testing.assert_correct(op, engine, prims.Attr([post_ops.Eltwise("exp")]))


def test_padding_adds_nothing_whatever_the_zero_point(engine):
    op = prims.Convolution(Desc((1, 1, 3), "u8"), Desc((1, 1, 3), "s8"), padding=1)
    pd = prims.PrimitiveDesc(op, engine, prims.Attr(zero_points={"src": prims.ZeroPoint()}))
    assert testing.run(pd, src=[11, 12, 13], weights=1, src_zero_point=10)["dst"].tolist() == [[[3, 6, 5]]]


def test_the_scale_of_diff_dst_reaches_diff_bias(engine):
    op = prims.Convolution(Desc((1, 1, 3), "f32"), Desc((2, 1, 1), "f32"), Desc((2,), "f32"), prop="backward_weights")
    pd = prims.PrimitiveDesc(op, engine, prims.Attr(scales={"src": prims.Scale(), "diff_dst": prims.Scale((1,))}))
    outputs = testing.run(pd, src=1, diff_dst=[1, 2, 3], src_scale=10, diff_dst_scale=[2, 4])
    assert outputs["diff_weights"].ravel().tolist() == [120, 240] and outputs["diff_bias"].tolist() == [12, 24]


@pytest.mark.parametrize("prop", PASSES)
def test_sizes_and_geometry_share_one_kernel_and_no_scratchpad(prop):
    sources = set()
    for width, taps, stride, flip in ((9, 3, 1, False), (500, 3, 2, True), (33, 5, 3, False)):
        src, weights = Desc((2, 4, width), "f16"), Desc((6, 2, taps), "f16")
        op = prims.Convolution(src, weights, stride=stride, padding=stride, groups=2, flip=flip, prop=prop)
        pd = prims.PrimitiveDesc(op, prims.Target.named("sm_90a"), impl="generic:conv")
        sources |= {launch.source for launch in pd.plan.launches()}
        assert pd.scratchpad_bytes == 0
    assert len(sources) == 1
