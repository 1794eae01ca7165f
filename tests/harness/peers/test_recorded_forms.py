"""The forms that frameworks give to oneDNN have peers, which compute what our reference does."""

import importlib.util

import pytest
import torch

import prims
from prims.harness import measurement, read_problems
from prims.harness.peers.torch import formula
from prims.harness.peers.torch import peer as torch_peer
from prims.kinds.algorithms import ELTWISE
from prims.tuning.workload import Workload

CONV, IMAGE = "--conv --stag=axb --dtag=axb", "mb2ic16ih9oc32oh9kh3ph1"
QUANTIZING = "--attr-post-ops=binary_mul:f32:2+eltwise_linear:0.25:0.375+eltwise_round+eltwise_clip:0:255"
GROUPS = "--attr-scales=src:per_ocic:f16:1x64+wei:per_ocic:f16:32x1 --attr-zero-points=wei:per_ocic:u8:32x1"
SAME_TYPES = [
    f"{CONV} --dir=FWD_B --dt=f16 --attr-post-ops=sum+relu {IMAGE}",
    f"{CONV} --dt=f16 --attr-post-ops=sum:0.5+clip:0:6+prelu:per_oc {IMAGE}",
    f"{CONV} --dt=f16 --bia-dt=f32 --dir=FWD_I {IMAGE}",
    *(
        f"--{driver} --dir={direction} {shape}"
        for driver, shapes in (
            ("conv", ("mb2ic4ih8oc6oh4kh3sh2ph0", "mb2ic4ih8oc6oh8kh4ph1", "mb2ic4ih8oc6oh7kh3ph1")),
            ("deconv", ("mb2ic4ih4oc6oh8kh3sh2ph0", "mb2ic4ih4oc6oh8kh3sh2ph1")),
        )
        for shape in shapes
        for direction in ("FWD_B", "BWD_D", "BWD_WB")
    ),
    "--matmul --dt=f16 --wtag=cab --bia-dt=f16 --bia_mask=4 --attr-post-ops=relu 24x1x64:1x64x32",
    "--matmul --attr-post-ops=sum:2 3x8x64:1x64x32",
    "--matmul --attr-post-ops=binary_gt:f32:2+binary_select:f32:3 8x64:64x32",
    "--ip --dir=FWD_B --attr-post-ops=relu mb8ic16ih2oc32",
    *(f"--pool --alg={alg} mb2ic8ih8oh4kh3sh2ph0" for alg in ("max", "avg_np", "avg_p")),
    *(f"--pool --dir=FWD_I --alg={alg} mb2ic8ih8oh8kh2sh1ph0" for alg in ("max", "avg_p")),
    "--pool --dir=BWD_D --alg=avg_np mb2ic8ih8oh4kh3sh2ph0",
    "--pool --dir=FWD_I --dt=u8:u8 --tag=axb --alg=avg_np --attr-post-ops=linear:0.25:0.375 mb2ic16ih8oh4kh2sh2",
    "--eltwise --dir=BWD_D --alg=relu --alpha=0.3 8x9",
    "--eltwise --dir=BWD_D --alg=elu_dst --alpha=1 8x9",
    "--concat --sdt=u8 --ddt=u8 --stag=axb --dtag=axb 2x8x3x3:2x4x3x3",
    "--reduction --sdt=s8 --ddt=f32 --alg=mean --attr-post-ops=binary_mul:f32:2 4x8x3x3:4x8x1x1",
    "--reorder --sdt=u8 --ddt=s8 --dtag=axb --attr-scales=src:per_dim_1 --attr-zero-points=src:common:3 2x8x3x3",
    "--softmax --sdt=f32 --ddt=u8 --attr-scales=src:common:2+dst:common:0.5 8x9",
    "--lnorm --dir=FWD_I --dt=s8:f16 --flags=CH 4x3x32",
    "--rnn --alg=VANILLA_LSTM --cfg=bf16f32 l1t3mb2sic16",
    *(f"--matmul --encoding={encoding} 8x16:16x8" for encoding in ("csr+0.5::", ":coo+0.5:")),
    f"{CONV} --attr-post-ops=relu+dw:k3s2p1+tanh ic8oc8ih8kh1",
]
INT8_LIBRARY = [
    f"{CONV} --dir=FWD_I --dt=s8:s8:s8 --bia-dt=f32 --attr-scales=wei:per_oc --attr-post-ops=sum+clip:0:6 {IMAGE}",
    "--matmul --dt=s8:s8:f16 --wtag=ba --bia-dt=f32 --attr-scales=wei:per_oc --attr-post-ops=relu 32x16:16x32",
]
IN_16_BITS = [
    *((line, "bf16") for line in INT8_LIBRARY),
    (f"{CONV} --dir=FWD_I --dt=u8:s8:u8 --bia-dt=f32 --attr-scales=wei:per_oc {QUANTIZING} {IMAGE}", "bf16"),
    (
        f"{CONV} --dt=u8:s8:f32 --attr-scales=wei:per_oc --attr-zero-points=src:per_dim_1 g16mb2ic16ih9oc16kh3ph1",
        "bf16",
    ),
    (f"{CONV} --dt=u8:s8:u8 --attr-post-ops=sum:0.5:3:s8 --attr-zero-points=dst:common:1 {IMAGE}", "bf16"),
    (f"{CONV} --dt=f16:f16:u8 --attr-scales=dst:common:2 {IMAGE}", "f16"),
    (f"{CONV} --dir=BWD_WB --dt=bf16:f32:bf16 {IMAGE}", "bf16"),
    ("--deconv --dt=u8:s8:s8 --stag=axb --dtag=axb mb2ic16ih4oc16oh8kh3sh2ph0", "bf16"),
    ("--rnn --alg=vanilla_lstm --cfg=u8u8u8f32 --scaling=per_oc t3mb4sic16", "bf16"),
    ("--ip --dt=u8:s8:f32 --attr-scales=wei:per_oc mb4ic64oc32", "bf16"),
    (f"--matmul --dt=s8:u4:f16 --wtag=cab {GROUPS} 16x1x128:1x128x32", "bf16"),
    ("--matmul --dt=f16:u8:f16 --attr-scales=wei:per_oc --attr-zero-points=wei:per_oc:u8 8x64:64x32", "f16"),
    ("--matmul --dt=f8_e5m2:f8_e4m3:f32 --stag=acb 2x16x32:2x32x16", "bf16"),
]
ENGINES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
CPU = prims.Engine("cpu")


def compared(line, engine, compiled=False):
    """The peers' names, and the largest of their differences from our result as a share of what is allowed."""
    if engine.kind == "gpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU support")
    (case,) = read_problems(line.split())
    pd = case.describe(engine)
    workload = Workload(pd, engine)
    with torch_peer.precision_of(pd):
        peers = torch_peer.find_peers(pd, workload, engine, compiled, backend="eager")
    difference = measurement._difference(pd, workload.runnable(pd), workload, peers, engine)
    names = [peer.name for peer in peers]
    assert "failed" not in names[0], names[0]
    return names, difference / measurement.allowed_difference(pd)


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("line", SAME_TYPES)
def test_a_peer_at_our_types(name, line):
    names, difference = compared(line, prims.Engine(name), compiled="post-ops" in line or "scales" in line)
    assert difference <= 1 and not any(" in " in name for name in names)


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize(("line", "dtype"), IN_16_BITS)
def test_a_product_in_other_types_has_the_same_in_16_bits_and_names_it(name, line, dtype):
    names, difference = compared(line, prims.Engine(name), compiled=True)
    assert difference <= 1 and names[-1].endswith(f" in {dtype}")


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("cudnn"), reason="needs nvidia-cudnn-frontend")
@pytest.mark.parametrize(
    "line",
    [
        INT8_LIBRARY[0],
        f"{CONV} --dt=s8:s8:s8 mb2ic32ih8oc32oh4kh3sh2ph0",
        f"{CONV} --dt=s8:s8:s8 mb1ic64ih20oc64oh13kh8ph0",
    ],
)
def test_cudnns_graph_api_is_among_the_int8_peers(line):
    names, difference = compared(line, prims.Engine("gpu"))
    assert difference <= 1 and names[0] == "cuDNN graph"


@pytest.mark.parametrize("alg", ELTWISE)
@pytest.mark.parametrize("constants", ["", ", alpha: 0.25, beta: 2"])
def test_every_activation(alg, constants):
    (case,) = read_problems([f"{{kind: eltwise, src: 200:f32, alg: {alg}{constants}}}"])
    pd = case.describe(CPU)
    workload = Workload(pd, CPU)
    peers = torch_peer.find_peers(pd, workload, CPU, compiled=False)
    assert measurement._difference(pd, workload.runnable(pd), workload, peers, CPU) < 1e-6


def test_a_peer_in_16_bits_that_computes_something_else_is_noticed(monkeypatch):
    monkeypatch.setattr(formula, "operator", lambda alg: torch.add)
    assert compared(IN_16_BITS[2][0], CPU)[1] > 3


def test_a_peer_that_leaves_out_the_sum_is_noticed(monkeypatch):
    monkeypatch.setattr(torch, "add", lambda x, old, alpha: x)
    assert compared(SAME_TYPES[0], CPU)[1] > 3
