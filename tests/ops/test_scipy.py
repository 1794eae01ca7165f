"""`prims.signal` and `prims.ndimage` give SciPy's results."""

import inspect
import itertools

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import torch

import prims
from prims import ndimage, signal

NAMES = ("convolve", "correlate")
MODES = ("reflect", "constant", "nearest", "mirror", "wrap", "grid-mirror", "grid-constant", "grid-wrap")


def draw(shape, dtype="f8", seed=0):
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind in "biu":
        return rng.integers(0, 2, shape) > 0 if dtype.kind == "b" else rng.integers(-99, 200, shape).astype(dtype)
    values = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype.kind == "c" else 0)
    return np.asarray(values, dtype)


def assert_same(got, expected):
    got = np.asarray(got)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(got, expected)
    else:
        size = abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(got, expected, rtol=0, atol=32 * np.finfo(expected.dtype).eps * size)


def both(module, name, *args, options=(), **keywords):
    theirs = getattr(scipy, module.__name__.removeprefix("prims."))
    got = getattr(module, name)(*args, **keywords, **dict(options))
    assert_same(got, np.asarray(getattr(theirs, name)(*args, **keywords)))


@pytest.mark.parametrize(("module", "name"), list(itertools.product(("signal", "ndimage"), NAMES)))
def test_the_signatures_are_scipys(module, name):
    ours, theirs = (inspect.signature(getattr(getattr(p, module), name)).parameters.values() for p in (prims, scipy))
    assert [(p.name, p.kind, p.default) for p in ours][:-1] == [(p.name, p.kind, p.default) for p in theirs]


@pytest.mark.parametrize("method", ["auto", "direct", "fft"])
@pytest.mark.parametrize("name", NAMES)
def test_signal_modes_at_any_rank_and_with_either_input_larger(name, method):
    pairs = [((20,), (5,)), ((20,), (4,)), ((4,), (9,)), ((5,), (8,)), ((6,), (6,)), ((7,), (1,)), ((), ())]
    pairs += [
        ((9, 8), (4, 3)),
        ((3, 4), (6, 9)),
        ((5, 6, 7), (2, 1, 3)),
        ((3, 4, 3, 4), (2, 3, 2, 2)),
        ((900,), (300,)),
    ]
    for (first, second), mode, dtype in itertools.product(pairs, ("full", "same", "valid"), ("f8", "c16")):
        both(signal, name, draw(first, dtype), draw(second, dtype, 1), mode, method)
    for mode in ("full", "same"):
        both(signal, name, draw((3, 9)), draw((6, 2)), mode, method)


@pytest.mark.parametrize("name", NAMES)
def test_signal_types(name):
    types = ("?", "u1", "i1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8", "c8", "c16")
    for first, second in itertools.product(types, repeat=2):
        if "u8" not in (first, second) or first == second:
            both(signal, name, draw((11,), first), draw((4,), second, 1), method="direct")
    both(signal, name, draw((6, 7), "i2"), draw((3, 3), "i2"), method="direct")
    assert_same(signal.convolve(*(pair := (draw((50,), "i4"), draw((9,), "i4"))), method="fft"), np.convolve(*pair))
    both(signal, name, [1, 2, 3], [0.5, 1])
    both(signal, name, draw((9,)).astype(">f8"), draw((3,)))
    both(signal, name, np.ones(5, [("flag", "u1"), ("value", "f4")])["value"], draw((3,)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", NAMES)
def test_ndimage_modes_and_origins(name, mode):
    for shape, taps in [
        ((9,), (3,)),
        ((9,), (4,)),
        ((3,), (5,)),
        ((1,), (3,)),
        ((6, 7), (2, 5)),
        ((4, 3, 5, 4), (3, 2, 2, 3)),
    ]:
        for origin in (0, -1, [(count - 1) // 2 for count in taps]):
            both(ndimage, name, draw(shape), draw(taps, seed=1), mode=mode, cval=1.5, origin=origin)
    both(ndimage, name, draw((7, 5), "c8"), draw((3, 2), "c8"), mode=mode, cval=1 - 2j)
    both(ndimage, name, draw((7, 5), "f4"), draw((3, 2), "c16"), mode=mode, cval=3)


@pytest.mark.parametrize("name", NAMES)
def test_ndimage_axes(name):
    x = draw((5, 6, 7))
    both(ndimage, name, x, draw((3,)), axes=1)
    both(ndimage, name, x, draw((4,)), axes=(-1,), origin=1)
    both(ndimage, name, x, draw((3, 5)), axes=(0, 2), origin=(1, -2))
    both(ndimage, name, x, draw((3, 5)), axes=(2, 0), origin=(2, -1))
    both(ndimage, name, x, draw((3, 5, 2)), axes=(2, 0, 1), origin=(1, 2, -1))
    both(ndimage, name, draw((2, *[1, 2] * 7, 5)), draw((2, 3)), axes=(0, -1))
    both(ndimage, name, draw((0, 4)), draw((3, 3)))
    both(ndimage, name, draw(()), draw(()))


def test_ndimage_output():
    x, w = draw((6, 7), "u1"), draw((3, 3))
    for output in (None, np.float32, "f4", "i2", np.dtype("u2"), np.uint32, float):
        both(ndimage, "correlate", x, w, output)
    for out in (np.empty((6, 7), "f4"), np.empty((7, 6), "i4").T, np.empty((6, 7), "u4")):
        assert ndimage.convolve(x, w, out) is out
        assert_same(out, scipy.ndimage.convolve(x, w, out.dtype))
    both(ndimage, "convolve", np.array([2**63 + 2048, 5], "u8"), [1.0])
    y = draw((6, 7))
    expected = scipy.ndimage.convolve(y, w)
    assert ndimage.convolve(y, w, output=y) is y
    assert_same(y, expected)
    with pytest.warns(UserWarning, match="complex"):
        assert ndimage.convolve(y, w + 1j, np.float32).dtype == np.complex64


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", ["u1", "i2", "u2"])
def test_an_integer_image_is_truncated_and_wrapped_to_the_bit(engine, dtype):
    flat = (np.arange(12 * 22).reshape(12, 22) * 241).astype(dtype).repeat(4, 0).repeat(4, 1)
    both(ndimage, "convolve", flat, np.full((3, 3), 1 / 9), options={"engine": engine})
    both(ndimage, "correlate", flat, np.array([[1, 0, -1], [2, 0, -2], [1, 0, -1]]), options={"engine": engine})


def test_a_zero_weight_does_not_spread_nan(engine):
    x, laplacian = draw((20, 40), "f4"), np.array([[0, 1, 0], [1, -4, 1], [1e-17, 1, 0]], "f4")
    x[0, 0], x[7, 9], x[19, 30] = np.nan, np.inf, np.nan
    both(ndimage, "correlate", x, laplacian, options={"engine": engine})
    both(ndimage, "correlate", x[8:16], laplacian, mode="constant", cval=np.nan, options={"engine": engine})
    assert np.isnan(signal.correlate(x, laplacian, "same", engine=engine)[:2, :2]).all()


def test_tensors_stay_tensors():
    x, w = draw((40, 9), "c8"), draw((20, 3), "c8")
    for name, method in itertools.product(NAMES, ("direct", "fft")):
        got = getattr(signal, name)(torch.from_numpy(w), x, method=method)
        assert isinstance(got, torch.Tensor)
        assert_same(got, getattr(scipy.signal, name)(w, x))
    got = ndimage.convolve(torch.from_numpy(x.real.copy()), [[1, 2], [3, 4]], torch.float64)
    assert_same(got.numpy(), scipy.ndimage.convolve(x.real, [[1, 2], [3, 4]], "f8"))


@pytest.mark.filterwarnings("error")
def test_they_are_traced():
    x, w = draw((30, 9), "f4"), draw((3, 3), "f4")
    fast = prims.jit(lambda x, w: signal.convolve(ndimage.correlate(x * 2, [1, 2], axes=0), w, "same") + 1)
    assert_same(fast(x, w), scipy.signal.convolve(scipy.ndimage.correlate(x * 2, [1, 2], axes=0), w, "same") + 1)


@pytest.mark.parametrize("dtype", ["f4", "c8", "c16"])
def test_a_large_fft_takes_the_weights_last_axis_as_a_matmul(monkeypatch, dtype):
    monkeypatch.setattr(signal, "_LARGE", 0)
    for first, second in (((30, 17), (5, 4)), ((9, 8, 7), (2, 3, 4))):
        x, w = draw(first, dtype), draw(second, dtype)
        both(signal, "correlate", np.asfortranarray(x), w, "same", "fft")
        assert_same(signal.convolve(torch.from_numpy(x), w, method="fft"), scipy.signal.convolve(x, w))


def test_auto_takes_the_fft_only_for_long_float_filters():
    x = draw((5000,))
    x[0] = np.nan
    assert np.isnan(signal.convolve(x, draw((5,)))).sum() == 5
    assert np.isnan(signal.convolve(x, draw((2000,)))).all()
    large = draw((400,), "i8") << 24
    assert_same(signal.convolve(large, large + 1), np.convolve(large, large + 1))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["u1", "f4", "f8", "c8"])
def test_cupy_arrays(dtype):
    cupy = pytest.importorskip("cupy")
    x, w = draw((300, 200), dtype), draw((5, 4), dtype)
    assert_same(ndimage.convolve(cupy.asarray(x), w).get(), scipy.ndimage.convolve(x, w))
    for method in ("auto", "direct", "fft"):
        got = signal.correlate(cupy.asarray(w), cupy.asarray(x), method=method)
        assert_same(got.get(), scipy.signal.correlate(w, x, method="direct"))


X, W = np.ones((4, 5)), np.ones((3, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: signal.convolve(X, W[0]), "in1 .* in2 .* one rank"),
        (lambda: signal.convolve(X, W, "middle"), "mode"),
        (lambda: signal.convolve(X, W, method="winograd"), "method"),
        (lambda: signal.convolve(X, X.T, "valid"), "'valid'"),
        (lambda: signal.convolve(X, W[:0]), "empty"),
        (lambda: signal.convolve(X, W.astype("U1")), "in2"),
        (lambda: signal.convolve(X, W, method="fft", engine="cpu"), "engine is for the direct"),
        (lambda: ndimage.convolve(X, W[0]), "weights"),
        (lambda: ndimage.convolve(X, W, origin=2), "origin is 2 on axis 0"),
        (lambda: ndimage.convolve(X, W, origin=(0, 0, 0)), "origin"),
        (lambda: ndimage.convolve(X, W, axes=(0, 0)), "axes"),
        (lambda: ndimage.convolve(X, W, axes=(0, 2)), "axes"),
        (lambda: ndimage.convolve(X, W, mode="zeros"), "mode"),
        (lambda: ndimage.convolve(X, W, mode=("wrap", "wrap")), "mode"),
        (lambda: ndimage.convolve(X, W, mode="constant", cval="zero"), "cval"),
        (lambda: ndimage.convolve(X, W, X.tolist()), "output must be"),
        (lambda: ndimage.convolve(X, W, X.T), "output has shape"),
        (lambda: ndimage.convolve(X, W * 1j, X.copy()), "output is float64"),
        (lambda: ndimage.convolve(X, W, mode="constant", cval=1j), "complex"),
    ],
)
def test_bad_input_names_the_argument(call, message):
    with pytest.raises(prims.InvalidArguments, match=message):
        call()
