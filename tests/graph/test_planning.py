"""Layouts, copies, the arena, the order of steps, and how planning scales."""

import gc
import itertools
import sys
import weakref

import numpy
import pytest

import prims
from prims import MemoryDesc, ops
from prims.graph.executable import dependencies
from prims.impls.graph.arena import Lifetime, assign_offsets, live_bytes
from prims.runtime.compilers import compile_count


def schedule(function, target="sm_90a", **descs):
    descs = {name: MemoryDesc.parse(text) for name, text in descs.items()}
    return prims.PrimitiveDesc(prims.Graph.trace(function, **descs), prims.Target.named(target)).plan.schedule


def titles(function, **descs):
    return [step.title for step in schedule(function, **descs).steps]


def convolve(x, seed, channels=64):
    weights = prims.constant(numpy.full((channels, x.shape[1], 3, 3), seed, "f2"))
    return ops.convolution(x, weights, padding=1)


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "gfx942"])
def test_a_channels_first_network_is_channels_last_inside(target):
    def network(x):
        y = ops.pooling(ops.group_normalization(convolve(x, 1), groups=8), "max", 2, stride=2)
        return convolve(ops.concat([convolve(y, 2), ops.softmax(y, 1)], 1), 3)

    steps = schedule(network, target, x="8x64x32x32:f16:nchw").steps
    inner = [step.pd.desc("dst") for step in steps if isinstance(step.nested.args["dst"], prims.Scratch)]
    assert len(inner) >= 5 and all(desc.strides[1] == 1 for desc in inner)
    assert [step.title for step in steps[1:-1]].count("copy") == 0


def test_convolutions_share_one_reorder_of_their_input():
    def network(x, a, b):
        return [ops.pooling(ops.convolution(x, w), "max", 2) for w in (a, b)]

    found = titles(network, x="8x64x32x32:f16:nchw", a="64x64x3x3:f16:nhwc", b="64x64x3x3:f16:nhwc")
    assert found[:3] == ["copy", "convolution", "pooling"]


def test_the_sources_of_a_concat_are_written_in_place():
    def network(x, w):
        return ops.concat([ops.concat([x @ w, ops.softmax(x)], 1), (w.T @ x.T).T], 1)

    found = schedule(network, x="256x256:f16", w="256x256:f16")
    assert [step.pd.op.kind for step in found.steps] == ["matmul", "softmax", "matmul"] and found.arena_bytes == 0


def test_a_write_to_a_cache_touches_only_its_part():
    def step(x, w, cache):
        for layer in range(3):
            cache[5, layer] = (x @ w).reshape(4, 64)
            x = ops.reduction(cache[:, layer], "sum", 0).reshape(1, 256)
        return x

    assert titles(step, x="1x256:f16", w="256x256:f16", cache="1024x3x4x64:f16") == ["matmul", "reduction"] * 3


def test_a_view_is_copied_only_where_strides_cannot_express_it():
    assert titles(lambda x: ops.softmax(x.T[::2, None, 1:].reshape(4, 7)), x="8x8:f32") == ["softmax"]
    assert titles(lambda x: ops.softmax(x.T.reshape(-1)), x="8x8:f32") == ["copy", "softmax"]


def test_a_product_that_only_a_catch_all_would_take_runs_on_copies():
    steps = schedule(lambda x, w: ops.convolution(x, w), x="8x64x32x32:f16:nChw16c", w="64x64x3x3:f16:nhwc").steps
    assert "generic:conv" not in [step.pd.impl_name for step in steps]


def test_live_buffers_never_overlap_and_the_arena_is_near_their_peak():
    random, ratios = numpy.random.default_rng(0), []
    for _ in range(20):
        buffers = [Lifetime(int(2 ** random.uniform(8, 20)), t, t + int(random.geometric(0.3))) for t in range(60)]
        offsets, size = assign_offsets(buffers)
        for (a, a_start), (b, b_start) in itertools.combinations(zip(buffers, offsets, strict=True), 2):
            assert a.last < b.first or a_start + a.nbytes <= b_start or b_start + b.nbytes <= a_start
        assert size >= max(start + buffer.nbytes for buffer, start in zip(buffers, offsets, strict=True))
        ratios.append(size / max(live_bytes(buffers)))
    assert min(ratios) >= 1 and max(ratios) <= 1.25 and numpy.mean(ratios) <= 1.1


def test_steps_wait_only_for_those_whose_memory_they_share():
    def network(x, w):
        left, right = ops.softmax(x @ w, 0), ops.softmax(w @ x, 0)
        return left @ right

    steps = schedule(network, x="256x256:f16", w="256x256:f16").steps
    assert dependencies([list(step.accesses()) for step in steps]) == [[], [0], [], [2], [3, 1]]


def chain(length):
    def function(x, w):
        for index in range(length // 10):
            y = ops.eltwise(x @ w + index, "relu").T
            x = ops.concat([ops.softmax(y)[:4], x[4:] * 2])
        return x

    return function


def test_planning_is_linear_in_the_nodes():
    def calls(length):
        count = itertools.count()
        sys.setprofile(lambda *_: next(count))
        try:
            schedule(chain(length), x="8x8:f32", w="8x8:f32")
        finally:
            sys.setprofile(None)
        return next(count)

    calls(50)
    assert calls(1000) < 11 * calls(100)


def test_a_long_chain_of_updates_and_concats_needs_no_recursion():
    def function(x, y):
        for index in range(sys.getrecursionlimit()):
            y[index % 4] = x[0]
            x = ops.concat([x, y[0] * 2]) if index % 2 else x
        return x

    assert schedule(function, "cpu", x="4:f32", y="4x1:f32").steps


def test_a_new_batch_shares_the_packed_weights_and_the_kernels(kernel_engine):
    random = numpy.random.default_rng(0)
    w = random.standard_normal((64, 64)).astype("f4")
    frozen = prims.constant(w)
    fast = prims.jit(lambda x: ops.softmax(x @ (frozen * 0.1).astype("f16")), engine=kernel_engine)
    counts = []
    for batch in (40, 48, 56):
        x = random.standard_normal((batch, 64)).astype("f2")
        numpy.testing.assert_allclose(fast(x), ops.softmax(x @ w * 0.1), atol=2e-3)
        counts.append((compile_count(), len(fast._constants)))
    assert counts[0] == counts[-1] and counts[0][1] == 1


def test_a_function_keeps_no_argument_and_its_constants_go_with_it(engine):
    frozen, x = prims.constant(numpy.ones(4, "f4")), numpy.ones(4, "f4")
    fast = prims.jit(lambda x: ops.softmax(x) + frozen, engine=engine)
    result = fast(x)
    references = [weakref.ref(each) for each in (x, result, *fast._constants)]
    del x, result
    gc.collect()
    assert [reference() is None for reference in references] == [True, True, False]
    del fast
    gc.collect()
    assert references[-1]() is None


def test_a_misaligned_argument_or_view_takes_other_kernels(kernel_engine):
    values = numpy.arange(130, dtype="f2")
    whole = prims.Memory.of(values).to(kernel_engine)
    fast = prims.jit(lambda x: ops.concat([x[1:] + 1, ops.eltwise(x[:-3], "abs")]), engine=kernel_engine)
    for start in (0, 1, 0):
        x, found = values[start : start + 128], fast(whole.view(whole.desc.submemory([128], [start])))
        numpy.testing.assert_array_equal(prims.Memory.of(found).to_numpy(), [*x[1:] + 1, *x[:-3]])


def test_an_overlap_among_hundreds_of_arguments_is_found():
    def update(arrays):
        for each in arrays[::2]:
            each += arrays[1]

    fast, arrays = prims.jit(update), [*numpy.zeros((200, 8), "f4")]
    fast([*arrays[:3], arrays[1], *arrays[4:]])  # two inputs may be one
    with pytest.raises(prims.InvalidArguments, match="arrays_100 overlaps arrays_7"):
        fast([*arrays[:7], arrays[100].base.ravel()[804:812], *arrays[8:101], arrays[1], *arrays[102:]])
