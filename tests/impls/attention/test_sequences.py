"""Packed, padded and paged sequences, windows, soft caps, sinks and ALiBi on the FlashAttention kernels."""

import numpy as np
import pytest

import prims
from prims import Attr, Scale, ops, testing
from prims.testing.kinds.sdpa.problems import with_nan_unused

D = prims.MemoryDesc
PER_HEAD = D((4,), "f32")
MODIFIERS = {"window_size": (70, 0), "softcap": 3, "sinks": PER_HEAD}
SCALES = Attr(scales={"keys": Scale(), "values": Scale((1,))})
GRADIENTS = ("diff_dst", "diff_queries", "diff_keys", "diff_values", "diff_sinks")
RNG = np.random.default_rng(0)


def packed(size=64, dtype="bf16", **fields):
    queries, keys, offsets = D((330, 4, size), dtype), D((330, 2, size), dtype), D((5,), "s32")
    bounds = {"max_seqlen_q": 210, "max_seqlen_k": 210, "causal": "bottom_right"}
    return prims.Sdpa(queries, keys, keys, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **bounds | fields)


def padded(**fields):
    keys = D((2, 2, 333, 64), "f16")
    return prims.Sdpa(D((2, 4, 150, 64), "f16"), keys, keys, seqlens_k=D((2,), "s64"), **fields)


def paged(size=64, page=16, queries=1, batch=5, heads=(4, 2), dtype="bf16", value_size=None, total=None, **fields):
    """With `total`, the queries are packed."""
    keys, entries = D((1400 // page, heads[1], page, size), dtype, "acbd"), 640 // page
    values = keys.submemory((*keys.dims[:3], value_size or size), (0,) * 4)
    fields |= {"page_table": D((batch, entries), "s32"), "seqlens_k": D((batch,), "s32"), "causal": "bottom_right"}
    if total:
        fields |= {"cu_seqlens_q": D((batch + 1,), "s32"), "max_seqlen_q": queries}
    dims = (total, heads[0], size) if total else (batch, heads[0], queries, size)
    return prims.Sdpa(D(dims, "bf16"), keys, values, **fields)


PROBLEMS = {
    "packed": packed(prop="forward_training"),
    "packed, backward": packed(prop="backward"),
    "modifiers": packed(128, prop="forward_training", **MODIFIERS),
    "modifiers, backward": packed(128, prop="backward", **MODIFIERS),
    "wide, backward": packed(256, prop="backward", **MODIFIERS),
    "masked, backward": packed(mask=D((210, 210), "f32"), softcap=3, prop="backward"),
    "alibi": padded(window_size=(100, 30), alibi_slopes=PER_HEAD, softcap=20),
    "alibi, backward": padded(window_size=(100, 30), alibi_slopes=D((2, 4), "f16"), softcap=20, prop="backward"),
    "decode": paged(sinks=PER_HEAD, prop="forward_training"),
    "decode, many sequences": paged(batch=70, heads=(6, 1), window_size=(200, 0)),
    "drafts": paged(page=48, queries=3, total=40),
    "chunks": paged(128, page=8, queries=150, total=260, window_size=(200, 0)),
    "fp8": paged(128, dtype="f8_e4m3"),
    "fp8, prompt": paged(96, queries=70, dtype="f8_e5m2"),
    "mla": paged(576, page=64, batch=3, heads=(16, 1), value_size=512),
    "mla, two tiles": paged(576, batch=2, heads=(128, 1), value_size=512),
    "pages of 5": paged(page=5),
}
IN_CI = {
    ("sm_90a", "modifiers"): "*/128x128",
    ("sm_90a", "modifiers, backward"): "*",
    ("sm_90a", "decode"): "*/*_cluster",
    ("sm_90a", "drafts"): "*/*_stream_k",
    ("sm_90a", "fp8"): "*/*_stream_k",
    ("sm_90a", "mla"): "*",
    ("sm_80", "pages of 5"): "*",
    ("gfx942", "alibi, backward"): "*",
}


def check(name, engine, impl, every_instance):
    op = PROBLEMS[name]
    attr, inputs = (SCALES, None) if "fp8" in name else (None, with_nan_unused(op).inputs)
    return testing.assert_correct(op, engine, attr, impl=impl, inputs=inputs, every_instance=every_instance)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("arch", "name"), IN_CI)
def test_a_sample(arch, name):
    family = "hopper" if arch == "sm_90a" else "mma"
    check(name, f"emulator:{arch}", f"{family}:{IN_CI[arch, name]}", every_instance=False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "gfx942", "gfx1100"])
def test_every_instance_in_the_emulator(arch, name):
    check(name, f"emulator:{arch}", "hopper:*" if arch == "sm_90a" and name != "pages of 5" else "mma:*", True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROBLEMS)
def test_the_default_instances_on_a_gpu(name):
    check(name, "gpu", "hopper:*,mma:*", every_instance=False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("prop", ["forward_training", "backward"])
def test_dropout_goes_by_positions_in_a_sequence(sm90_engine, prop):
    op = packed(prop=prop, window_size=(70, 3), causal=None)
    testing.assert_correct(op, sm90_engine, Attr(dropout=True), skip="generic:*", every_instance=False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("impl", ["hopper:*", "mma:*", "generic:*"])
def test_a_coarse_row_recomputes_its_softmax_with_its_sink(sm90_engine, impl):
    queries, keys, offsets = D((70, 4, 16), "f16"), D((70, 2, 16), "f16"), D((3,), "s32")
    op = prims.Sdpa(
        queries,
        keys,
        keys,
        D((1,), "f32"),
        cu_seqlens_q=offsets,
        cu_seqlens_k=offsets,
        window_size=(20, 0),
        sinks=PER_HEAD,
        prop="backward",
    )
    inputs = dict(with_nan_unused(op).inputs) | {"mask": np.array([300.0]), "sinks": 300.0 + np.arange(4)}
    given = {name: x for name, x in inputs.items() if name not in ("dst", "workspace", "diff_dst")}
    forward = prims.PrimitiveDesc(op.replace(prop="forward_training", **dict.fromkeys(GRADIENTS)), "cpu")
    testing.assert_correct(
        op, sm90_engine, impl=impl, inputs=inputs | testing.run(forward, **given), every_instance=False
    )


@pytest.mark.gpu
@pytest.mark.parametrize("impl", ["*", "mma:*", "generic:*"])
def test_a_bad_value_gives_nan_in_the_gradients_that_it_affects(impl):
    q, offsets, lengths = normal(9, 2, 16), np.array([0, 4, 9]), np.array([4, 5])
    good = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "seqlens_k": lengths, "sinks": normal(2)}
    saved = ops.sdpa(q, q, q, training=True, **good)._asdict()
    for change, first_bad in (({"seqlens_k": np.array([4, 6])}, 4), ({"cu_seqlens_k": np.array([0, 10, 9])}, 0)):
        *gradients, diff_sinks = ops.sdpa_backward(q, q, q, q, **saved, **good | change, engine="gpu", impl=impl)
        assert np.isnan(diff_sinks).all()
        assert (np.isnan(gradients) == (np.arange(9) >= first_bad)[:, None, None]).all()


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float16)


def test_values_that_are_the_keys_first_columns(sm90_engine):
    """The checker gives every argument memory of its own, so only here do both GEMMs read one tile."""
    q, cache = normal(2, 16, 1, 576), normal(9, 1, 32, 576)
    indices = {"page_table": RNG.permutation(9)[:8].reshape(2, 4), "seqlens_k": np.array([128, 37]), "scale": 0.05}
    expected = ops.sdpa(q, cache, cache[..., :512], **indices)
    on_device = [prims.Memory.of(x).to(sm90_engine.device) for x in (q, cache)]
    values = on_device[1].reinterpret(on_device[1].desc.submemory((9, 1, 32, 512), (0,) * 4))
    found = ops.sdpa(*on_device, values, engine=sm90_engine, impl="hopper:*/latent_*", **indices)
    np.testing.assert_allclose(prims.Memory.of(found).to_numpy(), expected, atol=2e-3)


@pytest.mark.parametrize("impl", ["hopper:*", pytest.param("mma:*", marks=pytest.mark.exhaustive)])
def test_under_deterministic_a_decoded_sequence_does_not_depend_on_its_batch(sm90_engine, impl):
    q, (k, v), table = normal(3, 2, 1, 64), normal(2, 90, 1, 16, 64), RNG.integers(90, size=(3, 90))
    lengths, options = (
        np.array([40, 700, 1400]),
        {"attr": Attr(deterministic=True), "engine": sm90_engine, "impl": impl},
    )
    together = ops.sdpa(q, k, v, page_table=table, seqlens_k=lengths, **options)
    alone = ops.sdpa(q[1:2], k, v, page_table=table[1:2, :44], seqlens_k=lengths[1:2], **options)
    np.testing.assert_array_equal(alone[0], together[1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("impl", ["hopper:*", "mma:*"])
def test_under_deterministic_a_packed_sequence_does_not_depend_on_its_batch(sm90_engine, impl):
    def attend(q, k, diff_dst, queries, keys):
        options = {"attr": Attr(deterministic=True), "engine": sm90_engine, "impl": impl, "window_size": (300, 0)}
        options |= {"cu_seqlens_q": np.cumsum([0, *queries]), "cu_seqlens_k": np.cumsum([0, *keys])}
        options |= {"max_seqlen_q": max(queries), "max_seqlen_k": max(keys)}
        saved = ops.sdpa(q, k, k, training=True, **options)
        return saved.dst, *ops.sdpa_backward(diff_dst, q, k, k, **saved._asdict(), **options)

    (q, diff_dst), k = normal(2, 333, 2, 64), normal(800, 1, 64)
    q[313:] *= 3e3  # its neighbours take the softmax's path for huge scores
    alone, together = (
        attend(q[303:313], k[303:703], diff_dst[303:313], [10], [400]),
        attend(q, k, diff_dst, [303, 10, 20], [303, 400, 97]),
    )
    for own, whole in zip(alone, together, strict=True):
        np.testing.assert_array_equal(own, whole[303 : 303 + len(own)])


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "gfx942"])
def test_under_deterministic_a_dense_batch_takes_the_tiles_and_splits_of_one_sequence(arch):
    def choice(batch, queries):
        keys = D((batch, 2, 4096, 128), "bf16")
        op = prims.Sdpa(D((batch, 8, queries, 128), "bf16"), keys, keys)
        pd = prims.PrimitiveDesc(op, prims.Target.named(arch), Attr(deterministic=True))
        return pd.instance_name, pd.scratchpad_bytes // batch

    for queries in (1, 100, 4096):
        assert len({choice(batch, queries) for batch in (1, 7, 200)}) == 1


def test_a_short_cache_is_decoded_in_one_launch_and_a_long_one_in_two():
    def entries(batch, pages):
        cache, indices = (
            D((4096, 8, 16, 64), "bf16"),
            {"page_table": D((batch, pages), "s32"), "seqlens_k": D((batch,), "s32")},
        )
        op = prims.Sdpa(D((batch, 32, 1, 64), "bf16"), cache, cache, **indices)
        return [launch.entry for launch in prims.PrimitiveDesc(op, prims.Target.named("sm_90a")).plan.launches()]

    assert (entries(1, 128), entries(64, 512)) == (["sdpa"], ["sdpa", "combine"])


@pytest.mark.gpu
@pytest.mark.parametrize("impl", ["*", "mma:*"])
@pytest.mark.parametrize("longest", [1, 200], ids=["decode", "prefill"])
def test_one_captured_graph_serves_any_lengths_and_tables(impl, longest):
    cupy = pytest.importorskip("cupy")
    q, (k, v) = normal(4 * longest, 4, 64), normal(2, 256, 2, 16, 64)

    def draw():
        offsets = np.cumsum([0, *RNG.integers(longest + 1, size=4)])
        return {
            "cu_seqlens_q": offsets,
            "seqlens_k": RNG.integers(1025, size=4),
            "page_table": RNG.permutation(256).reshape(4, 64),
        }

    options, stream = {"max_seqlen_q": longest, "causal": "bottom_right"}, cupy.cuda.Stream(non_blocking=True)
    with stream:
        arrays, indices = [cupy.asarray(x) for x in (q, k, v)], {name: cupy.asarray(x) for name, x in draw().items()}
        dst = ops.sdpa(*arrays, impl=impl, **indices, **options)
        stream.begin_capture()
        ops.sdpa(*arrays, out=dst, impl=impl, **indices, **options)
        graph = stream.end_capture()
        for values in [draw() for _ in range(5)]:
            for name, array in indices.items():
                array.set(values[name])
            graph.launch(stream)
            np.testing.assert_allclose(dst.get(), ops.sdpa(q, k, v, **values, **options), atol=4e-3)
