"""A new batch or length replays the decisions of an earlier one, and gets the very plan that planning would give."""

import gc
import weakref

import numpy
import pytest

import prims
from prims import MemoryDesc, ops
from prims.impls.graph import planner

RANDOM = numpy.random.default_rng(0)
TARGET = prims.Target.named("sm_90a")


def constant(*dims):
    return prims.constant((RANDOM.standard_normal(dims) / 8).astype("f2"))


FILTERS, PROJECTIONS, POSITIONS = constant(16, 16, 3, 3), [constant(64, 64) for _ in range(4)], constant(128, 64)


def images(x):
    y = ops.eltwise(ops.convolution(x, FILTERS, padding=1) + x, "relu")
    y = ops.concat([ops.softmax(y, 1), ops.convolution(y, FILTERS, padding=1)], 1)
    return ops.pooling(y, "avg_include_padding", y.shape[2:])


def tokens(x, cache):
    batch, length, width = x.shape
    x = x + POSITIONS[:length]
    q, k, v = ((x @ w).reshape(batch, length, 2, 32).swapaxes(1, 2) for w in PROJECTIONS[:3])
    cache[:, :, :length] = k
    y = (ops.softmax(q @ k.mT * 0.25) @ v).swapaxes(1, 2).reshape(batch, length, width)
    y = ops.layer_normalization(y @ PROJECTIONS[3] + x)
    return ops.eltwise(y[..., :32], "swish") * y[..., 32:]


def regrouped(x):
    """The two reshapes nest, and so share a kernel, only for some sizes."""
    return ops.eltwise(ops.eltwise(x, "exp").reshape(4, -1).T, "tanh").reshape(-1, 6).T * 2


FAMILIES = {
    images: lambda n, m: {"x": MemoryDesc((n, 16, m, m), "f16")},
    tokens: lambda n, m: {"x": MemoryDesc((n, m, 64), "f16"), "cache": MemoryDesc((n, 2, 128, 32), "f16")},
    regrouped: lambda n, m: {"x": MemoryDesc((12 * n, m), "f32")},
}


@pytest.fixture(autouse=True)
def empty_cache():
    prims.primitive_cache.clear()


def essence(plan):
    steps = [(step.pd.op, step.pd.attr, step.pd.instance_name, step.args) for step in plan.steps]
    return steps, plan.descs, plan.scratchpad_bytes, [each.desc for each in plan.schedule.constants.values()]


@pytest.mark.parametrize("function", FAMILIES)
def test_a_replayed_plan_is_the_planned_one(function):
    replays = 0
    for n, m in [(3, 20), (5, 28), (6, 36), (7, 44), (9, 52), (2, 2), (1, 64), (16, 16), (11, 1), (10, 60), (4, 35)]:
        pd = prims.PrimitiveDesc(prims.Graph.trace(function, **FAMILIES[function](n, m)), TARGET)
        if reword := pd.plan.schedule.reword:
            replays += 1
            assert essence(pd.plan) == essence(reword()) and "{}" not in pd.explain()
    assert replays >= 5


def test_a_new_batch_fuses_and_schedules_nothing(monkeypatch):
    def plan(batch):
        return prims.PrimitiveDesc(prims.Graph.trace(tokens, **FAMILIES[tokens](batch, 48)), TARGET).plan

    first = [plan(batch) for batch in (100, 102, 104)][-1]
    monkeypatch.setattr(planner, "Rewriter", None)
    assert [len(plan(batch).steps) for batch in (101, 117)] == [len(first.steps)] * 2


def test_every_size_gives_the_eager_result():
    fast = prims.jit(tokens)
    for n, m in [(2, 3), (3, 5), (4, 7), (5, 9), (3, 6), (1, 1), (2, 2), (6, 11)]:
        x, caches = RANDOM.standard_normal((n, m, 64)).astype("f2"), numpy.zeros((2, n, 2, 128, 32), "f2")
        graph = fast.primitive_desc(x, caches[0]).op
        unfused = prims.Primitive(prims.PrimitiveDesc(graph, "cpu", impl="reference:graph"))
        numpy.testing.assert_allclose(fast(x, caches[0]), unfused.execute(x=x, cache=caches[1])["dst"], atol=0.02)
        numpy.testing.assert_allclose(caches[0], caches[1], atol=0.02)


def test_the_recorded_paths_keep_no_constant():
    weights = constant(64, 64)
    for rows in (2, 3, 4, 5):
        graph = prims.Graph.trace(lambda x, w: x @ w.T, x=MemoryDesc((rows, 64), "f16"), w=weights)
        assert bool(prims.PrimitiveDesc(graph, TARGET).plan.schedule.reword) == (rows > 3)
    data = weakref.ref(weights.literal.data)
    del weights, graph
    gc.collect()
    assert data() is None
