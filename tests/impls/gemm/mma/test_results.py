"""Results of the mma kernels. A case compiles one to three kernels, so that a parallel run spreads them evenly."""

import random

import numpy as np
import pytest

import prims
from prims import Attr, Convolution, Matmul, MemoryDesc, post_ops
from prims.impls.common.mma_atoms import atom_for
from prims.impls.gemm.mma.tiles import all_tiles, tiles_for
from prims.memory import dtypes
from prims.testing import check, run
from prims.testing.generators import problems

IMPLS = "mma:preshuffled,mma:matmul,mma:conv"
ARCHS = ["sm_89", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "sm_75", "gfx908"]
WHERE = ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)]
PASSES = ["forward_inference", "backward_data", "backward_weights"]


def assert_right(op, engine, attr=None, impl=IMPLS):
    pd = prims.PrimitiveDesc(op, engine, attr, impl=impl)
    report = check(pd)
    assert report, f"{pd.instance_name} on {engine}: {report.message}\n{pd.case_line()}"
    return pd


def accepts(op, engine, attr):
    try:
        return prims.PrimitiveDesc(op, engine, attr, impl=IMPLS)
    except prims.Unimplemented:
        return None


def engines_for(where, op, attr, sample):
    """The GPU, or a sample of the emulated targets, so far as they have an instruction for the problem."""
    archs = ["sm_80", *ARCHS] if op.real_dtype().name == "f64" else ARCHS
    engines = [e for e in (["gpu"] if where == "gpu" else [f"emulator:{a}" for a in archs]) if accepts(op, e, attr)]
    if where == "gpu" and not engines:
        pytest.skip("this GPU has no matrix instruction for these types")
    assert engines
    return sample(engines, 1)


def matmul(m, n, k, a="f16", b=None, orders=("ab", "ba"), **more):
    return Matmul(MemoryDesc((m, k), a, orders[0]), MemoryDesc((k, n), b or a, orders[1]), **more)


def conv(src, weights, dtype="f16", layouts=("nhwc", "any"), bias=False, **more):
    bias = MemoryDesc((np.prod(weights[: 1 + len(weights) - len(src)]),), "f32") if bias else None
    return Convolution(MemoryDesc(src, dtype, layouts[0]), MemoryDesc(weights, dtype, layouts[1]), bias, **more)


def tile_problem(tile, kind):
    """A ragged second tile on each side, and a K that goes round the stages and ends ragged."""
    m, n, k = tile.m + 8, tile.n + 8, ((tile.stages + tile.prefetch) * tile.k_bytes + 16) // 2
    if kind == "matmul":
        weights = f"BA{64 // tile.size}a{tile.size}b8a" if tile.packed else "ab"
        return matmul(m, n, k, orders=("ab", weights)), "mma:preshuffled" if tile.packed else "mma:matmul"
    op = conv((2, n, m // 4, 4), (tile.k_bytes // 2, n, 3, 3), stride=(1, 2), padding=1, prop="backward_data")
    return op, "mma:conv"


def check_tile(tile, kind, engine):
    op, impl = tile_problem(tile, kind)
    assert_right(op, engine, impl=f"{impl}/{tile.name(2)}*")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["matmul", "convolution"])
@pytest.mark.parametrize("tile", [tile for tile in all_tiles() if tile.family == "sync"], ids=lambda t: t.name(2))
def test_each_nvidia_tile_on_the_gpu(tile, kind):
    target = prims.Engine("gpu").target
    if target.vendor != "nvidia" or tile not in tiles_for("sync", target) or (tile.plain and kind != "matmul"):
        pytest.skip("not a tile of this GPU")
    check_tile(tile, kind, "gpu")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("arch", ["sm_80", *ARCHS[1:]])
def test_tiles_in_the_emulator(arch, sample):
    target = prims.Target.named(arch)
    family = atom_for(dtypes.f16, dtypes.f16, 1, Attr(), target).tile_family
    tiles = [tile for size in (None, 16, 32) for tile in tiles_for(family, target, size)]
    cases = [(tile, "matmul") for tile in tiles] + [
        (tile, "convolution") for tile in tiles if not (tile.packed or tile.plain)
    ]
    for tile, kind in sample(cases, 2):
        check_tile(tile, kind, f"emulator:{arch}")


TF32 = Attr(fpmath="tf32")
SCALES = Attr(scales={"src": prims.Scale(axes=(0,)), "weights": prims.Scale(axes=(1,))})
RESIDUAL = Attr([post_ops.Binary("add", MemoryDesc((2, 24, 5, 4), "f16", "nhwc")), post_ops.Eltwise("gelu_erf")])
QUANTIZED = Attr(
    scales={"weights": prims.Scale(axes=(0,)), "dst": prims.Scale()}, zero_points={"dst": prims.ZeroPoint()}
)
WINDOW = {"stride": (2, 3), "padding": ((1, 0), (2, 3)), "dilation": (2, 1), "groups": 2, "flip": True}

# Each case: the problem, its attributes, and a part of the name of the instance that must take it.
CASES = {
    "transposed": (matmul(72, 40, 136, "bf16", orders=("ba", "ab")), None, ""),
    "column-major": (matmul(264, 136, 72, dst=MemoryDesc((264, 136), "f16", "ba")), None, ""),
    "tf32": (matmul(70, 40, 76, "f32"), TF32, ""),
    "tf32-transposed": (matmul(72, 40, 75, "f32", orders=("ba", "ab")), TF32, ""),
    "f64": (matmul(70, 40, 76, "f64", bias=MemoryDesc((40,), "f64")), None, ""),
    "f64-transposed": (matmul(72, 41, 75, "f64", orders=("ba", "ab"), dst_dtype="f32"), None, ""),
    "f64-split": (matmul(9, 24, 2050, "f64"), Attr([post_ops.Sum(0.5)]), "split"),
    "f64-convolution": (conv((2, 24, 5, 4), (24, 24, 3, 3), "f64", bias=True, prop="backward_weights"), None, ""),
    "int8": (matmul(70, 40, 208, "u8", "s8"), None, ""),
    "int8-transposed": (matmul(80, 48, 131, "s8", orders=("ba", "ab")), None, ""),
    "fp8": (matmul(70, 40, 400, "f8_e4m3", "f8_e5m2"), SCALES, ""),
    "fp8-relaxed": (matmul(80, 48, 144, "f8_e4m3", orders=("ba", "ab")), Attr(accumulation="relaxed"), ""),
    "fnuz": (matmul(70, 40, 144, "f8_e5m2fnuz", "f8_e4m3fnuz"), None, ""),
    "half-vectors": (matmul(37, 44, 132), None, ""),
    "odd-sizes": (matmul(37, 35, 133, orders=("ab", "ab")), None, ""),
    "odd-sizes-repacked": (matmul(127, 125, 533, orders=("ab", "ab")), None, "transpose"),
    "split": (matmul(9, 24, 8200, bias=MemoryDesc((24,), "f32")), Attr([post_ops.Sum(0.5)]), "split"),
    "batches": (Matmul(MemoryDesc((3, 2, 1, 9, 24), "f16"), MemoryDesc((2, 2, 24, 16), "f16")), None, ""),
    "packed-for-mfma": (matmul(20, 40, 112, orders=("ab", "BA2a32b8a")), None, ""),
    "residual": (conv((2, 16, 5, 4), (24, 16, 3, 3), bias=True, padding=1), RESIDUAL, ""),
    "three-channels": (conv((2, 3, 13, 11), (16, 3, 5, 5), stride=2, padding=2), None, "repack"),
    "blocked-int8": (conv((2, 64, 6, 5), (32, 64, 3, 3), "s8", ("nChw32c", "any"), dst_dtype="s8"), QUANTIZED, ""),
    "window": (conv((2, 16, 9, 8), (48, 8, 3, 2), **WINDOW), None, ""),
    "window-backward": (conv((2, 16, 9, 8), (48, 8, 3, 2), prop=PASSES[1], alpha=2, beta=1, **WINDOW), None, ""),
    "window-weights": (conv((2, 16, 9, 8), (2, 24, 8, 3, 2), bias=True, prop=PASSES[2], **WINDOW), None, ""),
    "channels-first": (conv((2, 12, 6, 8), (20, 12, 3, 3), "bf16", ("nchw", "oihw"), padding=1), None, "vec_transpose"),
    "split-phases": (conv((1, 8, 5, 5), (520, 8, 3, 3), stride=2, prop=PASSES[1]), None, "split"),
    "split-weights": (conv((9, 3, 24, 25), (8, 3, 2, 1), "bf16", prop=PASSES[2]), None, "repack_split"),
    "phases-without-taps": (conv((1, 8, 11, 12), (8, 8, 1, 2), stride=(4, 5), prop=PASSES[1]), None, ""),
    "wide-keys": (conv((1, 8, 2, 2, 2), (8, 8, 3, 3, 3), "f16", ("ndhwc", "any"), padding=999, dilation=999), None, ""),
}


@pytest.mark.sampled(8)
@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("case", CASES)
def test_case(case, where, sample):
    op, attr, part = CASES[case]
    for engine in engines_for(where, op, attr, sample):
        assert part in assert_right(op, engine, attr).instance_name


@pytest.mark.sampled(2)
@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["matmul", "convolution"])
def test_a_generated_problem_on_a_random_instance(kind, seed, where, sample):
    for engine in ["gpu"] if where == "gpu" else sample([f"emulator:{arch}" for arch in ARCHS], 1):
        generated = problems(kind, 100, seed=seed, dtypes=[("f16", "bf16", "s8")[seed]])
        pd = next(pd for op, attr, _ in generated if (pd := accepts(op, engine, attr)))
        assert_right(pd.op, engine, pd.attr, random.Random(seed).choice(list(pd.alternatives())).instance_name)


@pytest.mark.parametrize("where", WHERE)
def test_the_instance_for_misaligned_pointers(where):
    pd = assert_right(matmul(37, 40, 72), where, impl="mma:matmul/*_unaligned")
    assert max(pd.plan.alignments().values()) == 2
    assert pd.scratchpad_bytes == 0


def test_the_widest_warp_tile_fits_in_lds_when_a_and_b_are_swapped():
    assert_right(CASES["column-major"][0], "emulator:gfx942", impl="mma:matmul/xdl_32_32_256x128*")


def test_offsets_beyond_31_bits():
    """The rows are 2 GiB apart in a buffer whose pages are never touched."""
    buffer = np.zeros(2**32 + 64, np.int8)
    src = np.lib.stride_tricks.as_strided(buffer, (3, 32), (2**31 + 16, 1))
    src[:] = [[1], [2], [3]]
    product = prims.ops.matmul(src, np.ones((16, 32), np.int8).T, engine="emulator", impl=IMPLS)
    assert product.tolist() == [[32] * 16, [64] * 16, [96] * 16]


@pytest.mark.parametrize("weights", ["ba", "any"])
def test_every_ocp_byte_has_its_value_on_gfx942(weights):
    """Read as FNUZ, each would be half of that, -0 would be NaN, and the two NaNs would be numbers."""
    dtype = prims.memory.as_dtype("f8_e4m3").numpy
    every, ones = np.zeros((256, 16), np.uint8), np.eye(16).astype(dtype)
    every[np.arange(256), np.arange(256) % 16] = np.arange(256)
    every = every.view(dtype)
    for a, b in ((every, ones), (ones, every.T)):
        op = matmul(len(a), b.shape[1], 16, "f8_e4m3", orders=("ab", weights), dst_dtype="f32")
        product = run(prims.PrimitiveDesc(op, "emulator:gfx942", impl=IMPLS), src=a, weights=b)["dst"]
        np.testing.assert_array_equal(product, a.astype(np.float32) @ b.astype(np.float32))


FAULTS = {
    "a removed barrier": (
        "gemm/mma/contraction.cu",
        "sync_shared();  // the tile has arrived",
        "//",
        "races with thread",
    ),
    "a removed wait": ("gemm/mma/contraction.cu", "copies.wait<maximum(kStages - 2, 0)>();", "", "races with thread"),
    "swapped lanes": ("arch/mma_atoms.cuh", "return lane / 4 + slot", "return (lane / 4 ^ 1) + slot", "dst"),
    "a load past the end": ("gemm/mma/loaders.cuh", "(k < end_)", "(k <= end_)", "bytes out of bounds, at offset 128"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_emulator_catches(fault, with_fault):
    *change, symptom = FAULTS[fault]
    pd = assert_right(matmul(32, 32, 200), "emulator:sm_80")
    with with_fault(*change):
        try:
            complaint = check(pd).message
        except prims.EngineError as error:
            complaint = str(error)
    assert symptom in complaint
    assert "within tolerance" not in complaint
