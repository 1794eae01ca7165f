"""Backward passes of rows whose LSE is too large to carry the row sum, after a real forward pass."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import prims
from prims import MemoryDesc, testing
from prims.memory.rounding import nearest

LOWEST = np.finfo(np.float32).min
DROPOUT = {"dropout_probability": 0.25, "dropout_seed": 7, "dropout_offset": 0}
ROUNDING = {"f64": 1e-12, "f32": 1e-5, "f16": 2e-3, "bf16": 2e-2}

pytestmark = pytest.mark.parametrize(
    "engine",
    [
        "cpu",
        pytest.param("emulator:sm_90a", marks=pytest.mark.zig),
        pytest.param("emulator:gfx942", marks=[pytest.mark.zig, pytest.mark.exhaustive]),
        pytest.param("emulator:gfx1100", marks=[pytest.mark.zig, pytest.mark.exhaustive]),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
    indirect=True,
)


@pytest.fixture
def gradients(engine, exhaustive):
    """Yields each implementation's backward descriptor, inputs and results. The forward pass is the default one."""

    def run(dtype, attr=None, causal=None, scale=None, **inputs):
        descs = [MemoryDesc(inputs[name].shape, dtype) for name in ("queries", "keys", "values")]
        mask = MemoryDesc(inputs["mask"].shape, "f32") if "mask" in inputs else None
        op = prims.Sdpa(*descs, mask, causal=causal, scale=scale, prop="forward_training")
        inputs |= testing.run(prims.PrimitiveDesc(op, engine, attr), **inputs) | {"diff_dst": 1}
        backward = prims.PrimitiveDesc(op.replace(prop="backward"), engine, attr)
        for _, pds in itertools.groupby(backward.alternatives(), lambda pd: pd.impl_name):
            for pd in pds if exhaustive else [next(pds)]:
                yield pd, inputs, {name: x.astype("f8") for name, x in testing.run(pd, **inputs).items()}

    return run


def normal(dtype, heads, lengths, size, spread):
    rng, (queries, keys) = np.random.default_rng(1), lengths
    shapes = {"queries": (2, heads, queries, size), "keys": (2, 1, keys, size), "values": (2, 1, keys, size)}
    arrays = {name: rng.standard_normal(shape) * (1 if name == "values" else spread) for name, shape in shapes.items()}
    return {name: nearest(x.clip(-6e4, 6e4), MemoryDesc((), dtype).dtype) for name, x in arrays.items()}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("max_scratchpad", [None, 0])
@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_a_row_of_the_lowest_float_is_uniform(gradients, dtype, max_scratchpad):
    inputs = normal(dtype, 1, (8, 8), 8, 0) | {"mask": np.full((8, 8), LOWEST)}
    for pd, _, found in gradients(dtype, prims.Attr(max_scratchpad=max_scratchpad), **inputs):
        assert_allclose(found["diff_values"], 1, ROUNDING[dtype], err_msg=pd.instance_name)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("dtype", "scale"), [("f32", None), ("f16", None), ("bf16", -0.1), ("f64", None)])
def test_huge_scores_send_each_gradient_to_one_value(gradients, dtype, scale):
    inputs = normal(dtype, 1, (16, 16), 64, 3e4)
    winners = ((scale or 1) * inputs["queries"] @ inputs["keys"].swapaxes(-1, -2)).argmax(-1)
    wins = (winners[..., None] == np.arange(16)).sum(-2)[..., None]
    for pd, _, found in gradients(dtype, scale=scale, **inputs):
        assert (found["diff_values"] == wins).all(), pd.instance_name
        assert not found["diff_queries"].any() and not found["diff_keys"].any(), pd.instance_name


def test_equal_huge_scores_share_their_gradient(gradients):
    inputs = normal("bf16", 1, (16, 16), 64, 3e4)
    inputs["keys"][..., :] = inputs["keys"][..., :1, :]
    for pd, _, found in gradients("bf16", **inputs):
        assert (found["diff_values"] == 1).all(), pd.instance_name


def test_left_padding_has_the_gradients_of_pytorch(gradients):
    """The sequences have different padding, which ends inside a tile. GQA puts two heads on each key."""
    torch = pytest.importorskip("torch")
    inputs, positions = normal("f32", 2, (150, 150), 8, 1), np.arange(150)
    is_seen = (positions >= np.array([0, 133]).reshape(2, 1, 1, 1)) & (positions <= positions[:, None])
    mask = np.where(is_seen, 0.0, LOWEST)
    q, k, v = (torch.tensor(x, requires_grad=True) for x in inputs.values())
    (torch.softmax(q @ k.mT / 8**0.5 + torch.tensor(mask), -1) @ v).sum().backward()
    for pd, _, found in gradients("f32", **inputs, mask=mask):
        for name, tensor in zip(inputs, (q, k, v), strict=True):
            assert_allclose(found[f"diff_{name}"], tensor.grad, 1e-4, 1e-4, err_msg=f"{name} of {pd.instance_name}")


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("lengths", "size", "spread"),
    [((3, 700), 16, 3e4), ((140, 150), 16, 10), pytest.param((40, 50), 328, 10, marks=pytest.mark.slow)],
    ids=["split_kv", "mixed_rows", "slices"],
)
def test_with_dropout_gqa_and_a_causal_mask(gradients, lengths, size, spread):
    inputs = normal("bf16", 2, lengths, size, spread) | DROPOUT
    for pd, given, found in gradients("bf16", prims.Attr(dropout=True), "bottom_right", **inputs):
        report = testing.check(pd, inputs=given)
        assert report, f"{pd.instance_name}: {report.message}"
        if spread > 1000:  # f32's rounding of dP is all that is left
            assert abs(found["diff_queries"]).max() < 1e-6 * spread
