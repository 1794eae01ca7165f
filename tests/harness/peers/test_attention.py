"""PyTorch's attention, as the harness calls it, computes the problem that we do."""

import pytest

import prims
from prims.tuning.workload import Workload

peers = pytest.importorskip("prims.harness.peers.torch.peer")
D = prims.MemoryDesc.parse


@pytest.mark.parametrize("prop", ["forward_inference", "backward"])
@pytest.mark.parametrize(
    ("causal", "mask"), [(None, "1x4x1x24:f32"), ("top_left", None), ("bottom_right", None), ("top_left", "9x24:f32")]
)
def test_the_peer_agrees(prop, causal, mask):
    keys, engine = D("2x2x24x16:f32"), prims.Engine("cpu")
    pd = prims.PrimitiveDesc(
        prims.Sdpa(D("2x4x9x16:f32"), keys, keys, mask and D(mask), causal=causal, prop=prop), engine
    )
    workload = Workload(pd, engine)
    workload.runnable(pd).run(1, 0)
    (peer,) = peers.find_peers(pd, workload, engine, compiled=False)
    assert peer.difference(workload.sets(pd.op.result, pd.desc(pd.op.result))[0]) < 1e-5


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("extra", [{"window_size": (3, 0), "softcap": 2}, {"alibi_slopes": D("3x4:f32")}])
def test_flex_attention_agrees_on_a_packed_batch(extra):
    keys, offsets, engine = D("40x2x16:f32"), D("4:s32"), prims.Engine("cpu")
    packed = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 15, "max_seqlen_k": 20}
    pd = prims.PrimitiveDesc(prims.Sdpa(D("30x4x16:f32"), keys, keys, **packed, **extra), engine)
    workload = Workload(pd, engine)
    workload.runnable(pd).run(1, 0)
    (peer,) = peers.find_peers(pd, workload, engine, compiled=False)
    assert peer.difference(workload.sets("dst", pd.desc("dst"))[0]) < 1e-5
