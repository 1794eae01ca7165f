"""Top-k and sampling: the references against PyTorch and transformers, and the kernels against the references."""

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import prims
from prims import ops, testing
from prims.impls.logits.sample import Sample, SampleCatchAll
from prims.impls.logits.top_k import TopK, TopKCatchAll

T = prims.MemoryDesc.parse
RNG = numpy.random.default_rng(0)
X = RNG.normal(size=(4, 5, 6))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_top_k_is_pytorchs(axis):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, requires_grad=True)
    expected, (values, indices) = x.topk(3, axis), ops.top_k(X, 3, axis)
    assert_array_equal(values, expected.values.detach())
    assert_array_equal(indices, expected.indices)
    (gradient,) = torch.autograd.grad(expected.values, x, expected.values)
    assert_array_equal(ops.top_k_backward(values, indices, X.shape, axis), gradient)


def test_nan_is_the_largest_and_ties_take_the_lowest_index(engine):
    x = numpy.array([-0.0, 2, numpy.nan, 0, 2, -numpy.nan, -1], "f4")
    assert ops.top_k(x, 7, engine=engine).indices.tolist() == [2, 5, 1, 4, 0, 3, 6]


@pytest.mark.parametrize("options", [{}, {"top_k": 9}, {"top_p": 0.7}, {"top_k": 9, "top_p": 0.7, "min_p": 0.3}])
def test_tokens_follow_the_distribution_of_transformers(options):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    logits, count = X.ravel()[:30], 20_000
    scores = transformers.TemperatureLogitsWarper(0.8)(None, torch.tensor(logits)[None])
    for name, value in options.items():
        scores = getattr(transformers, f"{name.title().replace('_', '')}LogitsWarper")(value)(None, scores)
    expected = scores.softmax(-1)[0].numpy()
    tokens = ops.sample(numpy.broadcast_to(logits, (count, 30)), temperature=0.8, seed=3, **options)
    shares = numpy.bincount(tokens, minlength=30) / count
    assert_array_equal(shares > 0, expected > 0)
    assert_allclose(shares, expected, atol=4 * 0.5 / count**0.5)


def test_a_row_with_its_own_seed_does_not_depend_on_its_batch(engine):
    logits, seeds = numpy.zeros((6, 500), "f4"), numpy.array([5, -1, 5, 2**62, 0, 1])
    tokens = ops.sample(logits, seed=seeds, offset=3, engine=engine)
    assert tokens[0] == tokens[2] == ops.sample(logits[0], seed=5, offset=3) and len(set(tokens.tolist())) == 5
    assert (ops.sample(logits, seed=seeds, offset=4, engine=engine) != tokens).all()


def test_a_graph_reads_the_settings_at_each_call(engine):
    step = prims.jit(lambda x, p, offset: ops.sample(x, top_p=p, top_k=50, seed=1, offset=offset), engine=engine)
    for p, offset in ((0.9, 0), (0.9, 1), (0.1, 1)):
        tokens = step(X.astype("f4"), numpy.array(p, "f4"), numpy.array(offset))
        assert_array_equal(tokens, ops.sample(X, top_p=p, seed=1, offset=offset))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "op",
    [
        prims.TopK(T("33x72:bf16"), 6),
        prims.TopK(T("2x9001:f32"), 40),
        prims.TopK(T("3x2100:f16"), 5, prop="backward"),
        prims.Sample(T("2x9000:bf16"), seed=T("2:s64"), top_k=T("2:s32"), top_p=T("scalar:f32"), min_p=T("2:f32")),
    ],
    ids=lambda op: op.kind,
)
def test_kernels(kernel_engine, op):
    assert len(testing.assert_correct(op, kernel_engine, every_instance=False)) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("impl", [TopK, TopKCatchAll, Sample, SampleCatchAll])
def test_conformance(kernel_engine, impl):
    testing.check_impl(impl, kernel_engine)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.top_k(X, 7), "needs from k = 7"),
        (lambda: ops.top_k(X, -1), "k must be at least 0"),
        (lambda: ops.top_k(X, 6, out={"indices": X.copy()}), "indices must be s32 or s64"),
        (lambda: ops.top_k_backward(X[0, 0], numpy.arange(6) + 1, (6,)), r"indices\[5\] is 6"),
        (lambda: ops.sample(X, seed=None), "seed must be an integer"),
        (lambda: ops.sample(X, seed=2**60), "seed must be from"),
        (lambda: ops.sample(X, seed=0, top_p=1.5), "top_p must be from 0 to 1"),
        (lambda: ops.sample(X, seed=0, temperature=-1), "temperature must be from 0"),
        (lambda: ops.sample(X, seed=0, top_k=0.5), "not a value of type s64"),
        (lambda: ops.sample(X, seed=0, top_p=X[0, 0]), "top_p has dims"),
        (lambda: ops.sample(X, seed=0, dtype="f16"), "dst must be s32 or s64"),
        (lambda: ops.sample(X[..., :0], seed=0), "needs a last axis"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(prims.InvalidArguments, match=message):
        call()
