"""What every one-call function does with its arrays and keywords."""

import operator
import pickle

import numpy
import pytest
import torch

import prims
from prims import InvalidArguments, Memory, MemoryDesc, ops

A = numpy.array([[1, 2], [3, 4]], "f4")
SWAP = numpy.array([[0, 1], [1, 0]], "f4")
IMAGE = numpy.arange(18, dtype="f4").reshape(1, 2, 3, 3)


class Foreign:
    """An array of a library that prims knows only through the array API standard."""

    def __init__(self, array):
        self.array, self.__dlpack__, self.__dlpack_device__ = array, array.__dlpack__, array.__dlpack_device__

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(array):
        return Foreign(numpy.from_dlpack(array))


def test_the_result_is_the_first_inputs_kind_of_array():
    assert type(ops.matmul(A, torch.tensor(SWAP))) is numpy.ndarray
    assert type(ops.matmul(torch.tensor(A), SWAP)) is torch.Tensor
    assert type(ops.matmul(Memory.of(torch.tensor(A)), SWAP)) is torch.Tensor
    assert type(ops.matmul(torch.tensor(A), Foreign(SWAP))) is torch.Tensor
    assert ops.matmul(Foreign(A), SWAP).array.tolist() == [[2, 1], [4, 3]]


def test_what_no_array_can_express_is_a_memory():
    assert ops.reorder(IMAGE, "nChw16c").desc == MemoryDesc(IMAGE.shape, "f32", "nChw16c")
    assert ops.reorder(A.astype("i1"), "ab", dtype="s4").raw().tolist() == [0x21, 0x43]
    assert type(ops.reorder(A, MemoryDesc((2, 2), "f32"))) is Memory


def test_the_result_follows_the_inputs_axis_order():
    channels_last = torch.tensor(IMAGE).contiguous(memory_format=torch.channels_last)
    assert ops.convolution(channels_last, torch.ones(4, 2, 1, 1)).stride()[1:] == (1, 12, 4)
    assert ops.eltwise(A[::-1, ::-1].T, "relu").strides == (4, 8)


def test_out_may_be_a_view_and_is_returned(engine):
    buffer = numpy.full((4, 5), -1, "f4")
    out = buffer[1:3, 2:4]
    assert ops.matmul(A, SWAP, out=out, engine=engine) is out
    assert out.tolist() == [[2, 1], [4, 3]] and (buffer == -1).sum() == 16


@pytest.mark.parametrize("wrap", [numpy.asarray, torch.tensor])
def test_host_arrays_travel_to_the_engine_and_back(engine, wrap):
    result = ops.eltwise(wrap(A), "square", engine=engine)
    assert type(result) is type(wrap(A)) and result.tolist() == [[1, 4], [9, 16]]
    assert ops.eltwise(result, "square", out=result, engine=engine.name) is result
    assert result.tolist() == [[1, 16], [81, 256]]


def test_zero_and_negative_strides(engine):
    assert ops.reduction(numpy.broadcast_to(numpy.float32(2), (1000,)), "sum", engine=engine) == 2000
    assert ops.eltwise(A[::-1, ::-1], "square", engine=engine).tolist() == [[16, 9], [4, 1]]


def test_dtype_and_out_set_the_results_type():
    assert ops.matmul(torch.tensor(A), SWAP, dtype=torch.bfloat16).dtype == torch.bfloat16
    assert ops.matmul(A * 50, SWAP, out=numpy.zeros((2, 2), "i1")).tolist() == [[100, 50], [127, 127]]


def test_operands_go_by_name(engine):
    attr = prims.Attr([prims.post_ops.Binary("add", MemoryDesc((2,), "f32"), "skip")], {"src": prims.Scale()})
    result = ops.matmul(A, SWAP, attr=attr, skip=numpy.array([10, 20], "f4"), src_scale=2, engine=engine)
    assert result.tolist() == [[14, 22], [18, 26]]


def test_several_outputs_are_a_named_tuple():
    ones, bias = numpy.ones((1, 1, 3, 3), "f4"), numpy.zeros(1, "f4")
    result = ops.convolution_backward_weights(IMAGE, ones, (1, 2, 1, 1), bias=True, out={"diff_bias": bias})
    assert result._fields == ("diff_weights", "diff_bias") and result.diff_bias is bias
    assert (result.diff_weights.ravel().tolist(), bias.tolist()) == ([36, 117], [9])


def test_a_named_tuple_pickles():
    result = pickle.loads(pickle.dumps(ops.layer_normalization(A, training=True)))
    assert result._fields == ("dst", "mean", "variance") and result.mean.tolist() == [1.5, 3.5]


def test_foreign_arrays_go_through_the_cache(monkeypatch):
    mean = Foreign(numpy.zeros(2, "f4"))
    for _ in range(2):
        result = ops.layer_normalization(Foreign(A), training=True, out={"mean": mean})
        assert result.mean is mean and mean.array.tolist() == [1.5, 3.5]
        assert result.variance.array.tolist() == [0.25, 0.25]
        monkeypatch.setattr(prims.PrimitiveDesc, "__init__", None)  # the second call must not dispatch


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"out": numpy.zeros((2, 3), "f4")}, r"has dims \(2, 3\), but the operation needs \(2, 2\)"),
        ({"out": numpy.zeros((2, 2), "f4"), "dtype": "f16"}, "the dtype asked for is f16"),
        ({"out": numpy.lib.stride_tricks.as_strided(numpy.zeros(2, "f4"), (2, 2), (0, 4))}, "elements overlap"),
        ({"out": A}, "dst overlaps src"),
        ({"out": 3}, "dst must be an array"),
        ({"dst": A}, "passed as out="),
        ({"bias": 1.0}, "bias"),
        ({"weights": None}, "weights must be an array"),
        ({"src": 2.0}, "src must be an array"),
        ({"src": A.tolist()}, "src: a list is not an array"),
        ({"dtyp": "f16"}, "dtyp"),
        ({"attr": {"fpmath": "tf32"}}, "wrong type"),
        ({"engine": "tpu"}, "unknown engine"),
        ({"engine": prims.Target.named("sm_80")}, "engine is named by text"),
        ({"stream": -1}, "stream must be"),
    ],
)
def test_bad_call_names_its_fault(keywords, message):
    with pytest.raises(InvalidArguments, match=message):
        ops.matmul(**{"src": A, "weights": SWAP} | keywords)


def test_a_misspelled_keyword_is_not_taken_for_an_array():
    for keywords in ({"strides": (2, 2)}, {"strides": 2}):
        with pytest.raises(InvalidArguments, match="'strides' is not a keyword"):
            ops.convolution(IMAGE, IMAGE, **keywords)


def test_impl_limits_the_choice():
    with pytest.raises(prims.Unimplemented, match="excluded"):
        ops.matmul(A, SWAP, impl="generic:*")


@pytest.mark.gpu
def test_it_runs_where_the_arrays_live(to_gpu):
    a = to_gpu(A)
    for weights, engine in ((to_gpu(SWAP), None), (to_gpu(SWAP), "cpu"), (SWAP, "gpu")):
        result = ops.matmul(a, weights, engine=engine)
        assert type(result) is type(a) and Memory.of(result).device == 0
        assert result.tolist() == [[2, 1], [4, 3]]
    with pytest.raises(InvalidArguments, match="weights is on the host"):
        ops.matmul(a, SWAP)


@pytest.mark.parametrize("name", ["residual", "arrays", "constants", "describe"])
@pytest.mark.parametrize("layout", ["ab", "any"])
def test_an_operand_has_its_arrays_layout(name, layout):
    attr = prims.Attr([prims.post_ops.Binary("add", MemoryDesc((2, 2), "f32", layout), name)])
    for operand in (A, A.T, A[::-1], numpy.broadcast_to(A[0], (2, 2))):
        assert (ops.matmul(A, SWAP, attr=attr, **{name: operand}) == A @ SWAP + operand).all()
    with pytest.raises(InvalidArguments, match=f"{name} must be f32, but is f64"):
        ops.matmul(A, SWAP, attr=attr, **{name: A.astype("f8")})


def test_gradients_of_integers_do_not_saturate(engine):
    hundreds, shape = numpy.full((2, 2, 1), 100, "i1"), (2, 2, 1)
    for gradient, factor in ((ops.convolution_backward_data, "weights"), (ops.convolution_backward_weights, "src")):
        result = gradient(hundreds, hundreds, shape, engine=engine)
        assert result.dtype == "i4" and (result == 20000).all()
        scaled = {"attr": prims.Attr(scales={factor: prims.Scale()}), f"{factor}_scale": 1 / 64}
        assert (gradient(hundreds, hundreds, shape, engine=engine, **scaled) == 312.5).all()


@pytest.mark.parametrize("array", [numpy.array, torch.tensor])
def test_constants_may_be_arrays(array):
    prims.primitive_cache.clear()
    weights = numpy.ones((1, 2, 1, 1), "f4")
    assert ops.convolution(IMAGE, weights, stride=array(2), padding=[array(0), array([1, 3])]).shape == (1, 1, 2, 4)
    assert ops.reduction(IMAGE, "sum", array([2, 3])).tolist() == [[36, 117]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.matmul(A, SWAP, 0.5), InvalidArguments, "bias must be an array, not the number 0.5"),
        (lambda: ops.matmul(A, SWAP, dtype="f4"), InvalidArguments, "write 'f32'"),
        (lambda: ops.convolution(IMAGE[0, :, :2], IMAGE), InvalidArguments, "one more dim than src"),
        (lambda: ops.convolution(IMAGE, IMAGE, padding=2**40), prims.EngineError, "out of memory"),
        (
            lambda: ops.convolution(IMAGE, IMAGE, stride=2**64, engine="emulator", impl="generic:conv"),
            prims.Unimplemented,
            "too large",
        ),
        (lambda: ops.convolution_backward_weights(IMAGE, IMAGE, (2, 2, 1, 1), out=(A, A)), InvalidArguments, "a dict"),
        (lambda: prims.as_memory(A, "any"), InvalidArguments, "needs a layout"),
        (lambda: numpy.asarray(ops.reorder(A, "aB4b")), TypeError, "to_numpy"),
    ],
)
def test_a_newcomers_slip_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_true_is_refused_as_a_size_whatever_the_cache_holds():
    x, w = numpy.ones((1, 1, 4, 4), "f4"), numpy.ones((1, 1, 1, 1), "f4")
    for one, true in ((1, True), ((1, 1), (1, True))):
        ops.convolution(x, w, stride=one)
        with pytest.raises(prims.InvalidArguments, match="stride"):
            ops.convolution(x, w, stride=true)


@pytest.mark.sampled(15)
@pytest.mark.parametrize("alg", ["add", "sub", "div", "eq", "lt"])
@pytest.mark.parametrize(
    ("dtype", "number"),
    [("float16", 0.7), ("float16", 1e5), ("float64", 0.7), ("uint8", 0.7), ("int8", -3), ("int64", 2**53 + 1)],
)
def test_binary_takes_a_number_as_pytorch_does(engine, alg, dtype, number):
    import torch

    x = torch.tensor([0.7, 2, 100], dtype=torch.float64).to(getattr(torch, dtype))
    wide = x.float() if dtype == "float16" and alg not in ("eq", "lt") else x  # as its GPU kernels compute
    function = getattr(operator, alg.replace("div", "truediv"))
    for operands, expected in (((x, number), function(wide, number)), ((number, x), function(number, wide))):
        result = ops.binary(*operands, alg, engine=engine)
        assert result.dtype == (x / number if alg == "div" else x + number).dtype
        torch.testing.assert_close(result, expected.to(result.dtype))
