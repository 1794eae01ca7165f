"""Rotary position embeddings: the reference against transformers, and the kernels against the reference."""

import numpy
import pytest
from numpy.testing import assert_allclose

import prims
from prims import ops, testing
from prims.impls.indexing.rope import Rope, RopeCatchAll

T = prims.MemoryDesc.parse
RNG = numpy.random.default_rng(0)
X, POSITIONS = RNG.normal(size=(2, 5, 3, 8)), RNG.integers(9, size=(2, 5))
COS, SIN = RNG.normal(size=(2, 9, 8))


def test_the_reference_is_that_of_llama():
    torch = pytest.importorskip("torch")
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    x, dy = torch.tensor(X, requires_grad=True), RNG.normal(size=X.shape)
    for cos, sin in ((COS, SIN), (COS[:, :4], SIN[:, :4])):
        tables = [torch.tensor(numpy.tile(table, 8 // table.shape[1])[POSITIONS]) for table in (cos, sin)]
        expected = llama.apply_rotary_pos_emb(x, x, *tables, unsqueeze_dim=2)[0]
        assert_allclose(ops.rope(X, cos, sin, positions=POSITIONS), expected.detach())
        assert_allclose(ops.rope(X, cos[POSITIONS], sin[POSITIONS]), expected.detach())
        (gradient,) = torch.autograd.grad(expected, x, torch.tensor(dy))
        assert_allclose(ops.rope_backward(dy, cos, sin, positions=POSITIONS), gradient)


def test_interleaved_pairs_are_complex_numbers_and_the_rest_is_copied():
    cos, sin, expected = COS[:5, :3], SIN[:5, :3], X.copy()
    expected.view(complex)[..., :3] *= (cos + 1j * sin)[:, None]
    assert_allclose(ops.rope(X, cos, sin, interleaved=True), expected)


@pytest.mark.parametrize(
    "op",
    [
        prims.Rope(T("7x3x80:bf16"), T("20x16:f32"), T("20x16:f32"), positions=T("7:s32")),
        prims.Rope(T("2x5x3x16:f16:acbd"), T("5x16:f16"), T("5x16:f16"), interleaved=True, prop="backward"),
    ],
)
def test_kernels(kernel_engine, op):
    assert len(testing.assert_correct(op, kernel_engine, every_instance=False)) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("impl", [Rope, RopeCatchAll])
def test_conformance(kernel_engine, impl):
    testing.check_impl(impl, kernel_engine)


@pytest.mark.parametrize("position", [9, -1])
def test_a_position_out_of_range(engine, position):
    def run():
        return ops.rope(X[0, :2], COS, SIN, positions=numpy.array([position, 0]), engine=engine)

    if engine.kind == "gpu":
        assert numpy.isnan(run()).mean((1, 2)).tolist() == [1, 0]
    else:
        with pytest.raises(prims.Error, match=f"{position}, which is out of range for axis 0 of size 9"):
            run()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.rope(X[0, 0], COS, SIN), r"needs \[..., tokens, heads, head size\]"),
        (lambda: ops.rope(X, COS, SIN), r"do not broadcast.*src is \[..., tokens, heads"),
        (lambda: ops.rope(X, COS[:5, :5], SIN[:5, :5]), "cos has 5 columns"),
        (lambda: ops.rope(X, COS, SIN[:5]), "they need the same"),
        (lambda: ops.rope(X, COS, SIN, positions=POSITIONS * 1.0), "positions must be s32 or s64"),
        (lambda: ops.rope(X, COS[0], SIN[0], positions=POSITIONS), "a row for each position"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(prims.InvalidArguments, match=message):
        call()
