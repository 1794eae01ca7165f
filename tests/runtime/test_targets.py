"""Targets other than the H100: their features, their kernels, and running their PTX on a later GPU."""

import dataclasses
import re
import types
from pathlib import Path

import pytest

import prims
import prims.impls
from prims.dispatch.program import kernel_source
from prims.harness.survey import survey_cases
from prims.runtime import gpu
from prims.runtime.compilers import compile_kernel
from prims.runtime.features import Features, features_of
from prims.runtime.source import KernelSource
from prims.runtime.target import TARGETS

D = prims.MemoryDesc.parse
HEADS = D("1x2x70x64:f16")
PROBLEMS = {
    "matmul": prims.Matmul(D("72x264:f16"), D("264x72:f16")),
    "int8": prims.Matmul(D("72x256:u8"), D("256x80:s8:ba"), dst_dtype="s32"),
    "conv": prims.Convolution(D("2x64x9x9:f16:nhwc"), D("72x64x3x3:f16:any"), padding=1),
    "first layer": prims.Convolution(D("2x3x19x19:f16:nhwc"), D("16x3x3x3:f16:any")),
    "attention": prims.Sdpa(HEADS, HEADS, HEADS, causal="top_left"),
    "attention backward": prims.Sdpa(HEADS, HEADS, HEADS, prop="backward"),
}
EARLIER = ["sm_75", "sm_80", "sm_86", "sm_89"]


def test_no_implementation_tests_the_name_of_a_target():
    tests = re.compile(r"\.arch\s*(==|!=|\.startswith|\.endswith|(not )?in\b)|\barchs = ")
    paths = Path(prims.impls.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if tests.search(path.read_text())] == []


def test_an_unlisted_gpu_has_the_features_of_its_generation_or_none():
    assert features_of("sm_88") == features_of("sm_86") and features_of("sm_129") == features_of("sm_120")
    assert features_of("gfx1103").matrix_cores == "wmma" and not features_of("sm_61").matrix_cores
    assert features_of("gfx90c") == features_of("gfx906") == features_of("gfx1250") == Features()


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_t4_uses_its_tensor_cores_within_64_kb(name):
    pd = prims.PrimitiveDesc(PROBLEMS[name], "emulator:sm_75")
    assert pd.impl_name.startswith("mma:") and "fma" not in pd.instance_name and prims.testing.check(pd)
    for launch in pd.plan.launches():  # ptxas refuses cp.async and m16n8k16 there
        assert compile_kernel(kernel_source(launch), TARGETS["sm_75"]).resources(launch.entry).stack_bytes == 0


def test_a_t4_has_no_bf16_instruction():
    for op in (
        prims.Matmul(D("72x264:bf16"), D("264x72:bf16")),
        prims.Matmul(D("72x256:bf16"), D("256x80:s8")),
        prims.Convolution(D("2x3x19x19:bf16:nhwc"), D("16x3x3x3:bf16:any")),
    ):
        pd = prims.PrimitiveDesc(op, TARGETS["sm_75"])
        assert pd.impl_name.startswith("generic:") and "sm_75 has no mma.sync for bf16 x bf16" in pd.explain()


@pytest.mark.parametrize("prop", ["forward_training", "backward"])
def test_attention_without_matrix_cores_is_tiled(prop, sample):
    for arch, dtype in sample([("sm_70", "f16"), ("sm_75", "bf16"), ("gfx1030", "f16"), ("gfx1030", "bf16")], 1):
        pd = prims.PrimitiveDesc(prims.Sdpa(*[HEADS.with_dtype(dtype)] * 3, prop=prop), f"emulator:{arch}")
        assert pd.instance_name.startswith("mma:sdpa/fma_") and prims.testing.check(pd)


def test_every_target_plans_within_its_shared_memory(sample):
    for target in sample([target for target in TARGETS.values() if target.engine == "gpu"], 1):
        for case in survey_cases(target):
            assert all(each.shared_bytes <= target.shared_bytes for each in case.describe(target).plan.launches())


def test_the_ptx_is_the_earlier_targets_and_the_machine_code_the_later_ones():
    source = KernelSource('static_assert(__CUDA_ARCH__ == 750 && PRIMS_SM == 75); extern "C" __global__ void k() {}')
    assert "'k' for 'sm_90a'" in compile_kernel(source, dataclasses.replace(TARGETS["sm_75"], runs_on="sm_90a")).log
    assert "'k' for 'sm_75'" in compile_kernel(source, TARGETS["sm_75"]).log


@pytest.fixture
def open_on(monkeypatch):
    """Opens a name on a machine with two of the target's usual card."""

    def opened(arch, argument):
        def open_device(index, count):
            return types.SimpleNamespace(name=f"gpu:{index}", description="Card", target=TARGETS[arch])

        runtime = types.SimpleNamespace(is_hip=False, getDeviceCount=lambda: 2)
        monkeypatch.setattr(
            gpu, "import_cupy", lambda: types.SimpleNamespace(cuda=types.SimpleNamespace(runtime=runtime))
        )
        monkeypatch.setattr("prims.runtime.cuda.open_device", open_device)
        return gpu.open_backend(argument)

    return opened


def test_an_earlier_target_is_another_engine_that_the_gpu_has_room_for(open_on):
    backend = open_on("sm_86", "1:sm_80")
    assert (backend.name, backend.description, str(backend.target)) == (
        "gpu:1:sm_80",
        "Card as sm_80",
        "sm_80 on sm_86",
    )
    assert (backend.target.sm_count, backend.target.shared_bytes) == (82, 99 * 1024)
    assert open_on("sm_90a", "sm_75").target == dataclasses.replace(TARGETS["sm_75"], runs_on="sm_90a")
    assert open_on("sm_90a", "sm_90").name == "gpu:0"


@pytest.mark.parametrize(("own", "asked"), [("sm_75", "sm_80"), ("sm_100", "sm_90a"), ("gfx942", "sm_75")])
def test_ptx_runs_only_on_a_later_nvidia_gpu(open_on, own, asked):
    with pytest.raises(prims.EngineError, match=f"gpu:0 is a {own}, which cannot run the PTX of {asked}"):
        open_on(own, asked)


@pytest.mark.gpu
@pytest.mark.parametrize("arch", EARLIER)
def test_earlier_targets_on_the_gpu(arch):
    try:
        engine = prims.Engine(f"gpu:{arch}")
    except prims.EngineError as error:
        pytest.skip(str(error))
    for op in PROBLEMS.values():
        pd = prims.PrimitiveDesc(op, engine)
        assert pd.impl_name.startswith("mma:") and (report := prims.testing.check(pd)), report.message
