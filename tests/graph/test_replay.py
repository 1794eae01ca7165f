"""A graph on a GPU: one launch from the second call on, at any addresses, on any stream and inside a capture."""

import concurrent.futures

import numpy
import pytest

import prims
from prims import ops

pytestmark = pytest.mark.gpu

RANDOM = numpy.random.default_rng(0)
WEIGHTS = [prims.constant((RANDOM.standard_normal((256, 256)) / 16).astype("f2")) for _ in range(4)]


def network(x):
    left, right = ops.eltwise(x @ WEIGHTS[0], "relu"), ops.softmax(x)
    y = ops.layer_normalization(left @ WEIGHTS[1]) + ops.eltwise(right @ WEIGHTS[2], "tanh")
    return y @ WEIGHTS[3] + x


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def inputs(cupy, count):
    return [cupy.asarray(RANDOM.standard_normal((384, 256)).astype("f2")) for _ in range(count)]


def first_results(arrays):
    """Each from a first call, which launches kernel by kernel."""
    return [prims.jit(network)(x).get() for x in arrays]


def test_a_replay_at_new_addresses_is_one_launch_and_keeps_earlier_results(cupy, monkeypatch):
    if prims.Engine("gpu").target.vendor != "nvidia":
        pytest.skip("ROCm launches kernel by kernel")
    from prims.graph import executable

    fast, arrays = prims.jit(network), inputs(cupy, 6)
    expected = first_results(arrays)
    numpy.testing.assert_allclose(expected[0], network_on_cpu(arrays[0].get()), atol=0.03)
    results = [fast(x) for x in arrays[:2]]
    monkeypatch.setattr(executable, "_launch_each", None)
    results += [fast(x) for x in arrays[2:] + arrays]
    for result, wanted in zip(results, expected * 2, strict=True):
        numpy.testing.assert_array_equal(result.get(), wanted)


def network_on_cpu(x):
    return prims.jit(network)(x)


def test_a_misaligned_argument_takes_other_kernels_and_is_replayed_too(cupy):
    fast, (x,) = prims.jit(network), inputs(cupy, 1)
    shifted = cupy.empty(x.size + 1, x.dtype)[1:].reshape(x.shape)
    shifted[...] = x
    expected = fast(x).get()
    for array in (x, shifted, shifted, x, shifted):
        numpy.testing.assert_allclose(fast(array).get(), expected, atol=0.03)


@pytest.mark.parametrize("earlier_calls", [0, 3])
def test_it_nests_in_a_capture_of_cupy(cupy, earlier_calls):
    bias = prims.constant(RANDOM.standard_normal(256, "f4"))
    fast, (x, other) = prims.jit(lambda x: network(x) * (bias + 1)), inputs(cupy, 2)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for _ in range(earlier_calls):
            fast(x)
        stream.begin_capture()
        y = fast(x)
        graph = stream.end_capture()
        x[...] = other
        graph.launch()
        numpy.testing.assert_array_equal(y.get(), fast(other).get())


@pytest.mark.parametrize("earlier_calls", [0, 3])
def test_it_nests_in_a_capture_of_pytorch(earlier_calls):
    torch = pytest.importorskip("torch")
    bias = prims.constant(RANDOM.standard_normal(256, "f4"))
    fast, graph = prims.jit(lambda x: network(x) * (bias + 1)), torch.cuda.CUDAGraph()
    x, other = torch.randn(2, 384, 256, dtype=torch.half, device="cuda")
    for _ in range(earlier_calls):
        fast(x)
    with torch.cuda.graph(graph):
        y = fast(x)
    x.copy_(other)
    graph.replay()
    assert torch.equal(y, fast(other))


@pytest.mark.parametrize("shares_a_stream", [False, True])
def test_threads_replay_one_function_at_once(cupy, shares_a_stream):
    fast, arrays, shared = prims.jit(network), inputs(cupy, 4), cupy.cuda.Stream(non_blocking=True)
    expected = first_results(arrays)

    def work(x):
        with shared if shares_a_stream else cupy.cuda.Stream(non_blocking=True):
            return [result.get() for result in [fast(x) for _ in range(50)]]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for results, wanted in zip(pool.map(work, arrays), expected, strict=True):
            assert all(numpy.array_equal(result, wanted) for result in results)


def test_a_weight_changed_in_place_changes_the_next_replay(cupy):
    (x,), w = inputs(cupy, 1), cupy.eye(256, dtype="f2")
    fast = prims.jit(lambda x: ops.softmax(x @ w) @ w)
    before = [fast(x) for _ in range(3)][-1]
    w *= 2
    numpy.testing.assert_allclose(fast(x).get(), ops.matmul(ops.softmax(ops.matmul(x, w)), w).get(), atol=2e-3)
    numpy.testing.assert_allclose(before.get(), ops.softmax(x).get(), atol=2e-3)


def test_host_arrays_are_copied_to_a_named_engine_and_back(cupy):
    (x,) = inputs(cupy, 1)
    fast = prims.jit(network, engine="gpu")
    for _ in range(3):
        numpy.testing.assert_array_equal(fast(x.get()), first_results([x])[0])


def test_many_results_that_move_in_turn_are_all_updated(cupy):
    def chain(x):
        return [x := ops.eltwise(x @ WEIGHTS[index % 4], "tanh") for index in range(24)]

    fast, arrays = prims.jit(chain), inputs(cupy, 3)
    expected = [[each.get() for each in prims.jit(chain)(x)] for x in arrays]
    for turn in range(24):
        results = fast(arrays[turn % 3])  # the last turn's are still alive, so the pool has two sets of addresses
        assert all(map(numpy.array_equal, [each.get() for each in results], expected[turn % 3]))
