"""The fusions that training and live weights need: what each step becomes on Hopper, and that it keeps the values."""

import pytest

import prims
from prims import MemoryDesc, ops

H100 = prims.Target.named("sm_90a")


def graph_of(function, **descs):
    return prims.Graph.trace(function, **{name: MemoryDesc.parse(text) for name, text in descs.items()})


def total(x, axes=0):
    """As the gradient of a bias is traced under autocast."""
    return ops.reduction(x, "sum", axes, keepdims=True, dtype="f32").reshape(-1).astype(x.dtype).astype("f32")


def mlp_forward(x, w, b):
    hidden = ops.matmul(x, narrow := w.astype("bf16"), b.astype("bf16")).reshape(2, -1, w.shape[1])
    return narrow, hidden, ops.eltwise(hidden, "gelu_erf")


def mlp_backward(dy, w, hidden, x):
    gradient = ops.eltwise_backward((dy @ w.T).reshape(hidden.shape), hidden, "gelu_erf").reshape(len(x), -1)
    return (x.T @ gradient).astype("f32"), total(gradient)


def swiglu_backward(dy, w, gate, up):
    gradient = dy @ w.T
    return (gradient * ops.eltwise(gate, "swish")) @ w, ops.eltwise_backward(gradient * up, gate, "swish")


def block_forward(x, w, scale, shift, means, variances):
    y = ops.convolution(x, w)
    z, mean, variance = ops.batch_normalization(y, scale, shift, training=True)
    means[...], variances[...] = means * 0.9 + mean * 0.1, variances * 0.9 + variance * 0.11
    return y, ops.eltwise(z + x, "relu"), mean, variance


def block_backward(dy, skip, w, x):
    gradient = ops.eltwise_backward(ops.convolution_backward_data(dy, w, x.shape) + skip, x, "relu")
    return gradient, ops.convolution_backward_weights(x, dy, w.shape).astype("f32")


def norm_backward(dy, w, x, y, mean, variance):
    gradient = ops.eltwise_backward(ops.convolution_backward_data(dy, w, x.shape), y, "relu")
    return tuple(ops.batch_normalization_backward(gradient, x, mean, abs(variance), mean, shift=True))


def downsampling_backward(dy, skip, w, x):
    strided = ops.convolution_backward_data(skip, w, x.shape, stride=2)
    return ops.eltwise_backward(strided + ops.convolution_backward_data(dy, w, x.shape), x, "relu")


def head_backward(dy, w, x):
    gradient = ops.eltwise_backward(dy.broadcast_to(x.shape) / 323, x, "relu")
    return [ops.convolution_backward_data(gradient, w, x.shape), ops.convolution_backward_weights(x, gradient, w.shape)]


def stream_forward(x, w, residual, scale):
    residual = residual + x @ w
    y, mean, variance = ops.layer_normalization(residual, scale, scale, training=True)
    return residual, y.astype("bf16"), mean, variance


def stream_backward(dy, w, residual, mean, variance, scale, skip):
    found = ops.layer_normalization_backward((dy @ w.T).astype("f32"), residual, mean, variance, scale, shift=True)
    narrow = (gradient := found.diff_src + skip).astype("bf16")
    return gradient, found.diff_scale, found.diff_shift, narrow @ w, total(narrow)


def inference(x, w, scale, shift, mean, variance):
    for part in (slice(64), slice(64, 128)):
        statistics = {"mean": mean[part], "variance": abs(variance[part])}
        x = ops.eltwise(ops.batch_normalization(ops.convolution(x, w), scale[part], shift[part], **statistics), "swish")
    return x


def rotary_forward(x, cos, sin):
    return (x * cos + ops.concat([-x[..., 16:], x[..., :16]], -1) * sin).astype("bf16")


def rotary_backward(dy, cos, sin):
    wide = dy.astype("f32")
    turned, others = (wide * sin).astype("bf16"), [(0, 0)] * 3
    halves = ops.pad(-turned[..., :16], [*others, (16, 0)]) + ops.pad(turned[..., 16:], [*others, (0, 16)])
    return halves + (wide * cos).astype("bf16")


def stacked(x, w):
    parts = ops.concat([ops.softmax(x * gain) for gain in (2, 3, 4)], 0).reshape(3, *x.shape)
    return parts.transpose(1, 3, 0, 2, 4).reshape(-1, len(w)) @ w


def loss_backward(dy, logits, labels, other):
    return ops.cross_entropy_backward(dy, logits, labels) + other


def projections(x, a, b, c):
    return [ops.softmax(x @ w) for w in (a, b, c)]


def dropped(x, residual, seed):
    y = ops.eltwise(x, "linear", attr=prims.Attr(dropout=True), dropout_probability=0.25, dropout_seed=seed)
    return ops.layer_normalization(y + residual)


HEADS = "2x3x10x32:bf16:acbd"
ROWS, IMAGE, FILTERS = "200x136:bf16", "9x64x19x17:bf16:nhwc", "64x64x1x1:bf16:nhwc"
STREAM = {"w": "136x136:bf16", "residual": "200x136:f32", "scale": "136:f32"}
CASES = {  # the arguments, and the implementation of each step
    mlp_forward: ({"x": ROWS, "w": "136x72:f32", "b": "72:f32"}, ["foreach", "composite"]),
    mlp_backward: ({"dy": ROWS, "w": "72x136:bf16", "hidden": "2x100x72:bf16", "x": ROWS}, ["composite", "matmul"]),
    swiglu_backward: ({"dy": ROWS, "w": "136x136:bf16", "gate": ROWS, "up": ROWS}, ["composite", "matmul"]),
    block_forward: (
        {"x": IMAGE, "w": FILTERS} | dict.fromkeys(["scale", "shift", "means", "variances"], "64:f32"),
        ["composite", "foreach"],
    ),
    block_backward: ({"dy": IMAGE, "skip": IMAGE, "w": FILTERS, "x": IMAGE}, ["composite", "conv"]),
    norm_backward: (
        {"dy": IMAGE, "w": FILTERS, "x": IMAGE, "y": IMAGE, "mean": "64:f32", "variance": "64:f32"},
        ["eltwise_streamed", "composite"],
    ),
    downsampling_backward: (
        {"dy": IMAGE, "skip": "9x64x10x9:bf16:nhwc", "w": FILTERS, "x": IMAGE},
        ["conv", "composite"],
    ),
    head_backward: ({"dy": "9x64x1x1:bf16", "w": FILTERS, "x": IMAGE}, ["fused_vectorized", "conv", "conv"]),
    stream_forward: ({"x": ROWS, **STREAM}, ["matmul", "fused_rows"]),
    stream_backward: (
        {"dy": ROWS, "mean": "200:f32", "variance": "200:f32", "skip": "200x136:f32", **STREAM},
        ["matmul", "fused_vectorized", "column_sums", "matmul"],
    ),
    rotary_forward: ({"x": HEADS, "cos": "10x32:f32", "sin": "10x32:f32"}, ["rope_vectorized"]),
    rotary_backward: ({"dy": HEADS, "cos": "2x3x10x32:f32", "sin": "2x3x10x32:f32"}, ["rope_vectorized"]),
    stacked: ({"x": HEADS, "w": "288x64:bf16"}, ["fused_rows", "matmul"]),
    loss_backward: ({"dy": "200:f32", "logits": ROWS, "labels": "200:s64", "other": ROWS}, ["cross_entropy_lines"]),
    projections: ({"x": ROWS} | dict.fromkeys("abc", "136x72:bf16"), ["siblings", *["softmax_lines"] * 3]),
    dropped: ({"x": ROWS, "residual": "200x136:f32", "seed": "scalar:s32"}, ["eltwise_streamed", "fused_rows"]),
    inference: (
        {"x": IMAGE, "w": FILTERS} | dict.fromkeys(["scale", "shift", "mean", "variance"], "128:bf16"),
        ["foreach", "conv", "conv"],
    ),
}


@pytest.mark.parametrize("function", CASES)
def test_its_steps_on_hopper(function):
    pd = prims.PrimitiveDesc(graph_of(function, **CASES[function][0]), H100)
    found = [step.pd.impl_name.partition(":")[2].replace("binary", "eltwise") for step in pd.plan.schedule.steps]
    assert found == CASES[function][1], pd.explain()


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    "engine",
    ["cpu", pytest.param("emulator:sm_90a", marks=pytest.mark.exhaustive), pytest.param("gpu", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("function", CASES)
def test_its_values(function, engine):
    report = prims.testing.check(prims.PrimitiveDesc(graph_of(function, **CASES[function][0]), engine))
    assert report, report.message


def test_the_gradient_of_odd_logits_has_rows_that_no_matmul_must_copy():
    def head(dy, logits, labels, x, w):
        gradient = ops.cross_entropy_backward(dy, logits, labels)
        return gradient @ w, gradient.T @ x

    descs = {"dy": "1024:f32", "logits": "1024x1030:bf16", "labels": "1024:s64", "x": "1024x64:bf16"}
    graph = graph_of(head, **descs, w="1030x64:bf16")
    products = [step.pd for step in prims.PrimitiveDesc(graph, H100).plan.steps][1:]
    assert [next(iter(pd.plan.launches())).entry for pd in products] == ["matmul"] * 2
    assert prims.testing.check(prims.PrimitiveDesc(graph, "cpu"))


def test_a_weight_that_is_updated_in_place_is_not_batched_with_its_reader():
    def step(a, b):
        narrow = [a.astype("f16"), b.astype("f16")]
        a *= 2
        b *= 2
        return narrow

    assert prims.testing.check(prims.PrimitiveDesc(graph_of(step, a="3000:f32", b="50:f32"), "emulator"))


@pytest.mark.parametrize("rows", [40, 40_000])
def test_elements_are_stored_while_their_columns_are_summed(rows, kernel_engine):
    graph = graph_of(lambda x: (narrow := x.astype("bf16"), total(narrow)), x=f"{rows}x24:f32")
    pd = prims.PrimitiveDesc(graph, kernel_engine)
    reads = [name for step in pd.plan.steps for each in step.pd.program.steps for _, name, _ in each.pointers]
    assert reads.count("src0") == 1 and prims.testing.check(pd)
