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
