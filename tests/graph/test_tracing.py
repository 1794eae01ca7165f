"""What `prims.jit` and `Graph.trace` accept, what they give back, and what they refuse."""

import collections
import concurrent.futures
import pickle
import traceback

import numpy
import pytest
import torch

import prims
from prims import MemoryDesc, ops, post_ops
from prims.graph import tracing

RANDOM = numpy.random.default_rng(0)


def normal(*shape, dtype="f4"):
    return RANDOM.standard_normal(shape).astype(dtype)


def assert_same(found, expected, tolerance=1e-5):
    assert type(found) is type(expected)
    if isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        numpy.testing.assert_allclose(found, expected, tolerance, tolerance)


def block(x, w, b):
    return ops.eltwise(ops.binary(ops.convolution(x, w, b, padding=1), x, "add"), "relu")


IMAGE, FILTERS, CHANNELS, ROWS = normal(2, 4, 6, 6), normal(4, 4, 3, 3), normal(4), normal(6, 6)
PICKS = numpy.int32([3, 0, 2])
SEQUENCE, CELL = normal(3, 2, 4), normal(1, 1, 4, 4, 4)


def with_gradients(forward, *backwards):
    def run(x, w):
        y = forward(x, w)
        return y, *[backward(y, x, w) for backward in backwards]

    return run


def normalization(name, **fields):
    def run(x, w):
        scale = w[:, 0, 0, 0] if name != "layer" else x[0, 0, 0]
        y, mean, variance = getattr(ops, f"{name}_normalization")(x, scale, scale, training=True, **fields)
        saved = (y, x, mean, variance, scale)
        full = getattr(ops, f"{name}_normalization_backward")(*saved, shift=True, **fields)
        return y, full, getattr(ops, f"{name}_normalization_backward_data")(*saved, **fields)

    return run


def filtering(name):
    return with_gradients(
        getattr(ops, name),
        lambda y, x, w: getattr(ops, f"{name}_backward_data")(y, w, x.shape),
        lambda y, x, w: getattr(ops, f"{name}_backward_weights")(x, y, w.shape, bias=True),
    )


def pooling(x, w):
    y, workspace = ops.pooling(x, "max", 2, stride=2, training=True)
    return y, ops.pooling_backward(y, x.shape, "max", 2, stride=2, workspace=workspace)


def attention(x, w):
    y, workspace = ops.sdpa(x, x, x, causal="top_left", training=True)
    return y, ops.sdpa_backward(y, x, x, x, dst=y, workspace=workspace, causal="top_left")


def recurrence(x, w):
    bias = CELL[:, :, 0]
    y, workspace = ops.rnn(SEQUENCE, CELL, CELL, bias, cell="vanilla_lstm", training=True)
    return y, ops.rnn_backward(y, workspace, SEQUENCE, CELL, CELL, bias, cell="vanilla_lstm")


def quantized(x, w):
    attr = prims.Attr(scales={"dst": prims.Scale()}, zero_points={"dst": prims.ZeroPoint()})
    small = ops.reorder(x, dtype="u8", attr=attr, dst_scale=0.05, dst_zero_point=128)
    return small, ops.reorder(small, attr=prims.Attr(scales={"src": prims.Scale(1)}), src_scale=CHANNELS[:, None])


CALLS = {
    "convolution": filtering("convolution"),
    "deconvolution": filtering("deconvolution"),
    "inner_product": with_gradients(
        lambda x, w: ops.inner_product(x, x),
        lambda y, x, w: ops.inner_product_backward_data(y, x),
        lambda y, x, w: ops.inner_product_backward_weights(x, y),
    ),
    "batch_normalization": normalization("batch"),
    "group_normalization": normalization("group", groups=2),
    "layer_normalization": normalization("layer"),
    "pooling": pooling,
    "sdpa": attention,
    "rnn": recurrence,
    "reorder": quantized,
    "eltwise": with_gradients(lambda x, w: ops.eltwise(x, "tanh"), lambda y, x, w: ops.eltwise_backward(y, x, "tanh")),
    "softmax": with_gradients(lambda x, w: ops.softmax(x, 1), lambda y, x, w: ops.softmax_backward(x, y, 1)),
    "prelu": with_gradients(lambda x, w: ops.prelu(x, ROWS), lambda y, x, w: ops.prelu_backward(y, x, ROWS)),
    "shuffle": with_gradients(lambda x, w: ops.shuffle(x, 2), lambda y, x, w: ops.shuffle_backward(y, 2)),
    "lrn": with_gradients(lambda x, w: ops.lrn(x, local_size=3), lambda y, x, w: ops.lrn_backward(y, x, local_size=3)),
    "resampling": with_gradients(
        lambda x, w: ops.resampling(x, "linear", (9, 4)),
        lambda y, x, w: ops.resampling_backward(y, x.shape, "linear"),
    ),
    "gemm": lambda x, w: ops.gemm(x[0, 0], ROWS, beta=2, out=ops.eltwise(ROWS, "abs")),
    "gated_mlp": lambda x, w: ops.gated_mlp(x[0], ROWS, ROWS.T, ROWS),
    "sparse_matmul": lambda x, w: ops.sparse_matmul(
        prims.SparseMatrix(w[:2, 0, 0, 0], numpy.array([0, 1, 2]), numpy.array([1, 0]), (2, x.shape[2])), x[0, 0]
    ),
    "pointwise_depthwise": lambda x, w: ops.pointwise_depthwise(x, w[:, :, :1, :1], w[:, :1], padding=1),
    "grouped_matmul": lambda x, w: ops.grouped_matmul(x[0, 0], w[:2, :1, :1, 0] * ROWS, numpy.array([1, 3])),
    "moe": lambda x, w: ops.moe(
        x[0, 0], *[ROWS[None], ROWS.T[None], ROWS[None]], numpy.zeros((x.shape[2], 2), int), x[0, 1, :, :2]
    ),
    "matmul": lambda x, w: ops.matmul(x, ROWS, attr=prims.Attr(dropout=True), dropout_probability=0.5, dropout_seed=7),
    "sum": lambda x, w: ops.sum([x, x[::-1]], [2, 3]),
    "binary": lambda x, w: ops.binary(2, x, "sub"),
    "concat": lambda x, w: ops.concat([x, ops.eltwise(x, "exp")], 1),
    "reduction": lambda x, w: ops.reduction(x, "mean", (0, 2)),
    "where": lambda x, w: (ops.where(c := ops.binary(x, 0, "gt"), x, 0), ops.where(c, 1.5, 2, out=ops.reorder(x))),
    "filter": lambda x, w: ops.filter(x, x, padding="same", mode="reflect"),
    "pad": lambda x, w: ops.pad(x, 1, "reflect"),
    "gather": with_gradients(
        lambda x, w: ops.gather(x, PICKS, 1), lambda y, x, w: ops.gather_backward(y, PICKS, x.shape, 1)
    ),
    "scatter": with_gradients(
        lambda x, w: ops.scatter(x[:, :3], PICKS, 1, out=ops.eltwise(x, "exp")),
        lambda y, x, w: ops.scatter_backward(y, PICKS, 1),
    ),
    "rope": with_gradients(
        lambda x, w: ops.rope(x, x[0, 0, 0, :2], x[0, 0, 1, :2]),
        lambda y, x, w: ops.rope_backward(y, x[0, 0, 0, :2], x[0, 0, 1, :2]),
    ),
    "top_k": lambda x, w: (top := ops.top_k(x, 2, 1), ops.top_k_backward(*top, x.shape, 1)),
    "sample": lambda x, w: ops.sample(x, top_k=3, seed=1),
    "cross_entropy": lambda x, w: (
        saved := ops.cross_entropy(x, labels := ops.top_k(x, 1).indices[..., 0], training=True),
        ops.cross_entropy_backward(saved.dst, x, labels, *saved[1:]),
    ),
    "zero_pad": lambda x, w: ops.reorder(ops.zero_pad(ops.reorder(x, "nChw8c")), "nchw"),
}


@pytest.mark.parametrize("kind", CALLS)
def test_each_function_gives_what_it_gives_eagerly(kind):
    assert_same(prims.jit(CALLS[kind])(IMAGE, FILTERS), CALLS[kind](IMAGE, FILTERS))


def test_no_function_is_left_out_above():
    helpers = {"rnn_from_torch", "rnn_gradients_to_torch"}
    assert {name.partition("_backward")[0] for name in ops.__all__} - helpers == set(CALLS)


OPERATORS = [
    lambda x, y: (x + y, x - y, x * y, x / y, 1 + x, 1 - x, 2 * x, 2 / x, -x, +x, abs(x), x**2, abs(x) ** 0.5),
    lambda x, y: (x < y, x <= 0, x > y, x >= 0, x == x, x != y, (x > 0) & (y > 0), (x > 0) | ~(y > 0)),
    lambda x, y: (x @ y.T, x.astype("float64"), ROWS[0] * x, ROWS @ x, ROWS - x, x > ROWS),
    lambda x, y: (x[1], x[-1, ::-2], x[None, ..., 2:5], x[:0], x.T.reshape(4, -1), x.reshape(2, 3, 6).mT),
]


@pytest.mark.parametrize("function", OPERATORS)
def test_operators_and_views_are_those_of_numpy(function):
    x, y = normal(6, 6), normal(6, 6)
    assert_same(prims.jit(function)(x, y), function(x, y))


def test_arguments_and_results_may_be_nested():
    Pair = collections.namedtuple("Pair", "first second")

    @prims.jit
    def function(pair, weights, *, alg="add"):
        total = ops.binary(pair.first, weights["a b"][0], alg)
        return {"total": total, "rest": [Pair(total, pair.second * weights["gain"]), None, "text"]}

    x, y = normal(3), normal(3)
    found = function(Pair(x, y), {"a b": [y], "gain": 2}, alg="sub")
    assert_same(found["rest"][0], Pair(x - y, y * 2))
    assert found["rest"][1:] == [None, "text"] and found["total"] is found["rest"][0].first


def test_it_traces_once_for_each_signature():
    traces = []
    fast = prims.jit(lambda x, gain: traces.append(x.shape) or x * gain)
    for x, gain in [
        (normal(3), 2),
        (normal(3), 2),
        (normal(4), 2),
        (normal(3), 2.0),
        (normal(6)[::2], 2),
        (normal(3), 2),
    ]:
        assert_same(fast(x, gain), x * gain)
    assert traces == [(3,), (4,), (3,), (3,)]


def test_a_weight_changed_in_place_changes_the_next_result_and_no_earlier_one():
    x, closed, passed, frozen = normal(2, 4), normal(4, 4), normal(4, 4), normal(4, 4)
    snapshot, first = prims.constant(frozen), frozen.copy()
    fast = prims.jit(lambda x, w: x @ ops.eltwise(closed.T, "tanh") @ w @ snapshot)
    results, expected = [], []
    for _ in range(3):
        results.append(fast(x, passed))
        expected.append(x @ numpy.tanh(closed.T) @ passed @ first)
        closed += 1
        passed *= -1
        frozen *= 2
    assert_same(tuple(results), tuple(expected))


def test_a_closed_over_tensor_may_take_other_memory():
    w = torch.nn.Parameter(torch.ones(4), requires_grad=False)
    fast = prims.jit(lambda x: x * w)
    assert fast(torch.ones(4)).tolist() == [1] * 4
    w.data = torch.full((4,), 3.0)
    assert fast(torch.ones(4)).tolist() == [3] * 4


@pytest.mark.parametrize("library", ["numpy", "torch", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_a_closed_over_array_may_be_an_operators_left_side(library):
    xp = pytest.importorskip(library)
    w = xp.asarray(ROWS)
    found = prims.jit(lambda x: [w + x, w - x, w * x, w / x, w @ x, w < x, w == x])(xp.asarray(x := normal(6, 6)))
    expected = ROWS + x, ROWS - x, ROWS * x, ROWS / x, ROWS @ x, x > ROWS, x == ROWS
    assert_same(tuple(prims.Memory.of(each).to_numpy() for each in found), expected)


def test_out_updates_an_argument_and_gives_it_back():
    @prims.jit
    def function(x, y):
        old = ops.reorder(x)
        x[1:] += y[1:]
        return ops.eltwise(y, "relu", out=y), old, x[0]

    x, y = normal(3, 2), normal(3, 2)
    first_x, first_y = x.copy(), y.copy()
    updated, old, row = function(x, y)
    assert updated is y and not numpy.shares_memory(row, x)
    assert_same((x[1:], y, old, row), (first_x[1:] + first_y[1:], first_y.clip(0), first_x, first_x[0]))


def test_writes_to_closed_over_views_reach_their_aliases_and_the_next_call():
    state = numpy.zeros((3, 2), "f4")

    @prims.jit
    def push(x):
        ops.reorder(ops.reorder(state[:-1]), out=state[1:])
        ops.reorder(x, out=state[0])
        return ops.reduction(state, "sum", 0), state

    results = [push(numpy.full(2, value, "f4")) for value in (1, 2, 4, 8)]
    assert [total[0] for total, _ in results] == [1, 3, 7, 14]
    assert state[:, 0].tolist() == [8, 4, 2] and results[1][1][:, 0].tolist() == [2, 1, 0]


@pytest.mark.filterwarnings("ignore::prims.PerformanceWarning")
def test_an_array_that_the_function_makes_is_new_at_each_call():
    @prims.jit
    def function(x):
        total = numpy.ones((2, 3), "f4")
        ops.binary(total[1], x, "add", out=total[1])
        return total

    for x in normal(3, 3):
        assert_same(function(x), numpy.stack([numpy.ones_like(x), 1 + x]))


@pytest.mark.parametrize("xp", [numpy, torch])
def test_what_another_library_computes_in_the_function_is_never_stale(xp):
    w, traces = xp.ones((2, 2)), []
    fast, viewing = prims.jit(lambda x: x @ (w * 2)), prims.jit(lambda x: traces.append(1) or x @ w.T[::1])
    with pytest.warns(prims.PerformanceWarning, match="traced again at every call") as caught:
        for gain in (1, 2, 3):
            w[...] = gain
            assert fast(xp.ones((1, 2))).tolist() == [[4 * gain] * 2]
            assert viewing(xp.ones((1, 2))).tolist() == [[2 * gain] * 2]
    assert len(caught) == len(traces) == 1 and caught[0].filename == __file__


def test_a_constant_is_an_array_outside_a_trace():
    x, w = normal(2, 3), normal(4, 3)
    frozen = prims.constant(w)
    assert_same((ops.matmul(x, frozen.T), frozen[1] * 2, x @ frozen.T), (x @ w.T, w[1] * 2, x @ w.T))
    assert_same(prims.jit(lambda x, w: x @ w.T)(x, pickle.loads(pickle.dumps(frozen))), x @ w.T)
    with pytest.raises(prims.InvalidArguments, match="read-only"):
        ops.eltwise(w, "relu", out=frozen)


def test_methods_and_nested_functions():
    class Model:
        def __init__(self, gain):
            self.gain = numpy.float32([gain])

        @prims.jit
        def forward(self, x):
            return prims.jit(lambda y: y * self.gain)(x + 1)

    x = normal(3)
    assert_same((Model(2).forward(x), Model(3).forward(x)), (2 * (x + 1), 3 * (x + 1)))
    assert "graph" in Model(2).forward.explain(x)


def test_results_are_of_the_arguments_library_and_autograd_is_told():
    fast, x = prims.jit(lambda x: ops.eltwise(x * 2, "exp")), torch.ones(3, requires_grad=True)
    y = fast(x)
    assert torch.allclose(y, torch.exp(2 * x))
    with pytest.raises(RuntimeError, match="have no gradients"):
        y.sum().backward()
    saved = torch.ones(3)
    loss = (x * saved).sum()
    prims.jit(lambda y: ops.eltwise(y, "exp", out=y))(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_other_threads_run_eagerly_during_a_trace():
    def function(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert pool.submit(ops.eltwise, numpy.float32([-1]), "abs").result().tolist() == [1]
        return x + 1

    assert prims.jit(function)(numpy.float32([1])).tolist() == [2]


def test_a_graph_is_an_operation():
    descs = {"x": MemoryDesc((8, 64, 28, 28), "f16", "nhwc"), "w": MemoryDesc((64, 64, 3, 3), "f16", "any")}
    graph = prims.Graph.trace(block, **descs, b=MemoryDesc((64,), "f32"))
    pd = prims.PrimitiveDesc(graph, prims.Target.named("gfx942"))
    assert len(list(pd.plan.launches())) == 1 and pd.desc("w") == next(pd.plan.nested()).desc("weights")
    assert graph == prims.Graph.trace(block, **descs, b=MemoryDesc((64,), "f32")) == pickle.loads(pickle.dumps(graph))
    assert graph != prims.Graph.trace(block, **descs, b=MemoryDesc((64,), "f16"))
    assert pickle.loads(pickle.dumps(pd)).explain() == pd.explain()


def test_a_graphs_primitive_takes_names_and_survives_pickling(engine):
    frozen = prims.constant(CHANNELS)
    graph = prims.Graph.trace(lambda x, w: (block(x, w[0], frozen), x * 2), x=IMAGE, w=[FILTERS])
    primitive = pickle.loads(pickle.dumps(prims.Primitive(prims.PrimitiveDesc(graph, engine))))
    found = primitive.execute(x=prims.Memory.of(IMAGE).to(engine), w_0=prims.Memory.of(FILTERS).to(engine))
    found = {name: prims.Memory.of(array).to_numpy() for name, array in found.items()}
    assert_same((found["dst0"], found["dst1"]), (block(IMAGE, FILTERS, CHANNELS), IMAGE * 2))
    assert_same(pickle.loads(pickle.dumps(prims.jit(block)))(IMAGE, FILTERS, CHANNELS), found["dst0"])


def test_a_wrong_shape_raises_at_the_users_own_line():
    def function(x):
        y = x + 1
        return y @ x  # here

    with pytest.raises(prims.InvalidArguments, match=r"K differs: src \(2, 3\)") as caught:
        prims.jit(function)(normal(2, 3))
    assert [frame.line for frame in traceback.extract_tb(caught.tb) if frame.name == "function"] == [
        "return y @ x  # here"
    ]


FROZEN, SCALED = prims.constant(CHANNELS), prims.Attr(scales={"src": prims.Scale(0)})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x[0] > 0 else -x, "cannot decide a branch: pick with prims.ops"),
        (lambda x: float(x[0]), "cannot become a number"),
        (numpy.exp, "passed to exp: call a function of prims.ops"),
        (lambda x: numpy.concatenate([x, x]), "passed to numpy.concatenate: call a function of prims.ops"),
        (lambda x: numpy.asarray(x), "cannot become an array"),
        (lambda x: torch.relu(x), "relu cannot be traced: call a function of prims.ops"),
        (lambda x: x[[0, 1]], "not a list: use prims.ops.gather"),
        (lambda x: x[4], "index 4 is out of range for axis 0"),
        (lambda x: x[0, 0], "too many entries"),
        (lambda x: x.reshape(3), "cannot reshape"),
        (lambda x: x.transpose(0, 0), "not a permutation"),
        (lambda x: x & x, "take booleans"),
        (lambda x: ops.eltwise(x, "relu", out=FROZEN), "a constant cannot be written"),
        (lambda x: ops.eltwise(x, "relu", out=x[:2]), "dst has dims"),
        (lambda x: ops.eltwise(x, "relu", stream=0), "take no stream="),
        (lambda x: ops.eltwise(x, "relu", attr=prims.Attr([post_ops.Sum()])), "dst is missing: its old value is read"),
        (lambda x: ops.reorder(x, attr=SCALED), "src_scale is missing"),
        (lambda x: ops.reorder(x, attr=SCALED, src_scale=x[:2]), r"src_scale must be f32 of shape \(4,\)"),
        (lambda x: ops.reorder(x, attr=SCALED, src_scale=x, scale=x), "unknown argument 'scale'"),
        (lambda x: prims.constant(x), "call prims.constant outside"),
        (lambda x: None, "the graph has no output"),
    ],
)
def test_bad_functions_say_what_to_do(function, message):
    with pytest.raises(prims.InvalidArguments, match=message):
        prims.jit(function)(normal(4))
    assert ops.eltwise(numpy.float32([-1]), "abs").tolist() == [1]


def test_bad_calls_say_what_to_do():
    kept, x = [], normal(4)
    fast = prims.jit(lambda x, other=None: kept.append(x) or ops.eltwise(x, "relu", out=x))
    fast(x)
    for call, message in [
        (lambda: kept[0] + 1, "belongs to a trace that has ended"),
        (lambda: prims.jit(lambda y: y + kept[0])(x), "belongs to a trace that has ended"),
        (lambda: fast(x, {1}), "part of the signature, but unhashable"),
        (lambda: fast(x, x[1:]), "x overlaps other in memory"),
        (lambda: fast(numpy.broadcast_to(x, (4,))), "x is an output, but the array is read-only"),
        (lambda: prims.jit(lambda: FROZEN * 2)(), "no array to say where it runs"),
        (lambda: prims.Graph.trace(lambda x: x + CHANNELS, x=x), "a Graph holds no arrays"),
        (lambda: prims.Graph.trace(lambda dst: dst + 1, dst=x), "cannot be named 'dst'"),
        (lambda: prims.jit(abs, attr=SCALED)(x), "a graph takes no scales"),
        (lambda: prims.jit(3), "jit takes a function"),
    ]:
        with pytest.raises(prims.InvalidArguments, match=message):
            call()


def test_an_endless_loop_stops_at_the_limit(monkeypatch):
    def function(x):
        while True:
            x = x + 1

    monkeypatch.setattr(tracing, "MAX_NODES", 50)
    with pytest.raises(prims.InvalidArguments, match="at most 100,000 nodes"):
        prims.jit(function)(normal(4))
