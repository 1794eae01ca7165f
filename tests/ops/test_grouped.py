"""Grouped matmul and the mixture of experts: the references against PyTorch, and what each engine does with indices."""

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import prims
from prims import ops, post_ops, testing
from prims.impls.gemm.grouped.catch_all import GroupedMatmul
from prims.impls.linear.gated_mlp_catch_all import Moe

T = prims.MemoryDesc.parse
RNG = numpy.random.default_rng(0)
X, W, ENDS = RNG.normal(size=(13, 8)), RNG.normal(size=(4, 8, 12)), numpy.array([3, 3, 12, 13], "i4")
GROUP_OF_ROW = numpy.repeat(range(4), numpy.diff(ENDS, prepend=0))
EXPERTS = [RNG.normal(size=shape) for shape in [(4, 8, 6), (4, 8, 6), (4, 6, 8)]]
IDS, SHARES = RNG.integers(4, size=(13, 2)), RNG.random((13, 2))


def test_the_three_passes_are_pytorchs():
    torch = pytest.importorskip("torch")
    x, w = (torch.tensor(each, dtype=torch.float32, requires_grad=True) for each in (X, W))
    expected, dy = torch._grouped_mm(x, w, torch.tensor(ENDS)), RNG.normal(size=(13, 12))
    dx, dw = torch.autograd.grad(expected, (x, w), torch.tensor(dy, dtype=torch.float32))
    assert_allclose(ops.matmul(X, W, offsets=ENDS), expected.detach(), atol=1e-5)
    assert_allclose(ops.matmul(dy, W.swapaxes(1, 2), offsets=ENDS), dx, atol=1e-5)
    assert_allclose(ops.matmul(X.T, dy, offsets=ENDS), dw, atol=1e-5)
    assert not dw[1].any()


def test_each_row_has_its_groups_bias_scale_and_operand(engine):
    bias, scales, gains = RNG.normal(size=(4, 12)), RNG.random((4, 12), "f4"), RNG.normal(size=(4, 1, 1))
    attr = prims.Attr([post_ops.Binary("mul", T("4x1x1:f64"), "gains")], {"weights": prims.Scale((0, 2))})
    got = ops.matmul(X, W, bias, offsets=ENDS, attr=attr, weights_scale=scales, gains=gains, engine=engine)
    products = numpy.einsum("mk,mkn->mn", X, W[GROUP_OF_ROW])
    assert_allclose(got, (products * scales[GROUP_OF_ROW] + bias[GROUP_OF_ROW]) * gains[GROUP_OF_ROW, 0])


def test_rows_after_the_last_group_are_zero(engine):
    out, ends = numpy.full((13, 12), 7.0), numpy.array([3, 3, 9, 10])
    ops.matmul(X, W, numpy.ones(12), offsets=ends, out=out, engine=engine)
    assert_allclose(out[9], X[9] @ W[3] + 1)
    assert_array_equal(out[10:], 0)


@pytest.mark.parametrize("activation", ["swish", "gelu_erf"])
def test_a_mixture_is_pytorchs_loop_over_experts(activation):
    torch = pytest.importorskip("torch")
    function = torch.nn.functional.silu if activation == "swish" else torch.nn.functional.gelu
    x, gate, up, down, ids, shares = map(torch.tensor, (X, *EXPERTS, IDS, SHARES))
    expected = torch.zeros_like(x)
    for expert in range(4):
        token, slot = torch.where(ids == expert)
        result = (function(x[token] @ gate[expert]) * (x[token] @ up[expert])) @ down[expert]
        expected.index_add_(0, token, result * shares[token, slot, None])
    assert_allclose(ops.moe(X, *EXPERTS, IDS, SHARES, activation=activation), expected)


def test_a_traced_function_reads_new_routings(engine):
    def layer(x, ids, ends):
        return ops.matmul(ops.moe(x, *EXPERTS, ids, SHARES), W, offsets=ends) + 1

    fast = prims.jit(layer, engine=engine)
    for ids, ends in ((IDS, ENDS), (3 - IDS, numpy.array([0, 13, 13, 13], "i4"))):
        assert_allclose(fast(X, ids, ends), layer(X, ids, ends))


def test_a_residual_joins_a_mixtures_launches():
    graph = prims.Graph.trace(
        lambda x, gate, down, ids, shares: ops.moe(x, gate, gate, down, ids, shares) + x,
        x=T("1x64:f16"),
        gate=T("4x64x32:f16:acb"),
        down=T("4x32x64:f16:acb"),
        ids=T("1x2:s32"),
        shares=T("1x2:f32"),
    )
    assert len(list(prims.PrimitiveDesc(graph, prims.Target.named("sm_90a")).plan.launches())) == 2


def test_quantized_weights_bring_their_scales(engine):
    values, scales = RNG.integers(-8, 8, (4, 8, 8)).astype("i1"), RNG.random((4, 1, 8), "f4")
    weights, real = prims.QuantizedWeights(values, scales), values * scales.astype("f8")
    assert_allclose(ops.matmul(X, weights, offsets=ENDS, engine=engine), ops.matmul(X, real, offsets=ENDS))
    assert_allclose(ops.moe(X, *[weights] * 3, IDS, SHARES, engine=engine), ops.moe(X, *[real] * 3, IDS, SHARES))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.matmul(X, W, offsets=numpy.arange(5)), "no leading 0"),
        (lambda: ops.matmul(X, W, offsets=ENDS * 1.0), "offsets must be s32 or s64"),
        (lambda: ops.matmul(X[None], W, offsets=ENDS), r"\[total, K\] and \[G, K, N\]"),
        (lambda: ops.matmul(X, W, numpy.ones((13, 12)), offsets=ENDS), "bias has dims"),
        (lambda: ops.moe(X, *EXPERTS, IDS[:5], SHARES[:5]), "a row of ids for each token"),
        (lambda: ops.moe(X, *EXPERTS, IDS, IDS), "needs a float"),
        (lambda: ops.moe(X, *EXPERTS[:2], EXPERTS[2][:3], IDS, SHARES), "the same experts"),
    ],
)
def test_a_wrong_shape_or_type_is_named(call, message):
    with pytest.raises(prims.InvalidArguments, match=message):
        call()


@pytest.mark.parametrize("engine", ["cpu", "emulator"])
def test_a_bad_offset_or_id_is_named(engine):
    for bad in (2, 14, -1, 2**32 + 12):
        with pytest.raises(prims.Error, match=rf"offsets\[2\].* {bad}, but must be from 3 to 13"):
            ops.matmul(X, W, offsets=numpy.array([3, 3, bad, 13]), engine=engine)
    for bad in (4, -1):
        with pytest.raises(prims.Error, match=f"{bad}, which is out of range"):
            ops.moe(X, *EXPERTS, numpy.where(IDS == 2, bad, IDS), SHARES, engine=engine)


@pytest.mark.parametrize("impl", [GroupedMatmul, Moe])
def test_the_catch_alls(impl, kernel_engine, sample):
    cases = [*testing.problems(impl.kind, 40), *testing.hard_cases(impl.kind)]
    for op, attr, inputs in sample(cases, 3):
        testing.assert_correct(op, kernel_engine, attr, impl=impl.name, inputs=inputs)


@pytest.mark.parametrize(("dtype", "factor"), [("bf16", 1.02), ("f16", 1.003)])
def test_the_checker_sees_a_small_error_in_a_mixture_of_16_bits(dtype, factor):
    weights, ids = prims.MemoryDesc((4, 32, 32), dtype), prims.MemoryDesc((8, 2), "s32")
    op = prims.Moe(
        prims.MemoryDesc((8, 32), dtype), weights, weights, weights, ids, ids.with_dtype("f32"), dst_dtype="f32"
    )
    pd = prims.PrimitiveDesc(op, "cpu")
    for scale in (1, factor):
        report = testing.Checker(pd).check(
            pd, execute=lambda _, inputs, by=scale: {"dst": testing.run(pd, **inputs)["dst"] * by}
        )
        assert report.passed == (scale == 1)
