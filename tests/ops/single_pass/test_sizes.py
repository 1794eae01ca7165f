"""Tensors that are huge, empty or odd in width, and hundreds of sources."""

import functools
import mmap

import numpy
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

import prims
from prims import Attr, Binary, Concat, Eltwise, Memory, MemoryDesc, Reduction, Reorder, Softmax, Sum, ops, post_ops
from prims.memory import dtypes
from prims.runtime.compilers import compile_count

T = MemoryDesc.parse


def f32(*values):
    return numpy.array(values, numpy.float32)


def like(array):
    return Memory.of(array).desc


def test_a_few_elements_more_than_2_gib_apart(engine, everywhere):
    desc = T(f"3x8:u8:strides={2**30 + 4},1")
    if engine.device == prims.memory.HOST:  # only the pages that are touched get memory
        src = Memory(desc, numpy.frombuffer(mmap.mmap(-1, desc.nbytes), numpy.uint8))
    else:
        src = Memory.empty(desc, engine)
    for index in range(3):
        src.to_array()[index] = index + 1
    for output in everywhere(engine, Reorder(desc, "ab"), src=src):
        assert_array_equal(output.to_numpy(), [[1] * 8, [2] * 8, [3] * 8])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::prims.PerformanceWarning")
def test_softmax_of_more_than_2_to_the_31_elements():
    import cupy

    if cupy.cuda.Device().mem_info[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of GPU memory")
    x = cupy.zeros((2**21 + 1, 1024), "f2")
    y = cupy.empty_like(x)
    for pd in prims.PrimitiveDesc(Softmax(like(x)), "gpu").alternatives():
        y.fill(nan)
        prims.Primitive(pd).execute(src=x, dst=y)
        assert all((part == 2**-10).all() for part in cupy.array_split(y, 8))


def test_more_rows_than_a_grid_has_on_y(expect):
    x = numpy.arange(65537, dtype="f4").reshape(-1, 1, 1)
    expect(2 * x, Binary, [x, f32(2)], "mul")
    expect(2 * x[:, 0], Reduction, numpy.repeat(x, 2, 2), "sum", 2)
    expect(numpy.ones(x.shape), Softmax, x)


def test_empty_tensors(expect, engine):
    empty = numpy.zeros((0, 5, 2, 2), "f4")
    for kind, arrays, *args in [
        (Reorder, empty, "nhwc"),
        (Eltwise, empty, "exp"),
        (Softmax, empty, 0),
        (Softmax, empty, 1),
        (Sum, [empty, empty]),
        (Concat, [empty, empty]),
        (Binary, [empty, f32(1)], "add"),
    ]:
        expect(empty, kind, arrays, *args)
    assert not prims.PrimitiveDesc(Reorder(like(empty), "nhwc"), engine).plan.steps
    expect([[1], [2]], Concat, [numpy.zeros((2, 0), "f4"), f32([1], [2])], 1)


def test_a_reduction_over_an_empty_axis_writes_its_identity(expect):
    empty = numpy.zeros((2, 0), "f4")
    expect([0, 0], Reduction, empty, "sum", 1)
    expect([1, 1], Reduction, empty, "mul", 1)
    expect([nan, nan], Reduction, empty, "mean", 1)
    expect([3, 3], Reduction, empty, "norm_lp_max", 1, eps=9)
    expect([5, 5], Reduction, empty, "sum", 1, attr=Attr([post_ops.Eltwise("linear", 2, 5)]))
    expect([], Reduction, empty, "max", 0)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [dtypes.f64, dtypes.f32, dtypes.f16, dtypes.bf16], ids=str)
def test_softmax_of_odd_widths(expect, dtype):
    for width in (1, 31, 33, 515, 769, 1023, 1025, 65539):
        expect(numpy.full((3, width), 1 / width).astype(dtype.numpy), Softmax, numpy.zeros((3, width), dtype.numpy))


@pytest.mark.parametrize("name", ["cpu", "emulator", "emulator:gfx942", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_sums_across_the_width_of_a_wave(name, everywhere):
    for n, total in ((33, 561), (64, 2080), (65, 2145), (129, 8385), (513, 131841), (5000, 12502500)):
        x = numpy.arange(1, n + 1, dtype="f4")
        for output in everywhere(prims.Engine(name), Reduction(like(x), "sum"), src=x):
            assert output.to_numpy() == total


@pytest.mark.sampled(2)
@pytest.mark.parametrize("count", [3, 700])
def test_a_sum_rounds_once(expect, count):
    first, rest = numpy.full(5, 2048, "f2"), [numpy.ones(5, "f2")] * (count - 1)
    expect(numpy.full(5, 2048 + count - 1).astype("f2"), Sum, [first, *rest])
    expect([100] * 5, Sum, [numpy.full(5, 100, "i1")] * count, [2 - count] + [1] * (count - 1))


def test_a_long_sum_still_has_the_old_dst(engine):
    x, out = f32(1, 2), f32(1000, 2000)
    assert_array_equal(ops.sum([x] * 300, attr=Attr([post_ops.Sum()]), out=out, engine=engine), [1300, 2600])


@pytest.mark.parametrize("function", [ops.concat, ops.sum])
def test_other_counts_and_sizes_compile_nothing(kernel_engine, function):
    peer = numpy.concatenate if function is ops.concat else functools.partial(numpy.sum, axis=0)

    def run(count, size):
        parts = [numpy.full((size, 3), index, "f4") for index in range(count)]
        assert_array_equal(function(parts, engine=kernel_engine), peer(parts))

    run(2, 2), run(300, 2)
    before = compile_count()
    run(1, 7), run(17, 5), run(555, 3)
    assert compile_count() == before
