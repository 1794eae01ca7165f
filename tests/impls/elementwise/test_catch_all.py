"""The catch-alls of eltwise, softmax, reduction, reorder, concat, sum and binary, against their references."""

import itertools

import numpy
import pytest

import prims
from prims import (
    Attr,
    Binary,
    Concat,
    Eltwise,
    MemoryDesc,
    Reduction,
    Reorder,
    Scale,
    Softmax,
    Sum,
    ZeroPoint,
    post_ops,
)
from prims.dispatch.plan import leaves
from prims.impls.common.row_loop import group_size
from prims.kinds import algorithms
from prims.kinds.reduce import reduction
from prims.memory import dtypes
from prims.testing import assert_correct, make_inputs, run

T = MemoryDesc.parse
X = T("3x6x37:f32")


def halves(src, dst):
    """A concat whose first source is `src`, and whose dst has the type and blocks of `dst`."""
    op = Concat([src, src.like()], 1)
    return op.with_tensors({"dst": dst.like(op.dst.dims)})


# Each kind and pass, as a problem that reads `a` and writes `b`, or something laid out like it.
PASSES = {
    "eltwise": lambda a, b: Eltwise(a, "linear", 0.75, 1, dst=b),
    "eltwise_backward": lambda a, b: Eltwise(a, "relu", 0.5, prop="backward", diff_dst=a, diff_src=b),
    "softmax": lambda a, b: Softmax(a, 1, log=b.dtype.is_integer, dst=b),
    "softmax_backward": lambda a, b: Softmax(a, 1, prop="backward", dst=a, diff_dst=a, diff_src=b),
    "reduction": lambda a, b: Reduction(a, "sum", 1, keepdims=True, dst=without_axis_1(b)),
    "reorder": lambda a, b: Reorder(a, b),
    "concat": halves,
    "sum": lambda a, b: Sum([a, a.like(), a], [1, -0.5, 2], dst=b),
    "binary": lambda a, b: Binary(a, MemoryDesc(a.dims[-1:], a.dtype), "sub", dst=b),
}


def without_axis_1(desc):
    dims = (desc.dims[0], 1, *desc.dims[2:])
    return desc.like(dims) if not (desc.is_plain and desc.size) else desc.submemory(dims, [0] * desc.ndim)


def check(op, engine, attr=None):
    assert f"{'reference' if engine.target.engine == 'cpu' else 'generic'}:{op.kind}" in assert_correct(
        op, engine, attr, skip="*_streamed/scalar"
    )


# Algorithms

CONSTANTS = {"clip": (-1.3, 2.1), "clip_v2": (-1.3, 2.1), "linear": (-0.7, 0.3), "pow": (0.5, 1.7), "relu": (0.1,)}


@pytest.mark.sampled(9)
@pytest.mark.parametrize("alg", algorithms.ELTWISE)
def test_eltwise_algorithms(kernel_engine, alg):
    constants = CONSTANTS.get(alg.removesuffix(algorithms.USE_DST), ())
    check(Eltwise(X, alg, *constants), kernel_engine)
    if alg != "round":
        check(Eltwise(X, alg, *constants, prop="backward"), kernel_engine)


@pytest.mark.parametrize("alg", ["elu", "hardsigmoid", "hardswish", "soft_relu", "swish"])
@pytest.mark.parametrize("prop", ["forward_training", "backward_data"])
def test_eltwise_with_other_constants(kernel_engine, alg, prop):
    check(Eltwise(X, alg, -0.7, 0.3, prop=prop), kernel_engine)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("alg", ["gelu_erf", "gelu_tanh", "mish"])
@pytest.mark.parametrize("prop", ["forward_training", "backward_data"])
def test_eltwise_in_f64(kernel_engine, alg, prop):
    check(Eltwise(X.like(dtype="f64"), alg, prop=prop), kernel_engine)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("alg", algorithms.BINARY)
def test_binary_algorithms(kernel_engine, alg):
    condition = T("6x1:s8") if alg == "select" else None
    check(Binary(T("3x1x37:f32"), T("6x37:f16:ba"), alg, src2=condition), kernel_engine)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("alg", reduction.ALGORITHMS)
def test_reduction_algorithms(kernel_engine, alg):
    for p in (1, 2, 2.5) if alg in reduction.NORMS else (2,):
        check(Reduction(X, alg, -1, p=p, eps=70), kernel_engine)


@pytest.mark.parametrize("alg", ["min", "mean", "mul", "norm_lp_sum"])
def test_reductions_of_integers(kernel_engine, alg):
    check(Reduction(T("50x5:s8"), alg, 1, dst_dtype="s32"), kernel_engine)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("axis", [(), 0, (0, 2), None], ids=str)
@pytest.mark.parametrize("src", [X, T("3x6x37:bf16:cBa4b")], ids=str)
def test_reduction_axes(kernel_engine, src, axis):
    check(Reduction(src, "mean", axis), kernel_engine)


# Types, layouts and attributes


@pytest.mark.sampled(10)
@pytest.mark.parametrize(("src", "dst"), list(itertools.pairwise([*dtypes.ALL, dtypes.f64])), ids=str)
def test_reorder_from_and_to_every_type(engine, src, dst):
    check(Reorder(X.like(dtype=src), "cab", dst_dtype=dst), engine)


@pytest.mark.sampled(16)
@pytest.mark.parametrize("name", [name for name in PASSES if name != "reorder"])
@pytest.mark.parametrize(("src", "dst"), [("f16", "f8_e4m3"), ("f64", "f64"), ("s4", "s8"), ("bf16", "s4")])
def test_types(engine, name, src, dst):
    check(PASSES[name](X.like(dtype=src), X.like(dtype=dst)), engine)


@pytest.mark.sampled(41)
@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize(
    ("src", "dst"),
    [
        ("3x6x37:f32:strides=1000,100,2:offset=7", "3x6x37:f32:strides=500,45,1:offset=3"),
        ("3x6x37:f32:strides=0,-37,1:offset=185", "3x6x37:f32:strides=222,37,-1:offset=36"),
        ("3x6x37:f32:strides=1,0,3", "3x6x37:f32:bca"),
        ("3x6x37:f32:aBc4b", "3x6x37:f32:ABc2b2a4b"),
        ("2x3x1x2x1x2x1x2x1x2x1x3:f32:lkjihgfedcba", "2x3x1x2x1x2x1x2x1x2x1x3:f32"),
        ("3x6x37:f32:any", "3x6x37:f32:any"),
        ("3x0x37:f32", "3x0x37:f32"),
        ("0x6x37:f32", "0x6x37:f32"),
        ("1x1x1:f32", "1x1x1:f32"),
    ],
    ids=["gaps", "negative", "broadcast", "blocked", "rank12", "any", "empty_rows", "no_rows", "one"],
)
def test_layouts(engine, name, src, dst):
    check(PASSES[name](T(src), T(dst)), engine)


SCALAR = T("scalar:f32")


@pytest.mark.parametrize(
    "op",
    [
        Eltwise(SCALAR, "exp"),
        Reduction(SCALAR, "norm_lp_sum"),
        Reorder(SCALAR, dst_dtype="f16"),
        Sum([SCALAR] * 2),
        Binary(SCALAR, SCALAR, "mul"),
    ],
    ids=lambda op: op.kind,
)
def test_rank_0(engine, op):
    check(op, engine)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", PASSES)
def test_post_ops(engine, name):
    op = PASSES[name](X, X.with_format("aBc4b"))
    result = op.tensors()[op.result]
    chain = [
        post_ops.Binary("mul", MemoryDesc((result.dims[1], 1), "f16")),
        post_ops.Sum(0.5),
        post_ops.Eltwise("linear", 2, 1),
        post_ops.Prelu(MemoryDesc(result.dims, "f32", "cba")),
    ]
    check(op, engine, Attr(chain, deterministic=True, max_scratchpad=0))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", PASSES)
def test_scales_and_zero_points(engine, name):
    op = PASSES[name](X.like(dtype="u8"), X.like(dtype="s8"))
    first = next(iter(op.tensors()))
    attr = Attr(
        scales={first: Scale(axes=(0, 1), groups=(1, 3)), op.result: Scale()},
        zero_points={first: ZeroPoint(), op.result: ZeroPoint(axes=(-1,))},
    )
    check(op, engine, attr)


# Rows


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", ["emulator", "emulator:gfx942", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dims", [(300, 1), (77, 9), (21, 130), (9, 300), (5, 600), (3, 1100), (2, 9001)], ids=str)
def test_every_size_of_group(name, dims):
    src = MemoryDesc(dims, "f32")
    for op in (Softmax(src, log=True), Softmax(src, log=True, prop="backward"), Reduction(src, "sum", 1)):
        check(op, prims.Engine(name))


def test_groups_follow_the_problem():
    h100, mi300 = prims.Target.named("sm_90a"), prims.Target.named("gfx942")
    assert group_size(10**6, 3, True, h100) == 1
    assert group_size(10**6, 1000, True, h100) == 32
    assert group_size(10**6, 1000, True, mi300) == 64
    assert group_size(10**6, 1000, False, h100) == 1
    assert group_size(1, 10**6, False, h100) == 1024


def test_more_rows_than_one_grid_covers(kernel_engine, monkeypatch):
    monkeypatch.setattr("prims.impls.common.catch_all.BLOCKS_PER_SM", 1)
    src = MemoryDesc((kernel_engine.target.sm_count * 2 + 3, 1031), "f32")
    for op in (Softmax(src, log=True), Reduction(src, "sum", 1), Reorder(src), Sum([src] * 2)):
        (launch,) = prims.PrimitiveDesc(op, kernel_engine, impl=f"generic:{op.kind}").plan.steps
        assert launch.grid == kernel_engine.target.sm_count
        check(op, kernel_engine)


def test_reruns_give_the_same_bits(kernel_engine):
    src = T("2x9001:f32")
    for op in (Softmax(src, log=True), Reduction(src, "sum", 1)):
        pd = prims.PrimitiveDesc(op, kernel_engine, Attr(deterministic=True))
        inputs = make_inputs(pd)
        assert len({run(pd, **inputs)["dst"].tobytes() for _ in range(5)}) == 1


# Many sources


def mixed_sources(count):
    """Of eight accessor types, and many strides."""
    forms = itertools.cycle(itertools.product(["f32", "f16", "bf16", "s8"], ["aB4b", None]))
    return [
        MemoryDesc((3, 6), dtype, tag, strides=None if tag else (6 + index, 1))
        for index, (dtype, tag) in zip(range(count), forms, strict=False)
    ]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("count", [1, 9, 250])
def test_many_sources(engine, count):
    srcs = mixed_sources(count)
    check(Concat(srcs, 1), engine, Attr(scales={"src0": Scale()}))
    check(Sum(srcs, numpy.linspace(-1, 2, count), dst_dtype="f16"), engine, Attr(scales={"src0": Scale()}))


@pytest.mark.parametrize("rank", [0, 4, 12])
@pytest.mark.parametrize("post_op_count", [0, 25])
def test_the_parameters_of_a_sum_fit_in_4_kib(rank, post_op_count):
    dims, types = (2,) * rank, itertools.cycle(dtypes.GENERAL)
    srcs = [MemoryDesc(dims, next(types)) for _ in range(400)]
    chain = [post_ops.Binary("add", srcs[1]), post_ops.Eltwise("relu")] * (post_op_count // 2)
    attr = Attr(chain, scales={f"src{index}": Scale() for index in range(0, 400, 3)})
    pd = prims.PrimitiveDesc(Sum(srcs), prims.Target.named("sm_80"), attr, impl="generic:sum")
    launches = list(pd.plan.launches())
    assert max(parameter_bytes(launch.args) for launch in launches) <= 4096
    read = [value.name for launch in launches for value in leaves(launch.args) if isinstance(value, prims.Arg)]
    assert sorted(name for name in read if name != "dst") == sorted(pd.parameters.keys() - {"dst"})


def parameter_bytes(args):
    """The size of the C struct that has these members."""
    return as_c(prims.Struct(args)).itemsize


def as_c(value):
    if isinstance(value, prims.Struct):
        members = [as_c(member) for member in value.members] or ["u1"]
        return numpy.dtype([(f"m{index}", member) for index, member in enumerate(members)], align=True)
    return numpy.dtype((value.dtype, value.shape) if hasattr(value, "dtype") else "u8")


def test_a_sum_needs_a_scratchpad_only_for_many_sources_and_a_narrow_dst():
    def scratchpad_bytes(count, dtype):
        op = Sum([T("2x3x4x5:f16")] * count, dst_dtype=dtype)
        return prims.PrimitiveDesc(op, prims.Target.named("sm_80"), impl="generic:sum").scratchpad_bytes

    assert scratchpad_bytes(64, "f16") == scratchpad_bytes(500, "f32") == 0
    assert scratchpad_bytes(500, "f16") == 120 * 4


def test_a_long_sum_into_a_padded_and_scaled_dst(engine):
    check(Sum([T("3x1:f32")] * 300, dst=T("3x1:f32:aB4b")), engine, Attr(scales={"dst": Scale()}, max_scratchpad=0))
