"""The plugin prims-vendor. A temporary site declares its entry points, so that no other test meets it."""

import contextlib
import functools
import importlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest

import prims
from prims import Attr, PrimitiveDesc, Target, ops, plugins, post_ops, testing
from prims.dispatch import registry
from prims.kinds.algorithms import ELTWISE, USE_DST
from prims.testing import Problem
from prims.tuning.tuner import candidates

torch = pytest.importorskip("torch")

EXAMPLES = Path(__file__).parents[2] / "examples"
PACKAGE = EXAMPLES / "prims-vendor"
ENTRY_POINTS = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]["entry-points"]["prims.impls"]
CLASSES = [value.partition(":")[2] for value in ENTRY_POINTS.values()]
RELU = post_ops.Eltwise("relu")

SCRIPT = """
import json, sys, warnings, numpy, prims

warnings.simplefilter("error", prims.PluginWarning)
square = prims.MemoryDesc((4096, 4096), "f16")
prims.PrimitiveDesc(prims.Matmul(square, square), prims.Target.named("sm_90a"))
is_early = "torch" in sys.modules
x = numpy.float32([[1, 2], [3, 4]])
pd = prims.PrimitiveDesc(prims.Matmul(*[prims.MemoryDesc((2, 2), "f32")] * 2), "cpu")
print(json.dumps([pd.impl_name, pd.explain(), prims.ops.matmul(x, x, engine="cpu").tolist(), is_early]))
"""


def D(dims, dtype="f16", *layout):
    return prims.MemoryDesc(dims, dtype, *layout)


def forget_plugins():
    plugins._scan.cache_clear()
    registry.entry_points.cache_clear()
    registry._forget_choices()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (info := folder / "prims_vendor-0.1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: prims-vendor\nVersion: 0.1.0\n")
    (info / "entry_points.txt").write_text("\n".join(["[prims.impls]", *map(" = ".join, ENTRY_POINTS.items())]))
    shutil.copytree(PACKAGE / "prims_vendor", folder / "prims_vendor")
    return folder


@pytest.fixture
def vendor(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.delenv("PRIMS_PLUGINS", raising=False)
        forget_plugins()
        yield importlib.import_module("prims_vendor")
    forget_plugins()


@pytest.fixture
def gpu_vendor(vendor):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU support")
    return vendor


@pytest.fixture(params=["pytorch", "cublas"])
def either_blas(request, vendor, monkeypatch):
    if request.param == "cublas":
        monkeypatch.setattr(vendor, "_pytorch", lambda: "PyTorch is not installed")
    else:
        request.getfixturevalue("gpu_vendor")
    return vendor


@pytest.fixture
def any_gpu(vendor, monkeypatch):
    """Plans for a GPU as if PyTorch had one."""
    monkeypatch.setattr(vendor, "why_no_pytorch", lambda target: None)


@pytest.fixture(autouse=True)
def default_tf32_switches():
    """PyTorch's older and newer switches share their state, and reading the older raises once they disagree."""
    torch.backends.cuda.matmul.fp32_precision = "none"
    yield
    torch.backends.cudnn.allow_tf32 = True


@pytest.fixture
def loose_sums():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    yield
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


def in_new_process(*path):
    folders = os.pathsep.join([*map(str, path), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": folders, "PRIMS_PLUGINS": "1"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    name, explanation, product, is_early = json.loads(done.stdout)
    assert product == [[7, 10], [15, 22]] and not is_early
    return name, explanation


def chosen(op, target, attr=None):
    pd = PrimitiveDesc(op, Target.named(target), attr)
    return [each.impl_name for each in (pd, *pd.plan.nested())][-1]


def test_every_implementation_has_an_entry_point(vendor):
    classes = [name for name, cls in vars(vendor).items() if isinstance(cls, type) and hasattr(cls, "kind")]
    assert sorted(classes) == sorted(CLASSES)


@pytest.mark.slow
def test_pip_installs_it(tmp_path):
    source = shutil.copytree(PACKAGE, tmp_path / "source")  # a build leaves files beside its source
    options = "--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check", "--quiet"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, "--target", tmp_path / "site", source], check=True
    )
    assert in_new_process(tmp_path / "site")[0] == "vendor:matmul"


@pytest.mark.parametrize(
    "source, cause",
    [
        ("raise ModuleNotFoundError(name='torch')", "PyTorch is not installed"),
        ("raise OSError('libtorch.so: no such file')", "PyTorch failed to import (OSError: libtorch.so: no such file)"),
        ("__version__ = '1.13.1'", "PyTorch 1.13.1 is older than 2.10"),
    ],
    ids=["missing", "broken", "old"],
)
def test_without_a_working_pytorch_prims_runs_as_before_and_says_why(site, tmp_path, source, cause):
    (tmp_path / "torch.py").write_text(source)
    name, explanation = in_new_process(tmp_path, site)
    assert name == "reference:matmul" and cause in explanation


@pytest.mark.parametrize("name", [name for name in CLASSES if not name.startswith(("Large", "Sdpa"))])
def test_it_passes_check_impl_on_the_cpu(vendor, name, exhaustive):
    testing.check_impl(getattr(vendor, name), "cpu", count=400 if exhaustive else 24)


@pytest.mark.parametrize(
    "op, attr",
    [
        (prims.Matmul(D((5, 8), "bf16"), D((8, 3), "bf16"), D((), "bf16")), None),
        (prims.Matmul(D((2, 5, 8), "f32"), D((8, 3), "f32"), D((3,), "f32")), Attr([RELU])),
        (prims.Convolution(D((1, 3, 6, 6), "f32"), D((4, 3, 3, 3), "f32"), padding=1, padding_mode="reflect"), None),
        (prims.InnerProduct(D((5, 8), "f32"), D((3, 8), "f32"), D((3,), "f32"), prop="backward_weights"), None),
    ],
)
def test_it_takes(vendor, op, attr):
    assert testing.assert_correct(op, "cpu", attr, impl="vendor:*")


@pytest.mark.parametrize(
    "op, attr, reason",
    [
        (prims.Matmul(D((4, 4), "c64"), D((4, 4), "c64")), None, "does not handle complex"),
        (prims.Matmul(D((4, 4)), D((4, 4)), dst_dtype="s8"), None, "neither rounds nor saturates"),
        (prims.Matmul(D((4, 4)), D((4, 4))), Attr(scales={"src": prims.Scale()}), "does not handle scales"),
        (prims.Pooling(D((1, 2, 1, 8, 8)), "avg_exclude_padding", 2, padding=1), None, "larger than the image"),
        (prims.Pooling(D((1, 1, 7)), "avg_include_padding", 3, padding=[(0, 2)], ceil_mode=True), None, "not count"),
        (prims.LayerNormalization(D((4, 8)), rms=True), None, "beside an infinite element"),
        (prims.Eltwise(D((4,), "f64"), "soft_relu"), None, "linear past 20"),
        (prims.Binary(D((4,)), D((4,)), "ge"), Attr([RELU]), "booleans"),
    ],
)
def test_it_declines_on_the_cpu(vendor, op, attr, reason):
    pd = PrimitiveDesc(op, "cpu", attr)
    assert pd.impl_name.startswith("reference:") and reason in pd.explain()


@pytest.mark.parametrize(
    "op, reason",
    [
        (prims.Convolution(D((1, 8, 9, 9), "f32"), D((8, 8, 3, 3), "f32")), "Winograd"),
        (prims.Convolution(D((1, 8, 9, 9)), D((8, 8, 3, 3)), stride=2, prop="backward_data"), "whole strides"),
        (prims.Convolution(D((1, 16, 9, 9), "f16", "nhwc"), D((16, 8, 3, 3)), groups=2), "for groups"),
        (prims.Convolution(D((1, 8, 9, 9)), D((8, 8, 1, 1)), D((8,))), "round to 16 bits before the bias"),
        (prims.Sdpa(*[D((1, 2, 64, 64))] * 3, window_size=(8, 0)), "windows"),
        (prims.Sdpa(*[D((1, 2, 64, 64))] * 3, scale=-1.0), "must be positive"),
    ],
)
def test_it_declines_on_a_gpu(any_gpu, op, reason):
    with pytest.raises(prims.Unimplemented, match=reason):
        PrimitiveDesc(op, Target.named("sm_80"), impl="vendor:*")


def test_cudnn_gets_only_pointers_that_are_aligned_for_vectors(any_gpu):
    layer = prims.Convolution(D((1, 8, 9, 9), "f16", "nhwc"), D((8, 8, 3, 3), "f16", "any"))
    pd = PrimitiveDesc(layer, Target.named("sm_80"), impl="vendor:*")
    assert set(pd.program.alignments.values()) == {16}
    assert not pd.for_addresses({"src": 0, "weights": 2, "dst": 0}).impl_name.startswith("vendor:")


def test_its_place_depends_on_the_target_and_the_size(any_gpu):
    large, small = (prims.Matmul(D((size, size)), D((size, size))) for size in (2048, 512))
    layer = prims.Convolution(D((32, 512, 14, 14), "f16", "nhwc"), D((512, 512, 3, 3), "f16", "any"), padding=1)
    for target in ("sm_75", "sm_89", "sm_120", "gfx942"):
        assert (chosen(large, target), chosen(layer, target)) == ("vendor:large_matmul", "vendor:large_convolution")
        assert chosen(small, target) == chosen(large, target, Attr([post_ops.Eltwise("tanh")])) == "mma:matmul"
    assert chosen(prims.InnerProduct(D((2048, 2048)), D((2048, 2048))), "sm_80") == "vendor:large_matmul"
    assert chosen(prims.Matmul(*[D((2048, 2048), "f32")] * 2), "sm_80", Attr(fpmath="tf32")) == "mma:matmul"
    assert (chosen(large, "sm_90a"), chosen(layer, "sm_90a")) == ("hopper:matmul", "hopper:conv")
    raced = candidates(PrimitiveDesc(large, Target.named("sm_90a")), None, None)
    assert "vendor:matmul" in [pd.impl_name for pd in raced]


def test_a_gpu_that_pytorch_cannot_use_keeps_the_built_in_kernels(vendor, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    pd = PrimitiveDesc(prims.Matmul(D((2048, 2048)), D((2048, 2048))), Target.named("gfx942"))
    assert pd.impl_name == "mma:matmul" and "is not built for AMD GPUs" in pd.explain()


def test_the_callers_modes_do_not_reach_it(vendor):
    class Refusing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            raise AssertionError(f"the mode saw {function}")

    rng = numpy.random.default_rng(0)
    x, w, out = (rng.standard_normal(dims, "f4") for dims in ((2, 8, 9, 9), (8, 8, 3, 3), (2, 8, 7, 7)))
    expected = ops.convolution(x, w, engine="cpu", impl="reference:*")
    for mode in (torch.inference_mode(), torch.autocast("cpu"), Refusing(), torch.enable_grad()):
        out.fill(0)
        with mode:
            ops.convolution(x, w, out=out, engine="cpu", impl="vendor:*")
        numpy.testing.assert_allclose(out, expected, atol=1e-4)


def test_switches_are_strict_for_the_call_and_then_as_they_were(vendor, loose_sums, monkeypatch):
    from prims_vendor.pytorch import switches

    def state():
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        narrow = matmul.allow_fp16_reduced_precision_reduction, matmul.allow_fp16_accumulation
        return matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.benchmark, not cudnn.deterministic, *narrow

    def fail():
        assert state() == ("ieee", "ieee", False, False, False, False)
        raise KeyError

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    gpu, types = Target.named("sm_80"), [D((), name).dtype for name in ("f16", "f32")]
    needed = [switch for dtype in types for switch in switches.needed("convolution", dtype, gpu)]
    with torch.backends.flags(fp32_precision="tf32"):
        before = state()
        with ThreadPoolExecutor(4) as pool:
            calls = [pool.submit(switches.strictly(needed, fail)) for _ in range(64)]
        assert {type(call.exception()) for call in calls} == {KeyError} and state() == before
    assert torch.backends.cuda.matmul.fp32_precision == "none"  # it still follows the general switch


def test_a_product_and_its_epilogue_are_right_as_two_steps(vendor):
    """As on a GPU, but in the types that the CPU's BLAS gives."""
    from prims_vendor.pytorch import blas

    class TwoSteps(vendor.Matmul):
        def init(self, op, attr, target):
            return blas.plan(vendor.as_blas(op, attr, target, takes_bias=False), target)

    problems = testing.problems("matmul", 120, dtypes=["f32"])
    assert sum(bool(each.attr.post_ops) for each in testing.check_impl(TwoSteps, "cpu", problems=problems)) > 3


def test_the_edges_of_f32_give_what_the_reference_gives(vendor):
    values = numpy.float32([numpy.inf, -numpy.inf, numpy.nan, -0.0, 1e-40, 3e38, -3e38, 100, -100, 2.5, -1] * 4)
    rows = numpy.float32([[3e19, -3e19] * 20, [1e6 + 0.125] * 40, [numpy.inf] + [1] * 39, [1e6, 1e6 + 1] * 20])
    calls = [functools.partial(ops.eltwise, values, alg) for alg in ELTWISE if not alg.endswith(USE_DST)]
    calls += [functools.partial(ops.eltwise, values, "pow", alpha=1, beta=0.5)]
    calls += [functools.partial(ops.eltwise_backward, numpy.ones_like(values), values, alg="relu")]
    calls += [functools.partial(function, rows) for function in (ops.layer_normalization, ops.softmax)]
    for call in calls:
        with contextlib.suppress(prims.InvalidArguments):  # a function of complex numbers alone
            numpy.testing.assert_allclose(call(), call(impl="reference:*"), 1e-4, 1e-6, err_msg=str(call))


def test_a_misaligned_array_goes_to_the_reference(vendor):
    x = numpy.zeros(65, "u1")[1:].view("f4").reshape(4, 4)
    x[...] = 1
    assert (ops.matmul(x, x, engine="cpu") == 4).all()


def test_a_resnet_runs_on_it(vendor, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    resnet50, torch_models = map(importlib.import_module, ("resnet50", "torch_models"))
    weights = torch_models.resnet_weights((1, 2, 1, 1), 8)
    classify = resnet50.classifier(weights, prims.Engine("cpu"))
    peer = torch_models.resnet(weights, torch.device("cpu"), torch.float32)
    for seed in range(3):
        images = numpy.random.default_rng(seed).standard_normal((2, 3, 64, 64), "f4")
        numpy.testing.assert_allclose(classify(images), peer(torch.from_numpy(images)), atol=1e-4)
    assert "vendor:convolution" in (text := classify.explain(images)) and "reference:conv" not in text


def gpu_problems():
    for dtype in ("f16", "bf16", "f32"):
        image, filters = D((4, 64, 20, 20), dtype, "nhwc"), D((32, 64, 3, 3), dtype, "any")
        for prop in ("forward_inference", "backward_data", "backward_weights"):
            yield Problem(prims.Convolution(image, filters, padding=1, stride=1 + (dtype == "f32"), prop=prop), Attr())
        yield Problem(prims.Convolution(image, filters, padding=1), Attr([RELU]))
        yield Problem(prims.Matmul(D((16, 32768), dtype), D((32768, 16), dtype)), Attr())  # it invites split-K
        yield Problem(prims.Matmul(D((3, 130, 520), dtype), D((520, 264), dtype), D((264,), dtype)), Attr([RELU]))
        yield Problem(prims.Matmul(D((256, 32), dtype, "ba"), D((32, 72), dtype), D((256, 1), dtype)), Attr())
        yield Problem(prims.Matmul(D((2, 40, 64), dtype), D((2, 64, 24), dtype), dst_dtype="s8"), Attr())
        for causal in (None, "top_left"):
            yield Problem(
                prims.Sdpa(D((2, 4, 200, 64), dtype), *[D((2, 2, 200, 64), dtype)] * 2, causal=causal), Attr()
            )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Matmul", "Convolution", "Sdpa"])
def test_it_passes_check_impl_on_a_gpu_whatever_the_switches(gpu_vendor, loose_sums, name):
    cls = getattr(gpu_vendor, name)
    with torch.backends.flags(fp32_precision="tf32"), torch.autocast("cuda"):
        testing.check_impl(cls, "gpu", problems=[each for each in gpu_problems() if each.op.kind == cls.kind])
        testing.check_impl(cls, "gpu", count=8)


@pytest.mark.gpu
def test_cublas_passes_check_impl_with_no_pytorch(vendor, monkeypatch):
    monkeypatch.setattr(vendor, "_pytorch", lambda: "PyTorch is not installed")
    testing.check_impl(vendor.Matmul, "gpu", problems=[each for each in gpu_problems() if each.op.kind == "matmul"])
    testing.check_impl(vendor.Matmul, "gpu", count=16)


def whole_numbers(seed, *dims):
    return numpy.random.default_rng(seed).integers(-1, 2, dims).astype("f2")


def exact_product(a, b):
    return a.astype("f4") @ b.astype("f4")


def on_host(array):
    return array.get() if hasattr(array, "get") else array.cpu().numpy()


@pytest.mark.gpu
def test_it_runs_on_the_stream_that_is_given(either_blas, to_gpu):
    import cupy

    a, b = whole_numbers(0, 512, 512), whole_numbers(1, 512, 512)
    src, weights, copy, dst = map(to_gpu, (a, b, 0 * a, 0 * a))
    busy, stream = cupy.zeros(2**26, "f4"), cupy.cuda.Stream(non_blocking=True)
    for _ in range(2):  # the first time, compiling would give any stream the time to finish
        copy[...] = 0
        cupy.cuda.Device().synchronize()
        for _ in range(50):
            ops.eltwise(busy, "abs", out=busy, stream=stream)
        ops.reorder(src, out=copy, stream=stream)
        ops.matmul(copy, weights, out=dst, impl="vendor:matmul", stream=stream)
        stream.synchronize()
        assert (on_host(dst) == exact_product(a, b)).all()


@pytest.mark.gpu
def test_a_graph_that_cupy_captures_keeps_its_temporaries(gpu_vendor):
    import cupy
    from prims_vendor.pytorch import pools

    x, w, dst = cupy.ones((8, 64, 32, 32), "f2"), cupy.ones((64, 64, 1, 1), "f2"), cupy.zeros((8, 64, 32, 32), "f2")
    stream, leases = cupy.cuda.Stream(), len(pools._leases)
    for value in range(1, 9):
        with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            ops.convolution(x, w, out=dst, impl="vendor:*")
            stream.begin_capture()
            ops.convolution(x, w, out=dst, impl="vendor:*")
            graph = stream.end_capture()
            others = [torch.zeros(dst.shape, dtype=torch.float16, device="cuda") for _ in range(8)]
            x.fill(value)
            graph.launch(stream)
            assert (dst == 64 * value).all() and not any(each.any() for each in others)
        del graph
    assert len(pools._leases) <= leases + 3  # that of a graph which is gone serves again


@pytest.mark.gpu
def test_pytorch_captures_it(either_blas):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU support")
    x, graph = torch.ones(256, 256, dtype=torch.float16, device="cuda"), torch.cuda.CUDAGraph()
    ops.matmul(x, x, impl="vendor:*")
    with torch.cuda.graph(graph):
        y = ops.matmul(x, x, impl="vendor:*")
    x.fill_(2)
    graph.replay()
    assert (y == 1024).all()


@pytest.mark.gpu
def test_a_replay_includes_it(either_blas, to_gpu, monkeypatch):
    from prims.runtime.cuda_graph import CudaGraph

    launch, launched = CudaGraph.launch, []
    monkeypatch.setattr(CudaGraph, "launch", lambda *arguments: launched.append(launch(*arguments)) or launched[-1])
    both = prims.jit(lambda a, b, c: (a @ b, c @ a), engine="gpu:sm_80")
    values = [whole_numbers(seed, 1024, 1024) for seed in range(3)]
    arrays = [*map(to_gpu, values)]
    assert "vendor:large_matmul" in both.explain(*arrays)
    for i, j, k in itertools.permutations(range(3)):
        first, second = both(arrays[i], arrays[j], arrays[k])
        assert (on_host(first) == exact_product(values[i], values[j])).all()
        assert (on_host(second) == exact_product(values[k], values[i])).all()
    assert launched == [True] * 5


@pytest.mark.gpu
def test_a_replay_keeps_the_temporaries_of_a_convolution(gpu_vendor):
    def layers(x, w):
        return ops.convolution(ops.eltwise(ops.convolution(x, w, padding=1), "square"), w, padding=1)

    x, w = (torch.tensor(whole_numbers(0, *dims), device="cuda") for dims in ((8, 14, 14, 512), (512, 3, 3, 512)))
    x, w, replayed = x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2) / 64, prims.jit(layers, engine="gpu:sm_80")
    assert "vendor:large_convolution" in replayed.explain(x, w)
    for step in range(4):
        others = [torch.zeros_like(x) for _ in range(4)]
        found = replayed(x := x.roll(step, 0), w)
        torch.testing.assert_close(found, layers(x, w), atol=0.01, rtol=0.01)
        assert not any(each.any() for each in others)


@pytest.mark.parametrize("name", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_tune_races_it(vendor, name, request, tmp_path, monkeypatch):
    from prims.dispatch import tuning_table

    if name == "gpu":
        request.getfixturevalue("gpu_vendor")
    request.addfinalizer(tuning_table.reload)
    monkeypatch.setenv("PRIMS_TUNING_TABLE", str(tmp_path / "tuning.yaml"))
    matmul = prims.Matmul(D((96, 64)), D((64, 80)))
    for op in (matmul, prims.Convolution(D((2, 16, 8, 8), "f16", "nhwc"), D((16, 16, 3, 3), "f16", "any"))):
        tuning = prims.tune(op, name, impl="vendor:*,reference:*")
        assert any(each.startswith("vendor:") for each in tuning.times) and len(tuning.times) == 2
        assert not tuning.failures


@pytest.mark.gpu
def test_the_triton_example_is_right_alone_and_in_a_replay(to_gpu, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.syspath_prepend(EXAMPLES)
    cls = importlib.import_module("triton_softmax").TritonSoftmax
    shapes = [((33, 1000), "f16"), ((2, 3, 7), "f32"), ((5, 16384), "bf16")]
    testing.check_impl(cls, "gpu", problems=[Problem(prims.Softmax(D(*each)), Attr()) for each in shapes])
    with registry.registered(cls):
        attend = prims.jit(lambda a, b: ops.softmax(a @ b))
        for seed in range(4):
            a, b = (whole_numbers(2 * seed + index, 24, 24).astype("f4") for index in range(2))
            expected = ops.softmax(a @ b, engine="cpu")
            numpy.testing.assert_allclose(on_host(attend(to_gpu(a), to_gpu(b))), expected, atol=1e-5)
        assert cls.name in attend.explain(to_gpu(a), to_gpu(b))
