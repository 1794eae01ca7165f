"""Size classes: a layer reaches few kernels, and each is right on every size that shares it."""

import random

import pytest

import prims
from prims import Convolution, MemoryDesc, PrimitiveDesc
from prims.impls.conv.halo.tile_search import HaloPlanner
from prims.testing import assert_correct

H100 = prims.Target.named("sm_90a")
LAYERS = {
    "first": ("f16", (64, 3, 7, 7), 2, 1),
    "grouped": ("f16", (128, 4, 3, 3), 1, 32),
    "depthwise": ("f16", (96, 1, 3, 3), 2, 96),
    "f32": ("f32", (32, 32, 3, 3), 1, 1),
}


def layer(name, tag, batch, height, width, **more):
    dtype, weights, stride, groups = LAYERS[name]
    src = MemoryDesc((batch, weights[1] * groups, height, width), dtype, tag)
    return Convolution(src, MemoryDesc(weights, dtype), stride=stride, padding=weights[2] // 2, groups=groups, **more)


def kernels(ops, where=H100):
    return {launch.source for op in ops for launch in PrimitiveDesc(op, where).plan.launches()}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("tag", ["nhwc", "nchw"])
@pytest.mark.parametrize("name", LAYERS)
def test_image_sizes_and_batches_reach_few_kernels(name, tag):
    dice = random.Random(0)
    assert len(kernels(layer(name, tag, 1, dice.randint(16, 512), dice.randint(16, 512)) for _ in range(200))) <= 10
    assert len(kernels(layer(name, tag, batch, 56, 56) for batch in range(1, 65))) <= 10


def test_another_size_of_a_class_needs_no_search(monkeypatch):
    PrimitiveDesc(layer("first", "nhwc", 1, 300, 300), H100)
    monkeypatch.delattr(HaloPlanner, "search")
    assert PrimitiveDesc(layer("first", "nhwc", 1, 333, 281), H100).impl_name == "mma:narrow_conv"


@pytest.mark.parametrize("prop", ["forward_inference", "backward_weights"])
def test_whole_tiles_are_right_on_odd_and_even_images(kernel_engine, prop):
    ops = [layer("depthwise", "nhwc", 1, height, width, prop=prop) for height, width in [(15, 32), (16, 31)]]
    assert len(kernels(ops, kernel_engine)) == 1
    for op in ops:
        assert assert_correct(op, kernel_engine, impl="generic:depthwise", every_instance=False)
