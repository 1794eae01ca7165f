"""Every Hopper implementation in the emulator, on a seeded sample of its instances. `--exhaustive` takes them all."""

import contextlib
import fnmatch

import pytest

import prims
from prims import testing
from prims.dispatch import registry
from prims.impls.composite.squeeze_excite import SqueezeExcite
from prims.kinds.cases import from_case, to_case

pytestmark = pytest.mark.slow

ENGINE = "emulator:sm_90a"
TRAINING, BACKWARD = {"prop": "forward_training"}, {"prop": "backward"}
DGRAD, WGRAD = {"prop": "backward_data"}, {"prop": "backward_weights"}


def matmul(src, weights, dst, **fields):
    return {"kind": "matmul", "src": src, "weights": weights, "dst": dst, **fields}


def conv(src, weights, **fields):
    return {"kind": "convolution", "src": src, "weights": weights, **fields}


def grouped(src, weights, groups, **fields):
    return {"kind": "grouped_matmul", "src": src, "weights": weights, "offsets": f"{groups}:s32", **fields}


def gated_mlp(src, up, down):
    return {"kind": "gated_mlp", "src": src, "weights_gate": up, "weights_up": up, "weights_down": down}


def sdpa(queries, keys, values=None, **fields):
    return {"kind": "sdpa", "queries": queries, "keys": keys, "values": values or keys, **fields}


def rnn(cell, gates, hidden, dtype, **fields):
    weights = f"1x1x{hidden}x{gates}x{hidden}:{dtype}:any"
    tensors = {"src_layer": f"4x11x{hidden}:{dtype}", "weights_layer": weights, "weights_iter": weights}
    return {"kind": "rnn", "cell": cell, **tensors, **fields}


def normalization(kind, src, channels, **fields):
    return {"kind": f"{kind}_normalization", "src": src, "scale": channels, "shift": channels, **fields}


RESIDUAL = {"post_ops": [{"binary": {"alg": "add", "desc": "392x328:f16"}}, {"eltwise": {"alg": "relu"}}]}
GATED = {"post_ops": [{"eltwise": {"alg": "gelu_erf"}}, *[{"binary": {"alg": "mul", "desc": "200x136:bf16"}}] * 2]}
BLOCK_SCALES = {"src": {"axes": [0, 1], "groups": [1, 128]}, "weights": {"axes": [0, 1], "groups": [128, 128]}}
GROUP_SCALES = {"scales": {"weights": {"axes": [0, 1], "groups": [128, 1], "dtype": "bf16"}}}
LESS_MAX = [
    {"op": "reduce_max", "operands": [0], "dtype": "f32", "math": "f32"},
    {"op": "sub", "operands": [0, 1], "dtype": "f16", "math": "f32"},
]
TILES = ["*_pingpong", "*_sharem", "*_sharen", "*_solo_swapped"]

# The implementation, the problem, and patterns that each stand for a sample of the instances that match.
CASES = {
    "weights that stay": ("matmul", matmul("9000x72:bf16", "72x56:bf16:ba", "9000x56:bf16"), ["*pingpong*"]),
    "f16, K-major": ("matmul", matmul("520x328:f16", "328x392:f16:ba", "520x392:f16"), TILES),
    "bf16, MN-major": ("matmul", matmul("520x328:bf16:ba", "328x392:bf16", "520x392:f32"), TILES),
    "split-K": ("matmul", matmul("56x1096:bf16", "1096x120:bf16", "56x120:bf16"), ["*_split[24]", "*_split[68]"]),
    "workspace split-K": ("matmul", matmul("200x1096:f16", "1096x136:f16:ba", "200x136:f16"), ["*_sliced"]),
    "residual": ("matmul", matmul("392x200:f16", "200x328:f16:ba", "392x328:f16", attr=RESIDUAL), TILES[:2]),
    "two operands": ("matmul", matmul("200x72:bf16", "72x136:bf16:ba", "200x136:bf16", attr=GATED), TILES[:2]),
    "batches": ("matmul", matmul("2x1x70x136:f16", "1x3x136x48:f16", "2x3x70x48:f16:acbd"), ["*"]),
    "odd sizes": ("matmul", matmul("201x333:f16", "333x205:f16", "201x205:f16"), ["*"]),
    "int8": ("matmul", matmul("200x528:u8", "528x136:s8:ba", "200x136:s32"), ["*_share?", "*_swapped"]),
    "tf32": ("matmul", matmul("200x264:f32", "264x136:f32:ba", "200x136:f32", attr={"fpmath": "tf32"}), ["*"]),
    "tf32, N-major": ("matmul", matmul("200x264:f32", "264x136:f32", "200x136:f32", attr={"fpmath": "tf32"}), ["*"]),
    "tf32, M-major": (
        "matmul",
        matmul("2x200x675:f32:acb", "2x675x36:f32:acb", "2x200x36:f32:abc", attr={"fpmath": "tf32"}),
        ["*"],
    ),
    "bf16x6": ("matmul", matmul("512x640:f32", "640x512:f32", "512x512:f32"), ["*"]),
    "fp8": ("matmul", matmul("200x528:f8_e4m3", "528x136:f8_e5m2:any", "200x136:bf16"), ["*_share?", "*_split?"]),
    "fp8, block scales": (
        "matmul",
        matmul("192x640:f8_e5m2", "640x256:f8_e4m3:any", "192x256:f32", attr={"scales": BLOCK_SCALES}),
        ["*"],
    ),
    "4-bit weights": ("quantized", matmul("72x512:bf16", "512x288:s4:any", "72x288:bf16", attr=GROUP_SCALES), ["*"]),
    "fprop": (
        "conv",
        conv("3x120x9x11:f16:nhwc", "88x120x3x3:f16:any", padding=[[1, 2], [0, 1]]),
        [*TILES[:3], "*_sliding", "*_split?"],
    ),
    "fprop, 1-D": ("conv", conv("3x8x100:f16:nwc", "24x8x5:f16:any", stride=3, padding=4, dilation=2), ["*"]),
    "fprop, 3-D": ("conv", conv("2x32x5x6x7:bf16:ndhwc", "32x32x2x3x1:bf16:any", stride=[2, 1, 3], padding=1), ["*"]),
    "fprop, int8": ("conv", conv("3x144x9x11:u8:nhwc", "88x144x3x3:s8:any", padding=1), ["*"]),
    "dgrad, strided": (
        "conv",
        conv("3x56x19x12:f16:nhwc", "128x56x3x2:f16:any", stride=[2, 3], padding=1, **DGRAD),
        TILES[:2],
    ),
    "wgrad": (
        "conv",
        conv("6x64x14x13:bf16:nhwc", "72x64x3x3:bf16:any", padding=1, **WGRAD),
        ["*_sliced", "*_split?", "*_sharen"],
    ),
    "small fprop": ("conv_small", conv("2x72x9x7:f32", "40x72x3x3:f32", padding=1), ["*_split1*", "*_split[2-8]*"]),
    "small dgrad": ("conv_small", conv("1x64x9x9:f32:nhwc", "64x64x3x3:f32:any", stride=2, **DGRAD), ["*"]),
    "gated MLP": ("gated_mlp", gated_mlp("150x136:bf16", "136x328:bf16:any", "328x136:bf16:any"), ["*", "*_swapped*"]),
    "grouped": (
        "grouped_matmul",
        grouped("500x136:bf16", "3x136x264:bf16:acb", 3, bias="3x264:f32"),
        ["256x160_swapped_sharem", "*"],
    ),
    "grouped K": ("grouped_matmul", grouped("136x300:f16:ba", "300x264:f16", 5), ["128x256*", "*"]),
    "grouped int4": (
        "grouped_quantized",
        grouped(
            "200x256:bf16",
            "3x256x160:s4:any",
            3,
            attr={"scales": {"weights": {"axes": [0, 1, 2], "groups": [1, 64, 1]}}},
        ),
        ["*"],
    ),
    "experts": (
        "moe",
        gated_mlp("150x136:bf16", "3x136x200:bf16:any", "3x200x136:bf16:any")
        | {"kind": "moe", "expert_ids": "150x2:s64", "expert_weights": "150x2:f32"},
        ["*"],
    ),
    "attention": ("sdpa", sdpa("2x3x301x64:bf16", "2x1x333x64:bf16", causal="bottom_right", **TRAINING), ["*"]),
    "attention, wide": ("sdpa", sdpa("1x2x200x192:f16", "1x2x333x192:f16", "1x2x333x128:f16", mask="333:bool"), ["*"]),
    "attention, decode": ("sdpa", sdpa("2x8x1x128:bf16", "2x2x1100x128:bf16"), ["*"]),
    "attention, backward": ("sdpa", sdpa("2x2x301x64:f16", "2x1x333x64:f16", causal="top_left", **BACKWARD), ["*"]),
    "attention, backward, wide": ("sdpa", sdpa("1x2x130x128:bf16", "1x2x200x128:bf16", **BACKWARD), ["*"]),
    "LSTM": ("rnn", rnn("vanilla_lstm", 4, 203, "bf16", **TRAINING), ["*"]),
    "GRU, backward": ("rnn", rnn("vanilla_gru", 3, 100, "f32", **BACKWARD), ["*"]),
    "second result": (
        "composite",
        {
            "kind": "composite",
            "stages": [
                matmul("392x72:f16", "72x328:f16:ba", "392x328:f16"),
                {"kind": "eltwise", "src": "392x328:f16", "alg": "swish", "links": {"src": "dst_0"}},
            ],
        },
        ["*"],
    ),
    "squeeze and excitation": ("squeeze_excite", to_case(next(SqueezeExcite().examples(None))[0]), ["*"]),
    "siblings": (
        "siblings",
        {"kind": "composite", "stages": [matmul("264x200:bf16", "200x136:bf16", "264x136:f32")] * 3},
        ["*_share?", "*_split2"],
    ),
    "fused rows": (
        "fused",
        {
            "kind": "fused",
            "srcs": ["3x50257:f16"],
            "steps": LESS_MAX,
            "results": [2],
            "dsts": ["3x50257:f16"],
            "axes": [1],
        },
        ["*"],
    ),
    "softmax": ("softmax", {"kind": "softmax", "src": "3x50257:f16"}, ["*"]),
    "softmax, backward": ("softmax", {"kind": "softmax", "src": "2x60000:f32", "log": True, **BACKWARD}, ["*"]),
    "projection": (
        "projection",
        {"kind": "projection", "src": "3x1088:bf16", "weights": "1088x300:bf16:ba", "eps": 1e-5, "is_settled": True},
        ["*"],
    ),
    "cross-entropy": (
        "cross_entropy",
        {"kind": "cross_entropy", "logits": "3x50257:bf16", "labels": "3:s64", "loss": "3:f32", **BACKWARD},
        ["*"],
    ),
    "layer norm": ("*normalization", normalization("layer", "12x24000:bf16", "24000:f32", **BACKWARD), ["*"]),
    "group norm": ("*normalization", normalization("group", "2x20x80x80:f16", "20:f32", groups=2, **TRAINING), ["*"]),
    "batch norm": ("*normalization", normalization("batch", "9x4x56x56:f32", "4:f32", relu=True, **BACKWARD), ["*"]),
}


def describe(name):
    impl, case, _ = CASES[name]
    op, attr = from_case(case)
    return prims.PrimitiveDesc(op, ENGINE, attr, impl=f"hopper:{impl}")


@pytest.mark.parametrize(("name", "pattern"), [(name, pattern) for name in CASES for pattern in CASES[name][2]])
def test_against_the_reference(name, pattern, sample, few_sms):
    # With eight SMs a persistent block takes several tiles, but only a whole H100 is worth splitting K for.
    with contextlib.nullcontext() if "split" in pattern + name or "decode" in name else few_sms(ENGINE, 8):
        first = describe(name)
        instances = {pd.instance_name.partition("/")[2]: pd for pd in first.alternatives()}
        matching, checker = sorted(fnmatch.filter(instances, pattern)), testing.Checker(first)
        assert matching, f"no {pattern} among {list(instances)}"
        reports = {instance: checker.check(instances[instance]) for instance in sample(matching, 1)}
    assert not {instance: report.message for instance, report in reports.items() if not report}


def test_every_hopper_implementation_has_a_case():
    listed = {entry.name for entries in registry.all_lists().values() for entry in entries}
    assert {describe(name).impl_name for name in CASES} == set(fnmatch.filter(listed, "hopper:*"))


PIPELINE, MAINLOOP, STORE = "arch/tma_pipeline.cuh", "gemm/sm90/mainloop.cuh", "gemm/sm90/store_packed.cuh"

FAULTS = {  # the file, a piece of it, what it becomes, and the report
    "consumer does not wait": (
        PIPELINE,
        "full(stage_).wait(parity_);",
        "",
        "reads with wgmma .* no wait on its mbarrier",
    ),
    "producer does not wait": (
        PIPELINE,
        "empty(stage_).wait(parity_ ^ 1);\n        return",
        "return",
        "arrives once too often in phase 0 of the mbarrier",
    ),
    "stage released early": (
        MAINLOOP,
        "wgmma_wait<1>();",
        "wgmma_wait<2>();",
        "overwrites with TMA .* read with wgmma",
    ),
    "no last wait for wgmma": (MAINLOOP, "wgmma_wait<0>();", "", "returns before the wait for its wgmma"),
    "wrong swizzle": ("arch/sm90_wgmma.cuh", "== 128 ? 1", "== 128 ? 2", "swizzle of 64 bytes, but TMA wrote .* 128"),
    "too many bytes expected": (
        PIPELINE,
        "arrive_expecting(bytes)",
        "arrive_expecting(bytes + 16)",
        r"deadlocked.*\n  rank 0, threads 0 to 255 wait at .*tma_pipeline.cuh:\d+ for phase 0 .* arrivals and 16 bytes",
    ),
    "block leaves its peer": (
        PIPELINE,
        "(kBlocks > 1 ? kStages : 0)",
        "0",
        "shared memory of rank ., which has exited",
    ),
    "no proxy fence": (
        STORE,
        "fence_async_proxy();",
        "",
        "stores with TMA what that thread wrote, with no fence.proxy",
    ),
    "store buffer reused early": (STORE, "<kBuffers - 2>", "<kBuffers>", "overwrote it while a TMA store was still"),
}


@pytest.mark.parametrize(("file", "old", "new", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_planted_in_the_gemm_is_reported(file, old, new, message, with_fault):
    op, _ = from_case(matmul("128x584:f16", "584x512:f16:ba", "128x512:f16"))
    with with_fault(file, old, new), pytest.raises(AssertionError, match=message):
        testing.run(prims.PrimitiveDesc(op, ENGINE, impl="hopper:matmul/128x256_sharen"), src=1, weights=1)
