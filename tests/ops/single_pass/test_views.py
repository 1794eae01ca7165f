"""Strides, alignment, padding, and outputs that share memory with inputs."""

import numpy
import pytest
from numpy.testing import assert_array_equal

import prims
from prims import Attr, Concat, Eltwise, Memory, MemoryDesc, Reduction, Reorder, ops, post_ops

T = MemoryDesc.parse


def f32(*values):
    return numpy.array(values, numpy.float32)


def like(array):
    return Memory.of(array).desc


def get(array):
    return Memory.of(array).to_numpy()


def test_misaligned_views_after_aligned_ones(engine, put):
    for pd in prims.PrimitiveDesc(Eltwise(T("64:f16"), "relu"), engine).alternatives():
        for src_start, dst_start in ((0, 0), (1, 0), (0, 1), (1, 1)):
            x, y = put(numpy.arange(65, dtype="f2")), put(numpy.full(65, -1, "f2"))
            prims.Primitive(pd).execute(src=x[src_start:][:64], dst=y[dst_start:][:64])
            assert_array_equal(get(y), numpy.roll([*range(src_start, src_start + 64), -1], dst_start))


def test_strides_are_followed(expect):
    expect([[1, 0], [0, 5], [3, 0]], Eltwise, f32([1, -2, 3], [-4, 5, -6]).T, "relu")
    expect(2000, Reduction, numpy.broadcast_to(numpy.float32(2), 1000), "sum")
    expect([3, 2, 1, 1, 3], Concat, [f32(1, 2, 3)[::-1], f32(1, 2, 3)[::2]])


def test_padding_stays_zero(engine, everywhere):
    src = numpy.zeros((1, 3, 1, 1), "f4")
    for blocked in everywhere(engine, Reorder(like(src), "nChw16c"), src=src):
        assert_array_equal(blocked.host_bytes().view("f4"), [0] * 16)
        for output in everywhere(engine, Eltwise(blocked.desc, "logistic"), src=blocked):
            assert_array_equal(output.host_bytes().view("f4"), [0.5] * 3 + [0] * 13)
            weights = Memory.of(numpy.ones((1, 3, 1, 1), "f4")).to(engine.device)
            assert get(ops.convolution(output, weights, engine=engine)).item() == 1.5


def test_sources_that_begin_inside_a_block(engine, everywhere):
    parts = {"src0": f32([1, 2, 3]), "src1": f32([4, 5]), "src2": numpy.zeros((1, 0), "f4")}
    op = Concat([like(x) for x in parts.values()], 1, dst=T("1x5:f32:aB4b"))
    for output in everywhere(engine, op, **parts):
        assert_array_equal(output.host_bytes().view("f4"), [1, 2, 3, 4, 5, 0, 0, 0])


IN_PLACE = {
    "eltwise": lambda x, y, **k: ops.eltwise(x, "tanh", **k),
    "eltwise_backward": lambda x, y, **k: ops.eltwise_backward(x, y, "tanh", **k),
    "softmax": lambda x, y, **k: ops.softmax(x, **k),
    "softmax_backward": lambda x, y, **k: ops.softmax_backward(x, y, **k),
    "binary_src0": lambda x, y, **k: ops.binary(x, y, "sub", **k),
    "binary_src1": lambda x, y, **k: ops.binary(y, x, "sub", **k),
    "sum": lambda x, y, **k: ops.sum([x, y], [2, 3], **k),
    "long_sum": lambda x, y, **k: ops.sum([x, *[y] * 200], **k),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place(engine, put, name):
    x, y = map(put, numpy.random.default_rng(0).standard_normal((2, 3, 700), "f4"))
    expected = get(IN_PLACE[name](x, y, engine=engine))
    assert IN_PLACE[name](x, y, out=x, engine=engine) is x
    assert_array_equal(get(x), expected)


def test_other_overlaps_are_refused_before_anything_is_written(engine, put):
    x, other = put(f32(-1, 2, -3, 4)), put(f32(1, 1, 1, 1))
    for run in (
        lambda **k: ops.eltwise(x[:-1], "relu", out=x[1:], **k),
        lambda **k: ops.reorder(x.reshape(2, 2), out=x.reshape(2, 2).T, **k),
        lambda **k: ops.binary(x[:1], other, "add", out=x, **k),
        lambda **k: ops.sum([other, x], out=x, **k),
        lambda **k: ops.concat([x[2:], x[:2]], out=x, **k),
        lambda **k: ops.reduction(x, "sum", keepdims=True, out=x[:1], **k),
    ):
        with pytest.raises(prims.InvalidArguments, match="dst overlaps src"):
            run(engine=engine)
        assert_array_equal(get(x), [-1, 2, -3, 4])


def test_dst_may_be_the_operand_of_a_post_op(engine, put):
    d, x = put(f32([10, 20], [30, 40])), put(f32([3, 3], [7, 7]))
    attr = Attr([post_ops.Binary("mul", like(d), "d")])
    assert_array_equal(get(ops.eltwise(x, "relu", attr=attr, d=d, out=d, engine=engine)), [[30, 60], [210, 280]])
