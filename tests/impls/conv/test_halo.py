"""The halo kernels: their results, what they decline, and what their plans cost."""

import itertools
import math

import numpy as np
import pytest

import prims
from prims import Attr, Convolution, MemoryDesc, post_ops
from prims.dispatch.program import kernel_source
from prims.impls.conv.halo import cost
from prims.impls.conv.halo.narrow import NarrowConvolution
from prims.impls.gemm.mma import self_test
from prims.runtime.compilers import compile_kernel
from prims.testing import check, run

IMPL = "mma:narrow_conv"
PASSES = ["forward_inference", "backward_data", "backward_weights"]
AMD = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
H100 = prims.Target.named("sm_90a")


def conv(src, layout, weights, prop, dtype="f16", bias=False, **more):
    outputs = math.prod(weights[: 1 + len(weights) - len(src)])
    more.setdefault("groups", src[1] // weights[1 - len(src)])
    bias = MemoryDesc((outputs,), "f32") if bias else None
    return Convolution(MemoryDesc(src, dtype, layout), MemoryDesc(weights, dtype), bias, prop=prop, **more)


def assert_right(op, engine, attr=None):
    pd = prims.PrimitiveDesc(op, engine, attr, impl=IMPL)
    report = check(pd)
    assert report, f"{pd.instance_name} on {engine}: {report.message}\n{pd.case_line()}"


LAYERS = {
    "stem": ((2, 3, 18, 24), "nhwc", (64, 3, 7, 7), {"stride": 2, "padding": 3, "dtype": "bf16"}),
    "odd stem": ((1, 3, 23, 19), "nhwc", (20, 3, 11, 11), {"stride": 4, "padding": 2, "bias": True}),
    "3-D stem": ((2, 2, 4, 5, 12), "ncdhw", (16, 2, 3, 3, 3), {"stride": (1, 2, 1), "padding": 1, "flip": True}),
    "groups of 4": ((2, 20, 9, 10), "nhwc", (20, 4, 3, 3), {"padding": ((0, 2), (1, 0)), "dilation": (2, 1)}),
    "groups of 16": ((2, 48, 3, 7, 8), "ncdhw", (48, 16, 3, 3, 3), {"stride": 2, "padding": 1, "bias": True}),
    "groups of 32": ((3, 64, 37), "nwc", (2, 32, 32, 2), {"stride": 3, "dtype": "bf16"}),
    "group-major": ((2, 24, 3, 4, 9), "Bacde8b", (24, 8, 3, 3, 3), {"padding": 1}),
}


def layer(name, prop):
    *shape, more = LAYERS[name]
    return conv(*shape, prop, **more)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("prop", PASSES)
@pytest.mark.parametrize("name", LAYERS)
def test_layers(kernel_engine, name, prop):
    assert_right(layer(name, prop), kernel_engine)


@pytest.mark.parametrize("prop", PASSES)
def test_layers_on_amd(prop, sample):
    for name, arch in sample(itertools.product(LAYERS, AMD), 2):
        op = layer(name, prop)
        if prims.PrimitiveDesc(op, prims.Target.named(arch)).impl_name == IMPL:  # 64 KiB do not hold every filter
            assert_right(op, f"emulator:{arch}")
        else:
            assert name == "odd stem"


QUANTIZED = Attr(
    [post_ops.Eltwise("relu")],
    scales={"src": prims.Scale(), "weights": prims.Scale((0,))},
    zero_points={"src": prims.ZeroPoint((1,))},
)


@pytest.mark.parametrize(
    ("src", "weights", "more", "attr"),
    [
        ("2x3x18x24:u8:nhwc", "32x3x7x7:s8", {"stride": 2, "padding": 3, "dst_dtype": "u8"}, QUANTIZED),
        ("1x12x9x14:s8:nchw", "20x12x3x3:u8", {"padding": 1}, None),
        ("1x32x9x10:s8:nhwc", "32x4x3x3:s8", {"groups": 8, "stride": 2, "prop": "backward_data"}, None),
    ],
)
def test_bytes_are_widened(kernel_engine, src, weights, more, attr):
    assert_right(Convolution(MemoryDesc.parse(src), MemoryDesc.parse(weights), **more), kernel_engine, attr)


def test_the_longest_sum_of_bytes_is_exact(kernel_engine):
    op = Convolution(MemoryDesc((1, 2, 260), "u8", "nwc"), MemoryDesc((8, 2, 257), "s8"))
    weights = np.full(op.weights.dims, -128)
    weights[:, 0, 0] = -127
    dst = run(prims.PrimitiveDesc(op, kernel_engine, impl=IMPL), src=255, weights=weights)["dst"]
    assert np.unique(dst).tolist() == [-255 * (514 * 128 - 1)]


@pytest.mark.parametrize(("src", "layout"), [((1, 3, 10), "nhwc"), ((1, 16, 10), "nchw")])
def test_one_kernel_loads_rows_of_every_alignment(kernel_engine, src, layout):
    dst = MemoryDesc((1, 16, 10, 1), "f16", "nhwc")
    ops = [
        conv((*src, w), layout, (16, src[1], 3, 3), PASSES[0], padding=1, dst=dst.like((1, 16, 10, w)))
        for w in (16, 17, 18, 20)
    ]
    assert len({prims.PrimitiveDesc(op, kernel_engine, impl=IMPL).plan.steps[0].source for op in ops}) == 1
    for op in ops:
        assert_right(op, kernel_engine)


@pytest.mark.parametrize("prop", PASSES)
def test_every_instance(kernel_engine, prop, sample):
    op = conv((3, 32, 15, 17), "nhwc", (32, 16, 3, 3), prop, padding=1)
    pds = list(prims.PrimitiveDesc(op, kernel_engine, impl=IMPL).alternatives())
    assert len({pd.instance_name for pd in pds}) == len(pds) > 1
    for pd in sample(pds[1:], 1):
        assert check(pd), pd.instance_name


@pytest.mark.parametrize("prop", PASSES)
def test_a_block_takes_many_tiles(kernel_engine, prop, monkeypatch):
    """With one worker for all the tiles, it goes round its pipeline stages."""
    grid = cost.grid
    monkeypatch.setattr(cost, "grid", lambda *given, **more: grid(*given, **more)._replace(workers=1))
    for src, weights in [((5, 16, 9, 12), (16, 8, 3, 3)), ((5, 1, 9, 12), (32, 1, 3, 3))]:
        assert_right(conv(src, "nhwc", weights, prop, padding=1), kernel_engine)


@pytest.mark.parametrize(("prop", "layout"), list(zip(PASSES, ["nhwc", "nchw", "nhwc"], strict=True)))
def test_the_whole_epilogue(kernel_engine, prop, layout):
    op = conv((2, 64, 5, 6), layout, (64, 32, 3, 3), prop, bias=True, padding=1, alpha=0.5, beta=2)
    steps = [post_ops.Binary("add", op.tensors()[op.result]), post_ops.Eltwise("relu")]
    assert_right(op, kernel_engine, Attr(steps, scales={op.factors[0]: prims.Scale()}))


@pytest.mark.parametrize(
    ("name", "prop"),
    [("groups of 4", prop) for prop in PASSES] + [("stem", "forward_inference"), ("stem", "backward_data")],
)
def test_an_infinity_reaches_only_the_outputs_that_sum_it(kernel_engine, name, prop):
    """Groups and stride phases that share an atom meet each other's values, with zero weights."""
    op = layer(name, prop)
    first, second = op.factors
    values = np.ones(op.tensors()[first].dims, np.float32)
    values[0, 1, 3, 4] = values[-1, -1, -1, -1] = np.inf
    inputs = {first: values, second: 1}
    got = run(prims.PrimitiveDesc(op, kernel_engine, impl=IMPL), **inputs)[op.result].astype(np.float32)
    expected = run(prims.PrimitiveDesc(op, "cpu"), **inputs)[op.result].astype(np.float32)
    assert 0 < np.isinf(expected).sum() < expected.size
    np.testing.assert_array_equal(got, expected)


@pytest.mark.gpu
def test_weight_gradients_have_the_same_bits_on_every_run():
    op = conv((64, 4, 32, 32), "nhwc", (16, 4, 3, 3), "backward_weights", bias=True, padding=1)
    pd, rng = prims.PrimitiveDesc(op, "gpu", Attr(deterministic=True), impl=IMPL), np.random.default_rng(0)
    inputs = {name: rng.standard_normal(pd.desc(name).dims) for name in op.factors}
    assert len({b"".join(output.tobytes() for output in run(pd, **inputs).values()) for _ in range(10)}) == 1


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (conv((1, 3, 8, 8), "nhwc", (8, 3, 3, 3), PASSES[0], "f32"), "needs f16 or bf16"),
        (conv((1, 3, 32, 32), "nhwc", (8, 3, 19, 19), PASSES[0], "s8"), "cannot sum 1083 products"),
        (conv((1, 64, 8, 8), "nhwc", (64, 64, 3, 3), PASSES[0]), "64 and 64 channels, which is not narrow"),
        (conv((1, 24, 8, 8), "Bacd12b", (24, 12, 3, 3), PASSES[0]), "blocks are not whole or even parts"),
        (conv((1, 64, 40, 40), "nhwc", (64, 32, 31, 31), PASSES[0]), "no tile has room for filter"),
        (conv((1, 3, 2**13), "nwc", (8, 3, 2), PASSES[0], dilation=2**12), "reaches 8192 pixels"),
        (conv((2, 3, 2**15, 2**15), "nhwc", (8, 3, 1, 1), PASSES[0]), "stride too long for 30 bits"),
    ],
)
def test_it_declines_with_a_reason(op, reason):
    with pytest.raises(prims.Unimplemented, match=reason):
        prims.PrimitiveDesc(op, H100, impl=IMPL)


@pytest.mark.parametrize("prop", PASSES)
def test_common_layers_run_here_within_the_scratchpad_limit(prop):
    layers = [((64, 32 * c, 224 // c, 224 // c), (32 * c, c, 3, 3), s) for c in (4, 8, 16, 32) for s in (1, 2)]
    layers += [((32, 3, 224, 224), (k, 3, f, f), s) for k, f, s in [(64, 7, 2), (64, 3, 1), (32, 3, 2), (64, 11, 4)]]
    layers += [((8, 3, 16, 112, 112), (64, 3, 3, 7, 7), (1, 2, 2)), ((1, 2**16, 4, 4), (2**16, 4, 3, 3), 1)]
    for (src, weights, stride), is_last in itertools.product(layers, (True, False)):
        layout = ("nhwc" if len(src) == 4 else "ndhwc") if is_last else None
        pd = prims.PrimitiveDesc(conv(src, layout, weights, prop, stride=stride, padding=1), H100)
        assert pd.impl_name == IMPL, pd.explain()
        assert pd.scratchpad_bytes < 2 * sum(pd.desc(name).nbytes for name in pd.op.tensors()) + 2**25


def test_without_a_scratchpad_another_implementation_runs():
    assert prims.PrimitiveDesc(layer("stem", PASSES[0]), H100, Attr(max_scratchpad=0)).impl_name != IMPL


def test_image_sizes_share_a_few_kernels():
    ops = [conv((8, 64, 30, width), "nhwc", (64, 8, 3, 3), PASSES[0], padding=1) for width in range(100, 200)]
    assert len({prims.PrimitiveDesc(op, H100, impl=IMPL).plan.steps[0].source for op in ops}) <= 4


@pytest.mark.sampled(2)
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "gfx942", "gfx1201"])
def test_examples_compile_without_spills(arch, sample):
    target = prims.Target.named(arch)
    for op, attr in sample(NarrowConvolution().examples(target), 1):
        for launch in prims.PrimitiveDesc(op, target, attr, impl=IMPL).plan.launches():
            assert compile_kernel(kernel_source(launch), target).resources(launch.entry).spill_bytes == 0


@pytest.mark.parametrize("prop", PASSES)
def test_each_pass_has_a_trial_that_it_accepts(prop, monkeypatch):
    monkeypatch.setattr(self_test, "is_proven", lambda target: False)
    for target in map(prims.Target.named, ["sm_80", *AMD]):
        trial = NarrowConvolution().self_test(prims.PrimitiveDesc(layer("group-major", prop), target, impl=IMPL))
        tried = prims.PrimitiveDesc(trial.op, target, trial.attr, impl=trial.impl)
        assert (tried.op.prop, NarrowConvolution().self_test(tried)) == (prop, trial)
