"""Dropout: one mask on every engine, layout and implementation."""

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import prims
from prims import Attr, MemoryDesc, ops, post_ops
from prims.kinds import dropout
from prims.testing import assert_correct

T = MemoryDesc.parse
DROPOUT, WITH_MASK = Attr(dropout=True), Attr(dropout="with_mask")
ONES = numpy.ones((37, 50), "f4")


def dropped(x, engine="cpu", attr=DROPOUT, probability=0.25, **arguments):
    arguments = {"dropout_probability": probability, "dropout_seed": 7} | arguments
    return ops.eltwise(x, "linear", attr=attr, engine=engine, **arguments)


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        ([0] * 4, (0, 0), [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 4, (2**32 - 1,) * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_the_known_answers(counter, key, words):
    assert dropout.philox(counter, key).tolist() == words


def test_indices_beyond_32_bits_draw_other_words(kernel_engine, run_kernel):
    text = """#include "common/philox.cuh"
        extern "C" __global__ void k(const prims::i64* indices, prims::u8* kept) {
            kept[threadIdx.x] = prims::DropoutMask{7, 3, 1u << 31, 0.5f}.keeps(indices[threadIdx.x]);
        }"""
    indices, kept = numpy.arange(32) + numpy.array([[0], [2**34]]), numpy.zeros((2, 32), "u1")
    run_kernel(kernel_engine, text, block=64, indices=indices, kept=kept)
    assert_array_equal(kept, dropout.keeps(indices, 0.5, 7, 3))
    assert (kept[0] != kept[1]).any()


def test_the_mask_follows_the_logical_index(engine):
    expected = dropout.keeps(numpy.arange(ONES.size).reshape(ONES.shape), 0.25, 7)
    assert abs(expected.mean() - 0.75) < 0.03
    for x in (ONES, numpy.asfortranarray(ONES)):
        y, mask = dropped(x, engine, WITH_MASK)
        assert_array_equal(mask, expected)
        assert_allclose(y, expected / 0.75, rtol=2e-7)


def test_seed_and_offset_each_change_the_mask_and_may_be_arrays(engine):
    first = dropped(ONES, engine)
    assert_array_equal(dropped(ONES, engine, dropout_offset=0, dropout_seed=numpy.array([7], "i4")), first)
    for other in (dropped(ONES, engine, dropout_offset=1), dropped(ONES, engine, dropout_seed=-7)):
        assert 0.3 < numpy.mean(other != first) < 0.45  # independent masks differ in 3/8 of their elements


def test_the_ends_of_the_probability(engine):
    assert_array_equal(dropped(ONES, engine, probability=0), ONES)
    assert_array_equal(dropped(ONES * numpy.nan, engine, probability=1), 0 * ONES)
    assert_array_equal(dropped(ONES, engine, probability=numpy.array(3, "f4")), 0 * ONES)


def test_the_gradient_of_eltwise_takes_the_same_mask():
    x, arguments = numpy.linspace(-2, 2, 50), {"attr": DROPOUT, "dropout_probability": 0.5, "dropout_seed": 1}
    slope = (ops.eltwise(x + 1e-6, "tanh", **arguments) - ops.eltwise(x - 1e-6, "tanh", **arguments)) / 2e-6
    assert_allclose(ops.eltwise_backward(numpy.ones(50), x, "tanh", **arguments), slope, atol=1e-8)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "op",
    [
        prims.Eltwise(T("2x19x3x4:f16:nChw16c"), "gelu_erf", prop="backward"),
        prims.Softmax(T("5x24:f32")),
        prims.Matmul(T("2x70x64:f16"), T("64x72:f16"), T("72:f16")),
        prims.Matmul(T("3x256:f16"), T("256x64:s4:ba")),
        prims.Gemm(T("5x6:f32"), T("6x7:f32"), alpha=2, beta=0.5),
    ],
    ids=lambda op: op.kind,
)
def test_every_implementation_drops_before_the_post_ops(engine, op):
    attr = Attr([post_ops.Eltwise("linear", 2, 1)], dropout="with_mask")
    names = assert_correct(op, engine, attr, every_instance=False)
    assert op.kind != "matmul" or engine.kind == "cpu" or any(name.startswith("mma:") for name in names)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dropped(ONES, probability=1.5), "dropout_probability must be from 0 to 1, not 1.5"),
        (lambda: dropped(ONES, probability=float("nan")), "must be from 0 to 1"),
        (lambda: dropped(ONES, dropout_seed=2**31), "not a value of type s32"),
        (lambda: dropped(ONES, dropout_seed=None), "dropout_seed is missing"),
        (lambda: Attr(dropout=0.1), "dropout must be True or False"),
        (lambda: Attr(dropout="mask"), "with_mask"),
        (lambda: ops.binary(ONES, ONES, "add", attr=DROPOUT), "binary has no dropout"),
        (lambda: ops.softmax_backward(ONES, ONES, attr=DROPOUT), "drop diff_dst out first"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(prims.InvalidArguments, match=message):
        call()


def test_a_probability_in_the_attr_is_told_where_it_belongs():
    with pytest.raises(prims.InvalidArguments, match=r"pass dropout_probability=0\.1 at execution"):
        Attr(dropout=0.1)
