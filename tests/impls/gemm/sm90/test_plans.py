"""What the Hopper implementations accept, choose and compile to. None of this needs the hardware."""

import collections
import dataclasses
import itertools
import random
import re

import pytest

import prims
from prims import Attr, Convolution, Matmul, MemoryDesc, PrimitiveDesc
from prims.dispatch.plan import leaves
from prims.dispatch.program import kernel_source
from prims.dispatch.registry import read_table
from prims.impls.conv.implicit_gemm import sm90 as conv
from prims.impls.conv.implicit_gemm import sm90_small_f32
from prims.impls.gemm.grouped import sm90 as grouped
from prims.impls.gemm.sm90 import matmul
from prims.impls.gemm.sm90.mma_types import MmaConfig
from prims.impls.gemm.sm90.tiles import Store, can_pack, storage, tiles
from prims.impls.linear import gated_mlp_sm90, moe_sm90
from prims.kinds.post_ops import Binary, Eltwise, Sum
from prims.runtime.compilers import compile_kernel

H100 = prims.Target.named("sm_90a")
TABLES = tuple(read_table("gemm/sm90/tiles.yaml"))
GROUPED_TABLES = [table for table in TABLES if table.startswith("grouped")]
desc = MemoryDesc.parse


def launch_of(op, attr=None, **options):
    (launch,) = PrimitiveDesc(op, H100, attr, impl="hopper:*", **options).plan.launches()
    return launch


def gemm(m, n, k):
    return Matmul(MemoryDesc((m, k), "f16"), MemoryDesc((k, n), "f16", "any"))


def layer(batch, channels, size, taps):
    src = MemoryDesc((batch, channels, size, size), "f16", "nhwc")
    return Convolution(src, MemoryDesc((channels, channels, taps, taps), "f16", "any"), padding=taps // 2)


@pytest.mark.parametrize("op", [gemm(512, 512, 512), layer(8, 64, 28, 3)])
def test_it_comes_first_on_hopper_and_nowhere_else(op):
    assert PrimitiveDesc(op, H100).impl_name.startswith("hopper:")
    assert "needs wgmma, which sm_100 lacks" in PrimitiveDesc(op, prims.Target.named("sm_100")).explain()


@pytest.mark.parametrize(
    ("op", "attr", "reason"),
    [
        (Matmul(desc("64x64:f32"), desc("64x64:f32")), None, "do not pay for bf16x6"),
        (Matmul(desc("64x64:f16"), desc("64x64:bf16")), None, "the operands are f16 and bf16"),
        (Matmul(desc("8x70000:u8"), desc("70000x8:s8:any")), None, "70000 products of u8 x s8 could overflow s32"),
        (Matmul(desc("64x777:f16"), desc("777x64:f16")), None, "src is 64x777:f16:ab, which TMA cannot"),
        (Matmul(desc("64x64:f16:strides=-64,1"), desc("64x64:f16")), None, "src is 64x64:f16:strides=-64,1"),
        (
            Matmul(desc("64x256:f8_e4m3"), desc("256x64:f8_e4m3:any")),
            Attr(scales={"src": prims.Scale(axes=(1,), groups=(32,))}),
            "groups of 32 along K",
        ),
        (Matmul(desc("64x0:f16"), desc("0x64:f16")), None, "src is empty"),
        (Matmul(desc("64x64:f16"), desc("64x60:f16:ba"), dst=desc("64x60:f16:aB16b")), None, "dst has padding"),
        (gemm(2**31, 8, 8), None, "too large"),
        (gemm(64, 64, 64), Attr(scales={"weights": prims.Scale(axes=(0,))}), "scale of weights varies along K"),
        (Convolution(desc("1x64x4x4:f16:nchw"), desc("64x64x3x3:f16:any")), None, "src is 1x64x4x4.* do not pay"),
        (Convolution(desc("1x64x4x4:f16:nhwc"), desc("64x64x3x3:f16:oihw")), None, "weights is 64x64x3x3.* do not pay"),
        (
            Convolution(desc("1x48x8x8:f16:nhwc"), desc("64x24x3x3:f16:any"), groups=2),
            None,
            "24 channels along K, needs a multiple",
        ),
        (
            Convolution(desc("1x8x80x80:f16:nhwc"), desc("8x8x9x9:f16:any"), stride=9, prop="backward_data"),
            None,
            "81 phases",
        ),
        (
            Convolution(desc("1x64x8x8:s8:nhwc"), desc("64x64x3x3:s8:any"), prop="backward_weights"),
            None,
            "8-bit operands K-major",
        ),
        (
            Convolution(desc("9x64x1:f16:nwc"), desc("64x64x1:f16:any"), stride=2, padding=1, prop="backward_data"),
            None,
            "K is empty",
        ),
        (Convolution(desc("1x8x80x80:f16:nhwc"), desc("8x8x3x3:f16:any"), stride=9), None, "the stride is 9"),
        (Convolution(desc("1x8x8x8x8:f16:ndhwc"), desc("8x8x3x3x3:f16:any"), padding=17), None, "start from -17"),
    ],
)
def test_a_refusal_gives_the_values(op, attr, reason):
    with pytest.raises(prims.Unimplemented, match=reason):
        PrimitiveDesc(op, H100, attr, impl="hopper:*", skip="hopper:quantized")


@pytest.mark.parametrize("op", [layer(1, 512, 7, 3), layer(1, 256, 14, 3), gemm(16, 256, 16384)])
def test_a_long_k_with_few_results_is_split(op):
    assert "split" in PrimitiveDesc(op, H100).instance_name


@pytest.mark.parametrize(
    "op", [gemm(4096, 4096, 4096), gemm(1024, 1024, 1024), layer(64, 512, 7, 3), layer(32, 256, 14, 1)]
)
def test_the_grid_nearly_fills_the_gpu(op):
    assert 0.7 * H100.sm_count <= launch_of(op).grid <= H100.sm_count


@pytest.mark.parametrize("prop", ["forward_inference", "backward_data", "backward_weights"])
@pytest.mark.parametrize("form", ["f16:nchw", "f32:nhwc", "bf16:nChw16c"])
@pytest.mark.parametrize("sizes", [(256, 72, 56, 3), (1, 512, 7, 3), (2, 2048, 14, 1)], ids=str)
def test_a_convolution_s_scratchpad_is_bounded_and_optional(sizes, form, prop):
    batch, channels, size, taps = sizes
    weights = MemoryDesc((channels, channels, taps, taps), form.partition(":")[0])
    op = Convolution(desc(f"{batch}x{channels}x{size}x{size}:{form}"), weights, padding=taps // 2, prop=prop)
    limit = 2 * sum(tensor.nbytes for tensor in op.tensors().values()) + 2**25
    assert PrimitiveDesc(op, H100).scratchpad_bytes <= limit
    assert PrimitiveDesc(op, H100, Attr(max_scratchpad=0)).scratchpad_bytes == 0


@pytest.mark.parametrize("prop", ["forward_inference", "backward_data"])
@pytest.mark.parametrize("form", ["f16:nhwc", "f32:nchw"])
def test_batch_1_and_all_phases_of_a_stride_are_one_launch(form, prop):
    weights = MemoryDesc((384, 256, 3, 3), form.partition(":")[0], "any")
    op = Convolution(desc(f"1x256x28x28:{form}"), weights, stride=2, padding=1, prop=prop)
    assert launch_of(op).grid >= H100.sm_count / 3


@pytest.mark.parametrize("sm_count", [1, 2, 7])
def test_no_cluster_is_larger_than_a_slice_of_the_gpu(sm_count):
    small, weights = dataclasses.replace(H100, sm_count=sm_count), desc("512x512:bf16:any")
    mlp = prims.GatedMlp(desc("8x512:bf16"), weights, weights, weights)
    for op in (gemm(16, 64, 16384), gemm(512, 512, 512), layer(1, 64, 7, 3), mlp):
        instances = [pd for pd in PrimitiveDesc(op, small).alternatives() if pd.impl_name.startswith("hopper:")]
        assert max(launch.cluster for pd in instances for launch in pd.plan.launches()) <= sm_count


def test_sizes_and_constants_are_no_part_of_the_source():
    def source(op, leak):
        pd = PrimitiveDesc(op, H100, Attr([prims.post_ops.Eltwise("relu", leak)]), impl="hopper:*/128x128_pingpong")
        return next(pd.plan.launches()).source

    assert source(gemm(100, 64, 640), 0.25) == source(gemm(5000, 4096, 1000), 0.5)
    assert source(layer(2, 64, 9, 3), 0.25) == source(layer(7, 256, 30, 5), 0.5)


@pytest.mark.parametrize(("dtype", "tag"), [("f32", "ba"), ("f16", "ba"), ("s8", "ba"), ("f8_e4m3", "Ab128a")])
@pytest.mark.parametrize("k", [512, 77])
def test_weights_resolve_alike_at_every_size(dtype, tag, k):
    weights = MemoryDesc((k, 256), dtype, "any")
    for m in (1, 16, 333, 8192):
        assert PrimitiveDesc(Matmul(MemoryDesc((m, k), dtype), weights), H100).desc("weights").matches(tag)


@pytest.mark.parametrize("table", TABLES)
def test_every_tile_has_three_stages_within_shared_memory(table):
    widest = MmaConfig(("f16", "f16"), 2, taps=2, shift=64)
    kinds = ("vectors", "packed", "aux")
    for tile, store_kind, is_transposed, slots in itertools.product(tiles(table), kinds, (False, True), (1, 2)):
        is_packed = can_pack(tile, store_kind, H100.shared_bytes, slots)
        slots = slots if is_packed and not tile.reuses_halo else 1
        store = Store(
            is_packed, is_packed, 2, slots * (is_packed and store_kind == "aux" and not tile.reuses_halo), slots
        )
        memory = storage(tile, widest, store, is_transposed, table == "gated", H100.shared_bytes)
        assert memory.stages >= 3 and memory.shared_bytes <= H100.shared_bytes, tile


@pytest.mark.parametrize(
    ("attr", "fetched"),
    [
        (Attr([Binary("add", MemoryDesc((4096, 512), "f16"))]), 1),
        (Attr([Sum(0.5), Eltwise("relu")]), 1),
        (Attr([Sum(dtype="bf16")]), 0),
        (Attr([Binary("add", MemoryDesc((4096, 512), "f16", "ba"))]), 0),
        (Attr([Binary("add", MemoryDesc((4096, 512), "f16")), Sum()]), 2),
        (Attr([Binary("add", MemoryDesc((4096, 512), "f16"), name="skip")], scales={"skip": prims.Scale()}), 0),
    ],
)
def test_tma_fetches_the_operands_that_are_stored_like_dst(attr, fetched):
    op = Matmul(MemoryDesc((4096, 128), "f16"), MemoryDesc((128, 512), "f16"))
    (launch,) = PrimitiveDesc(op, H100, attr).plan.launches()
    assert f"kAuxLoads = {fetched:d};" in launch.source


def test_an_odd_pitch_is_repacked_only_where_that_pays():
    def plan(m, n, k):
        return PrimitiveDesc(Matmul(MemoryDesc((m, k), "f16"), MemoryDesc((k, n), "f16")), H100)

    assert [launch.entry for launch in plan(1000, 3001, 777).plan.launches()] == ["repack", "matmul"]
    assert plan(1000, 3001, 777).scratchpad_bytes < 2 * 2 * (1000 + 3001) * 777
    assert plan(10, 31, 7).impl_name != "hopper:matmul"


@pytest.mark.parametrize(("src", "weights", "copied"), [("ab", "ab", []), ("ba", "ba", []), ("ba", "ab", ["src"])])
def test_of_mn_major_tf32_operands_only_a_smaller_second_one_is_repacked(src, weights, copied):
    op = Matmul(desc(f"128x8192:f32:{src}"), desc(f"8192x2048:f32:{weights}"))
    first = next(PrimitiveDesc(op, H100, Attr(fpmath="tf32"), impl="hopper:*").plan.launches())
    sources = [value.name for value in leaves(first.args) if isinstance(value, prims.Arg)]
    assert (sources if first.entry == "repack" else []) == copied


def test_mma_sync_reads_both_in_place_where_a_copy_would_cost_more_than_wgmma_gains():
    pd = PrimitiveDesc(Matmul(desc("32x512x512:f32:acb"), desc("32x512x64:f32")), H100, Attr(fpmath="tf32"))
    assert pd.impl_name == "mma:matmul" and not pd.scratchpad_bytes


@pytest.mark.parametrize(
    ("attr", "overlaps"),
    [
        (Attr([Binary("add", desc("1x512:f16"))]), True),
        (Attr([Binary("add", desc("739x512:f16"))]), False),  # which may be dst itself
        (Attr([Sum()]), False),
    ],
)
def test_the_last_tile_repeats_rows_only_if_dst_is_never_read(attr, overlaps):
    assert ("kOverlapsRows = true" in launch_of(gemm(739, 512, 512), attr).source) == overlaps


def test_a_repeated_operand_is_repacked_once():
    def scratchpad(weights):
        return PrimitiveDesc(Matmul(desc("64x16x4097:f16"), desc(weights)), H100).scratchpad_bytes

    assert scratchpad("64x4097x512:f16:strides=0,1,4097") == scratchpad("1x4097x512:f16:acb") > 0


@pytest.mark.parametrize(("pitch", "alignment"), [(12, 16), (10, 4)])
def test_a_small_convolution_loads_vectors_only_if_every_phase_starts_on_one(pitch, alignment):
    weights = MemoryDesc((8, 8, 2, 2), "f32", strides=(1, 4 * pitch, 2 * pitch, pitch))
    op = Convolution(desc("1x8x8x8:f32:nhwc"), weights, stride=2, prop="backward_data")
    assert PrimitiveDesc(op, H100, impl="hopper:conv_small").plan.alignments()["weights"] == alignment


def test_a_misaligned_dst_stays_on_these_kernels():
    weights = desc("512x512:bf16:any")
    for op in (gemm(512, 512, 512), prims.GatedMlp(desc("512x512:bf16"), weights, weights, weights)):
        pd = PrimitiveDesc(op, H100)
        fallback = pd.for_addresses(dict.fromkeys(pd.parameters, 256) | {"dst": 258})
        assert fallback.impl_name == pd.impl_name and fallback.instance_name.endswith("_unaligned")


def test_batches_that_share_their_weights_are_one_tall_matrix():
    batched = Matmul(desc("256x16x512:f16"), desc("512x1024:f16:any"))
    assert PrimitiveDesc(batched, H100).instance_name == PrimitiveDesc(gemm(4096, 1024, 512), H100).instance_name


def sampled_launches():
    """Each tile of each table once, on one of the example problems that reach it. CI compiles 24 of them."""
    reached = collections.defaultdict(list)
    for impl in (matmul.Matmul(), conv.Convolution(), sm90_small_f32.SmallConvolution(), gated_mlp_sm90.GatedMlp()):
        for op, attr in impl.examples(H100):
            for plan in (plan for plan in impl.instances(op, attr, H100) if "unaligned" not in plan.name):
                main = next(launch for launch in plan.launches() if launch.entry.startswith(("matmul", "conv")))
                words = ("kGated = true", "kPromote = true", "ComponentLoader", "sm90_wgrad", "sm90_small_f32")
                family = [word for word in words if word in main.source]
                family += ["gathered"] * bool(re.search(r"(?s)tf32.*MatrixLoader<\d+, \d, 0", main.source))
                reached[re.sub(r"split\d", "split", plan.name), *family].append((op, attr, plan.name))
    assert len(reached) == sum(len(tiles(table)) for table in TABLES if table not in GROUPED_TABLES) + len(
        {each.warpgroups for each in sm90_small_f32.INSTANCES}
    )
    dice = random.Random(0)
    chosen = [dice.choice(problems) for problems in reached.values()]
    always = dice.sample(range(len(chosen)), 24)
    return [pytest.param(*each, marks=() if i in always else pytest.mark.exhaustive) for i, each in enumerate(chosen)]


@pytest.mark.parametrize(("op", "attr", "instance"), sampled_launches())
def test_it_compiles_without_spills_or_serialized_wgmma(op, attr, instance):
    pytest.importorskip("cuda.bindings.nvrtc")
    for launch in PrimitiveDesc(op, H100, attr, impl=f"hopper:*/{instance}").plan.launches():
        binary = compile_kernel(kernel_source(launch), H100)
        assert binary.resources(launch.entry).stack_bytes == 0
        assert "Potential Performance Loss" not in binary.log


def test_the_grouped_tiles_compile_likewise(sample):
    reached = {}
    for impl in (grouped.GroupedMatmul(), moe_sm90.Moe()):
        for op, attr in impl.examples(H100):
            for plan in impl.instances(op, attr, H100):
                if not re.search(r"unaligned|\+", plan.name):
                    reached[plan.name, op.kind, op.src.dtype.bits, op.dst.ndim] = op, attr, plan.name
    assert len(reached) == sum(len(tiles(table)) for table in GROUPED_TABLES)
    for problem in sample(reached.values(), 1):
        test_it_compiles_without_spills_or_serialized_wgmma(*problem)
