"""The vectorized elementwise kernels: which loop a problem gets, and the results of each regime."""

import importlib
import math
import random

import numpy
import pytest

import prims
from prims import (
    Attr,
    Binary,
    Concat,
    Eltwise,
    MemoryDesc,
    Prelu,
    Reorder,
    Scale,
    Shuffle,
    Sum,
    ZeroPad,
    ZeroPoint,
    post_ops,
)
from prims.harness.readers import suites
from prims.impls.elementwise import flat_problem, planner
from prims.impls.elementwise.coalesce import Word
from prims.kinds.cases import from_case
from prims.memory.tags import Tag
from prims.testing import Checker, assert_correct, check_impl
from prims.testing.checker import aliases

T = MemoryDesc.parse
H100 = prims.Target.named("sm_90a")
VECTORIZED = "generic:*_streamed"


def check(op, engine, attr=None, loop=None):
    """The default instance, also in place wherever it may be."""
    pd = prims.PrimitiveDesc(op, engine, attr, impl=VECTORIZED)
    assert loop is None or f"flat::{loop}<" in pd.plan.steps[0].source
    checker = Checker(pd)
    for alias in (None, *aliases(pd)):
        report = checker.check(pd, in_place=alias)
        assert report, f"{report.message}\n{pd.case_line()}"
    return pd


def reorder(src, to):
    return Reorder(T(src), T(f"{src.partition(':')[0]}:{to}"))


@pytest.mark.parametrize("bits", [32, 64])
def test_a_divisor_is_exact_up_to_the_highest_bit(bits):
    top = 2 ** (bits - 1) - 1
    for size in (1, 2, 3, 7, 641, 2**16 + 1, top):
        magic, shift = Word(bits).divisor(size)
        for n in (0, size - 1, size, top // size * size - 1, top // size * size, top):
            assert magic < 2**bits and ((n * magic >> bits) + n) % 2**bits >> shift == n // size


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("src", "to", "loop"),
    [
        ("2x72x10x12:f16", "f16:nhwc", "TransposeLoop"),  # aligned, with a smaller last tile on both sides
        ("3x67x9x11:f16", "f16:nhwc", "TransposeLoop"),  # no row is aligned
        ("2x3x31x33:f16", "f16:nhwc", "TransposeLoop"),  # a run spans several pixels
        ("2x3x31x33:s8:nhwc", "s8", "TransposeLoop"),
        ("5x19x3x23:s8", "s8:cadb", "TransposeLoop"),
        ("9x11x37:f32", "f32:bac", "TransposeLoop"),  # the inner axis stays, but is odd
        ("2x64x5x7:s8:nChw32c", "s8:nhwc", "TransposeLoop"),  # whole vectors pass through the tile
        ("2x35x5x7:f16", "f16:nChw16c", "TransposeLoop"),  # dst has padding
        ("2x35x5x7:f16:nChw16c", "f16", "TransposeLoop"),  # src alone has
        ("21x19x2x2:f32", "bf16:ABcd4b16a4b", "TransposeLoop"),
        ("33x70:f32:strides=-2,100:offset=64", "f64", "TransposeLoop"),  # no two elements are neighbours
        ("66x50:s4", "f16:ba", "TransposeLoop"),
        ("65x51:f32", "u4:ba", "TransposeLoop"),
        ("40x64:f8_e4m3", "f8_e5m2fnuz:ba", "TransposeLoop"),
        ("4099:f32", "f8_e4m3", "ContiguousLoop"),
        ("4099:s8", "s4", "ContiguousLoop"),
        ("3x5x512:f16", "f16:bac", "ContiguousLoop"),  # rows that are long enough as they are
        ("30x24:f16:strides=32,1", "f16:strides=28,1", "ContiguousLoop"),  # gaps, which leave dst shorter vectors
    ],
)
def test_reorders(kernel_engine, src, to, loop):
    check(reorder(src, to), kernel_engine, loop=loop)


@pytest.mark.parametrize("src", ["259x37:f16", "515x19:s8", "129x3x21:f32"])
def test_rows_of_neighbouring_tiles_meet_at_sectors(kernel_engine, monkeypatch, src):
    monkeypatch.setattr(planner, "_MIN_TILE_BYTES", 8192)
    desc = T(src)
    pd = check(Reorder(desc, "cba"[-desc.ndim :]), kernel_engine)
    assert f"TransposeLoop<u32, {128 // desc.dtype.bits}, true, {256 // desc.dtype.bits}," in pd.plan.steps[0].source


def test_a_reorder_on_64_lanes():
    check(reorder("3x67x9x11:f16", "f16:nhwc"), "emulator:gfx942")


def test_random_permutations(kernel_engine, exhaustive):
    dice = random.Random(0)
    for _ in range(300 if exhaustive else 8):
        dims = []
        for _ in range(dice.randint(3, 6)):
            dims.append(dice.choice([n for n in (1, 2, 3, 5, 8, 17, 24, 65, 128) if n * math.prod(dims) <= 30_000]))
        check(
            Reorder(MemoryDesc(dims, "f16"), str(Tag(tuple(dice.sample(range(len(dims)), len(dims)))))), kernel_engine
        )


def test_quantizing_and_back(kernel_engine):
    attr = Attr(scales={"dst": Scale((1,))}, zero_points={"dst": ZeroPoint()})
    check(reorder("2x40x6x6:f32", "s8:nChw32c"), kernel_engine, attr, "TransposeLoop")
    groups = Attr(scales={"src": Scale((0, 1), (16, 1), "f16")}, zero_points={"src": ZeroPoint((0, 1), (16, 1), "u4")})
    check(reorder("64x24:u4:ba", "f16"), kernel_engine, groups, "TransposeLoop")


def test_words_of_64_bits(kernel_engine, monkeypatch):
    monkeypatch.setattr(flat_problem, "_MAX_32_BIT_INDEX", 0)
    pd = check(reorder("3x35x9x11:f16:strides=-3465,99,11,1:offset=6930", "f16:nChw8c"), kernel_engine)
    assert "TransposeLoop<u64" in pd.plan.steps[0].source
    check(Concat([T("5x3:f32"), T("5x8:f32")], 1), kernel_engine)


def test_a_far_stride_takes_wide_words_although_the_elements_are_few():
    op = Reorder(MemoryDesc((3, 8), "u8", strides=(2**30 + 4, 1)))
    assert "<u64" in prims.PrimitiveDesc(op, H100).plan.steps[0].source


@pytest.mark.parametrize(
    ("src1", "loop"),
    [
        ("197:f16", "ContiguousLoop"),
        ("31x1:f32", "ContiguousLoop"),
        ("scalar:f16", "ContiguousLoop"),
        ("31x197:f16:ba", "TransposeLoop"),
    ],
)
def test_broadcasts_on_odd_rows(kernel_engine, src1, loop):
    check(Binary(T("31x197:f16"), T(src1), "sub"), kernel_engine, loop=loop)


def test_post_ops_beside_padding(kernel_engine):
    chain = [post_ops.Binary("add", T("19x1x1:f32")), post_ops.Sum(0.5), post_ops.Eltwise("exp")]
    check(Eltwise(T("2x19x3x3:f16:nChw16c"), "logistic"), kernel_engine, Attr(chain), "ContiguousLoop")


def test_a_misaligned_pointer_takes_the_scalar_instance(kernel_engine):
    buffer = numpy.arange(1 + 40 * 50, dtype="f2")
    for x in (buffer[:-1].reshape(40, 50), buffer[1:].reshape(40, 50)):
        numpy.testing.assert_array_equal(prims.ops.reorder(x, "ba", engine=kernel_engine), x)
    for op in (reorder("40x50:f16:offset=1", "f16:ba"), Eltwise(T("2001:f16:offset=1"), "relu")):
        assert prims.PrimitiveDesc(op, H100, impl=f"{VECTORIZED}/scalar").plan.alignments()["src"] <= 2
        assert assert_correct(op, kernel_engine, impl=VECTORIZED)[-1].endswith("/scalar")


@pytest.mark.parametrize("widths", [(24, 8, 16), (5, 1, 7), (8,) * 5 + (16,) * 130], ids=["vectors", "odd", "many"])
def test_sources_in_one_layout_share_their_launches(kernel_engine, widths):
    op = Concat([MemoryDesc((2, width, 3, 3), "f16", "nhwc") for width in widths], 1)
    pd = check(op, kernel_engine, Attr([post_ops.Binary("mul", T(f"{sum(widths)}x1x1:f16"))]))
    assert len(pd.plan.steps) == 1 + len(widths) // 128


def test_other_sources_are_reordered_into_their_boxes(kernel_engine):
    op = Concat([T("2x16x5x5:f16:nChw8c"), T("2x8x5x5:f32:nhwc"), T("2x3x5x5:s8")], 1)
    attr = Attr([post_ops.Binary("add", T("27x1x1:f32"))], scales={"src2": Scale((1,))})
    assert len(check(op, kernel_engine, attr).plan.steps) == 3


@pytest.mark.parametrize("widths", [(24, 32, 8), (5, 37, 3)], ids=["vectors", "odd"])
def test_a_source_may_begin_inside_a_block(kernel_engine, widths):
    op = Concat([T(f"3x{width}x5:f16:ABc2a16b") for width in widths], 1)
    attr = Attr([post_ops.Binary("add", T(f"{sum(widths)}x1:f32"))], scales={"src1": Scale((1,))})
    check(op, kernel_engine, attr)


def test_a_sum_stages_the_source_that_is_transposed(kernel_engine):
    check(Sum([T("13x50:f32"), T("13x50:bf16:ba"), T("13x50:f32")], [1, 2, -1]), kernel_engine, loop="TransposeLoop")


@pytest.mark.parametrize(
    ("src", "weights"),
    [
        ("6x5x4x4:f16", "5x1x1:f16"),  # a run has one weight
        ("6x16x3x3:f16:nhwc", "16x1x1:f32"),  # a run has a vector of them
        ("19x3x7x7:f32", "3x1x1:f32"),  # runs cross channels, and the last is short
        ("4x6x10:f32", "4x1x10:f32"),
        ("1001:f32", "scalar:f32"),
    ],
)
def test_prelu_gradients_in_one_pass(kernel_engine, monkeypatch, src, weights):
    monkeypatch.setattr("prims.impls.elementwise.prelu._THREADS_PER_SM", 0)  # so that the grid sweeps many times
    check(Prelu(T(src), T(weights), prop="backward"), kernel_engine)


@pytest.mark.parametrize("tag", ["nchw", "nhwc", "nChw8c"])
def test_shuffles(kernel_engine, tag):
    check(Shuffle(T(f"2x32x4x6:f16:{tag}"), 16), kernel_engine)
    check(Shuffle(T(f"2x32x4x6:f16:{tag}"), 16, prop="backward"), kernel_engine)


@pytest.mark.parametrize("dst", ["2x35x3x3:f16:nChw32c", "5x7x3:f32:ABc4b16a4b", "3x5:s4:aB3b"])
def test_zero_pad(kernel_engine, dst):
    assert len(assert_correct(ZeroPad(T(dst)), kernel_engine, every_instance=False)) == 2


def test_blocks_that_do_not_nest_are_declined():
    pd = prims.PrimitiveDesc(reorder("2x12x5:f32:aBc3b", "f32:aBc4b"), H100)
    assert pd.impl_name == "generic:reorder" and "blocks of 3 and of 4 on axis 1 do not nest" in pd.explain()


def test_parameters_that_would_not_fit_are_declined():
    x = MemoryDesc((2,) * 10, "f32")
    pd = prims.PrimitiveDesc(Eltwise(x, "relu"), H100, Attr([post_ops.Binary("add", x.permute())] * 32))
    assert pd.impl_name == "generic:eltwise" and "its parameters would take" in pd.explain()


@pytest.mark.parametrize("suite", ["permutations", "backward"])
def test_the_suites_run_on_fast_kernels(suite):
    for case in (
        case for case in suites.packaged(suite) if case.fields["kind"] in ("reorder", "eltwise", "prelu", "shuffle")
    ):
        op, attr = from_case(case.fields)
        pd = prims.PrimitiveDesc(op, H100, attr)
        assert pd.instance_name == f"generic:{op.kind}_streamed/vector" and op.src.nbytes >= 10**8


def test_a_small_transpose_has_many_blocks():
    (launch,) = prims.PrimitiveDesc(reorder("8x64x10x10:f16", "f16:nhwc"), H100).plan.steps
    assert launch.grid >= 48


def test_other_sizes_share_the_kernel():
    def sources(batch, size):
        x = MemoryDesc((batch, 256, size, size), "f16")
        ops = (Reorder(x, "nhwc"), Eltwise(x, "relu"), Binary(x, T("256x1x1:f16"), "add"), Concat([x, x], 1))
        return [prims.PrimitiveDesc(op, H100).plan.steps[0].source for op in ops]

    assert sources(32, 56) == sources(17, 64)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["binary", "concat", "eltwise", "prelu", "reorder", "shuffle", "sum", "zero_pad"])
def test_conformance(kernel_engine, kind):
    module = importlib.import_module(f"prims.impls.elementwise.{kind}")
    (cls,) = [cls for cls in planner.Vectorized.__subclasses__() if cls.__module__ == module.__name__]
    assert check_impl(cls, kernel_engine)
