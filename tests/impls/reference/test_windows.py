"""The references of pooling, resampling and lrn against PyTorch, gradients included."""

import itertools

import numpy
import pytest
import torch
from torch.nn import functional

from prims import ops

SHAPES = [(2, 3, 11), (2, 3, 9, 8), (1, 2, 6, 7, 5)]
shapes = pytest.mark.parametrize("shape", SHAPES, ids=["1d", "2d", "3d"])


def by_autograd(function, shape, whole=False):
    """src, dst, diff_dst and diff_src. Whole numbers make ties."""
    rng = numpy.random.default_rng(0)
    x = torch.tensor(rng.integers(3, size=shape) * 1.0 if whole else rng.normal(size=shape), requires_grad=True)
    y = function(x)
    dy = torch.tensor(rng.normal(size=y.shape))
    return [tensor.detach().numpy() for tensor in (x, y, dy, *torch.autograd.grad(y, x, dy))]


def same(actual, expected):
    numpy.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12, strict=True)


def windows(**more):
    choices = {"stride": (None, 1, 2, 4), "padding": (0, 1), "ceil_mode": (False, True), **more}
    for kernel, *values in itertools.product((2, 3), *choices.values()):
        yield kernel, dict(zip(choices, values, strict=True))


@shapes
def test_max_pooling(shape):
    pool = getattr(functional, f"max_pool{len(shape) - 2}d")
    for kernel, window in windows(dilation=(1, 2)):
        x, y, dy, dx = by_autograd(lambda x: pool(x, kernel, **window), shape, whole=True)  # noqa: B023
        dst, workspace = ops.pooling(x, "max", kernel, training=True, **window)
        same(dst, y)
        same(ops.pooling(x, "max", kernel, **window), y)
        same(ops.pooling_backward(dy, shape, "max", kernel, workspace=workspace, **window), dx)


@shapes
@pytest.mark.parametrize("alg", ["avg_include_padding", "avg_exclude_padding"])
def test_average_pooling(shape, alg):
    pool, counts = getattr(functional, f"avg_pool{len(shape) - 2}d"), alg == "avg_include_padding"
    for kernel, window in windows():
        x, y, dy, dx = by_autograd(lambda x: pool(x, kernel, count_include_pad=counts, **window), shape)  # noqa: B023
        same(ops.pooling(x, alg, kernel, **window), y)
        same(ops.pooling_backward(dy, shape, alg, kernel, **window), dx)


def test_explicit_padding_counts_in_full():
    x, y, dy, dx = by_autograd(lambda x: functional.avg_pool2d(functional.pad(x, (0, 2, 3, 1)), 3, 2), SHAPES[1])
    window = {"stride": 2, "padding": [(3, 1), (0, 2)]}
    same(ops.pooling(x, "avg_include_padding", 3, **window), y)
    same(ops.pooling_backward(dy, x.shape, "avg_include_padding", 3, **window), dx)


@shapes
@pytest.mark.parametrize("alg", ["nearest", "linear"])
def test_resampling(shape, alg):
    rank = len(shape) - 2
    mode = "nearest-exact" if alg == "nearest" else ("linear", "bilinear", "trilinear")[rank - 1]
    for sizes in ([1] * rank, [2 * n for n in shape[2:]], [13, 4, 9][:rank], [4, 8, 16][:rank]):
        x, y, dy, dx = by_autograd(lambda x: functional.interpolate(x, sizes, mode=mode), shape)  # noqa: B023
        same(ops.resampling(x, alg, sizes), y)
        same(ops.resampling_backward(dy, shape, alg), dx)


@shapes
@pytest.mark.parametrize(("alg", "coordinates"), [("nearest", "asymmetric"), ("linear", "align_corners")])
def test_resampling_by_other_coordinates(shape, alg, coordinates):
    rank = len(shape) - 2
    mode = ("nearest",) if alg == "nearest" else (("linear", "bilinear", "trilinear")[rank - 1], True)
    for sizes in ([1] * rank, [13, 4, 8][:rank]):
        x, y, dy, dx = by_autograd(lambda x: functional.interpolate(x, sizes, None, *mode), shape)  # noqa: B023
        same(ops.resampling(x, alg, sizes, coordinates=coordinates), y)
        same(ops.resampling_backward(dy, shape, alg, coordinates=coordinates), dx)


@shapes
@pytest.mark.parametrize("size", [1, 3, 5])
def test_lrn(shape, size):
    constants = {"alpha": 0.7, "beta": 0.6, "k": 1.5}
    pool = getattr(functional, f"avg_pool{len(shape) - 2}d")
    functions = {
        "across_channels": lambda x: functional.local_response_norm(x, size, **constants),
        "within_channel": lambda x: x * (1.5 + 0.7 * pool(x * x, size, 1, size // 2)) ** -0.6,
    }
    for alg, function in functions.items():
        x, y, dy, dx = by_autograd(function, shape)
        same(ops.lrn(x, alg, size, **constants), y)
        same(ops.lrn_backward(dy, x, alg, size, **constants), dx)


def test_an_even_lrn_window_covers_one_element_fewer_but_divides_by_its_size():
    same(ops.lrn(numpy.ones((1, 5)), local_size=4, alpha=4, beta=1, k=0), 1 / numpy.array([[2.0, 3, 3, 3, 2]]))
