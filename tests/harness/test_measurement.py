import importlib.util

import numpy
import pytest
import torch

import prims
from prims.harness import measure, measurement, read_problems
from prims.harness.measurement import allowed_difference
from prims.harness.peers import cudnn
from prims.harness.peers.torch import peer as torch_peer
from prims.harness.report.results import CopyShare, Mean, Result, copy_shares, means
from prims.tuning import timer
from prims.tuning.workload import Workload

D = prims.MemoryDesc.parse
RELU = "{eltwise: {alg: relu}}"
CONV = "kind: convolution, groups: 2, stride: 2, padding: 1"
GROUPS = "{weights: {axes: [0, 1], groups: [32, 1]}}"
WITH_PEERS = [
    "kind: filter, src: 9x8:f32, weights: 3x4:f32, padding: same, mode: reflect, flip: true",
    "kind: filter, src: 30:c64, weights: 5:c64, padding: full, conjugate: true",
    "kind: convolution, src: 2x4x7x6:f32, weights: 3x4x3x3:f32, padding: 1, padding_mode: circular",
    "kind: convolution, src: 2x4x7:f32, weights: 3x4x3:f32, padding: 2, padding_mode: reflect, prop: backward_weights",
    "kind: matmul, src: 5x6:c64, weights: 6x7:c64",
    "kind: binary, src0: 50:c128, src1: 50:c128, alg: mul",
    "kind: matmul, src: 64x32:f16:ba, weights: 32x48:f16:ba",
    "kind: matmul, src: 3x16x32:bf16, weights: 32x48:bf16, bias: 48:bf16",
    f"kind: matmul, src: 64x32:f32, weights: 32x48:f32:any, bias: 48:f32, attr: {{post_ops: [{RELU}]}}",
    "kind: matmul, src: 16x32:f8_e4m3, weights: 32x48:f8_e4m3:any, "
    "attr: {scales: {src: {axes: 0}, weights: {axes: 1}}}",
    "kind: matmul, src: 32x64:s8, weights: 64x48:s8:ba",
    "kind: matmul, src: 16x64:bf16, weights: 64x48:f8_e4m3:any, attr: {scales: {weights: {axes: 1}}}",
    f"kind: matmul, src: 16x64:bf16, weights: 64x48:u4:any, attr: {{scales: {GROUPS}, zero_points: {GROUPS}}}",
    f"{CONV}, src: 2x8x9x9:f32:nchw, weights: 16x4x3x3:f32:any",
    f"{CONV}, src: 2x8x9x9:f32:nhwc, weights: 16x4x1x1:f32:any",
    f"{CONV}, src: 2x8x5x5x5:f32:ndhwc, weights: 16x4x3x3x3:f32:ndhwc, prop: backward_data",
    f"{CONV}, src: 2x8x9x9:f32:nhwc, weights: 16x4x3x3:f32:ohwi, prop: backward_weights",
    "kind: convolution, src: 2x8x9x9:f16:nhwc, weights: 16x8x1x1:f16:any, bias: 16:f16, "
    f"attr: {{post_ops: [{{binary: {{alg: add, desc: 2x16x9x9:f16:nhwc, name: skip}}}}, {RELU}]}}",
    "kind: deconvolution, src: 2x8x4x4:f32:nhwc, weights: 3x8x4x4:f32:any, stride: 2, padding: 1",
    "kind: deconvolution, src: 2x8x3x3x3:f32:ndhwc, weights: 4x8x2x2x2:f32:any, stride: 2",
    "kind: gemm, a: 32x64:f32, b: 32x48:f32, transa: true, alpha: 0.5, dst: 64x48:f32:ba",
    "kind: gemm, a: 64x32:f32, b: 48x32:f32:any, bias: 48:f32, transb: true, alpha: -2",
    "kind: gemm, a: 64x32:f32, b: 32x48:f32, alpha: 2, beta: 0.5",
    "kind: inner_product, src: 4x8x3x2:f32:nhwc, weights: 16x8x3x2:f32:any, bias: 16:f32",
    "kind: inner_product, src: 4x8x3x2:f32:nhwc, weights: 16x8x3x2:f32:ohwi, prop: backward_data",
    "kind: inner_product, src: 4x8x3:f32, weights: 16x8x3:f32:acb, bias: 16:f32, prop: backward_weights",
    "kind: gated_mlp, src: 2x8x32:bf16, weights_gate: 32x64:bf16:any, weights_up: 32x64:bf16:any, "
    "weights_down: 64x32:bf16:any",
    "kind: softmax, src: 8x9x3:bf16, axis: 1",
    "kind: softmax, src: 8x9:f32, inf_as_zero: true",
    "kind: eltwise, src: 8x9:f32, alg: log",
    "kind: binary, src0: 8x9:bf16, src1: 9:bf16, alg: add",
    "kind: reduction, src: 8x9:f32, alg: sum, axis: 0",
    "kind: sum, srcs: [8x9:f16, 8x9:f16, 8x9:f16], scales: [2, 1, -1]",
    "kind: concat, srcs: [2x8x3x3:f16:nhwc, 2x8x3x3:f16:nhwc], axis: 1",
    "kind: reorder, src: 2x8x3x3:f16, dst: 2x8x3x3:f16:nhwc",
    "kind: reorder, src: 2x64x3x3:f32, dst: 2x64x3x3:s8:nChw32c, attr: {scales: {dst: {}}}",
]
CPU = prims.Engine("cpu")


def case_of(text):
    return read_problems([f"{{{text}}}"])[0]


@pytest.fixture(autouse=True)
def short_races(monkeypatch):
    monkeypatch.setattr(timer, "_BUDGET_US", 0)


@pytest.mark.parametrize("name", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("text", WITH_PEERS, ids=lambda text: text[6:50])
def test_every_peer_computes_what_we_do(monkeypatch, name, text):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # seconds for each
    case, engine = case_of(text), prims.Engine(name)
    if name == "gpu" and (not torch.cuda.is_available() or ("f8" in text and engine.target.arch != "sm_90a")):
        pytest.skip("this PyTorch or GPU has no such peer")
    if name == "cpu" and "src: 16x32:f8" in text and torch.__version__ < "2.13":
        pytest.skip("this PyTorch's _scaled_mm may not take row and column scales on the CPU")
    times = measure(case, engine)
    assert times.peer_us == min(times.peers.values()) > 0 and "failed" not in times.peer, times.peer
    assert times.us[0] > 0 and times.differences[0] <= allowed_difference(case.describe(engine))
    assert (times.floor_us is None) == (name == "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("layout", cudnn._LAYOUTS, ids=lambda layout: layout.name)
def test_cudnn_computes_our_int8_convolution_in_each_layout(monkeypatch, layout):
    monkeypatch.setattr(cudnn, "_LAYOUTS", [layout])
    tensors = "src: 2x64x9x8:s8:nChw4c, weights: 32x64x3x2:s8:any, dst_dtype: s8"
    times = measure(case_of(f"kind: convolution, {tensors}, padding: 1, flip: true, alpha: 0.002"), prims.Engine("gpu"))
    if times.peer_us is None or "bf16" in times.peer:  # there is no cuDNN
        pytest.skip(times.peer)
    assert f"cuDNN {layout.name}" in times.peers and times.differences[0] < 1e-3


def test_compiling_runs_no_compiled_kernel_and_happens_once():
    def backend(graph, inputs):
        events.append("compile")
        return lambda *arguments: events.append("run") or graph(*arguments)

    events, tensors = [], {"src": torch.tensor([-1.0, 2.0])}
    compiled = torch_peer._compiled(lambda t: t["src"].relu(), tensors, backend)
    assert events == ["compile"]
    assert compiled(tensors).tolist() == [0, 2] and events == ["compile", "run"]


@pytest.mark.parametrize("name", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_relu_follows_our_calls_and_the_peers(monkeypatch, name):
    def spy(runnables, engine):
        for runnable in runnables:
            runnable.run(1, 0)
        engine.synchronize()
        results.extend([workloads[0].sets("dst", D("8x8:f32"))[0].to_numpy(), kept[-1].cpu().numpy()])
        return timer.time_precisely(runnables, engine)

    if name == "gpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU support")
    results, workloads, kept, linear = [], [], [], torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *tensors: kept.append(linear(*tensors)) or kept[-1])
    monkeypatch.setattr(measurement, "Workload", lambda *a: workloads.append(Workload(*a)) or workloads[-1])
    monkeypatch.setattr(measurement, "time_precisely", spy)
    times = measure(case_of("kind: matmul, src: 8x8:f32, weights: 8x8:f32"), prims.Engine(name), with_relu=True)
    assert times.peer_us > 0 and times.copy_us is None
    assert all(values.min() == 0 < values.max() for values in results[:2])


def test_the_compiler_can_trace_a_formula():
    for text in [text for text in WITH_PEERS if "name: skip" in text or "nChw32c" in text]:
        pd = case_of(text).describe(CPU)
        found = torch_peer.find_peers(pd, Workload(pd, CPU), CPU, compiled=True, backend="eager")
        assert [peer.name for peer in found] == ["PyTorch eager", "torch.compile"]


@pytest.mark.parametrize(("layout", "strides"), [("nchw", (8, 1, 1, 1)), ("nhwc", (8, 1, 8, 8))])
def test_cudnn_is_autotuned_at_our_precision_and_layout(monkeypatch, layout, strides):
    def spy(src, weights, *rest):
        seen.add((weights.stride(), cudnn.benchmark, cudnn.allow_tf32))
        return convolution(src, weights, *rest)

    seen, convolution, cudnn = set(), torch.convolution, torch.backends.cudnn
    monkeypatch.setattr(torch, "convolution", spy)
    before = (cudnn.benchmark, cudnn.allow_tf32)
    measure(case_of(f"kind: convolution, src: 1x8x3x3:f32:{layout}, weights: 4x8x1x1:f32:any"), CPU)
    assert seen == {(strides, True, False)}
    assert (cudnn.benchmark, cudnn.allow_tf32) == before


def test_block_scales_reach_pytorch_in_the_layout_that_cublas_reads(monkeypatch):
    def scaled_mm(a, b, a_scale, b_scale, *, bias, out_dtype, use_fast_accum):
        assert (a.stride(), b.stride(), use_fast_accum) == ((512, 1), (1, 512), False)
        assert (a_scale.shape, a_scale.stride(), b_scale.shape, b_scale.stride()) == ((8, 4), (1, 8), (4, 2), (1, 4))
        b_scale = b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return ((a.float() * a_scale.repeat_interleave(128, 1)) @ (b.float() * b_scale)).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    case = read_problems(["gemm_block_scaled"])[0]
    case = case._replace(fields=case.fields | {"src": "8x512:f8_e4m3", "weights": "512x256:f8_e4m3:any", "dst": None})
    assert measure(case, CPU).differences[0] < 1e-3


def test_a_peer_at_lower_precision_is_noticed(monkeypatch):
    def tf32(tensor):
        return ((tensor.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)

    monkeypatch.setattr(torch.nn.functional, "linear", lambda a, b, bias: torch.mm(tf32(a), tf32(b).T))
    case = case_of("kind: matmul, src: 64x64:f32, weights: 64x64:f32")
    assert measure(case, CPU).differences[0] > allowed_difference(case.describe(CPU))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("kind: convolution, src: 1x4x3x3:f32, weights: 4x4x1x1:f32, beta: 1", "these attributes"),
        ("kind: eltwise, src: 4:f32, alg: elu, alpha: 0.5, prop: backward_data", "elu with alpha 0.5"),
        ("kind: eltwise, src: 2x3:f32:aB2b, alg: relu", "cannot allocate dst"),
        (
            "kind: rnn, cell: vanilla_lstm, src_layer: 2x1x4:f32, prop: backward, "
            "weights_layer: 1x1x4x4x4:f32, weights_iter: 1x1x4x4x4:f32",
            "this pass",
        ),
        ("kind: reorder, src: 6:f32, dst: 6:s4", "cannot allocate dst"),
        ("kind: eltwise, src: 0:f32, alg: relu", "cannot allocate dst"),
    ],
)
def test_a_case_with_no_peer_is_timed_and_says_why(text, reason):
    times = measure(case_of(text), CPU)
    assert times.us[0] > 0 and times.peer_us is None and reason in times.peer


def test_without_pytorch_it_still_times(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "torch" else find_spec(name))
    assert measure(case_of(WITH_PEERS[0]), CPU).peer == "none: PyTorch is not installed"


@pytest.mark.gpu
def test_an_unknown_gpu_gets_measured_ceilings(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU support")
    monkeypatch.setattr(measurement, "KNOWN_GPUS", {})
    ceilings = measurement.ceilings_of.__wrapped__(prims.Engine("gpu"))
    assert 1e4 < ceilings.copied_bytes < 2e7 and 1e5 < ceilings.operations[32] < 1e9 and 0.1 < ceilings.launch_us < 20


def test_data_is_normal_and_alike_in_every_layout(engine):
    pd = prims.PrimitiveDesc(prims.Matmul(D("3000x1024:f16"), D("1024x6:f16:aB4b")), engine)
    workload = Workload(pd, engine)
    values = workload.sets("src", pd.desc("src"))[-1].to_numpy().astype("f4")
    assert (values.mean(), values.std(), (abs(values) < 1).mean()) == pytest.approx((0, 1, 0.683), abs=0.01)
    assert len(numpy.unique(values[:, :8], axis=0)) == 3000
    blocked, plain = (workload.sets("weights", desc)[-1] for desc in (pd.desc("weights"), D("1024x6:f16:ba")))
    assert numpy.array_equal(blocked.to_numpy(), plain.to_numpy())
    assert not blocked.host_bytes().view("f2").reshape(1024, 8)[:, 6:].any()


def test_means_count_each_case_once_by_its_default():
    def timed(case, form, us, status="passed", peer_us=8):
        return Result("s", case, "x", status, us=us, peer_us=peer_us, form=form)

    results = [timed("a", "f", 1), timed("b", "g", 16), timed("b", "g", 4), timed("b", "g", 1, "failed")]
    results += [timed("c", "g", 1, peer_us=None), timed("d", "h", 1, "failed")]
    expected = [Mean("s", "", 2, 4, 2, 4), Mean("s", "f", 1, 1, 8, 8), Mean("s", "g", 1, 2, 0.5, 2)]
    assert [tuple(mean) for mean in means(results)] == [pytest.approx(tuple(mean)) for mean in expected]


def test_copy_shares_are_those_of_the_defaults_that_passed():
    rows = [
        ("a", "passed", 0.5),
        ("a", "passed", 1.0),
        ("b", "passed", 0.75),
        ("c", "failed", 0.1),
        ("d", "passed", None),
    ]
    results = [Result("s", case, "x", status, copy_share=share) for case, status, share in rows]
    assert copy_shares(results) == [CopyShare("s", "", 2, 4, 0.625, 0.5)]
