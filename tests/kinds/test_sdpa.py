"""The attention descriptor: what it infers, and what it refuses."""

import numpy as np
import pytest

import prims

D = prims.MemoryDesc.parse
Q, K, V = D("2x8x5x16:f16:acbd"), D("2x2x7x16:f16"), D("2x2x7x24:f16")


def test_outputs_follow_their_tensors():
    op = prims.Sdpa(Q, K.with_dtype("s8"), V, prop="backward")
    assert (op.scale, op.sizes.group) == (0.25, 4)
    assert (op.dst, op.workspace) == (D("2x8x5x24:f16:acbd"), D("2x8x5:f32"))
    assert (op.diff_queries, op.diff_keys, op.diff_values) == (Q, K, V)
    assert prims.Sdpa(Q, K, V).workspace is None


def test_any_resolves_to_the_layout_of_the_related_tensor():
    op = prims.Sdpa(Q, K.with_format("any"), V, dst=D("2x8x5x24:f16:any"))
    pd = prims.PrimitiveDesc(op, prims.Target.named("sm_90a"))
    assert (pd.desc("keys"), pd.desc("dst"), pd.impl_name) == (K, D("2x8x5x24:f16:acbd"), "hopper:sdpa")


@pytest.mark.parametrize("causal", [None, "top_left", "bottom_right"])
@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 8), (8, 3), (0, 4), (4, 0)])
def test_only_visible_scores_are_counted(causal, queries, keys):
    op = prims.Sdpa(D(f"1x2x{queries}x4:f32"), D(f"1x1x{keys}x4:f32"), D(f"1x1x{keys}x6:f32"), causal=causal)
    area = np.tri(queries, keys, op.diagonal).sum() - np.eye(queries, keys, op.diagonal).sum() / 2
    assert op.operation_count() == 2 * 2 * area * (4 + 6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"queries": D("8x5x16:f16")}, r"queries has dims \(8, 5, 16\), but needs four"),
        ({"queries": D("2x3x5x16:f16")}, r"keys has dims \(2, 2, 7, 16\), whose 2 heads do not divide the 3 heads"),
        ({"keys": D("1x2x7x16:f16")}, r"keys has dims \(1, 2, 7, 16\), but needs the batch size of queries \(2, "),
        ({"keys": D("2x2x16x7:f16")}, r"needs the head size of queries .* not transposed"),
        ({"values": D("2x2x6x24:f16")}, r"values has dims \(2, 2, 6, 24\), but needs .* of keys \(2, 2, 7, 16\)"),
        ({"mask": D("7x5:bool")}, r"mask has dims \(7, 5\), which do not broadcast to .* \(2, 8, 5, 7\)"),
        ({"mask": D("5x7:u8")}, r"mask is u8, but must be bool"),
        ({"causal": True}, r"causal must name a corner: 'top_left'"),
        ({"causal": "top_right"}, r"top_right.*top_left"),
        ({"scale": float("nan")}, r"scale must be finite"),
        ({"dst": D("2x8x5x16:f16")}, r"dst has dims \(2, 8, 5, 16\), but the operation needs \(2, 8, 5, 24\)"),
        ({"prop": "backward", "workspace": D("2x8x5:f16")}, r"workspace is 2x8x5:f16:abc, but must be f32 or f64"),
        ({"diff_dst": D("2x8x5x24:f16")}, r"diff_dst is given, but prop 'forward_inference' has no"),
        ({"workspace": D("2x8x5:f32")}, r"workspace is given, but prop 'forward_inference' has no"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(prims.InvalidArguments, match=message):
        prims.Sdpa(**{"queries": Q, "keys": K, "values": V} | changes)


PACKED = {"queries": D("9x8x16:f16"), "cu_seqlens_q": D("3:s32")}
PAGED = {"keys": D("6x2x4x16:f16"), "values": D("6x2x4x24:f16"), "page_table": D("2x5:s64"), "seqlens_k": D("2:s32")}


def test_ragged_sizes_are_bounds():
    op = prims.Sdpa(**PACKED, **PAGED, prop="forward_training")
    assert (op.score_dims, op.dst, op.workspace) == ((2, 8, 9, 20), D("9x8x24:f16"), D("8x9:f32"))
    assert op.replace(max_seqlen_q=5, max_seqlen_k=99).score_dims == (2, 8, 5, 20)
    assert op.replace(window_size=[-1, -1], softcap=0) == op


@pytest.mark.parametrize("window", [(0, 0), (2, 1), (3, -1), (-1, 1), (20, 20)])
@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 8), (8, 3)])
def test_only_scores_in_the_window_are_counted(window, queries, keys):
    op = prims.Sdpa(D(f"1x1x{queries}x4:f32"), *[D(f"1x1x{keys}x4:f32")] * 2, window_size=window)
    lower, _, upper = op.band(queries, keys)
    below = [np.tri(queries, keys, k).sum() - np.eye(queries, keys, k).sum() / 2 for k in (upper, lower - 1)]
    assert op.operation_count() == 2 * (below[0] - below[1]) * 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cu_seqlens_q": D("3:s32")}, r"queries has dims \(2, 8, 5, 16\), but with cu_seqlens_q needs three"),
        (PACKED | {"cu_seqlens_q": D("3:f32")}, r"cu_seqlens_q must be s32 or s64, not f32"),
        (PACKED | {"cu_seqlens_q": D("4:s32")}, r"needs the batch size of cu_seqlens_q, 3"),
        ({"seqlens_k": D("3:s32")}, r"seqlens_k has dims \(3,\), but 2 sequences need \(2,\)"),
        (PAGED | {"page_table": D("10:s32")}, r"page_table has dims \(10,\), but needs a row for each of 2"),
        (PAGED | {"cu_seqlens_k": D("3:s32")}, r"either paged or packed"),
        (PAGED | {"prop": "backward"}, r"a paged cache has no backward pass"),
        ({"max_seqlen_q": 5}, r"max_seqlen_q is given, but no cu_seqlens_q"),
        ({"window_size": 4}, r"window_size must be \(left, right\), not 4. A sliding window of W keys is \(W - 1, 0\)"),
        ({"window_size": (-2, 0)}, r"window_size must be at least -1"),
        ({"softcap": -1}, r"softcap must be 0, for none, or lie between"),
        ({"sinks": D("2:f32")}, r"sinks has dims \(2,\), but needs \(8,\)"),
        ({"alibi_slopes": D("8:s32")}, r"alibi_slopes is s32, but must have a float type"),
        ({"prop": "backward", "diff_sinks": D("8:f32")}, r"diff_sinks is given, but there are no sinks"),
    ],
)
def test_bad_sequences_are_named(changes, message):
    with pytest.raises(prims.InvalidArguments, match=message):
        prims.Sdpa(**{"queries": Q, "keys": K, "values": V} | changes)
