"""What the mma family accepts, declines and chooses. Nothing here is compiled."""

import numpy as np
import pytest

import prims
from prims import Attr, Convolution, Matmul, MemoryDesc
from prims.impls.gemm.mma.params import divisor
from prims.impls.gemm.mma.tiles import all_tiles, tiles_for
from prims.runtime.target import TARGETS


def plan(op, arch="sm_80", attr=None, **choice):
    return prims.PrimitiveDesc(op, prims.Target.named(arch), attr, **{"skip": "hopper:*,mma:narrow_conv"} | choice)


def matmul(m=64, n=64, k=64, a="f16", b=None, weights="ba", **more):
    return Matmul(MemoryDesc((m, k), a), MemoryDesc((k, n), b or a, weights), **more)


def conv(images=8, size=14, channels=64, groups=1, **more):
    src = MemoryDesc((images, channels, size, size), "f16", "nhwc")
    return Convolution(src, MemoryDesc((64, channels // groups, 3, 3), "f16", "any"), groups=groups, padding=1, **more)


def sources(pd):
    return [launch.source for launch in pd.plan.launches()]


@pytest.mark.parametrize(
    ("op", "arch", "attr", "reason"),
    [
        (matmul(a="f8_e4m3"), "gfx90a", None, "gfx90a has no MFMA for f8_e4m3 x f8_e4m3, only for f32, f16, bf16, s8"),
        (matmul(a="f8_e4m3"), "sm_80", None, "sm_80 has no mma.sync for f8_e4m3"),
        (matmul(a="f8_e5m2"), "gfx942", None, "no MFMA for f8_e5m2"),
        (matmul(a="f8_e4m3fnuz"), "gfx950", None, "no MFMA for f8_e4m3fnuz"),
        (matmul(a="s8", b="s4"), "gfx942", None, "no MFMA for s8 x s4"),
        (matmul(a="f32"), "gfx1100", Attr(fpmath="any"), "no WMMA for f32"),
        (matmul(a="f32"), "sm_80", None, "would round f32 to tf32"),
        (matmul(b="bf16"), "sm_80", None, "no mma.sync for f16 x bf16"),
        (matmul(k=65794, a="u8", b="s8"), "sm_80", None, "65794 products of u8 x s8 could overflow s32"),
        (matmul(a="s8"), "sm_80", Attr(zero_points={"src": prims.ZeroPoint((1,))}), "src_zero_point varies along K"),
        (matmul(), "sm_80", Attr(zero_points={"src": prims.ZeroPoint()}), "src has a zero point"),
        (matmul(), "sm_80", Attr(scales={"src": prims.Scale((1,), (32,))}), "src's scale varies along K"),
        (matmul(n=60, dst=MemoryDesc((64, 60), "f16", "aB16b")), "sm_80", None, "dst has padded blocks"),
        (matmul(m=2**31), "sm_80", None, "too long for 31 bits"),
        (conv(groups=64), "sm_80", None, "a group has only 1 channels"),
        (conv(size=40, stride=17, prop="backward_data"), "sm_80", None, "has 289 phases"),
    ],
)
def test_a_problem_that_it_cannot_run_falls_to_the_next_with_the_reason(op, arch, attr, reason):
    pd = plan(op, arch, attr)
    assert pd.impl_name.startswith(("generic:", "mma:mixed_input"))
    assert reason in pd.explain()


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(prims.InvalidArguments, match=r"Known: .*sm_121, gfx908, gfx90a, .*, gfx1201"):
        prims.Target.named("gfx803")


def test_f32_is_exact_on_mfma_and_needs_permission_on_nvidia():
    assert plan(matmul(512, 512, a="f32"), "gfx90a").impl_name == "mma:matmul"
    assert plan(matmul(512, 512, a="f32"), "sm_80", Attr(fpmath="tf32")).impl_name == "mma:matmul"


@pytest.mark.parametrize(("accumulation", "promotes"), [("strict", "true"), ("f32", "true"), ("relaxed", "false")])
def test_fp8_sums_are_promoted_unless_relaxed(accumulation, promotes):
    (source,) = sources(plan(matmul(a="f8_e4m3"), "sm_89", Attr(accumulation=accumulation)))
    assert f"kPromotes = {promotes};" in source


@pytest.mark.parametrize(
    ("arch", "dtype", "tag"),
    [
        ("gfx942", "f8_e4m3", "BA4a16b16a"),
        ("gfx90a", "bf16", "BA4a16b8a"),
        ("gfx942", "f32", "ba"),
        ("gfx1201", "f16", "ba"),
        ("sm_90a", "f16", "ba"),
    ],
)
@pytest.mark.parametrize("k", [512, 133])
def test_weights_given_as_any_do_not_depend_on_m(arch, dtype, tag, k):
    for m in (1, 17, 300, 100_000):
        pd = plan(matmul(m, 200, k, dtype, weights="any"), arch)
        assert pd.impl_name.startswith("mma:") or (pd.impl_name == "generic:gemv" and tag == "ba")
        assert pd.desc("weights") == MemoryDesc((k, 200), dtype, tag)


def test_the_packed_layout_is_composable_kernels():
    b = np.arange(32 * 64, dtype=np.float16).reshape(32, 64)  # N, K
    packed = prims.ops.reorder(b.T, plan(matmul(n=32, weights="any"), "gfx942").desc("weights"))
    want = b.reshape(2, 16, 2, 4, 8).transpose(0, 2, 3, 1, 4)
    np.testing.assert_array_equal(packed.physical().reshape(want.shape), want)


def test_weights_packed_for_another_atom_go_to_a_later_instance():
    wide = matmul(256, 256, 256, "f8_e4m3", weights="BA2a32b16a")
    names = [pd.plan.name for pd in plan(wide, "gfx942", impl="mma:preshuffled").alternatives()]
    assert {name.split("_")[1] for name in names} == {"compute", "mfma32x32"}
    with pytest.raises(prims.Unimplemented, match="no instance of it that fits the problem has the name"):
        plan(wide, "gfx942", impl="mma:preshuffled/wp_v1_*")
    assert plan(wide, "gfx1201").impl_name == plan(wide, "sm_89").impl_name == "mma:matmul"

    pd = plan(matmul(weights="BA4a16b16a"), "gfx942")  # fp8's tag, on f16
    assert pd.impl_name == "mma:matmul"
    assert "needs 'any', BA4a16b8a or BA2a32b8a" in pd.explain()


@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
def test_sizes_are_launch_arguments(arch):
    for ops in ([matmul(m, 256, 128) for m in (70, 99, 4000)], [conv(n, size) for n, size in ((64, 28), (1, 299))]):
        first = plan(ops[0], arch)
        assert all(sources(plan(op, arch, impl=first.instance_name)) == sources(first) for op in ops)


def test_32_bit_offsets_only_where_they_fit():
    for m, word in ((2**19 - 2, "u32"), (2**19, "u64")):
        assert f"using Word = {word};" in sources(plan(matmul(m, 64, 4096)))[0]


def test_a_split_sum_is_deterministic_and_gives_way_to_a_scratchpad_limit():
    op = matmul(16, 64, 16384)
    pd = plan(op, attr=Attr(deterministic=True))
    assert [launch.entry for launch in pd.plan.launches()] == ["contract", "split_k_reduce"]
    assert not any("atomic" in source for source in sources(pd))
    for limited in (op, matmul(k=133)):
        pd = plan(limited, attr=Attr(max_scratchpad=0))
        assert (pd.impl_name, len(pd.plan.steps)) == ("mma:matmul", 1)


def test_a_huge_image_of_few_channels_is_read_in_place():
    for size, is_copied in ((224, True), (32768, False)):
        op = Convolution(MemoryDesc((1, 3, size, size), "f16"), MemoryDesc((16, 3, 1, 3), "f16"))
        pd = plan(op)
        assert (pd.impl_name, pd.scratchpad_bytes > 0) == ("mma:conv", is_copied)


def test_a_tile_needs_no_more_shared_memory_when_a_and_b_are_swapped():
    for target in [target for target in TARGETS.values() if target.engine == "gpu"]:
        for tile in [tile for family in {tile.family for tile in all_tiles()} for tile in tiles_for(family, target)]:
            assert tile.transposed().shared_bytes <= target.shared_bytes, (target, tile)


def test_large_problems_get_large_tiles_and_narrow_ones_narrow_tiles():
    assert plan(matmul(8192, 8192, 4096), "sm_90a").plan.name.startswith("sync_plain_160x256")
    assert plan(matmul(2, 8192, 4096), "sm_90a").plan.name.startswith("sync_16x")
    assert "x16x" in plan(conv(64, 56, 64, groups=4), "sm_90a").plan.name


def test_the_phases_of_a_stride_share_a_launch():
    (launch,) = plan(conv(64, 56, stride=2, prop="backward_data")).plan.launches()
    assert launch.grid[1] == 4


def test_division_by_multiplication_is_exact():
    for size in (1, 2, 3, 7, 641, 2**16 + 1, 2**30 + 1, 2**31 - 1):
        magic, shift = divisor(size)
        assert magic < 2**32
        for n in (0, size - 1, size, (2**31 - 1) // size * size - 1, 2**31 - 1):
            assert ((n * magic >> 32) + n) % 2**32 >> shift == n // size
