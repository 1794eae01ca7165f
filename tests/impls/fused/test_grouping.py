"""What the elementwise fusion groups, why it leaves a neighbour out, and that it changes no result."""

import functools
import random

import numpy
import pytest
from numpy.testing import assert_array_equal

import prims
from prims import ops, testing
from prims.graph import Node, Rewriter, Value
from prims.impls.fused.fusion import Elementwise
from prims.impls.fused.group import Group
from prims.impls.fused.lowering import KINDS

T = prims.MemoryDesc.parse
H100 = prims.Target.named("sm_90a")
PER_ROW = prims.Attr(scales={"dst": prims.Scale((0,))})


def traced(function, tensors):
    descs = {f"x{index}": T(text) for index, text in enumerate(tensors.split())}
    return prims.Graph.trace(lambda **named: function(*named.values()), **descs)


def total(x, alg="sum", axis=-1, keepdims=True):
    return ops.reduction(x, alg, axis, keepdims=keepdims)


def softmax(x):
    powers = ops.eltwise(x - total(x, "max"), "exp")
    return powers / total(powers) * 2


def residual_norm(x, residual, scale, rms=False):
    both = x + residual
    return ops.layer_normalization(both, scale, rms=rms), both


def quantized_residual_norm(x, residual, scale):
    attr = prims.Attr(scales={"src0": prims.Scale()}, zero_points={"src0": prims.ZeroPoint()})
    both = ops.binary(x, residual, "add", attr=attr, src0_scale=scale, src0_zero_point=3)
    attr = prims.Attr(scales={"src": prims.Scale(), "dst": prims.Scale()}, zero_points={"dst": prims.ZeroPoint()})
    factors = {"src_scale": 3, "dst_scale": 0.05, "dst_zero_point": 128}
    return ops.layer_normalization(both, rms=True, dtype="u8", attr=attr, **factors), both


def geglu(x, bias):
    wide = (x + bias).astype("f32")
    return ops.eltwise(wide[:, :12], "gelu_erf") * wide[:, 12:]


def rope(x, cos, sin):
    even, odd = x[..., :4], x[..., 4:]
    return ops.concat([even * cos - odd * sin, odd * cos + even * sin], -1)


def group_norm(x, gain):
    groups = (x * 2).reshape(2, 3, -1)
    return (groups - total(groups, "mean")).reshape(x.shape) * gain[:, None, None] + x


ONE_LAUNCH = {
    "broadcasts": (lambda x, a, b: x * (1 + a) + b[:, None], "5x24:f16 24:f32 5:f16"),
    "casts": (lambda x: ((x * 9).astype("s8") + 100).astype("bf16") / 3, "40:f32"),
    "transposed": (lambda x, y: (x + 1).T * y + x.T, "24x40:f16 40x24:f16"),
    "several results": (lambda x, y: (x + y, (x + y) ** 2, ops.where(x + y > 0, x, 0.5)), "7x9:f32 9:f32"),
    "gradients": (lambda dy, x: ops.eltwise_backward(dy * 2, x + 1, "gelu_tanh"), "33:f32 33:f32"),
    "sum and prelu": (lambda x, y: ops.prelu(ops.sum([x, x * x], [2, 1]), y), "4x8:f16 8:f16"),
    "softmax written out": (softmax, "6x40:f32"),
    "masked softmax": (lambda x, m: ops.softmax(ops.where(m, x / 8, -numpy.inf), inf_as_zero=True), "9x3:f16 9x3:bool"),
    "log softmax of columns": (lambda x: ops.softmax(x * 2, 0, log=True), "20x8:f32"),
    "softmax gradient": (lambda dy, y: ops.softmax_backward(dy + 1, y), "3x20:f32 3x20:f32"),
    "residual and layer norm": (residual_norm, "5x72:bf16 5x72:bf16 72:f32"),
    "residual and rms norm": (lambda *x: residual_norm(*x, rms=True), "5x72:f16 5x72:f16 72:f16"),
    "quantized norm": (quantized_residual_norm, "5x72:s8 5x72:f16 scalar:f32"),
    "rms written out": (lambda x: x * ops.eltwise(total(x * x, "mean", 0), "rsqrt"), "5x37:f32"),
    "totals as results": (lambda x: (total(x, "max", 0, False), total(x * x, "mean", 0, False)), "30x8:f32"),
    "dropped axis": (lambda x: x - total(x, "min", 1, False)[:, None], "4x6x8:f32"),
    "count": (lambda x: total(x > 0, "sum", None), "9x11:f32"),
    "outer product": (lambda a, b: total(a[:, None] * b, "max"), "9:f32 11:f32"),
    "group norm": (group_norm, "2x6x3x4:f32 6:f32"),
    "gated activation": (geglu, "5x24:f16 24:f16"),
    "rope": (rope, "3x5x8:f16 5x4:f32 5x4:f32"),
}


@pytest.mark.parametrize("name", ONE_LAUNCH)
def test_a_chain_is_one_launch(name):
    graph = traced(*ONE_LAUNCH[name])
    for target in (H100, prims.Target.named("gfx942")):
        pd = prims.PrimitiveDesc(graph, target)
        assert len(list(pd.plan.launches())) == 1, pd.explain()
        assert [each.impl_name for each in pd.plan.nested()] in (["generic:fused_vectorized"], ["generic:fused_rows"])
    testing.assert_correct(graph, "cpu")


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if "norm" in n else pytest.mark.exhaustive) for n in ONE_LAUNCH]
)
def test_a_chain_equals_its_nodes(kernel_engine, name):
    testing.assert_correct(traced(*ONE_LAUNCH[name]), kernel_engine)


@pytest.mark.parametrize(
    ("function", "tensors", "reason"),
    [
        (lambda x: total(x - total(x), "max", axis=0), "4x6:f32", "it reduces over other axes"),
        (lambda x: total(total(x * x), axis=0), "4x6:f32", "it reduces the group's totals"),
        (lambda x: (y := x + 1) + y.T, "4x4:f32", "it pairs one axis of the group with another"),
        (lambda x: x - total(x, keepdims=False) * total(x), "4x4:f32", "stays out"),
        (lambda x, y: x * ops.eltwise(y + 1, "cos"), "1024x1024:f32 1024:f32", "a costly value again"),
        (lambda x, y: (x * (z := y + 1), z), "4x6:f32 6:f32", "needed elsewhere too"),
        (lambda x, y: x * ops.softmax(y), "5x4x6:f32 4x6:f32", "a reduction over fewer elements"),
        (lambda x: total((x + 1).astype("f32")), "4x6:s64", "no arithmetic in s64"),
        (lambda x: (x + 1).reshape(6, 4) * 2, "4x6:f32", "do not nest"),
        (lambda x: ops.softmax(x + 1)[1:] * 2, "4x6:f32", "only a part of a value"),
        (lambda x: total(x + 1, "norm_lp_sum"), "4x6:f32", "a norm rescales"),
        (
            lambda x, y: ops.reorder(x + 1, attr=PER_ROW, dst_scale=y),
            "4x4:f32 4:f32",
            "dst_scale is not a single value",
        ),
        (lambda x: (x + 1) @ x, "4x4:f32", "neither elementwise nor a row reduction"),
        (lambda x: ops.eltwise(x, "exp", impl="generic:*") + 1, "4:f32", "an impl= of its own"),
    ],
)
def test_a_neighbour_that_stays_out_has_a_reason(function, tensors, reason):
    assert reason in prims.PrimitiveDesc(traced(function, tensors), H100).explain()


F16_STEP = 2.0**-11
BIG = 2**53 + 1


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: x + x - x, numpy.array([100, -100], "i1"), [27, -28]),
        (lambda x: x * 2 - x + 2, numpy.array([BIG, 2**62 + 1], "i8"), [BIG + 2, 2**62]),
        (lambda x: (x * x + 1).astype("f64"), numpy.array([46_000, 50_000], "i4"), [46_000**2 + 1, 2**31 - 1]),
        (lambda x: (x * 1000).astype("f8_e4m3").astype("f32"), numpy.array([1, -0.017], "f4"), [448, -16]),
        (lambda x: (x / x).astype("s8") + 1, numpy.array([0, 2], "f4"), [1, 2]),
        (lambda x: x + F16_STEP > x, numpy.array([1, 0.5], "f2"), [False, True]),
        (lambda x: ops.eltwise(x - F16_STEP / 4, "floor"), numpy.array([1, 0], "f2"), [1, -1]),
        (lambda x: x * x - x * 2 > -1, numpy.array([1 + 2.0**-20, 3], "f4"), [False, True]),
        (lambda x: (y := x * 0.7) - total(y, "max"), numpy.array([[1e30, 1e30]], "f4"), [[0, 0]]),
        (lambda x: ops.binary(x, 0, "max") - total(x, "max"), numpy.array([[numpy.nan, 1]], "f4"), [[numpy.nan] * 2]),
        (lambda x: ops.layer_normalization(x + x, eps=0), numpy.array([[-(2.0**100), 2.0**100]], "f4"), [[-1, 1]]),
        (lambda x: ops.layer_normalization(x + x), numpy.full((1, 7), 1.234e30, "f4"), [[0] * 7]),
    ],
)
def test_integers_saturation_and_nan_stay(engine, function, x, expected):
    fast = prims.jit(function, engine=engine)
    assert [pd.op.kind for pd in fast.primitive_desc(x).plan.nested()] == ["fused"]
    assert_array_equal(fast(x), expected)
    unfused = prims.PrimitiveDesc(fast.primitive_desc(x).op, "cpu", impl="reference:graph")
    assert_array_equal(testing.run(unfused, x=x)["dst"], expected)


TYPES = ["f16", "bf16", "f32", "f32", "f64", "f8_e4m3", "s8", "u8", "s16", "s32", "s64", "bool"]
FUNCTIONS = [("abs",), ("exp",), ("floor",), ("linear", 3, -1), ("relu", 0.1), ("sqrt",), ("square",), ("swish",)]


def mixed_chain(seed, *tensors, **options):
    """Steps in any types, whose last result is an integer."""
    rng, tensors = random.Random(seed), list(tensors)
    for _ in range(rng.randint(2, 8)):
        x, y, what = tensors[-1], rng.choice([*tensors, 3, 0.3]), rng.randrange(6)
        if what == 0:
            tensors.append(ops.eltwise(x, *rng.choice(FUNCTIONS), **options))
        elif what == 1:
            tensors.append(ops.reorder(x, dtype=rng.choice(TYPES), **options))
        elif what == 2:
            tensors.append(ops.where(ops.binary(x, y, "lt", **options), y, x, **options))
        else:
            tensors.append(ops.binary(x, y, rng.choice(["add", "sub", "mul", "mul", "div", "max"]), **options))
    return ops.binary(tensors[-1], 2.0**20, "mul", dtype="s64", **options)


def check_integer_results(engine, seeds):
    for seed in seeds:
        data = numpy.random.default_rng(seed)
        values = data.normal(size=(2, 256)) * data.choice([1, 1, 100, 1e18], (2, 256))
        values[:, :3] = numpy.nan, numpy.inf, 0
        tensors = [ops.reorder(row, dtype=data.choice(TYPES).item()) for row in values]
        fused = prims.jit(functools.partial(mixed_chain, seed), engine=engine)(*tensors)
        assert_array_equal(fused, mixed_chain(seed, *tensors, engine=engine), err_msg=f"seed {seed}")


def test_integer_results_are_the_eager_ones_on_the_cpu(exhaustive):
    check_integer_results("cpu", range(2000 if exhaustive else 60))


@pytest.mark.exhaustive
def test_integer_results_are_the_eager_ones_on_kernels(kernel_engine):
    check_integer_results(kernel_engine, range(25))


def random_chain(rng):
    """Small integers through reshapes, transposes, slices, broadcasts and reductions, on dims that often coincide."""

    def function(*tensors):
        own, tensors = random.Random(seed), list(tensors)
        for _ in range(own.randint(2, 20)):
            x, what = own.choice(tensors[-2:] * 4 + tensors), own.randrange(8)
            if what == 0:
                factors = [n for size in x.shape for n in {4: (2, 2), 6: (2, 3), 12: (2, 2, 3)}.get(size, (size,))]
                factors = own.choice([factors, own.sample(factors, len(factors))])
                cuts = sorted(own.randint(0, len(factors)) for _ in range(own.randint(0, 3)))
                x = x.reshape([int(numpy.prod(part)) for part in numpy.split(factors, cuts)])
            elif what == 1:
                x = x.transpose(own.sample(range(x.ndim), x.ndim))
            elif what == 2 and x.ndim:
                axes = own.sample(range(x.ndim), own.choice([1, 1, x.ndim]))
                x = total(x, own.choice(["sum", "max"]), axes, own.random() < 0.6)
            elif what == 3 and x.ndim and own.random() < 0.5:
                x = x[..., own.choice([slice(0, None, 2), slice(-2, None), None])]
            elif what == 3 and x.size < 100:
                x = x.broadcast_to([own.choice([1, 2]), *[own.choice([1, 3]) if n == 1 else n for n in x.shape]])
            else:
                fitting = [
                    y
                    for y in tensors
                    if all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))
                ]
                x = ops.binary(x, own.choice([*fitting, 3]), own.choice(["add", "sub", "max"]))
            tensors += [x] * (x.ndim < 7)
        return [tensors[-1], *own.sample(tensors, own.randint(0, 2))]

    seed = rng.random()
    shapes = ["2x3x4", "4x4", "2x2x2", "6x4", "4", "3x1", "2x6", "2"]
    return traced(function, " ".join(f"{rng.choice(shapes)}:f32" for _ in range(rng.randint(1, 3))))


def check_random_chains(engine, seeds):
    kinds = []
    for seed in seeds:
        graph, data = random_chain(random.Random(seed)), numpy.random.default_rng(seed)
        fused, unfused = prims.PrimitiveDesc(graph, engine), prims.PrimitiveDesc(graph, "cpu", impl="reference:graph")
        inputs = {name: data.integers(-9, 9, p.desc.dims) for name, p in fused.parameters.items() if not p.is_output}
        results = testing.run(fused, **inputs)
        for name, expected in testing.run(unfused, **inputs).items():
            assert_array_equal(results[name], expected, err_msg=f"seed {seed}")
        kinds += [pd.op.kind for pd in fused.plan.nested()]
    return kinds.count("fused")


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_lowers_with_its_attributes(kind, exhaustive):
    """A cast follows each random problem, so that it has a neighbour."""
    fused = 0
    for op, attr, _ in testing.problems(kind, 400, dtypes=["f32", "f16", "bf16", "s8", "s32"]):
        if fused == 5 and not exhaustive:
            break
        parameters = prims.PrimitiveDesc(op, "cpu", attr).parameters
        inputs = {name: Value(p.desc.like()) for name, p in parameters.items() if not p.is_output}
        if not any(p.accumulates for p in parameters.values()):
            node = Node.of(op, attr, **inputs)
            cast = Node.of(prims.Reorder(node.result.desc, dst_dtype="f64"), src=node.result)
            graph = Rewriter([node, cast], {**node.outputs, "wide": cast.result}, H100, prims.Attr())
            Elementwise().run(graph)
            if len(graph.nodes()) == 1:
                fused += 1
                check = testing.Checker(pd := prims.PrimitiveDesc(op, "cpu", attr)).check
                assert (report := check(pd, execute=functools.partial(run_instead, graph, inputs))), (
                    pd.case_line() + report.message
                )
    assert fused >= 5


def run_instead(graph, inputs, primitive, arrays):
    (node,), named = graph.nodes(), {value: numpy.asarray(arrays[name]) for name, value in inputs.items()}
    pd = prims.PrimitiveDesc(node.op, "cpu")
    results = testing.run(pd, **{name: named[value] for name, value in node.inputs.items()})
    found = {value: results[name] for name, value in node.outputs.items()}
    return {name: found[value] for name, value in graph.outputs.items() if name != "wide"}


def test_random_chains_on_the_cpu(exhaustive):
    count = 5000 if exhaustive else 200
    assert check_random_chains("cpu", range(count)) > count // 3


@pytest.mark.exhaustive
def test_random_chains_on_kernels(kernel_engine):
    assert check_random_chains(kernel_engine, range(40)) > 10


def test_the_work_for_each_node_is_bounded(monkeypatch):
    """A node costs a few copies of a group, and a group has a bound."""

    def chain(x, count):
        for _ in range(count // 2):
            x = ops.eltwise(x, "tanh") + x
        return x

    copied, copy = [], Group._copy
    monkeypatch.setattr(Group, "_copy", lambda group: copied.append(len(group.members)) or copy(group))
    work = {}
    for count in (300, 3000):
        graph = traced(lambda x: chain(x, count), "8:f32")  # noqa: B023
        rewriter = Rewriter(graph.nodes, graph.outputs, H100, prims.Attr())
        copied.clear()
        Elementwise().run(rewriter)
        work[count] = sum(copied)
        assert len(rewriter.nodes()) == -(-count // 128)
    assert work[3000] < 12 * work[300]
