"""Packed, padded and paged sequences, windows, soft caps, sinks and ALiBi, through `prims.ops` and against PyTorch."""

import itertools

import numpy as np
import pytest

import prims
from prims import ops

RNG = np.random.default_rng(0)
QUERIES, KEYS = [3, 0, 7, 1, 4], [9, 2, 7, 12, 0]
MODIFIERS = {
    "none": {},
    "causal": {"causal": "bottom_right"},
    "top_left_window": {"causal": "top_left", "window_size": (2, -1)},
    "two_sided_window": {"window_size": (3, 1)},
    "softcap": {"softcap": 0.75, "causal": "bottom_right"},
    "sinks": {"sinks": RNG.standard_normal(4), "window_size": (4, 0)},
    "alibi": {"alibi_slopes": RNG.uniform(size=(5, 4)), "softcap": 2.0, "sinks": RNG.standard_normal(4)},
}


def normal(*shape, dtype=np.float64):
    return RNG.standard_normal(shape).astype(dtype)


def offsets(lengths, dtype=np.int32):
    return np.cumsum([0, *lengths]).astype(dtype)


def written_out(torch, q, k, v, index, causal=None, window_size=(-1, -1), softcap=None, sinks=None, alibi_slopes=None):
    """One sequence, as [rows, heads, columns]. Returns dst and the LSE."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    behind = torch.arange(len(q))[:, None] + (0 if causal == "top_left" else len(k) - len(q)) - torch.arange(len(k))
    if alibi_slopes is not None:
        scores = scores - torch.tensor(alibi_slopes[index])[:, None, None] * behind.abs()
    left, right = (side if side >= 0 else 99 for side in window_size)
    scores = scores.masked_fill((behind > left) | (-behind > (0 if causal else right)), -torch.inf)
    sinks = torch.full((q.shape[1],), -1e30, dtype=q.dtype) if sinks is None else sinks
    scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., :-1], v), scores.logsumexp(2)


@pytest.mark.parametrize("name", MODIFIERS)
def test_a_packed_batch_matches_pytorch(name):
    torch = pytest.importorskip("torch")
    q, k, v, diff_dst = normal(15, 4, 8), normal(30, 2, 8), normal(30, 2, 3), normal(15, 4, 3)
    keywords = MODIFIERS[name] | {"cu_seqlens_q": offsets(QUERIES), "cu_seqlens_k": offsets(KEYS, np.int64)}
    dst, workspace = ops.sdpa(q, k, v, training=True, **keywords)
    gradients = ops.sdpa_backward(diff_dst, q, k, v, dst=dst, workspace=workspace, **keywords)

    leaves = [torch.tensor(x, requires_grad=True) for x in (q, k, v, keywords.get("sinks")) if x is not None]
    sinks = {"sinks": leaves[3]} if "sinks" in keywords else {}
    pieces = zip(leaves[0].split(QUERIES), leaves[1].split(KEYS), leaves[2].split(KEYS), range(5), strict=True)
    results, lses = zip(*[written_out(torch, *piece, **MODIFIERS[name] | sinks) for piece in pieces], strict=True)
    (expected := torch.cat(results)).backward(torch.tensor(diff_dst))
    np.testing.assert_allclose(workspace.clip(-1e30), torch.cat(lses, 1).detach(), atol=1e-12)
    for ours, theirs in zip((dst, *gradients), (expected.detach(), *[x.grad for x in leaves]), strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-12)


@pytest.mark.parametrize("name", MODIFIERS)
@pytest.mark.parametrize("page_size", [1, 5, 16])
def test_pages_and_padding_give_what_packing_does(name, page_size):
    q, (k, v), lengths = normal(15, 4, 8), normal(2, 30, 2, 8), np.array(KEYS, np.int32)
    keywords = MODIFIERS[name] | {"cu_seqlens_q": offsets(QUERIES), "max_seqlen_q": 7}
    expected = ops.sdpa(q, k, v, cu_seqlens_k=offsets(KEYS), **keywords)

    table = RNG.permutation(80).reshape(5, 16).astype(np.int32)
    padded, cache = np.full((2, 5, 12, 2, 8), np.nan), np.full((2, 80, page_size, 2, 8), np.nan)
    for index, (start, end) in enumerate(itertools.pairwise(offsets(KEYS))):
        entries, slots = np.divmod(np.arange(end - start), page_size)
        padded[:, index, : end - start] = cache[:, table[index, entries], slots] = k[start:end], v[start:end]
        table[index, -(-(end - start) // page_size) :] = -1
    np.testing.assert_array_equal(ops.sdpa(q, *padded.swapaxes(2, 3), seqlens_k=lengths, **keywords), expected)
    found = ops.sdpa(q, *cache.swapaxes(2, 3), seqlens_k=lengths, page_table=table, **keywords)
    np.testing.assert_array_equal(found, expected)


def test_rows_after_the_last_sequence_give_zeros(engine):
    q = np.concatenate([np.ones((3, 1, 8)), np.full((70, 1, 8), np.nan)]).astype(np.float16)
    keywords = {"cu_seqlens_q": offsets([2, 1]), "cu_seqlens_k": offsets([2, 1]), "max_seqlen_q": 2, "engine": engine}
    dst, workspace = ops.sdpa(q, q, q, training=True, **keywords)
    np.testing.assert_array_equal(dst, np.nan_to_num(q))
    assert (workspace[0, 3:] == -np.inf).all()
    gradients = ops.sdpa_backward(q, q, q, q, dst=dst, workspace=workspace, **keywords)
    assert not np.any(np.array(gradients)[:, 3:])


BAD_VALUES = [
    ("cu_seqlens_q", [1, 2, 4], r"cu_seqlens_q\[0\] is 1, but offsets start at 0", slice(None)),
    ("cu_seqlens_q", [0, 3, 2], r"cu_seqlens_q\[2\] is 2, but the offset before it is 3", slice(None)),
    ("cu_seqlens_q", [0, 2, 5], r"cu_seqlens_q\[2\] is 5, but queries has 4 rows", slice(None)),
    ("cu_seqlens_q", [0, 0, 4], r"cu_seqlens_q\[2\] is 4, but that is more than max_seqlen_q, 3, after 0", slice(None)),
    ("seqlens_k", [33, 9], r"seqlens_k\[0\] is 33, but a sequence has room for 32 keys", slice(0, 2)),
    ("seqlens_k", [20, -1], r"seqlens_k\[1\] is -1", slice(2, 4)),
    ("page_table", [[0, 3], [2, -1]], r"page_table\[0, 1\] is 3, but there are 3 pages", slice(0, 2)),
    ("page_table", [[0, 1], [2**32 + 2, -1]], r"page_table\[1, 0\] is 4294967298", slice(2, 4)),
]


def attend_with(name, values, **options):
    indices = {"cu_seqlens_q": [0, 2, 4], "seqlens_k": [20, 9], "page_table": [[0, 1], [2, -1]], name: values}
    q, cache = np.ones((4, 2, 8), np.float16), np.ones((3, 1, 16, 8), np.float16)
    return ops.sdpa(q, cache, cache, max_seqlen_q=3, **{name: np.array(x) for name, x in indices.items()}, **options)


@pytest.mark.parametrize(("name", "values", "message", "affected"), BAD_VALUES)
def test_the_cpu_and_the_emulator_name_a_bad_value(name, values, message, affected):
    with pytest.raises(prims.InvalidArguments, match=message):
        attend_with(name, values)
    for impl in ("generic:*", "*"):
        with pytest.raises(prims.EngineError, match=f"in (the lengths of )?{name}, which must lie between"):
            attend_with(name, values, engine="emulator", impl=impl)


@pytest.mark.gpu
@pytest.mark.parametrize("impl", ["generic:*", "mma:*", "*"])
@pytest.mark.parametrize(("name", "values", "message", "affected"), BAD_VALUES)
def test_a_gpu_gives_nan_for_a_bad_value(impl, name, values, message, affected):
    expected = np.ones((4, 2, 8))
    expected[affected] = np.nan
    np.testing.assert_array_equal(attend_with(name, values, engine="gpu", impl=impl), expected)
