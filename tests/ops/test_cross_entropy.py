"""Cross-entropy: the reference against PyTorch, and the kernels against the reference."""

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import prims
from prims import ops, testing
from prims.impls.logits.cross_entropy import CrossEntropy, CrossEntropyCatchAll

T = prims.MemoryDesc.parse
RNG = numpy.random.default_rng(0)
X, LABELS = RNG.normal(size=(2, 3, 7)), numpy.array([[0, 6, 2], [2, 5, 1]])


@pytest.mark.parametrize("options", [{}, {"ignore_index": 2}, {"ignore_index": 2, "label_smoothing": 0.2}])
def test_the_reference_is_pytorchs(options):
    torch = pytest.importorskip("torch")
    x, dy = torch.tensor(X, requires_grad=True), RNG.normal(size=LABELS.shape)
    expected = torch.nn.functional.cross_entropy(x.mT, torch.tensor(LABELS), reduction="none", **options)
    (gradient,) = torch.autograd.grad(expected, x, torch.tensor(dy))
    loss, *saved = ops.cross_entropy(X, LABELS, training=True, **options)
    assert_allclose(loss, expected.detach())
    assert_allclose(ops.cross_entropy_backward(dy, X, LABELS, *saved, **options), gradient, atol=1e-15)
    both = ops.cross_entropy_backward(dy, X, LABELS, loss=True, **options)
    assert_allclose(both.diff_logits, gradient, atol=1e-15)
    assert_array_equal(both.loss, loss)


def passes(logits, **options):
    op = prims.CrossEntropy(T(logits), prims.MemoryDesc(T(logits).dims[:-1], "s64"), ignore_index=1, **options)
    saved = op.replace(prop="forward_training")
    return [saved, saved.replace(prop="backward"), op.replace(prop="backward", loss=op.dst, diff_dst=T("scalar:f32"))]


def test_kernels(kernel_engine, sample):
    shapes = ["37x75:bf16", "3x40003:bf16", "2x64x5:f32:acb", "4x9000:f16"]
    problems = [op for shape in shapes for smoothing in (0, 0.1) for op in passes(shape, label_smoothing=smoothing)]
    for op in sample(problems, 3):
        assert len(testing.assert_correct(op, kernel_engine, impl="generic:*", every_instance=False)) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("impl", [CrossEntropy, CrossEntropyCatchAll])
def test_conformance(kernel_engine, impl):
    testing.check_impl(impl, kernel_engine)


def test_a_cluster_reads_a_long_row_once_for_the_loss_and_the_gradient():
    op = passes("4096x128256:bf16")[2]
    assert len(list(prims.PrimitiveDesc(op, prims.Target.named("sm_90a")).plan.launches())) == 1


def test_large_logits_keep_their_loss_and_gradient(engine):
    x, labels = numpy.full((1, 8), -1e30, "f4"), numpy.array([3])
    loss, *saved = ops.cross_entropy(x, labels, training=True, engine=engine)
    assert_allclose(loss, numpy.log(8), 1e-6)
    assert_allclose(
        ops.cross_entropy_backward(loss / loss, x, labels, *saved, engine=engine)[0], 1 / 8 - numpy.eye(8)[3]
    )


@pytest.mark.parametrize("label", [7, -1, 2**32 + 1])
def test_a_label_out_of_range(engine, label):
    def run():
        return ops.cross_entropy_backward(X[0, 0, :2], X[0, :2], numpy.array([1, label]), loss=True, engine=engine)

    if engine.kind == "gpu":
        assert [numpy.isnan(each).reshape(2, -1).mean(1).tolist() for each in run()] == [[0, 1], [0, 1]]
    else:
        with pytest.raises(prims.Error, match=f"{label}, which is out of range for axis 1 of size 7"):
            run()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.cross_entropy(X, X[..., 0]), "labels must be s32 or s64, not f64"),
        (lambda: ops.cross_entropy(X, LABELS[0]), r"labels has dims \(3,\)"),
        (lambda: ops.cross_entropy(X[..., :0], LABELS), "logits has 0 classes"),
        (lambda: ops.cross_entropy(X, LABELS, label_smoothing=2), "must be from 0 to 1"),
        (lambda: ops.cross_entropy_backward(X, X, LABELS), "diff_dst has dims"),
        (lambda: ops.cross_entropy_backward(X[..., 0], X, LABELS, X[..., 0]), "pass both or neither"),
        (lambda: ops.cross_entropy_backward(X[..., 0], X, LABELS, *X.T[:2].mT, loss=True), "the loss again"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(prims.InvalidArguments, match=message):
        call()
