"""SIMT GEMM: every tile and every way of reading an operand, split-K, the choice of tile, and the fallback flags."""

import numpy
import pytest

import prims
from prims import Attr, Scale, ZeroPoint, codegen, post_ops, testing
from prims.dispatch import registry
from prims.dispatch.program import kernel_source
from prims.impls.common.fallback import FallbackFlags
from prims.impls.gemm.simt import fallback_launch, launches, work_of
from prims.impls.gemm.simt_tiles import TILES, Choice
from prims.runtime.compilers import compile_kernel

D = prims.MemoryDesc.parse
NAME = "generic:matmul_tiled"
H100 = prims.Target.named("sm_90a")
FUSED = Attr([post_ops.Sum(0.5), post_ops.Binary("mul", D("37x1:f16")), post_ops.Eltwise("tanh")])
GROUPED = Attr(scales={"weights": Scale((0, 1), (16, 1), "f16")}, zero_points={"weights": ZeroPoint((1,), dtype="u4")})


def matmul(src, weights, bias=None, dst=None):
    return prims.Matmul(D(src), D(weights), bias and D(bias), dst=dst and D(dst))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "tile, op, attr",
    [
        ("128x128", matmul("132x28:f32", "28x136:f32"), None),
        ("128x128", matmul("129x19:f32:ba", "19x7:f32:ba", dst="129x7:f32"), None),
        ("128x128", matmul("130x14:f64:ba", "14x34:f64:ba", "34:f32"), None),
        ("128x64", matmul("2x1x37x40:bf16", "3x40x68:f16:acb", "68:f32", "2x3x37x68:f16"), FUSED),
        ("64x64", matmul("68x133:f32:ba", "133x67:f32", dst="68x67:f32:ba"), None),
        ("32x32", matmul("33x71:f64:strides=-75,1:offset=2400", "71x35:f8_e4m3:strides=80,2"), None),
        ("8x32", matmul("3x272:f32", "272x40:u4:ba"), GROUPED),
        ("32x8", matmul("40x260:f32:aB4b", "260x1:f32", dst="40x1:f32"), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tiles_against_the_reference(kernel_engine, tile, op, attr):
    testing.assert_correct(op, kernel_engine, attr, impl=f"{NAME}/{tile}")


@pytest.mark.sampled(5)
@pytest.mark.parametrize("tile, splits", [(0, 2), (1, 3), (2, 9), (3, 4), (4, 40), (5, 3)])
@pytest.mark.parametrize(
    "op, attr",
    [
        (matmul("2x37x1300:bf16", "1300x36:f32", "36:f32", "2x37x36:f16"), FUSED),
        (matmul("9x333:f64:ba", "333x35:f64:ba", dst="9x35:f64:ba"), None),
        (matmul("3x272:f32", "272x40:u4:ba"), GROUPED),
    ],
    ids=["fused", "ragged", "grouped"],
)
def test_split_k_against_the_reference(kernel_engine, tile, splits, op, attr):
    class Split(prims.Impl):
        name, kind, attrs = "test:split", "matmul", ("post_ops", "scales", "zero_points")

        def init(self, op, attr, target):
            problem, choice = codegen.Problem(op, attr), Choice(TILES[tile], splits)
            return prims.Plan(launches(problem, target, choice), problem.descs, work_of(problem).partial_bytes(choice))

    with registry.registered(Split):
        testing.assert_correct(op, kernel_engine, attr, impl=Split.name)


def test_a_long_k_with_few_outputs_is_split_unless_there_is_no_scratchpad():
    op = matmul("12x9000:f32", "9000x20:f32")
    assert "_split" in prims.PrimitiveDesc(op, H100, impl=NAME).plan.name
    assert "_split" not in prims.PrimitiveDesc(op, H100, Attr(max_scratchpad=0), impl=NAME).plan.name
    testing.assert_correct(op, "emulator:gfx942", impl=f"{NAME}/*_split*")


def test_slices_and_the_unaligned_instance_on_64_lanes():
    op = matmul("12x136:f32:offset=1", "136x36:f32:offset=3", dst="12x36:f32:offset=2")
    testing.assert_correct(op, "emulator:gfx942", impl=f"{NAME}/*_unaligned")
    assert set(prims.PrimitiveDesc(op, H100, impl=f"{NAME}/*_unaligned").plan.alignments().values()) == {1}


def test_an_edge_does_not_spread_infinity_into_other_sums(kernel_engine):
    src, weights = numpy.ones((5, 12)), numpy.ones((12, 8))
    src[4, 11], weights[0, 7] = numpy.inf, 2.0**-140
    op = matmul("5x12:f32", "12x8:f32")
    testing.assert_correct(op, kernel_engine, impl=f"{NAME}/128x128", inputs={"src": src, "weights": weights})


@pytest.mark.parametrize(
    "m, n, k, tile",
    [(4096, 4096, 4096, "128x128"), (1024, 1024, 1024, "128x64"), (2, 8192, 4096, "8x32"), (8192, 3, 999, "32x8")],
)
def test_the_tile_follows_the_problem(m, n, k, tile):
    assert prims.PrimitiveDesc(matmul(f"{m}x{k}:f64", f"{k}x{n}:f64"), H100, impl="generic:matmul*").plan.name == tile


def test_it_declines_integer_sums_padding_and_many_tiny_matrices():
    for op, reason in [
        (matmul("8x8:s8", "8x8:u8"), "both integers"),
        (matmul("8x8:f32", "8x7:f32", dst="8x7:f32:aB4b"), "padding"),
        (matmul("65537x2x2:f32", "65537x2x2:f32"), "2 x 2 matrix"),
    ]:
        with pytest.raises(prims.Unimplemented, match=reason):
            prims.PrimitiveDesc(op, H100, impl=NAME)


@pytest.mark.parametrize("raised", [None, 0, 699])
def test_a_fallback_launch_runs_only_if_a_flag_is_set(kernel_engine, raised):
    class Fallback(prims.Impl):
        name, kind, attrs = "test:fallback", "matmul", ("post_ops",)

        def init(self, op, attr, target):
            """The flags come from the post-op's operand, whose other values are zero."""
            copy = prims.PrimitiveDesc(prims.Reorder(D("700:s32")), target)
            few_sms = prims.Target(**vars(target) | {"sm_count": 2})  # so that a block takes several tiles
            launch = fallback_launch(codegen.Problem(op, attr), few_sms, FallbackFlags(prims.Scratch(64), 700))
            assert launch.grid == 2
            fill = prims.Nested(copy, {"src": prims.Arg("flags"), "dst": prims.Scratch(64)})
            return prims.Plan([fill, launch], scratchpad_bytes=64 + 2800)

    flags = numpy.where(numpy.arange(700) == raised, -(2**31), 0)
    attr = Attr([post_ops.Sum(), post_ops.Binary("max", D("700:s32"), "flags")])
    with registry.registered(Fallback):
        pd = prims.PrimitiveDesc(matmul("4x8:f32", "8x700:f32"), kernel_engine, attr, impl=Fallback.name)
        dst = testing.run(pd, src=1, weights=2, dst=5, flags=flags)["dst"]
    assert (dst == (5 if raised is None else 21)).all()


@pytest.mark.parametrize(
    "flags, splits, grid, registers",
    [(None, 1, 1024, 128), (None, 2, (1024, 2), 128), (FallbackFlags(prims.Scratch(), 8), 1, H100.sm_count, 255)],
)
def test_the_largest_tile_does_not_spill(flags, splits, grid, registers):
    problem = codegen.Problem(matmul("4096x4096:f32", "4096x4096:f32"), Attr())
    launch = launches(problem, H100, Choice(TILES[0], splits), flags=flags)[0]
    resources = compile_kernel(kernel_source(launch), H100).resources(launch.entry)
    assert launch.early_start and launch.grid == grid
    assert resources.registers <= registers and resources.stack_bytes == 0
