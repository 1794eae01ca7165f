"""Batch, group and layer normalization through `prims.ops`: against PyTorch, on known values, and on bad input."""

import numpy
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import prims
from prims import ops, testing

D = prims.MemoryDesc.parse
EPS = 1e-3
X = numpy.zeros((2, 6, 4), numpy.float32)
PER_CHANNEL = numpy.ones(6, numpy.float32)
KINDS = {
    "batch": ({}, 6, lambda x, w, b: functional.batch_norm(x, None, None, w, b, True, eps=EPS)),
    "group": ({"groups": 2}, 6, lambda x, w, b: functional.group_norm(x, 2, w, b, EPS)),
    "layer": ({}, 5, lambda x, w, b: functional.layer_norm(x, [5], w, b, EPS)),
    "layer rms": ({"rms": True}, 5, lambda x, w, b: functional.rms_norm(x, [5], w, EPS) + b),
}


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator, dtype=torch.float64) + 1).requires_grad_() for shape in shapes]


def arrays(*tensors):
    return [tensor.detach().numpy() for tensor in tensors]


def assert_all_close(ours, theirs):
    for actual, expected in zip(ours, arrays(*theirs), strict=True):
        assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients_are_those_of_pytorch(kind):
    keywords, channels, theirs = KINDS[kind]
    name, keywords = f"{kind.split()[0]}_normalization", {**keywords, "eps": EPS}
    *inputs, dy = leaves((3, 6, 4, 5), channels, channels, (3, 6, 4, 5))
    y, (x, scale, shift, diff_dst) = theirs(*inputs), arrays(*inputs, dy)
    expected = torch.autograd.grad(y, inputs, dy)

    result = getattr(ops, name)(x, scale, shift, training=True, **keywords)
    assert_all_close([result.dst, getattr(ops, name)(x, scale, shift, **keywords)], [y, y])
    saved = diff_dst, x, getattr(result, "mean", None), result.variance, scale
    gradients = getattr(ops, f"{name}_backward")(*saved, shift=True, **keywords)
    assert gradients._fields == ("diff_src", "diff_scale", "diff_shift")
    assert_all_close(gradients, expected)
    assert_all_close([getattr(ops, f"{name}_backward_data")(*saved, **keywords)], expected[:1])


def test_the_statistics_are_the_mean_and_the_biased_variance():
    (x,) = arrays(*leaves((3, 6, 4, 5)))
    groups = x.reshape(3, 2, -1)
    for result, values, axes in (
        (ops.batch_normalization(x, training=True), x, (0, 2, 3)),
        (ops.group_normalization(x, groups=2, training=True), groups, 2),
        (ops.layer_normalization(x, training=True), x, 3),
    ):
        assert result._fields == ("dst", "mean", "variance")
        assert_allclose(result[1:], [values.mean(axes), values.var(axes)])
    assert_allclose(ops.layer_normalization(x, rms=True, training=True).variance, (x**2).mean(3))


def test_global_statistics_a_residual_and_relu_are_those_of_pytorch():
    *inputs, dy, mean, variance = leaves((3, 6, 4), 6, 6, (3, 6, 4), (3, 6, 4), 6, 6)
    mean, variance = mean.detach(), variance.detach() ** 2
    y = (functional.batch_norm(inputs[0], mean, variance, *inputs[1:3], eps=EPS) + inputs[3]).relu()
    x, scale, shift, skip, diff_dst, mean, variance = arrays(*inputs, dy, mean, variance)

    keywords = {"mean": mean, "variance": variance, "eps": EPS}
    dst, workspace = ops.batch_normalization(x, scale, shift, relu=True, src1=skip, training=True, **keywords)
    assert_all_close([dst], [y])
    assert_array_equal(workspace, dst > 0)
    keywords |= {"scale": scale, "shift": True, "src1": True, "workspace": workspace, "global_stats": True}
    assert_all_close(ops.batch_normalization_backward(diff_dst, x, **keywords), torch.autograd.grad(y, inputs, dy))


def test_a_large_mean_does_not_cancel_the_variance(engine):
    values, op = [9999, 10_000, 10_001, 10_000], prims.LayerNormalization(D("4:f32"), prop="forward_training")
    for pd in prims.PrimitiveDesc(op, engine).alternatives():
        result = testing.run(pd, src=values)
        assert (result["mean"], result["variance"]) == (10_000, 0.5)
        assert_allclose(result["dst"], [-1.41420, 0, 1.41420, 0], rtol=1e-5)


def test_a_constant_channel_gives_about_the_shift(engine):
    op = prims.BatchNormalization(D("64x4x1x1:f32"), shift=D("4:f32"), prop="forward_training")
    for pd in prims.PrimitiveDesc(op, engine).alternatives():
        result = testing.run(pd, src=1000.1, shift=3)
        assert (result["variance"] >= 0).all() and (abs(result["dst"] - 3) < 0.25).all()


def test_nan_passes_the_relu_and_the_mask_stops_it():
    x, one = numpy.array([[numpy.nan], [-1], [2]], numpy.float32), numpy.ones(1, numpy.float32)
    dst, workspace = ops.batch_normalization(x, mean=0 * one, variance=one, eps=0, relu=True, training=True)
    assert_array_equal(dst.ravel(), [numpy.nan, 0, 2])
    diff_src = ops.batch_normalization_backward(x, x, one, one, eps=0, global_stats=True, workspace=workspace)
    assert_array_equal(diff_src.ravel(), [0, 0, 2])


def test_an_empty_batch_has_gradients_of_zero(engine):
    op = prims.BatchNormalization(D("0x3x2:f32"), D("3:f32"), D("3:f32"), prop="backward")
    result = testing.run(prims.PrimitiveDesc(op, engine), diff_dst=1, src=1, mean=0, variance=1, scale=1)
    assert_array_equal([result["diff_scale"], result["diff_shift"]], numpy.zeros((2, 3)))


def test_outputs_may_be_passed_and_layouts_follow_src():
    x = numpy.arange(48, dtype=numpy.float16).reshape(2, 4, 6).transpose(0, 2, 1)
    expected, variance = ops.group_normalization(x, groups=3, training=True), numpy.empty((2, 3), numpy.float32)
    assert (expected.dst.strides, expected.dst.dtype, expected.mean.dtype) == (x.strides, x.dtype, numpy.float32)
    result = ops.group_normalization(x, groups=3, training=True, out={"dst": x, "variance": variance})
    assert result.dst is x and result.variance is variance
    assert_array_equal(x, expected.dst)
    assert_array_equal(variance, expected.variance)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: ops.batch_normalization(PER_CHANNEL), "needs a batch and a channel axis"),
        (lambda: ops.layer_normalization(X, PER_CHANNEL), r"scale has dims \(6,\), but src \(2, 6, 4\) needs \(4,\)"),
        (lambda: ops.group_normalization(X, groups=4), "4 groups do not divide the 6 channels"),
        (lambda: ops.group_normalization(X, groups=0), "groups must be at least 1"),
        (lambda: ops.batch_normalization(X, eps=-1), "eps must be 0 or more"),
        (lambda: ops.batch_normalization(X, eps=numpy.nan), "eps must be 0 or more"),
        (lambda: ops.batch_normalization(X, mean=PER_CHANNEL), "not only the mean"),
        (lambda: ops.batch_normalization(X, variance=PER_CHANNEL), "not only the variance"),
        (lambda: ops.batch_normalization(X, 2.0), "scale must be an array"),
        (lambda: ops.batch_normalization(X, mean=0.0, variance=1.0), "mean must be an array"),
        (lambda: ops.batch_normalization(X, src1=X[:1]), r"src1 has dims \(1, 6, 4\)"),
        (lambda: ops.batch_normalization(X, out={"mean": PER_CHANNEL}), "the outputs are dst"),
        (lambda: ops.layer_normalization(X, mean=X[..., 0], variance=X[..., 0], rms=True), "with rms there is no mean"),
        (lambda: ops.layer_normalization_backward(X, X, X[0], X[0]), r"mean has dims \(6, 4\), but .* \(2, 6\)"),
        (lambda: ops.layer_normalization_backward(X, X, None, X[..., 0]), "mean is missing"),
        (lambda: ops.layer_normalization_backward(X, X[:1], X[:1, :, 0], X[:1, :, 0]), "diff_dst has dims"),
        (lambda: ops.batch_normalization_backward(X, X, PER_CHANNEL, None), "variance must be an array"),
        (lambda: ops.batch_normalization_backward(X, X, *[PER_CHANNEL] * 2, shift=PER_CHANNEL), "True or False"),
        (lambda: ops.batch_normalization_backward(X, X, *[PER_CHANNEL] * 2, relu=True), "workspace is missing"),
        (lambda: prims.BatchNormalization(D("2x6:f32"), workspace=D("2x6:bool")), "only relu=True has one"),
        (lambda: prims.BatchNormalization(D("2x6:f32"), diff_scale=D("6:f32")), "has no such argument"),
        (lambda: prims.LayerNormalization(D("6:f32"), mean=D("scalar:f32"), global_stats=False), "only forward_train"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(call, message):
    with pytest.raises(prims.InvalidArguments, match=message):
        call()


def test_a_gradient_can_be_asked_for_with_numpys_bool():
    found = ops.batch_normalization_backward(X, X, PER_CHANNEL, PER_CHANNEL, shift=numpy.True_)
    assert found._fields == ("diff_src", "diff_shift")


def test_a_data_only_function_refuses_to_be_asked_for_diff_shift():
    with pytest.raises(prims.InvalidArguments, match="'shift' is not a keyword"):
        ops.batch_normalization_backward_data(X, X, PER_CHANNEL, PER_CHANNEL, shift=True)
