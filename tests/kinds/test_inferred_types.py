"""An inferred result type loses no input's values."""

import itertools
import pickle

import numpy
import pytest
import torch

import prims
from prims import Attr, InvalidArguments, MemoryDesc, PrimitiveDesc, Scale, ZeroPoint, ops, post_ops
from prims.harness import read_problems
from prims.kinds.cases import from_case, to_case
from prims.memory import dtypes
from prims.memory.rounding import limits

IN_TORCH = ["bool", "u8", "s8", "s16", "s32", "s64", "f16", "bf16", "f32", "f64"]
SRC_SCALE, DST_SCALE = Attr(scales={"src": Scale()}), Attr(scales={"dst": Scale()})


def x(dtype, dims=(2, 2, 2)):
    return MemoryDesc(dims, dtype)


@pytest.mark.parametrize("dims", [(2,), ()])
def test_mixed_inputs_have_pytorchs_result_type(dims):
    for first, second in itertools.product(IN_TORCH, repeat=2):
        a, b = x(first, (2,)), x(second, dims)
        tensors = [torch.zeros(desc.dims, dtype=getattr(torch, desc.dtype.long_name)) for desc in (a, b)]
        found = [prims.Binary(a, b, "add"), prims.Binary(b, a, "lt"), prims.Prelu(a, b)]
        found += [prims.Concat([a, b]), prims.Sum([a, b])] if dims else []
        assert {op.dst.dtype for op in found} == {dtypes.as_dtype(torch.result_type(*tensors))}, (first, second)


def test_two_types_of_one_kind_promote_to_one_that_holds_both():
    for a, b in itertools.product(dtypes.ALL, repeat=2):
        wide = limits(dtypes.promote(a, b))
        assert dtypes.promote(a, b) == dtypes.promote(b, a)
        for own in map(limits, (a, b) if a.is_float == b.is_float else ()):
            assert wide.lowest <= own.lowest and wide.highest >= own.highest, (a, b)
            assert wide.digits >= own.digits and wide.least <= own.least, (a, b)


@pytest.mark.parametrize(
    ("op", "attr", "dtype"),
    [
        (prims.Binary(x("s32"), x("s32"), "div"), None, "f32"),
        (prims.Binary(x("u16"), x("s8"), "add"), None, "s32"),
        (prims.Binary(x("u8"), x("u8"), "select", src2=x("f64")), None, "u8"),
        (prims.Binary(x("u8"), x("f32"), "add"), DST_SCALE, "u8"),
        (prims.Binary(x("u8"), x("f32"), "add", dst_dtype="s8"), None, "s8"),
        (prims.Concat([x("s8"), x("f16")]), Attr(zero_points={"dst": ZeroPoint()}), "s8"),
        (prims.Sum([x("u8")] * 2, [2, -1]), None, "u8"),
        (prims.Sum([x("u8")] * 2, [0.5, 0.5]), None, "f32"),
        (prims.Eltwise(x("s16"), "clip", 0), None, "s16"),
        (prims.Eltwise(x("s16"), "clip", 0.5), None, "f32"),
        (prims.Eltwise(x("s16"), "relu", 0.1), None, "f32"),
        (prims.Eltwise(x("s16"), "pow", 1, -1), None, "f32"),
        (prims.Eltwise(x("s8"), "tanh"), None, "f32"),
        (prims.Eltwise(x("s8"), "tanh"), DST_SCALE, "s8"),
        (prims.Eltwise(x("s8"), "relu"), Attr(dropout=True), "f32"),
        (prims.Eltwise(x("s8"), "relu"), Attr([post_ops.Eltwise("exp")]), "f32"),
        (prims.Eltwise(x("s8"), "relu"), Attr([post_ops.Binary("add", x("s64"))]), "s64"),
        (prims.Eltwise(x("s8"), "relu"), Attr([post_ops.Binary("add", x("f16"))]), "f32"),
        (prims.Eltwise(x("f16"), "relu"), Attr([post_ops.Binary("add", x("f32"))]), "f16"),
        (prims.Reorder(x("s4"), "cba"), SRC_SCALE, "f32"),
        (prims.Reorder(x("f8_e4m3")), SRC_SCALE, "f32"),
        (prims.Reorder(x("u8")), Attr(zero_points={"src": ZeroPoint()}), "s32"),
        (prims.Shuffle(x("u16"), 2), None, "u16"),
        (prims.Softmax(x("s32")), None, "f32"),
        (prims.Softmax(x("s8")), DST_SCALE, "s8"),
        (prims.Reduction(x("bool"), "sum"), None, "s64"),
        (prims.Reduction(x("u8"), "mul"), None, "s64"),
        (prims.Reduction(x("u8"), "sum"), SRC_SCALE, "f32"),
        (prims.Reduction(x("u8"), "max"), None, "u8"),
        (prims.Reduction(x("u8"), "mean"), None, "f32"),
        (prims.Reduction(x("u8"), "norm_lp_sum"), None, "f32"),
        (prims.LayerNormalization(x("s8")), None, "f32"),
        (prims.BatchNormalization(x("f16"), x("f32", (2,))), None, "f16"),
        (prims.GroupNormalization(x("u8"), groups=1), DST_SCALE, "u8"),
        (prims.Lrn(x("u8")), None, "f32"),
        (prims.Pooling(x("u8"), "max", 2), None, "u8"),
        (prims.Pooling(x("u8"), "avg_include_padding", 2), None, "f32"),
        (prims.Resampling(x("u8"), "nearest", 4), None, "u8"),
        (prims.Resampling(x("u8"), "linear", 4), None, "f32"),
        (prims.Matmul(x("f16"), x("f32")), None, "f32"),
        (prims.Matmul(x("f16"), x("f32")), DST_SCALE, "f16"),
        (prims.Sdpa(*[x(dtype, (1, 1, 2, 2)) for dtype in ("f16", "f16", "f32")]), None, "f32"),
        (prims.Sdpa(*[x(dtype, (1, 1, 2, 2)) for dtype in ("f16", "f16", "f32")]), DST_SCALE, "f16"),
        (prims.Sdpa(*[x(dtype, (1, 1, 2, 2)) for dtype in ("s8", "s8", "s8")]), DST_SCALE, "f32"),
        (prims.Matmul(x("f16"), x("bf16")), None, "f32"),
        (prims.Matmul(x("f16"), x("s4"), x("f32")), None, "f16"),
        (prims.Matmul(x("f8_e4m3"), x("f8_e5m2")), None, "bf16"),
        (prims.Matmul(x("u8"), x("s8"), x("s32")), Attr([post_ops.Eltwise("relu")]), "s32"),
        (prims.Matmul(x("u8"), x("s8"), x("f32")), None, "f32"),
        (prims.Matmul(x("u8"), x("s8")), Attr([post_ops.Eltwise("gelu")]), "f32"),
        (prims.Gemm(x("s8"), x("s8"), alpha=0.5), None, "f32"),
        (prims.InnerProduct(x("bf16"), x("f64")), None, "f64"),
        (prims.Convolution(x("f16"), x("f32")), None, "f32"),
        (prims.Deconvolution(x("s8"), x("s8"), alpha=0.5), None, "f32"),
        (prims.Convolution(x("s8"), x("s8"), prop="backward_weights"), None, "s32"),
        (prims.Eltwise(x("s8"), "exp", prop="backward"), None, "f32"),
        (prims.Eltwise(x("s8"), "relu", prop="backward", diff_dst=x("s64")), None, "s64"),
        (prims.Eltwise(x("f16"), "relu", prop="backward", diff_dst=x("f32")), None, "f16"),
    ],
    ids=lambda value: value.kind if isinstance(value, prims.Operation) else value if isinstance(value, str) else "",
)
def test_the_result_type(op, attr, dtype):
    for same in (op, op.replace(), pickle.loads(pickle.dumps(op)), from_case(to_case(op, attr or Attr()))[0]):
        assert PrimitiveDesc(same, "cpu", attr).desc(op.result).dtype.name == dtype


def test_the_functions_give_the_values(engine):
    def same(result, values, dtype):
        numpy.testing.assert_allclose(prims.Memory.of(result).to_numpy(), numpy.array(values, dtype), 1e-6, strict=True)

    def put(values, dtype):
        return prims.Memory.of(numpy.array(values, dtype)).to(engine.device)

    on, pixels = {"engine": engine}, numpy.array([10, 100, 200])
    same(ops.binary(put(pixels, "u1"), put([255], "f4"), "div", **on), pixels / 255, "f4")
    same(ops.concat([put([1], "u1"), put([-0.5, 300], "f4")], **on), [1, -0.5, 300], "f4")
    same(ops.binary(put([1], "f2"), put([1e5], "f4"), "add", **on), [100_001], "f4")
    same(ops.reduction(put([200] * 300, "u1"), "sum", **on), 60_000, "i8")
    same(ops.softmax(put([1, 2, 3], "i4"), **on), numpy.exp([1, 2, 3]) / numpy.exp([1, 2, 3]).sum(), "f4")
    same(ops.matmul(put([[2]], "f2"), put([[1e5]], "f4"), **on), [[2e5]], "f4")
    same(ops.inner_product_backward_data(put([[2]], "f2"), put([[1e5]], "f4"), **on), [[2e5]], "f4")
    same(ops.inner_product_backward_weights(put([[100]], "i1"), put([[100]], "i1"), **on), [[10_000]], "i4")
    same(ops.eltwise_backward(put([1], "i1"), put([2], "i1"), "log", **on), [0.5], "f4")
    same(ops.shuffle_backward(put([[7, 8]], "i8"), 1, **on), [[7, 8]], "i8")
    same(ops.pooling_backward(put([[[1]]], "i1"), (1, 1, 2), "avg_include_padding", 2, **on), [[[0.5, 0.5]]], "f4")


@pytest.mark.parametrize(
    ("attr", "dtype"),
    [
        (None, "f32"),
        (Attr(scales={"src_layer": Scale()}), "f32"),
        (Attr(scales={"dst_layer": Scale()}), "f16"),
        (Attr(zero_points={"dst_layer": ZeroPoint()}), "f16"),
    ],
)
def test_an_rnn_promotes_mixed_floats_unless_its_result_is_quantized(attr, dtype):
    weights = x("f32", (1, 1, 2, 1, 2))
    op = prims.Rnn(x("f16"), weights, weights, cell="vanilla_rnn")
    for each in (op, op.replace(prop="forward_training")):
        assert PrimitiveDesc(each, "cpu", attr).desc("dst_layer").dtype.name == dtype
    assert PrimitiveDesc(op.replace(dst_layer=x("f32")), "cpu", attr).desc("dst_layer").dtype.name == "f32"


@pytest.mark.parametrize("line", ["--eltwise --dt=s8 --alg=exp 2x3", "--prelu --sdt=s8:f32 2x3:1x3"])
def test_a_benchdnn_line_states_its_result_type(line):
    ((op, attr),) = [case.problem() for case in read_problems(line.split())]
    assert op.for_attr(attr).dst.dtype == dtypes.s8


@pytest.mark.parametrize("dtype", ["s16", "u16", "s64"])
def test_products_refuse_the_types_that_no_matrix_instruction_takes(dtype):
    half, other, heads = x("f16"), x(dtype), x(dtype, (1, 1, 2, 2))
    for op, attr in (
        (prims.Matmul(other, half), None),
        ((prims.Convolution if dtype == "s64" else prims.Deconvolution)(half, half, dst_dtype=dtype), None),
        (prims.Gemm(half, half), Attr([post_ops.Binary("add", other)])),
        (prims.GatedMlp(other, *[x("f16", (2, 2))] * 3), None),
        (prims.Sdpa(heads, heads, heads), None),
    ):
        with pytest.raises(InvalidArguments, match=f"is {dtype}, which {op.kind} does not take"):
            PrimitiveDesc(op, "cpu", attr)


@pytest.mark.parametrize(
    "halving",
    [
        {"attr": Attr(scales={"diff_dst": Scale()}), "diff_dst_scale": 0.5},
        {"attr": Attr([post_ops.Eltwise("linear", 0.5)])},
    ],
    ids=["scale", "post_op"],
)
@pytest.mark.parametrize("kind", ["inner_product", "convolution", "deconvolution"])
def test_the_gradients_of_integer_layers_keep_their_fractions(kind, halving):
    ones = numpy.ones((3, 3) if kind == "inner_product" else (3, 3, 1), "i1")
    for name in ("backward_data", "backward_weights"):
        gradient = getattr(ops, f"{kind}_{name}")(ones, ones, ones.shape, **halving)
        assert gradient.dtype == "f4" and (gradient == 1.5).all()


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)], ids=["ncw", "nwc"])
def test_a_fractional_alpha_makes_an_integer_wgrad_f32_in_any_layout(order):
    ones = numpy.ones((3, 3, 3), "i1").transpose(order)
    gradient = ops.convolution_backward_weights(ones, ones, (3, 3, 1), alpha=0.5)
    assert gradient.dtype == "f4" and (gradient == 4.5).all()


@pytest.mark.parametrize(
    "backward",
    [
        lambda x, **options: [ops.eltwise_backward(x, x, "relu", **options)],
        lambda x, **options: [ops.shuffle_backward(x, 1, **options)],
        lambda x, **options: [ops.resampling_backward(x, x.shape, "nearest", **options)],
        lambda x, **options: [ops.gather_backward(x, numpy.arange(2), x.shape, **options)],
        lambda x, **options: [abs(each) for each in ops.prelu_backward(x, -x, x, **options)],
    ],
    ids=["eltwise", "shuffle", "resampling", "gather", "prelu"],
)
def test_the_gradients_of_scaled_integers_are_f32_unless_a_type_is_asked_for(backward):
    ones, options = numpy.ones((2, 2, 2), "i1"), {"attr": Attr(scales={"diff_dst": Scale()}), "diff_dst_scale": 0.25}
    for gradient in (*backward(ones, **options), *backward(ones, dtype="f32", **options)):
        assert gradient.dtype == "f4" and (gradient == 0.25).all()
    assert backward(ones, dtype="s8", **options)[0].dtype == "i1"


@pytest.mark.parametrize(
    "op",
    [
        prims.Eltwise(prims.MemoryDesc((2, 1), "s8"), "relu", prop="backward_data"),
        prims.InnerProduct(*[prims.MemoryDesc(dims, "s8") for dims in [(2, 1), (1, 1)]], prop="backward_data"),
    ],
    ids=lambda op: op.kind,
)
def test_a_descriptor_infers_such_a_gradient_too(op):
    attr = Attr(scales={"diff_dst": Scale()})
    for same in (op, op.replace(), pickle.loads(pickle.dumps(op))):
        pd = prims.PrimitiveDesc(same, "cpu", attr)
        inputs = {row.name: numpy.ones((d := pd.desc(row.name)).dims, d.dtype.numpy) for row in op.table()[:-1]}
        assert (prims.Primitive(pd).execute(**inputs, diff_dst_scale=0.25)["diff_src"] == 0.25).all()
    assert prims.PrimitiveDesc(op.replace(diff_src=op.diff_src), "cpu", attr).desc("diff_src") == op.diff_src
