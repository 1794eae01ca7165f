"""What the real compilers make of the mma kernels."""

import functools
import re

import pytest

import prims
from prims.dispatch.program import kernel_source
from prims.impls.common.mma_atoms import atom_for
from prims.impls.conv.implicit_gemm.mma import Convolution
from prims.impls.gemm.mma.matmul import Matmul
from prims.impls.gemm.mma.preshuffled import Preshuffled
from prims.impls.gemm.mma.tiles import tiles_for
from prims.memory import dtypes
from prims.runtime.compilers import compile_kernel

ARCHS = ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
ARCHS += ["sm_75", "gfx908"]

# The end of the instruction's name, by the type of the first operand. MFMA's is given for 16 x 16 and for 32 x 32.
MFMA = {
    "gfx908": {"f32": "(4|2)f32", "f16": "(16|8)f16", "bf16": "(8|4)bf16", "s8": "(16|8)i8"},
    "gfx90a": {"f32": "(4|2)f32", "f16": "(16|8)f16", "bf16": "(16|8)bf16_1k", "s8": "(16|8)i8"},
    "gfx942": {"f32": "(4|2)_f32", "f16": "(16|8)_f16", "bf16": "(16|8)_bf16", "s8": "(32|16)_i8"},
    "gfx950": {"f32": "(4|2)_f32", "f16": "(32|16)_f16", "bf16": "(32|16)_bf16", "s8": "(64|32)_i8"},
}
WMMA = {"f16": "16_f16", "bf16": "16_bf16", "u8": "16_iu8"}


@functools.cache
def instances(arch):
    """Every instance of every example of the implementations that run the contraction."""
    target, found = prims.Target.named(arch), []
    for impl in [impl for impl in (Preshuffled(), Matmul(), Convolution()) if not impl.why_not_on(target)]:
        for op, attr in impl.examples(target):
            found += prims.PrimitiveDesc(op, target, attr, impl=impl.name).alternatives()
    return found


def expected_instruction(pd):
    dtype = pd.desc(pd.op.factors[0]).dtype.name
    if dtype == "f64":
        return r"v_mfma_f64_16x16x4_?f64\b"
    if pd.target.arch not in MFMA:
        return rf"v_wmma_[fi]32_16x16x{WMMA.get(dtype, '16_[fb][pf]8_[fb][pf]8')}\b"
    size = 32 if re.match("xdl_32_32|wp_compute|wp_mfma32x32", pd.plan.name) else 16
    return rf"v_mfma_[fi]32_{size}x{size}x{MFMA[pd.target.arch].get(dtype, '(32|16)_[fb][pf]8_[fb][pf]8')}\b"


@pytest.mark.sampled(4)
@pytest.mark.parametrize("arch", ARCHS)
def test_the_examples_reach_every_tile_and_every_form(arch):
    target, names = prims.Target.named(arch), {pd.plan.name for pd in instances(arch)}
    family = atom_for(dtypes.f16, dtypes.f16, 1, prims.Attr(), target).tile_family
    for tile in [tile for size in (None, 16, 32) for tile in tiles_for(family, target, size)]:
        is_offered = not (tile.plain and target.features.extra_registers)
        assert any(name.startswith(tile.name(2)) for name in names) == is_offered, tile
    for form in ("split", "repack", "scalar_transpose", "vec_transpose", "unaligned", "1x1s1p0"):
        assert any(form in name for name in names), form
    assert max(launch.shared_bytes for pd in instances(arch) for launch in pd.plan.launches()) <= target.shared_bytes


@pytest.mark.sampled(6)
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("repacks", [False, True], ids=["direct", "repacked"])
def test_instances_compile_without_spills(arch, repacks, sample, amd_assembly):
    pds = [pd for pd in instances(arch) if (pd.plan.steps[0].entry == "repack") == repacks]
    for pd in sample(pds, 1):
        for launch in pd.plan.launches():
            binary = compile_kernel(kernel_source(launch), pd.target)
            resources = binary.resources(launch.entry)
            assert resources.stack_bytes == resources.shared_bytes == 0, f"{pd.instance_name}: {pd.case_line()}"
            if pd.target.vendor == "amd" and launch.entry == "contract":
                assembly = amd_assembly(binary)
                assert re.search(expected_instruction(pd), assembly), pd.instance_name
                assert re.search(r"ds_(read|load)_b128", assembly), pd.instance_name
                if "kVector = 1;" not in launch.source:
                    assert re.search(r"global_load_(dwordx4|b128)", assembly), pd.instance_name


def test_an_instance_carries_its_compiler_options():
    for pd in instances("gfx942"):
        wanted = ("-mllvm", "-greedy-reverse-local-assignment=1") if pd.impl_name == "mma:preshuffled" else ()
        assert kernel_source(pd.plan.steps[-1]).options == wanted
