"""The tuned kernels of grouped matmul and of the mixture of experts."""

import numpy
import pytest
from numpy.testing import assert_array_equal

import prims
from prims import Attr, Scale, ZeroPoint, post_ops, testing
from prims.dispatch import registry
from prims.memory.libraries import import_cupy

T = prims.MemoryDesc.parse
AXES = 0, 1, 2


def grouped(*tensors, **more):
    return prims.GroupedMatmul(*map(T, tensors), **{name: T(text) for name, text in more.items()})


def moe(tokens, experts, top_k, dtype="bf16", weights="any", hidden=136):
    gate, down = T(f"{experts}x128x{hidden}:{weights}"), T(f"{experts}x{hidden}x128:{weights}")
    return prims.Moe(
        T(f"{tokens}x128:{dtype}"), gate, gate, down, T(f"{tokens}x{top_k}:s64"), T(f"{tokens}x{top_k}:f32")
    )


def by_groups(size, dtype, *names):
    return dict.fromkeys(names, Scale(AXES, (1, size, 1), dtype))


FP8 = grouped("300x256:f8_e4m3", "3x256x256:f8_e4m3:acb", "3:s32")
WEIGHTS = "weights_gate", "weights_up", "weights_down"
PROBLEMS = {
    "rows": (grouped("500x136:f16", "3x136x264:f16:acb", "3:s32", "3x264:f32"), Attr()),
    "many groups": (
        grouped("333x72:f16", "70x72x136:f16", "70:s64"),
        Attr([post_ops.Sum(), post_ops.Binary("mul", T("70x1x1:f32"))]),
    ),
    "odd sizes": (
        grouped("633x131:f16", "3x131x133:f16", "3:s32", dst="633x133:f32"),
        Attr([post_ops.Eltwise("tanh")]),
    ),
    "K": (grouped("136x300:f16:ba", "300x72:f16", "5:s32", dst="5x136x72:f16:acb"), Attr()),
    "K contiguous": (grouped("200x301:f16", "301x200:f16:ba", "4:s32"), Attr()),
    "f32": (grouped("150x70:f32", "4x70x50:f32", "4:s32", "4x50:f32"), Attr()),
    "f32 K": (grouped("70x150:f32:ba", "150x50:f32", "4:s32"), Attr()),
    "fp8": (FP8, Attr(scales={"src": Scale((0,)), "weights": Scale((0, 2))})),
    "fp8 blocks": (FP8, Attr(scales={"src": Scale((0, 1), (1, 128)), "weights": Scale(AXES, (1, 128, 128))})),
    "int4": (
        grouped("200x256:f16", "3x256x160:u4:any", "3:s32"),
        Attr(scales=by_groups(64, "f16", "weights"), zero_points={"weights": ZeroPoint((1, 2), (64, 1), "u4")}),
    ),
    "int4 decoding": (
        grouped("30x256:bf16", "5x256x160:s4:any", "5:s32"),
        Attr(scales=by_groups(32, "bf16", "weights")),
    ),
    "MXFP4": (grouped("100x256:bf16", "3x256x160:f4_e2m1:acb", "3:s32"), Attr(scales=by_groups(32, "e8m0", "weights"))),
    "experts": (moe(150, 3, 2, weights="bf16:any"), Attr([post_ops.Binary("add", T("150x128:bf16"))])),
    "decoding": (moe(2, 9, 2, weights="bf16:any"), Attr()),
    "int4 experts": (moe(20, 5, 3, weights="s4:any", hidden=64), Attr(scales=by_groups(32, "bf16", *WEIGHTS))),
    "int4 token": (moe(1, 5, 3, weights="s4:any", hidden=64), Attr(scales=by_groups(32, "bf16", *WEIGHTS))),
    "fp8 experts": (
        moe(20, 5, 3, "f8_e4m3", "f8_e4m3:acb", 64),
        Attr(scales={"src": Scale((0,)), **dict.fromkeys(WEIGHTS, Scale((0, 2)))}),
    ),
}
ARCHS = ("sm_90a", "sm_80", "gfx942", "gfx1100")
TUNED = [c.name for kind in ("grouped_matmul", "moe") for c in registry.candidates(kind, "forward_inference")[:-2]]


@pytest.mark.parametrize("arch", ARCHS)
def test_every_problem_has_a_tuned_kernel(arch):
    for op, attr in PROBLEMS.values():
        pd = prims.PrimitiveDesc(op, prims.Target.named(arch), attr)
        assert pd.impl_name in TUNED
        if arch == "sm_90a" and op.src.dtype.bits < 32:
            assert any(name in pd.instance_name for name in ("hopper:", "gemv", "mma:grouped_quantized"))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("arch", ARCHS)
def test_the_defaults_in_the_emulator(arch, sample, few_sms):
    with few_sms(f"emulator:{arch}"):
        for op, attr in sample(PROBLEMS.values(), 1):
            report = testing.check(prims.PrimitiveDesc(op, f"emulator:{arch}", attr), seed=1)
            assert report, report.message


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROBLEMS)
def test_every_implementation_on_the_gpu(name, exhaustive):
    testing.assert_correct(*PROBLEMS[name][:1], "gpu", PROBLEMS[name][1], every_instance=exhaustive, seed=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", TUNED)
def test_random_problems(name):
    impl = registry.find("moe" if "moe" in name else "grouped_matmul", "forward_inference", name)
    engine = "emulator:sm_90a" if prims.Engine.why_no_gpu() else "gpu"
    examples = [testing.Problem(*example) for example in impl.examples(prims.Target.named("sm_90a"))]
    testing.check_impl(
        type(impl), engine, problems=[*examples[:1], *testing.problems(impl.kind, 60), *testing.hard_cases(impl.kind)]
    )


def one_of_each(op, attr):
    return {pd.impl_name: pd for pd in reversed(list(prims.PrimitiveDesc(op, "gpu", attr).alternatives()))}.values()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rows", "K", "int4", "int4 decoding"])
def test_a_bad_offset_leaves_the_groups_before_it_and_makes_the_rest_nan(name):
    op, attr = PROBLEMS[name]
    for pd in one_of_each(op, attr):
        inputs = testing.make_inputs(pd)
        ends = numpy.linspace(0, op.total, op.groups + 1).astype(int)[1:]
        good, first = testing.run(pd, **inputs | {"offsets": ends})["dst"], 1 if op.groups_k else ends[0]
        for bad in (ends[0] - 1, -5, op.total + 1, 2**31 - 1):
            dst = testing.run(pd, **inputs | {"offsets": [ends[0], bad, *ends[2:]]})["dst"]
            assert_array_equal(dst[:first], good[:first], pd.instance_name)
            assert numpy.isnan(dst[first:]).all(), pd.instance_name


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["experts", "decoding"])
def test_a_bad_id_makes_only_its_token_nan(name):
    op, attr = PROBLEMS[name]
    for pd in one_of_each(op, attr):
        inputs = testing.make_inputs(pd)
        good = testing.run(pd, **inputs)["dst"].astype("f4")
        for bad in (-1, op.experts, 2**32):
            (ids := inputs["expert_ids"].copy())[0, 1] = bad
            dst = testing.run(pd, **inputs | {"expert_ids": ids})["dst"].astype("f4")
            assert numpy.isnan(dst[0]).all(), pd.instance_name
            assert_array_equal(dst[1:], good[1:], pd.instance_name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rows", "K", "int4", "experts", "decoding"])
def test_one_captured_graph_serves_changing_routings(name):
    op, attr = PROBLEMS[name]
    pd, stream = prims.PrimitiveDesc(op, "gpu", attr), import_cupy().cuda.Stream(non_blocking=True)
    memories = {name: prims.Memory.empty(parameter.desc, pd.engine) for name, parameter in pd.parameters.items()}
    scratchpad = prims.Memory.empty(T(f"{pd.scratchpad_bytes + 1}:u8"), pd.engine)
    primitive = prims.Primitive(pd)
    stream.begin_capture()
    primitive.execute(stream=stream, scratchpad=scratchpad, **memories)
    graph = stream.end_capture()

    def replay(primitive, inputs):
        for name, values in inputs.items():
            memories[name].assign(values)
        pd.engine.synchronize()
        graph.launch(stream)
        stream.synchronize()
        return {"dst": memories["dst"].to_numpy()}

    for seed in range(3):
        report = testing.Checker(pd, seed=seed).check(pd, execute=replay)
        assert report, report.message
