"""The matmul and convolution references against PyTorch, in float64."""

import numpy
import pytest

import prims
from prims import MemoryDesc as Desc
from prims import ops, post_ops, testing

torch = pytest.importorskip("torch")
F = torch.nn.functional


def close(ours, theirs):
    numpy.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-11, atol=1e-11, strict=True)


def normal(*dims):
    return torch.randn(dims, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(dims)))


@pytest.mark.parametrize(
    "a, b, bias", [((5, 7), (7, 3), (3,)), ((2, 1, 4, 6), (3, 6, 5), (3, 1, 5)), ((4, 6), (2, 6, 1), (4, 1))]
)
def test_matmul(a, b, bias):
    a, b, bias = normal(*a), normal(*b), normal(*bias)
    close(ops.matmul(a.numpy(), b.numpy(), bias.numpy()), a @ b + bias)


def test_convolution_and_its_gradients():
    for op, *_ in testing.problems("convolution", 80, plain=False):
        rank, channels = op.spatial_rank, op.dst.dims[1]
        src, weights, bias = (normal(*dims).requires_grad_() for dims in (op.src.dims, op.weights.dims, (channels,)))
        filters = weights.reshape(channels, -1, *op.filter)
        filters = filters.flip(*range(2, 2 + rank)) if op.flip else filters
        # PyTorch pads both sides alike. Zeros on the low side and plenty on the high one, then a crop, do any padding.
        padded = F.pad(src, [n for low, high in op.padding[::-1] for n in (low, max(high, 0))])
        dst = getattr(F, f"conv{rank}d")(padded, filters, bias, op.stride, 0, op.dilation, op.groups)
        dst = dst[..., *map(slice, op.dst.dims[2:])]
        diff_dst = normal(*op.dst.dims)
        dst.backward(diff_dst)

        x, w, b, dy = (tensor.detach().numpy() for tensor in (src, weights, bias, diff_dst))
        window = {name: getattr(op, name) for name in ("stride", "padding", "dilation", "groups", "flip")}
        close(ops.convolution(x, w, b, **window), dst)
        close(ops.convolution_backward_data(dy, w, x.shape, **window), src.grad)
        diff_weights, diff_bias = ops.convolution_backward_weights(x, dy, w.shape, bias=True, **window)
        close(diff_weights, weights.grad)
        close(diff_bias, bias.grad)


def test_the_order_of_the_epilogue():
    x, w, bias, old, skip = normal(2, 4, 5), normal(3, 4, 2), normal(3), normal(2, 3, 4), normal(3, 1)
    op = prims.Convolution(*(Desc(t.shape, "f64") for t in (x, w, bias)), alpha=1.5, beta=-0.5)
    attr = prims.Attr(
        [post_ops.Eltwise("tanh"), post_ops.Sum(2, 1), post_ops.Binary("sub", Desc((3, 1), "f64"), "skip")],
        scales={"src": prims.Scale((1,), (2,)), "skip": prims.Scale(), "dst": prims.Scale()},
        zero_points={"weights": prims.ZeroPoint(), "dst": prims.ZeroPoint()},
    )
    values = {"src_scale": [2, 4], "skip_scale": 3, "dst_scale": 8, "weights_zero_point": 1, "dst_zero_point": 5}
    arrays = {"src": x.numpy(), "weights": w.numpy(), "bias": bias.numpy(), "dst": old.numpy(), "skip": skip.numpy()}
    blended = 1.5 * F.conv1d(x * torch.tensor([2, 2, 4, 4])[:, None], w - 1, bias) - 0.5 * old
    expected = (blended.tanh() + 2 * (old - 1) - 3 * skip) / 8 + 5
    close(testing.run(prims.PrimitiveDesc(op, "cpu", attr), **arrays, **values)["dst"], expected)


def test_integer_sums_are_exact_beyond_float64():
    big = 2**31 - 1
    a, b = numpy.int32([[big, big]]), numpy.int32([[big], [1 - big]])
    assert ops.matmul(a, b).tolist() == [[big]]
    assert ops.convolution(a[..., None], b.T[..., None]).tolist() == [[[big]]]
