"""Each built-in fusion: where it applies, that it keeps the values, and the reason where it does not apply."""

import math

import numpy
import pytest

import prims
from prims import MemoryDesc, ops

RANDOM = numpy.random.default_rng(0)


def normal(*shape, dtype="f4"):
    return numpy.asarray(RANDOM.standard_normal(shape)).astype(dtype)


def frozen(*shape, dtype="f4"):
    return prims.constant(normal(*shape, dtype=dtype) / 2)


def steps(function, *arrays):
    """The fused plan's steps, once it has given what the calls give one by one."""
    pd = prims.jit(function).primitive_desc(*arrays)
    inputs = dict(zip(pd.op.inputs, arrays, strict=True))
    found = prims.testing.run(pd, **inputs)
    for name, expected in prims.testing.run(prims.PrimitiveDesc(pd.op, "cpu", impl="reference:*"), **inputs).items():
        narrowest = min(each.itemsize for each in (expected, *arrays))
        tolerance = {2: 2e-3, 4: 1e-6, 8: 1e-14}[narrowest] if expected.dtype.kind == "f" else 0
        numpy.testing.assert_allclose(found[name], expected, 0, tolerance * float(numpy.nanmax(abs(expected))))
    return pd.plan.schedule.steps


def kinds(function, *arrays):
    return [step.pd.op.kind for step in steps(function, *arrays)]


def reasons(function, *arrays):
    return "\n".join(reason for step in steps(function, *arrays) for reason in step.reasons.values())


def relu(x):
    return ops.eltwise(x, "relu")


def mean(x):
    return ops.reduction(x, "mean", -1, keepdims=True)


X, W, B, R = normal(6, 8), normal(8, 8), normal(8), normal(6, 8)
QUANTIZED = {"dtype": "s8", "attr": prims.Attr(scales={"dst": prims.Scale()}), "dst_scale": 0.25}


@pytest.mark.parametrize(
    ("function", "post_ops"),
    [
        (lambda y, b, r: y + b, 0),
        (lambda y, b, r: relu(b + y) * 2 - r, 3),
        (lambda y, b, r: 1 - y / 3, 3),
        (lambda y, b, r: ops.binary(r, y, "lt"), 1),
        (lambda y, b, r: ops.prelu(y, b).astype("f16"), 1),
        (lambda y, b, r: ops.sum([r, y, r], [-1, 3, 1]), 3),
        (lambda y, b, r: ops.reorder(relu(y), **QUANTIZED), 1),
        (lambda y, b, r: relu(y.reshape(2, 3, 8) + b) + r.reshape(2, 3, 8), 2),
        (lambda y, b, r: y.T * b[:, None] + r.T, 2),
    ],
)
def test_what_follows_a_product_is_its_epilogue(function, post_ops):
    (step,) = steps(lambda x, w, b, r: function(x @ w, b, r), X, W, B, R)
    assert len(step.pd.attr.post_ops) == post_ops


@pytest.mark.parametrize(
    "anchor",
    [
        lambda x, w: ops.convolution(x, w, padding=1),
        lambda x, w: ops.deconvolution(x, w, padding=1),
        lambda x, w: ops.convolution_backward_data(x, w, x.shape, padding=1),
        lambda x, w: ops.group_normalization(x, groups=2),
        lambda x, w: ops.batch_normalization(x),
    ],
)
def test_other_anchors_have_epilogues(anchor):
    assert len(steps(lambda x, w, b: relu(anchor(x, w) + b[:, None] + x), normal(2, 8, 5), normal(8, 8, 3), B)) == 1


@pytest.mark.parametrize(
    ("function", "dtype", "reason"),
    [
        (lambda x, w: (y := x @ w, relu(y)), "f4", "something else needs the result too"),
        (lambda x, w: ops.matmul(x, w, dtype="s8") * 0.5, "f4", "must see the result saturated to s8"),
        (lambda x, w: (x @ w).astype("s8"), "f2", "would see values that are not rounded to f16"),
        (lambda x, w: ops.eltwise(x @ w, "round"), "f2", "would see values that are not rounded to f16"),
        (lambda x, w: (x @ w) * x.astype("f64"), "f4", "it computes in f32"),
        (lambda x, w: 1 / (x @ w), "f4", "the result is the divisor"),
        (lambda x, w: (x[:1] @ w) + x, "f4", "broadcasts the result"),
        (lambda x, w: relu(ops.matmul(x, w, impl="reference:*")), "f4", "an impl= of its own"),
    ],
)
def test_an_epilogue_changes_no_more_than_a_rounding(function, dtype, reason):
    assert reason in reasons(function, X.astype(dtype) * 30, W.astype(dtype))


def normalized(product, make, dtype, /, variance=1.0, **options):
    weights = {"matmul": (8, 4), "inner_product": (4, 8), "grouped": (4, 4, 3)}.get(product, (8, 8, 3))
    channels = 8 if "convolution" in product else 4
    vectors = [make(normal(channels)) for _ in range(4)]
    spread, w = make(numpy.full(channels, variance, "f4")), make(normal(*weights, dtype=dtype))

    def function(x):
        y = ops.convolution(x, w, groups=2) if product == "grouped" else getattr(ops, product)(x, w, vectors[0])
        return ops.batch_normalization(y, *vectors[1:3], mean=vectors[3], variance=spread, eps=0, **options)

    return function, normal(*[3, 8, 5][: len(weights)], dtype=dtype)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("product", ["convolution", "deconvolution", "grouped", "inner_product", "matmul"])
def test_batch_norm_folds_into_constant_weights(product, dtype):
    (step,) = steps(*normalized(product, prims.constant, dtype, variance=0.3, relu=True))
    assert [post_op.alg for post_op in step.pd.attr.post_ops] == ["relu"]


@pytest.mark.parametrize("variance", [1e-12, 1e14])
def test_batch_norm_stays_in_the_epilogue_where_f16_weights_could_not_hold_it(variance):
    (step,) = steps(*normalized("convolution", prims.constant, "f2", variance, dtype="f32"))
    assert [post_op.alg for post_op in step.pd.attr.post_ops] == ["sub", "mul", "add"]


def test_batch_norm_of_live_weights_passes_over_the_tensor_once():
    def function(x, w, v):
        y = ops.convolution(x, w, padding=1)
        return ops.batch_normalization(y, v, v, mean=v, variance=v, src1=x, relu=True)

    *vectors, last = steps(function, normal(3, 8, 5), normal(8, 8, 3), abs(B))
    assert last.pd.op.kind == "convolution" and all(step.pd.desc(step.pd.op.result).size == 8 for step in vectors)


def test_batch_norm_along_a_products_batch_is_no_bias():
    w, v = frozen(4, 8, 4), prims.constant(abs(normal(4)))
    assert len(steps(lambda x: ops.batch_normalization(x @ w, v, v, mean=v, variance=v), normal(2, 4, 3, 8))) == 1


def test_siblings_with_constant_weights_are_one_product():
    weights, biases = [frozen(8, n) for n in (8, 4, 4)], [frozen(n) for n in (8, 4, 4)]

    def attend(x, weights=weights):
        q, k, v = (x @ w + b for w, b in zip(weights, biases, strict=True))
        return ops.sdpa(*[each.reshape(1, 6, -1, 4).transpose(0, 2, 1, 3) for each in (q, k, v)])

    assert kinds(attend, X) == ["matmul", "sdpa"]
    assert "As a prims.constant" in reasons(lambda x, w: attend(x, [w, w[:, :4], w[:, 4:]]), X, W)


def test_sibling_convolutions_are_one():
    first, second = frozen(4, 8, 3), frozen(8, 8, 3)

    def function(x):
        return [ops.softmax(relu(ops.convolution(x, w, stride=2)), 2) for w in (first, second)]

    assert kinds(function, normal(2, 8, 7)).count("convolution") == 1


@pytest.mark.parametrize("gate", [lambda g: ops.eltwise(g, "gelu_tanh"), lambda g: g * ops.eltwise(g, "logistic")])
def test_a_gated_mlp_is_one_primitive(gate):
    assert kinds(lambda x, a, b, c: ((x @ b) * gate(x @ a)) @ c, X, W, normal(8, 8), normal(8, 8)) == ["gated_mlp"]


@pytest.mark.parametrize("inner", [(3, 2, 8), (12, 4)])
def test_a_gated_mlp_is_found_behind_reshapes(inner):
    def function(x, a, b, c):
        gated = ops.eltwise((x @ a).reshape(inner), "swish", alpha=1) * (x @ b).reshape(inner)
        return gated.reshape(6, 8) @ c

    assert kinds(function, normal(6, 8), W, normal(8, 8), normal(8, 8)) == ["gated_mlp"]


def test_gate_and_up_may_be_the_halves_of_one_projection():
    def function(x, both, down, bias=None):
        y = ops.matmul(x, both, bias).reshape(2, 3, 16)
        return (y[..., :8] * ops.eltwise(y[..., 8:], "gelu_erf")).reshape(6, 8) @ down

    assert kinds(function, X, normal(8, 16), W) == ["gated_mlp"]
    assert kinds(function, X, normal(8, 16), W, normal(16)) == ["matmul"] * 3


def test_a_mask_whose_heads_are_innermost_is_copied_once():
    def function(x, table):
        return ops.sdpa(ops.sdpa(x, x, x, mask=(bias := table.transpose(2, 0, 1))), x, x, mask=bias)

    assert kinds(function, normal(2, 3, 6, 8), normal(6, 6, 3)) == ["reorder", "sdpa", "sdpa"]


def test_another_gate_is_an_epilogue():
    def function(x, a, b):
        return (relu(x @ a) * (x @ b)) @ a

    assert kinds(function, X, W, normal(8, 8)) == ["matmul"] * 3
    assert "gated_mlp has no relu" in reasons(function, X, W, normal(8, 8))


def tanh(x):
    return ops.eltwise(x, "tanh")


GAIN = math.sqrt(2 / math.pi)


@pytest.mark.parametrize(
    ("formula", "alg"),
    [
        (lambda x: 0.5 * x * (1 + tanh(GAIN * (x + 0.044715 * x**3))), "gelu_tanh"),
        (lambda x: x * (tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)) + 1) / 2, "gelu_tanh"),
        (lambda x: x * 0.5 * (1 + ops.eltwise(x / math.sqrt(2), "erf")), "gelu_erf"),
        (lambda x: x * (0.5 + 0.5 * ops.eltwise(x * 0.5**0.5, "erf")), "gelu_erf"),
        (lambda x: ops.eltwise(1.702 * x, "logistic") * x, "swish"),
    ],
)
def test_an_activations_formula_is_that_activation(formula, alg):
    (step,) = steps(lambda x, w: formula(x @ w), X, W)
    assert [post_op.alg for post_op in step.pd.attr.post_ops] == [alg]


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: 0.5 * x * (1 + tanh(0.8 * (x + 0.044715 * x**3))),
        lambda x: 0.5 * x * (2 + tanh(GAIN * (x + 0.044715 * x**3))),
        lambda x: 0.5 * x * (1 + tanh(GAIN * (x + 0.044715 * x**2))),
        lambda x: x * ops.eltwise(x + 1, "logistic"),
        lambda x: (x - mean(x)) / ops.eltwise(mean(x * x) + 1e-3, "sqrt"),
        lambda x: (x - mean(x * 2)) / ops.eltwise(mean((x - mean(x * 2)) ** 2), "sqrt"),
        lambda x: x / ops.eltwise(ops.reduction(x * x, "mean", 0, keepdims=True), "sqrt"),
    ],
)
def test_a_formula_that_only_looks_like_one_keeps_its_values(formula):
    assert steps(formula, X)


def layer_norm(x, scale, shift):
    centered = x - mean(x)
    return centered / ops.eltwise(mean(centered * centered) + 1e-5, "sqrt") * scale + shift


def rms_norm(x, scale, shift):
    wide = x.astype("f32")
    return scale * (wide * ops.eltwise(mean(wide**2) + 1e-6, "rsqrt")).astype(x.dtype)


def softmax(x, *_):
    powers = ops.eltwise(x - ops.reduction(x, "max", -1, keepdims=True), "exp")
    return powers / ops.reduction(powers, "sum", -1, keepdims=True)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize(
    ("formula", "kind"), [(layer_norm, "layer_normalization"), (rms_norm, "layer_normalization"), (softmax, "softmax")]
)
def test_a_normalizations_formula_is_that_primitive(formula, kind, dtype):
    assert kinds(formula, X.astype(dtype), B.astype(dtype), normal(8, dtype=dtype)) == [kind]


CAUSAL = numpy.tri(6, dtype=bool)
HIDDEN = numpy.float32(-numpy.inf)


@pytest.mark.parametrize("shape", [(6, 8), (3, 6, 8), (2, 3, 6, 8)])
@pytest.mark.parametrize(
    "probabilities",
    [
        lambda s: ops.softmax(s),
        lambda s: softmax(s / 8**0.5),
        lambda s: ops.softmax((0.3 * s + prims.constant(numpy.where(CAUSAL, 0, HIDDEN))).astype("f32")).astype("f16"),
        lambda s: ops.softmax(ops.binary(s * 0.3, -math.inf, "select", src2=prims.constant(CAUSAL))),
        lambda s: ops.softmax(ops.where(prims.constant(~CAUSAL), -math.inf, s)),
        lambda s: ops.softmax(s.reshape(-1, 1, 6, 6) * 0.3 + frozen(6, 6).astype("f16")).reshape(s.shape),
    ],
)
def test_attention_written_out_is_sdpa(probabilities, shape):
    assert kinds(lambda q, k, v: probabilities(q @ k.mT) @ v, *[normal(*shape, dtype="f2") for _ in "qkv"]) == ["sdpa"]


def bmm(a, b):
    return (a.reshape(-1, *a.shape[2:]) @ b.reshape(-1, *b.shape[2:])).reshape(*a.shape[:3], -1)


def test_flattened_heads_take_no_copy():
    assert kinds(lambda x: bmm(heads := x.transpose(0, 2, 1, 3), heads.mT), normal(2, 6, 3, 8)) == ["matmul"]


def test_attention_on_shifted_windows_adds_its_masks_first():
    def function(x, bias, mask):
        q, k, v = x.transpose(2, 0, 3, 1, 4)
        scores = (bmm(q * 0.35, k.mT) + bias).reshape(2, 4, 3, 6, 6) + mask
        return bmm(ops.softmax(scores.reshape(8, 3, 6, 6)), v)

    assert kinds(function, normal(8, 6, 3, 3, 8), normal(3, 6, 6), normal(4, 1, 6, 6)) == ["binary", "reorder", "sdpa"]


def windows(x):
    return x.reshape(2, 2, 3, 3, 2, 16).transpose(0, 1, 3, 2, 4, 5).reshape(-1, 16)


def rolled(x):
    x = ops.concat([x[:, 1:], x[:, :1]], 1)
    return ops.concat([x[:, :, :3:-1], x[:, :, :4]], 2)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w: windows(ops.layer_normalization(x)) @ w, ["fused", "matmul"]),
        (lambda x, w: ops.softmax(windows(x @ w) + x.reshape(-1, 16)), ["matmul", "fused"]),
        (lambda x, w: windows(rolled(x)) @ w, ["gather", "matmul"]),
        (lambda x, w: rolled(windows(x @ w).reshape(x.shape)), ["matmul", "gather"]),
        (lambda x, w: (y := rolled(x), windows(y) @ w), ["gather", "reorder", "matmul"]),
        (lambda x, w: rolled(x[..., ::-1]), ["concat", "concat"]),
    ],
)
def test_windows_take_one_copy_at_most(function, expected):
    assert kinds(function, normal(2, 6, 6, 16), normal(16, 16)) == expected


def test_each_batch_of_rolled_windows_has_its_own_indices():
    def function(x):
        return ops.softmax(rolled(x))

    for batch in range(2, 7):
        assert kinds(function, normal(batch, 6, 6, 16)) == ["gather", "softmax"]


def test_a_concat_that_begins_a_later_one_is_a_view_of_it():
    def function(x):
        features = [ops.softmax(x)]
        for _ in range(3):
            features.append(ops.softmax(ops.concat(features, 1))[:, -8:] @ prims.constant(W))
        return ops.softmax(ops.concat(features, 1))

    assert kinds(function, X) == ["softmax", *["softmax", "matmul"] * 3, "softmax"]


@pytest.mark.parametrize("inf_as_zero", [False, True])
def test_a_query_that_sees_no_key_gives_what_softmax_gives(inf_as_zero):
    def function(q, mask):
        return ops.softmax(q @ q.T + mask, inf_as_zero=inf_as_zero) @ q

    mask = numpy.where(numpy.tri(6, k=-1), 0, HIDDEN)
    assert kinds(function, X, mask)[0] == "sdpa"
    assert numpy.isnan(prims.jit(function)(X, mask)).sum() == (0 if inf_as_zero else 8)


def test_so_does_a_query_whose_infinity_makes_every_score_minus_infinity():
    def function(q, k):
        return ops.softmax(q @ k.T) @ k

    q, k = numpy.ones((3, 8), "f4"), numpy.ones((5, 8), "f4")
    q[1, 0] = -numpy.inf
    assert "sdpa" in prims.jit(function).explain(q, k)
    assert numpy.isnan(prims.jit(function)(q, k)).all(1).tolist() == [False, True, False]


def test_attention_whose_probabilities_are_returned_stays_apart():
    assert "needed elsewhere" in reasons(lambda q: (p := ops.softmax(q @ q.T), p @ q), X)


def test_common_dead_and_constant_nodes_do_not_run():
    w = frozen(8, 8)

    def function(x):
        ops.softmax(x)
        return ops.sum([ops.softmax(x @ (tanh(w) @ w.T), 0) for _ in range(2)]) @ ops.reorder(w)

    assert kinds(function, X).count("matmul") == 2


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "gfx942"])
def test_a_transformer_block_is_six_tuned_primitives(target):
    def weights(*shape):
        return prims.constant(numpy.full(shape, RANDOM.random(), "f2"))

    def block(x):
        h = rms_norm(x, weights(256), None)
        q, k, v = ((h @ weights(256, 256)).reshape(2, 128, 4, 64).transpose(0, 2, 1, 3) for _ in "qkv")
        x = x + (ops.softmax(q @ k.mT / 8) @ v).transpose(0, 2, 1, 3).reshape(x.shape) @ weights(256, 256)
        h = layer_norm(x, weights(256), weights(256))
        return x + (ops.eltwise(h @ weights(256, 512), "swish") * (h @ weights(256, 512))) @ weights(512, 256)

    pd = prims.PrimitiveDesc(prims.Graph.trace(block, x=MemoryDesc((2, 128, 256), "f16")), prims.Target.named(target))
    found = [step.pd for step in pd.plan.schedule.steps]
    norm = "layer_normalization"
    assert [each.op.kind for each in found] == [norm, "matmul", "sdpa", "matmul", norm, "gated_mlp"]
    assert not [each for each in found if each.impl_name == f"generic:{each.op.kind}"]
