"""The emulated matrix instructions, against the vendors' register layouts and against a real GPU."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest

import prims
from prims.memory import as_dtype

CALCULATOR_TABLES = Path(__file__).parents[5] / "shared" / "layouts"

INSTRUCTION = """#include "arch/mma_instructions.cuh"
using namespace prims;
using namespace prims::mma;
extern "C" __global__ void k(const Bits<{a}>* a, const Bits<{b}>* b, Array<SumOf<{A}>, {d}>* d) {{
    {call}(d[threadIdx.x], a[threadIdx.x], b[threadIdx.x]);
}}"""


def slots(lanes, count, place):
    """The (row, column) of each lane's slots, as index arrays."""
    return tuple(np.broadcast_arrays(*place(*np.ogrid[:lanes, :count])))


def mma_sync_layout(itemsize):
    """From the PTX manual's figures for m16n8k8, k16 and k32."""
    p = 4 // itemsize
    return (
        slots(32, 4 * p, lambda lane, e: (lane // 4 + e // p % 2 * 8, lane % 4 * p + e % p + e // (2 * p) * 4 * p)),
        slots(32, 2 * p, lambda lane, e: (lane % 4 * p + e % p + e // p * 4 * p, lane // 4)),
        slots(32, 4, lambda lane, e: (lane // 4 + e // 2 * 8, lane % 4 * 2 + e % 2)),
    )


def amd_layout(arch, size, depth, itemsize):
    """AMD's layouts as formulas of lane x + size * g and slot e."""
    if arch == "gfx1100":
        lanes, count, k, row = 32, 16, (lambda g, e: e + 0 * g), (lambda g, e: 2 * e + g)
    elif arch == "gfx1201":
        lanes, count, row = 32, 8, (lambda g, e: 8 * g + e)
        k = (lambda g, e: e // 4 * 8 + 4 * g + e % 4) if itemsize == 2 else row
    else:
        lanes, count = 64, depth * size // 64
        k, row = (lambda g, e: count * g + e), (lambda g, e: e // 4 * 8 + 4 * g + e % 4)
    return (
        slots(lanes, count, lambda lane, e: (lane % size, k(lane // size, e))),
        slots(lanes, count, lambda lane, e: (k(lane // size, e), lane % size)),
        slots(lanes, size * size // lanes, lambda lane, e: (row(lane // size, e), lane % size)),
    )


def multiplies(run_kernel, engine, call, types, layout):
    """Whether the instruction gives d + a @ b when its registers are filled and read as `layout` says."""
    rng, (in_a, in_b, in_d) = np.random.default_rng(0), layout
    a, b, d = (rng.integers(-8, 9, [index.max() + 1 for index in where]) for where in layout)
    a, b = (x + 200 * (name == "u8") for x, name in zip((a, b), types, strict=True))
    registers = [x[where].astype(as_dtype(t).numpy) for x, where, t in zip((a, b), (in_a, in_b), types, strict=True)]
    sums = d[in_d].astype(np.float32 if as_dtype(types[0]).is_float else np.int32)
    words = {"a": registers[0][0].nbytes // 4, "b": registers[1][0].nbytes // 4, "d": sums.shape[1]}
    text = INSTRUCTION.format(call=f"{call}{', '.join(types)}>", A=types[0], **words)
    run_kernel(engine, text, block=len(sums), a=registers[0], b=registers[1], d=sums)
    return np.array_equal(sums, (d + a @ b)[in_d])


@pytest.mark.parametrize("engine", ["emulator:sm_89", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "types", [("f32", "f32"), ("f16", "f16"), ("bf16", "bf16"), ("u8", "s8"), ("f8_e4m3", "f8_e5m2")], ids="-".join
)
def test_mma_sync_has_one_layout_in_the_emulator_and_on_the_gpu(run_kernel, engine, types):
    arch = prims.Engine(engine).target.arch
    if not arch.startswith("sm_") or int(re.sub(r"\D", "", arch)) < (89 if "f8" in types[0] else 80):
        pytest.skip(f"{arch} lacks the instruction")
    assert multiplies(run_kernel, engine, "mma_sync<", types, mma_sync_layout(as_dtype(types[0]).itemsize))


@pytest.fixture
def nvidia_engine(kernel_engine):
    if kernel_engine.target.vendor != "nvidia":
        pytest.skip("needs NVIDIA's instructions")
    return kernel_engine


def test_copies_and_ldmatrix_agree_in_the_emulator_and_on_the_gpu(run_kernel, nvidia_engine):
    text = """#include "arch/mma_instructions.cuh"
    using namespace prims;
    extern "C" __global__ void k(const Array<u16, 8>* rows, mma::Bits<4>* plain, mma::Bits<4>* transposed) {
        const int lane = threadIdx.x;
        mma::AsyncCopies copies;
        copies.start<16>(dynamic_shared() + 16 * (lane ^ 9), rows + (lane ^ 9), (lane ^ 9) != 5);
        copies.end_group();
        copies.wait<0>();
        sync_block();
        plain[lane] = mma::ldmatrix<false>(dynamic_shared() + 16 * lane);
        transposed[lane] = mma::ldmatrix<true>(dynamic_shared() + 16 * lane);
    }"""
    rows, (plain, transposed) = np.arange(1, 257, dtype=np.uint16), np.zeros((2, 8, 4, 4, 2), np.uint16)
    run_kernel(nvidia_engine, text, shared_bytes=512, rows=rows, plain=plain, transposed=transposed)
    matrices = rows.reshape(4, 8, 8).copy()
    matrices[0, 5] = 0
    for got, want in ((plain, matrices), (transposed, matrices.transpose(0, 2, 1))):
        np.testing.assert_array_equal(got.transpose(2, 0, 1, 3).reshape(4, 8, 8), want)


def test_tf32_rounds_alike_in_the_emulator_and_on_the_gpu(run_kernel, nvidia_engine):
    text = """#include "arch/mma_instructions.cuh"
    extern "C" __global__ void k(unsigned* x) { x[threadIdx.x] = prims::mma::round_to_tf32(x[threadIdx.x]); }"""
    x = np.float32([1 + 2**-12, 1 + 2**-11, -1 - 3 * 2**-12, np.inf])
    run_kernel(nvidia_engine, text, block=4, x=x)
    assert (x.view(np.uint32) & 0xFFFFE000).view(np.float32).tolist() == [1, 1 + 2**-10, -1 - 2**-10, np.inf]


def test_an_asynchronous_copy_has_not_landed_before_its_wait(run_kernel):
    text = """#include "arch/mma_instructions.cuh"
    using namespace prims;
    extern "C" __global__ void k(const int* x, int* seen) {
        mma::AsyncCopies copies;
        for (int i = 0; i < 2; ++i) copies.start<4>(dynamic_shared() + 4 * i, x + i, true), copies.end_group();
        copies.wait<1>();
        for (int i = 0; i < 2; ++i) seen[i] = dynamic_shared<int>()[i];
    }"""
    seen = np.zeros(2, np.int32)
    run_kernel("emulator", text, block=1, shared_bytes=8, x=np.int32([7, 8]), seen=seen)
    assert seen.tolist() == [7, -1]


# The name of each instruction's table from AMD's Matrix Instruction Calculator, which has none for gfx950.
AMD = {
    "cdna2_v_mfma_f32_16x16x4f32": ("gfx90a", "f32"),
    "cdna2_v_mfma_f32_32x32x2f32": ("gfx90a", "f32"),
    "cdna2_v_mfma_f32_16x16x16f16": ("gfx90a", "f16"),
    "cdna2_v_mfma_f32_32x32x8f16": ("gfx90a", "f16"),
    "cdna2_v_mfma_f32_16x16x16bf16_1k": ("gfx90a", "bf16"),
    "cdna2_v_mfma_f32_32x32x8bf16_1k": ("gfx90a", "bf16"),
    "cdna2_v_mfma_i32_16x16x16i8": ("gfx90a", "s8"),
    "cdna2_v_mfma_i32_32x32x8i8": ("gfx90a", "s8"),
    "cdna3_v_mfma_f32_16x16x4_f32": ("gfx942", "f32"),
    "cdna3_v_mfma_f32_32x32x2_f32": ("gfx942", "f32"),
    "cdna3_v_mfma_f32_16x16x16_f16": ("gfx942", "f16"),
    "cdna3_v_mfma_f32_32x32x8_f16": ("gfx942", "f16"),
    "cdna3_v_mfma_f32_16x16x16_bf16": ("gfx942", "bf16"),
    "cdna3_v_mfma_f32_32x32x8_bf16": ("gfx942", "bf16"),
    "cdna3_v_mfma_i32_16x16x32_i8": ("gfx942", "s8"),
    "cdna3_v_mfma_i32_32x32x16_i8": ("gfx942", "s8"),
    "cdna3_v_mfma_f32_16x16x32_fp8_fp8": ("gfx942", "f8_e4m3fnuz"),
    "cdna3_v_mfma_f32_32x32x16_fp8_fp8": ("gfx942", "f8_e4m3fnuz"),
    "rdna3_v_wmma_f32_16x16x16_f16": ("gfx1100", "f16"),
    "rdna3_v_wmma_f32_16x16x16_bf16": ("gfx1100", "bf16"),
    "rdna3_v_wmma_i32_16x16x16_iu8": ("gfx1100", "u8"),
    "rdna4_v_wmma_f32_16x16x16_f16": ("gfx1201", "f16"),
    "rdna4_v_wmma_f32_16x16x16_bf16": ("gfx1201", "bf16"),
    "rdna4_v_wmma_i32_16x16x16_iu8": ("gfx1201", "s8"),
    "rdna4_v_wmma_f32_16x16x16_fp8_fp8": ("gfx1201", "f8_e4m3"),
}


def amd_instruction(name):
    """The engine, the call and the types, then the layout by formula."""
    (arch, dtype), (size, depth) = AMD[name], map(int, re.search(r"x(\d+)x(\d+)", name).groups())
    call = f"mfma<{size}, " if "mfma" in name else "wmma<"
    return f"emulator:{arch}", call, (dtype, dtype), amd_layout(arch, size, depth, as_dtype(dtype).itemsize)


@pytest.mark.sampled(7)
@pytest.mark.parametrize("name", AMD)
def test_amd_instructions_follow_the_layout_formulas(run_kernel, name):
    assert multiplies(run_kernel, *amd_instruction(name))


@pytest.mark.skipif(not CALCULATOR_TABLES.is_dir(), reason="needs the Matrix Instruction Calculator's tables")
@pytest.mark.parametrize("name", AMD)
def test_amd_instructions_follow_the_calculators_tables(run_kernel, name):
    with open(CALCULATOR_TABLES / f"{name}.csv") as file:
        lines = list(csv.DictReader(file))
    layout = [
        tuple(np.array([line[key].split() for line in lines if line["matrix"] == m], int) for key in ("rows", "cols"))
        for m in "ABD"
    ]
    *instruction, formulas = amd_instruction(name)
    assert multiplies(run_kernel, *instruction, layout)
    assert all(np.array_equal(table, formula) for table, formula in zip(layout, formulas, strict=True))


def test_another_layout_gives_another_product(run_kernel):
    *instruction, (a, b, d) = amd_instruction("cdna3_v_mfma_f32_16x16x16_f16")
    assert not multiplies(run_kernel, *instruction, (a, b, d[::-1]))


def test_gfx942_reads_ocp_bytes_as_fnuz(run_kernel):
    engine, call, _, layout = amd_instruction("cdna3_v_mfma_f32_16x16x32_fp8_fp8")
    assert not multiplies(run_kernel, engine, call, ("f8_e4m3", "f8_e4m3"), layout)


def test_rdna3_needs_equal_half_waves(run_kernel):
    *instruction, ((rows, ks), b, d) = amd_instruction("rdna3_v_wmma_f32_16x16x16_f16")
    with pytest.raises(prims.EngineError, match="unequal half waves"):
        multiplies(run_kernel, *instruction, ((np.concatenate([rows[:16], rows[:16][::-1]]), ks), b, d))
