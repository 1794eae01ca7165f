"""Gather, scatter, pad and where: the references against PyTorch and NumPy, and the kernels against the references."""

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import prims
from prims import ops, testing
from prims.impls.indexing.gather import GatherCatchAll, GatherVectorized
from prims.impls.indexing.pad import PadCatchAll, PadVectorized
from prims.impls.indexing.scatter import ScatterCatchAll, ScatterVectorized

T = prims.MemoryDesc.parse
RNG = numpy.random.default_rng(0)
X = RNG.normal(size=(4, 5, 6))
IMPLS = [GatherCatchAll, GatherVectorized, ScatterCatchAll, ScatterVectorized, PadCatchAll, PadVectorized]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("dims", [(), (7,), (2, 3)])
def test_gather_is_indexing(torch, axis, dims):
    indices, x = RNG.integers(-4, 4, dims), torch.tensor(X, requires_grad=True)
    y = x[(*[slice(None)] * (axis % 3), torch.tensor(indices))]
    assert_array_equal(ops.gather(X, numpy.asarray(indices), axis), y.detach())
    assert_array_equal(y.detach(), numpy.take(X, indices, axis))
    dy = RNG.normal(size=y.shape)
    (expected,) = torch.autograd.grad(y, x, torch.tensor(dy))
    assert_allclose(ops.gather_backward(dy, numpy.asarray(indices), X.shape, axis), expected, atol=1e-14)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_scatter_is_index_copy(torch, axis):
    indices, out = numpy.array([3, 0, 2]), X.copy()
    src = -X.take([0, 1, 2], axis)
    assert ops.scatter(src, indices, axis, out=out) is out
    assert_array_equal(out, torch.tensor(X).index_copy(axis, torch.tensor(indices), torch.tensor(src)))


def test_only_a_slice_that_was_written_has_a_gradient(engine):
    gradient = ops.scatter_backward(numpy.arange(4.0) + 1, numpy.array([1, -1, 1, 3]), engine=engine)
    assert gradient.tolist() == [0, 0, 2, 4]


def test_scatter_skips_negative_indices_and_takes_the_last_of_equal_ones(engine):
    out, attr = numpy.full(4, 7, "i1"), prims.Attr(scales={"dst": prims.Scale()})
    src, indices = numpy.array([1, 2, 3, 4], "f4"), numpy.array([1, -1, 1, 3], "i4")
    ops.scatter(src, indices, out=out, attr=attr, dst_scale=0.5, engine=engine)
    assert out.tolist() == [7, 6, 7, 8]


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_pad_is_pytorchs(torch, mode):
    value, crop = (1.5, -2) if mode == "constant" else (0, 0)
    expected = torch.nn.functional.pad(torch.tensor(X), (1, 3, crop, 2), mode, value)
    assert_array_equal(ops.pad(X, [(0, 0), (crop, 2), (1, 3)], mode, value), expected)


@pytest.mark.parametrize("width", [2, (1, 13), [(0, 1), (2, 3), (9, 0)]])
def test_pad_takes_numpys_widths(width):
    assert_array_equal(ops.pad(X, width, "symmetric"), numpy.pad(X, width, "symmetric"))


def test_pad_of_integers_holds_its_value():
    x = numpy.array([1], "i8")
    assert ops.pad(x, (0, 1), value=2**62 + 1).tolist() == [1, 2**62 + 1]
    assert ops.pad(x, (0, 1), value=0.5).tolist() == [1, 0.5]


@pytest.mark.parametrize(("x", "y"), [("x", "y"), ("x", -numpy.inf), (2, "y"), (0.1, 2), (2**60 + 1, 0), (True, False)])
def test_where_is_pytorchs(torch, engine, x, y):
    arrays, mask = {"x": X[0].astype("f2"), "y": X[1, 0].astype("f4")}, X[:, :, :1] > 0
    x, y = arrays.get(x, x), arrays.get(y, y)
    expected = torch.where(*[torch.tensor(v) if isinstance(v, numpy.ndarray) else v for v in (mask, x, y)])
    assert_array_equal(ops.where(mask, x, y, engine=engine), expected.numpy(), strict=True)


def test_where_keeps_a_number_in_f64():
    assert ops.where(numpy.array([True, False]), 0.1, 0.2, dtype="f64").tolist() == [0.1, 0.2]


@pytest.mark.exhaustive
@pytest.mark.parametrize("cls", IMPLS)
def test_kernels_on_random_problems(kernel_engine, cls):
    testing.check_impl(cls, kernel_engine, count=24)


@pytest.mark.parametrize(
    "op",
    [
        prims.Gather(T("50x24:f16"), T("3x7:s64")),
        prims.Gather(T("300x8:f16"), T("3x700:s32:ba"), prop="backward"),
        prims.Scatter(T("200x8:f16"), T("200:s64"), dst=T("90x8:f16")),
        prims.Pad(T("4x5x6:f16"), [(0, 0), (7, 2), (1, 1)], "reflect"),
    ],
    ids=lambda op: f"{op.kind}-{op.prop}",
)
def test_kernels(kernel_engine, op):
    checked = testing.assert_correct(op, kernel_engine, every_instance=False)
    assert checked == [f"generic:{op.kind}_vectorized/vector", f"generic:{op.kind}"]


@pytest.mark.parametrize(
    "op",
    [
        prims.Gather(T("5x6x7:f32"), T("2x3:s32"), 1),
        prims.Gather(T("5x6:f32"), T("2x9:s64"), prop="backward"),
        prims.Gather(T("5x6:f32"), T("2x9:s64"), 1, prop="backward"),
        prims.Scatter(T("2x3x4:f32"), T("2x3:s32"), dst=T("9x4:f32")),
        prims.Pad(T("2x3x4x5:f32"), [(0, 0), (0, 0), (0, 0), (2, 1)], "reflect"),
        prims.Pad(T("2x3:f32"), (1, -1), value=2),
        prims.Rope(T("3x2x10:f32"), T("9x4:f32"), T("9x4:f32"), positions=T("3:s64")),
        prims.Rope(T("3x2x8:f32"), T("3x8:f32"), T("3x8:f32"), interleaved=True, prop="backward"),
        prims.TopK(T("3x9:f32"), 2),
        *[
            prims.CrossEntropy(T("3x9:f32"), T("3:s64"), label_smoothing=0.1, prop=p)
            for p in ("forward_training", "backward")
        ],
        prims.Binary(T("2x3:f32"), T("3:f32"), "select", src2=T("2x3:bool")),
        *[prims.Eltwise(T("9:f32"), alg, prop="backward") for alg in ("cos", "erf", "floor", "sin")],
    ],
    ids=lambda op: f"{getattr(op, 'alg', op.kind)}-{op.prop}",
)
def test_the_peers_compute_the_same(torch, op):
    from prims.harness.peers.torch.peer import find_peers
    from prims.tuning.workload import Workload

    pd = prims.PrimitiveDesc(op, "cpu")
    workload = Workload(pd, pd.engine)
    (peer,) = find_peers(pd, workload, pd.engine, compiled=False)
    assert peer.difference(workload.runnable(pd).calls[0](0)) < 1e-6


def out_of_range_calls(count):
    x, indices = numpy.ones((5, 8), "f4"), numpy.resize(numpy.array([1, 3, 2**40]), count)
    slices = numpy.ones((count, 8), "f4")
    return (
        lambda **options: ops.gather(x, indices, **options),
        lambda **options: ops.gather_backward(slices, indices, x.shape, **options),
        lambda **options: ops.scatter(2 * slices, indices, out=x, **options),
    )


@pytest.mark.parametrize("name", ["cpu", "emulator"])
@pytest.mark.parametrize("count", [3, pytest.param(99, marks=pytest.mark.exhaustive)])
def test_an_index_out_of_range_is_named(name, count):
    for call in out_of_range_calls(count):
        with pytest.raises(prims.Error, match=f"{2**40}, which is out of range for axis 0 of size 5"):
            call(engine=name)


@pytest.mark.gpu
@pytest.mark.parametrize("impl", ["*_vectorized", "generic:*[!d]"])
@pytest.mark.parametrize("count", [3, 99])
def test_a_gpu_gives_nan_for_an_index_out_of_range_and_skips_its_write(impl, count):
    rows, gradient, written = (call(engine="gpu", impl=impl) for call in out_of_range_calls(count))
    assert_array_equal(rows.T, numpy.resize([1, 1, numpy.nan], (8, count)))
    assert_array_equal(gradient.T, [[0, count // 3, 0, count // 3, 0]] * 8)
    assert_array_equal(written.T, [[1, 2, 1, 2, 1]] * 8)
    assert ops.gather(numpy.ones(2, "i1"), numpy.array([-3, -2]), engine="gpu", impl=impl).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.gather(X, numpy.zeros(2, "f4")), "indices must be s32 or s64, not f32"),
        (lambda: ops.gather(X, numpy.array([-5])), r"indices\[0\] is -5"),
        (lambda: ops.gather(X[:0], numpy.array([0])), "no index is in range"),
        (lambda: ops.gather(X, numpy.array([0]), 3), "axis 3 is out of range"),
        (lambda: ops.gather_backward(X, numpy.array([0]), X.shape), "axis 0 must have size 1"),
        (lambda: ops.scatter(X, numpy.array([0]), out=X.copy()), r"need \(1, 5, 6\)"),
        (lambda: ops.scatter(X, numpy.arange(4), out=None), "dst must be an array"),
        (lambda: ops.pad(X, (1, 2, 3)), "pair for each of the 3 axes"),
        (lambda: ops.pad(X, 0.5), "pad_width must be an integer"),
        (lambda: ops.pad(X, -3), "crops more than the 4 elements of axis 0"),
        (lambda: ops.pad(X, -1, "reflect"), "only 'constant' crops"),
        (lambda: ops.pad(X, 1, "reflect", 2), "takes its border from src"),
        (lambda: ops.where(X > 0, 2**64, 0), "beyond the range of s64"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(prims.InvalidArguments, match=message):
        call()
