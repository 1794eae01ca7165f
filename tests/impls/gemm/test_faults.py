"""Faults that other libraries have had in matmul and convolution, on every implementation that accepts the problem.

Where tuned kernels would never see a case's own type or sizes, it has a 16-bit, channels-last twin in multiples of 8.
"""

import itertools

import numpy
import pytest
from numpy.testing import assert_array_equal

import prims
from prims import MemoryDesc as Desc
from prims import ops, post_ops, testing
from prims.memory.rounding import convert, nearest


def alternatives(op, engine, attr=None):
    """Every implementation that accepts the problem. The emulator has time for only the default instance of each."""
    found = list(prims.PrimitiveDesc(op, engine, attr).alternatives())
    if prims.Engine(engine).kind == "emulator":
        return [next(instances) for _, instances in itertools.groupby(found, lambda pd: pd.impl_name)]
    return found


def gives(op, engine, expected, attr=None, **inputs):
    """Every implementation gives `expected`, rounded to the result's type, inside guards and over poison."""
    for pd in alternatives(op, engine, attr):
        result = testing.run(pd, **inputs)[op.result]
        wanted = numpy.broadcast_to(nearest(expected, pd.desc(op.result).dtype), result.shape)
        assert_array_equal(result.astype("f8"), wanted, err_msg=pd.instance_name)


def place(values, desc, engine):
    """`values` on the engine, at `desc`'s offset into an allocation."""
    memory = prims.Memory.empty(desc, engine)
    memory.assign(numpy.broadcast_to(convert(values, desc.dtype), desc.dims))
    return memory


def nhwc(dtype, *dims):
    return Desc(dims, dtype, "nhwc")


def taps_inside(*sizes):
    """How many taps of a 3-wide filter lie inside the image, at each position."""
    counts = 1
    for size in sizes:
        counts = numpy.multiply.outer(counts, [2, *[3] * (size - 2), 2])
    return counts


# Sizes and launch limits


def on_device(pd, **arrays):
    """Runs on CuPy arrays, over an output full of NaN. Gigabytes never cross to the host."""
    import cupy

    desc = pd.desc("dst")
    order = desc.axis_order
    dst = cupy.full([desc.dims[axis] for axis in order], numpy.nan, desc.dtype.numpy)
    return prims.Primitive(pd).execute(**arrays, dst=dst.transpose(numpy.argsort(order).tolist()))["dst"]


@pytest.mark.gpu
@pytest.mark.parametrize("channels, size, tag", [(3, 32768, "nchw"), (8, 16400, "nhwc")])
def test_more_than_2_to_the_31_elements(channels, size, tag):
    import cupy

    filters = 1 if tag == "nchw" else 8
    src = cupy.zeros((1, channels, size, size) if tag == "nchw" else (1, size, size, channels), "f2")
    src = src if tag == "nchw" else src.transpose(0, 3, 1, 2)
    for channel in range(3):
        src[:, channel].fill(channel + 1)
    weights = numpy.zeros((filters, channels, 1, 1), "f2")
    weights[:, :3, 0, 0] = 1, 10, 100
    op = prims.Convolution(Desc(src.shape, "f16", tag), Desc(weights.shape, "f16"))
    for pd in alternatives(op, "gpu"):
        assert (on_device(pd, src=src, weights=cupy.asarray(weights)) == 321).all(), pd.instance_name
    del src
    cupy.get_default_memory_pool().free_all_blocks()


def test_a_small_view_with_offsets_beyond_2_to_the_31(engine):
    """Untouched pages of the buffer cost nothing, and only the three rows are ever touched."""
    src = prims.Memory.empty(Desc((3, 16), "u8", strides=(2**30 + 16, 1)), engine)
    for row in range(3):
        src.reinterpret(Desc((16,), "u8"), row * (2**30 + 16)).assign(numpy.full(16, row + 1, "u1"))
    weights = Desc((16, 8), "s8", "ba")
    for pd in alternatives(prims.Matmul(src.desc, weights), engine):
        dst = place(-1, pd.desc("dst"), engine)
        prims.Primitive(pd).execute(src=src, weights=place(1, weights, engine), dst=dst)
        assert dst.to_numpy().tolist() == [[16] * 8, [32] * 8, [48] * 8], pd.instance_name


@pytest.mark.gpu
@pytest.mark.parametrize("filters", [1, 8])
def test_an_intermediate_size_beyond_2_to_the_32(filters):
    import cupy

    src = cupy.ones((1, 2800, 2800, 64), "f2").transpose(0, 3, 1, 2)
    weights = cupy.ones((filters, 3, 3, 64), "f2").transpose(0, 3, 1, 2)
    expected = cupy.asarray((64 * taps_inside(2800, 2800)).astype("f2"))
    for pd in alternatives(prims.Convolution(nhwc("f16", *src.shape), nhwc("f16", *weights.shape), padding=1), "gpu"):
        assert (on_device(pd, src=src, weights=weights) == expected).all(), pd.instance_name


@pytest.mark.parametrize(
    "engine, dtype, width",
    [
        ("cpu", "f32", 1),
        pytest.param("emulator", "f64", 1, marks=pytest.mark.exhaustive),
        *(pytest.param("gpu", *twin, marks=pytest.mark.gpu) for twin in [("f32", 1), ("f16", 8)]),
    ],
)
def test_more_batches_images_and_groups_than_a_grid_has_rows(engine, dtype, width):
    count = 65537
    values = numpy.arange(count) % (127 if dtype == "f16" else count)
    a, b = Desc((count, 1, width), dtype), Desc((count, width, width), dtype)
    column = values[:, None, None]
    gives(prims.Matmul(a, b), engine, 2 * width * column, src=column, weights=2)
    images = prims.Convolution(nhwc(dtype, count, width, 1, 1), nhwc(dtype, width, width, 1, 1))
    gives(images, engine, 2 * width * column[..., None], src=column[..., None], weights=2)
    groups = prims.Convolution(nhwc(dtype, 1, count, 1, 1), nhwc(dtype, count, 1, 1, 1), groups=count)
    gives(groups, engine, 2 * column, src=column, weights=2)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_no_plan_has_too_many_grid_rows(target, dtype):
    count = 65537
    for op in (
        prims.Matmul(*[Desc((count, 8, 8), dtype)] * 2),
        prims.Convolution(nhwc(dtype, count, 8, 16, 16), nhwc(dtype, 8, 8, 1, 1)),
        prims.Convolution(nhwc(dtype, 1, 8 * count, 1, 1), nhwc(dtype, 8 * count, 8, 1, 1), groups=count),
    ):
        for pd in prims.PrimitiveDesc(op, prims.Target.named(target)).alternatives():
            assert all(rows <= 65535 for launch in pd.plan.launches() for rows in numpy.ravel(launch.grid)[1:]), pd


def test_an_empty_result_launches_nothing(engine):
    for pd in alternatives(prims.Convolution(Desc((0, 5, 2, 2), "f32"), Desc((4, 5, 1, 1), "f32")), engine):
        assert not pd.plan.steps
        assert testing.run(pd, src=1, weights=1)["dst"].shape == (0, 4, 2, 2)


@pytest.mark.parametrize("dtype, n", [("f32", 3), ("f16", 8)])
def test_an_empty_sum_is_written(engine, dtype, n):
    bias = numpy.arange(n) + 1
    op = prims.Matmul(Desc((2, 0), dtype), Desc((0, n), dtype), Desc((n,), dtype))
    gives(op, engine, bias, src=1, weights=1, bias=bias)
    op = prims.Convolution(nhwc(dtype, 0, n, 4, 4), nhwc(dtype, n, n, 3, 3), prop="backward_weights")
    gives(op, engine, 0, src=1, diff_dst=1)


@pytest.mark.parametrize("dtype, k", [("f16", 1), ("f16", 3), ("f16", 133), ("f16", 136), ("f32", 4097)])
@pytest.mark.parametrize("pitched", [False, True], ids=["dense", "rows a multiple of 8 apart"])
def test_odd_shapes_surrounded_by_nan(engine, dtype, k, pitched):
    def matrix(rows, columns, tag):
        whole = [-(-size // 8) * 8 if pitched else size for size in (rows, columns)]
        return Desc(whole, dtype, tag).submemory((rows, columns), (0, 0))

    columns = numpy.arange(7) + 1
    for a, b in itertools.product(("ab", "ba"), repeat=2):
        op = prims.Matmul(matrix(5, k, a), matrix(k, 7, b), dst=matrix(5, 7, "ab"))
        gives(op, engine, k * columns, src=1, weights=columns)


# Views, strides and layouts


@pytest.mark.parametrize("kind", ["matmul", "convolution"])
def test_each_operand_misaligned_after_an_aligned_call(engine, kind):
    if kind == "matmul":
        op = prims.Matmul(Desc((8, 8), "f16"), Desc((8, 8), "f16"), Desc((8,), "f16"))
    else:
        op = prims.Convolution(nhwc("f16", 8, 8, 1, 1), nhwc("f16", 8, 8, 1, 1), Desc((8,), "f16"))
    values = {"src": 1, "weights": 1, "bias": numpy.arange(1, 9), "dst": numpy.nan}
    for pd in alternatives(op, engine):
        primitive = prims.Primitive(pd)
        for shifted in (None, *values):
            args = {
                name: place(values[name], Desc(d.dims, d.dtype, strides=d.strides, offset=int(name == shifted)), engine)
                for name, d in op.tensors().items()
            }
            primitive.execute(**args)
            assert args["dst"].to_numpy().reshape(8, 8).tolist() == [list(range(9, 17))] * 8, (pd, shifted)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_size_1_dims_leave_the_layout_ambiguous(engine, dtype):
    first, expected = numpy.array([[[1, 2], [3, 4]]]), numpy.array([[27, 37], [57, 67]])
    for x_stride, w_stride in itertools.product((9, 1, 0, 999), (4, 1, 0, 999)):
        src = Desc((1, 1, 3, 3), dtype, strides=(9, x_stride, 3, 1))
        op = prims.Convolution(src, Desc((2, 1, 2, 2), dtype, strides=(4, w_stride, 2, 1)))
        assert op.dst.matches("nchw")
        gives(op, engine, [expected, -expected], src=numpy.arange(9).reshape(3, 3), weights=[first, -first])


@pytest.mark.parametrize("dtype, copies, corner", [("f32", 1, (1, 2)), ("f16", 4, (1, 8)), ("bf16", 4, (1, 3))])
def test_output_into_a_sub_view(engine, dtype, copies, corner):
    def blocks(block):
        return numpy.kron(numpy.eye(copies), block)

    n = 2 * copies
    whole, square = Desc((4, 5) if copies == 1 else (12, 24), dtype), Desc((n, n), dtype)
    expected = numpy.full(whole.dims, -1.0)
    expected[corner[0] : corner[0] + n, corner[1] : corner[1] + n] = blocks([[2, 1], [4, 3]])
    a, b = place(blocks([[1, 2], [3, 4]]), square, engine), place(blocks([[0, 1], [1, 0]]), square, engine)
    for pd in alternatives(prims.Matmul(square, square, dst=whole.submemory((n, n), corner)), engine):
        buffer = place(-1, whole, engine)
        prims.Primitive(pd).execute(src=a, weights=b, dst=prims.Memory(pd.desc("dst"), buffer.buffer))
        assert_array_equal(buffer.to_numpy().astype("f8"), expected, err_msg=pd.instance_name)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_padding_lanes_stay_zero(engine, dtype):
    blocked = Desc((1, 3, 1, 1), dtype, "nChw16c")
    sigmoid = prims.Attr([post_ops.Eltwise("logistic")])
    gives(prims.Convolution(blocked, nhwc(dtype, 3, 3, 1, 1), dst=blocked), engine, 0.5, sigmoid, src=0, weights=1)
    gives(prims.Convolution(blocked, nhwc(dtype, 1, 3, 1, 1)), engine, 1.5, src=0.5, weights=1)


@pytest.mark.parametrize("dtype, copies", [("f32", 1), ("f16", 68)])
def test_the_destination_may_be_a_post_op_s_operand_but_not_a_or_b(engine, dtype, copies):
    square = Desc((2 * copies,) * 2, dtype)
    a, b = numpy.kron(numpy.eye(copies), [[1, 2], [3, 4]]), place(1, square, engine)
    attr = prims.Attr([post_ops.Binary("mul", square, "old")])
    for pd in alternatives(prims.Matmul(square, square), engine, attr):
        d = place(numpy.tile([[10, 20], [30, 40]], (copies, copies)), square, engine)
        prims.Primitive(pd).execute(src=place(a, square, engine), weights=b, old=d, dst=d)
        with pytest.raises(prims.InvalidArguments, match="dst overlaps src"):
            prims.Primitive(pd).execute(src=d, weights=b, old=b, dst=d)
        assert_array_equal(d.to_numpy(), numpy.tile([[30, 60], [210, 280]], (copies, copies)), err_msg=pd.instance_name)


# Numerics and conventions


@pytest.mark.parametrize("n", [2, 8])
def test_a_zero_beta_never_reads_the_destination(engine, n):
    ignore = prims.Attr([post_ops.Sum(scale=0)])
    op = prims.Matmul(Desc((2, 8192), "bf16"), Desc((8192, n), "bf16"))
    args = {"src": place(1, op.src, engine), "weights": place(1, op.weights, engine)}
    for pd in alternatives(op, engine, ignore):
        primitive, dst = prims.Primitive(pd), place(numpy.nan, op.dst, engine)
        for _ in range(2):
            primitive.execute(**args, dst=dst)
            assert (dst.to_numpy() == 8192).all(), pd.instance_name
    conv = prims.Convolution(nhwc("f16", 1, n, 2, 2), nhwc("f16", n, n, 1, 1), alpha=2, beta=0)
    gives(conv, engine, 2 * n, ignore, src=1, weights=1)


@pytest.mark.parametrize("dtype, n", [("f32", 1), ("f16", 8), ("bf16", 8)])
def test_nan_passes_through_a_fused_relu(engine, dtype, n):
    relu = prims.Attr([post_ops.Eltwise("relu")])
    x, y = numpy.array([[numpy.nan], [-1], [2]]), numpy.array([[numpy.nan], [0], [2]])
    gives(prims.Matmul(Desc((3, n), dtype), Desc((n, n), dtype)), engine, y, relu, src=x, weights=1 / n)
    gives(prims.Convolution(nhwc(dtype, 1, n, 3, 1), nhwc(dtype, n, n, 1, 1)), engine, y, relu, src=x, weights=1 / n)


def test_f32_is_not_tf32(engine):
    x, identity = 1 + 2.0**-12, numpy.eye(64)
    gives(prims.Matmul(Desc((256, 64), "f32"), Desc((64, 64), "f32")), engine, x, src=x, weights=identity)
    for tag in ("nchw", "nhwc"):
        op = prims.Convolution(Desc((1, 64, 16, 16), "f32", tag), Desc((64, 64, 1, 1), "f32"))
        gives(op, engine, x, src=x, weights=identity[..., None, None])


@pytest.mark.parametrize("dtype, a, b, expected", [("u8", 255, 127, 2072640), ("s8", -128, -128, 1048576)])
def test_int8_products_do_not_saturate(engine, dtype, a, b, expected):
    gives(prims.Matmul(Desc((16, 64), dtype), Desc((64, 16), "s8", "ba")), engine, expected, src=a, weights=b)
    gives(prims.Convolution(nhwc(dtype, 1, 64, 2, 2), nhwc("s8", 16, 64, 1, 1)), engine, expected, src=a, weights=b)


@pytest.mark.parametrize("dtype, n", [("f32", 1), ("f16", 8)])
def test_dilation_counts_from_1(engine, dtype, n):
    src, weights = nhwc(dtype, 1, n, 1, 7), nhwc(dtype, n, n, 1, 3)
    for dilation, expected in ((1, [3, 6, 9, 12, 15]), (2, [6, 9, 12])):
        gives(prims.Convolution(src, weights, dilation=dilation), engine, expected, src=range(7), weights=1 / n)
    with pytest.raises(prims.InvalidArguments, match="dilation is 0, but 1 is the dense filter"):
        prims.Convolution(src, weights, dilation=0)


@pytest.mark.parametrize("dtype, channels, tag", [("f32", 4, "nchw"), ("f16", 8, "nhwc")])
def test_a_deterministic_weight_gradient_repeats_bit_for_bit(engine, dtype, channels, tag):
    images, runs = (64, 20) if engine.kind == "gpu" else (4, 2)  # only a GPU orders its blocks differently each time
    src, weights = Desc((images, channels, 32, 32), dtype, tag), Desc((channels, channels, 3, 3), dtype, tag)
    op = prims.Convolution(src, weights, prop="backward_weights")
    for pd in alternatives(op, engine, prims.Attr(deterministic=True)):
        inputs = testing.make_inputs(pd)
        assert len({testing.run(pd, **inputs)["diff_weights"].tobytes() for _ in range(runs)}) == 1, pd.instance_name


@pytest.mark.parametrize("dtype, filters, tag", [("f32", 1, "ncdhw"), ("f16", 8, "ndhwc")])
def test_a_scratchpad_limit_of_0(engine, dtype, filters, tag):
    size = 32 if filters == 1 or engine.kind == "gpu" else 8
    src, weights = Desc((1, 8, size, size, size), dtype, tag), Desc((filters, 8, 3, 3, 3), dtype, tag)
    op, attr = prims.Convolution(src, weights, padding=1), prims.Attr(max_scratchpad=0)
    assert {pd.scratchpad_bytes for pd in alternatives(op, engine, attr)} == {0}
    gives(op, engine, 8 * taps_inside(size, size, size), attr, src=1, weights=1)


# Bad descriptors


def f32(*dims):
    return Desc(dims, "f32")


IMAGE, FILTERS = f32(1, 4, 5, 5), f32(6, 4, 3, 3)


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: prims.Matmul(f32(2, 3), f32(4, 5)), ["src (2, 3)", "weights (4, 5)"]),
        (lambda: prims.Matmul(f32(3), f32(3, 5)), ["src has (3,)"]),
        (lambda: prims.Matmul(f32(2, 2, 3), f32(4, 3, 5)), ["src's batch (2,)", "weights' batch (4,)"]),
        (lambda: prims.Matmul(f32(2, 3), f32(3, 5), f32(4)), ["bias", "(4,)", "(2, 5)"]),
        (lambda: prims.Matmul(f32(2, 3), f32(3, 5), dst=f32(5, 2)), ["dst", "(5, 2)", "(2, 5)"]),
        (lambda: prims.Matmul(numpy.ones((2, 3)), f32(3, 5)), ["src", "MemoryDesc", "ndarray"]),
        (lambda: prims.Convolution(f32(4, 5), f32(6, 5)), ["src", "(4, 5)"]),
        (lambda: prims.Convolution(IMAGE, f32(6, 4, 3)), ["weights (6, 4, 3)", "src (1, 4, 5, 5)"]),
        (lambda: prims.Convolution(IMAGE, f32(6, 3, 3, 3)), ["4 channels", "weights (6, 3, 3, 3)"]),
        (lambda: prims.Convolution(IMAGE, f32(5, 2, 3, 3), groups=2), ["groups=2", "5 output channels"]),
        (lambda: prims.Convolution(IMAGE, f32(2, 3, 2, 3, 3), groups=4), ["groups is 4", "2 groups"]),
        (lambda: prims.Convolution(IMAGE, f32(6, 4, 0, 3)), ["weights (6, 4, 0, 3)", "empty filter"]),
        (lambda: prims.Convolution(IMAGE, FILTERS, f32(4)), ["bias", "(4,)", "6 output channels"]),
        (lambda: prims.Convolution(IMAGE, FILTERS, stride=0), ["stride", "0"]),
        (lambda: prims.Convolution(IMAGE, FILTERS, stride=(1, 1, 1)), ["stride (1, 1, 1)", "2 spatial axes"]),
        (lambda: prims.Convolution(IMAGE, FILTERS, padding=-1), ["padding -1"]),
        (lambda: prims.Convolution(IMAGE, FILTERS, dilation=3), ["spans 7", "only 5"]),
        (lambda: prims.Convolution(IMAGE, FILTERS, dst=f32(1, 6, 5, 5)), ["dst", "(1, 6, 5, 5)", "(1, 6, 3, 3)"]),
        (lambda: prims.Convolution(IMAGE, FILTERS, diff_src=IMAGE), ["diff_src", "forward_inference"]),
        (lambda: prims.Convolution(IMAGE, FILTERS, prop="backward"), ["'backward'", "backward_data"]),
        (
            lambda: ops.convolution_backward_data(numpy.ones((1, 6, 4, 4)), numpy.ones(FILTERS.dims), IMAGE.dims),
            ["diff_dst", "(1, 6, 4, 4)", "(1, 6, 3, 3)"],
        ),
    ],
)
def test_a_bad_descriptor_names_the_argument_and_its_values(make, words):
    with pytest.raises(prims.InvalidArguments) as caught:
        make()
    assert all(word in str(caught.value) for word in words), caught.value


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_a_gemm_with_alpha_0_reads_neither_operand(engine, dtype):
    op = prims.Gemm(Desc((16, 64), dtype), Desc((64, 24), dtype), alpha=0, beta=2)
    gives(op, engine, 6, a=numpy.nan, b=numpy.inf, dst=3)
    testing.assert_correct(op, engine, inputs={"a": numpy.nan, "b": 1, "dst": 3})
