"""Gemm, inner product and the gated MLP: what they nest, and their results nested and on the catch-alls."""

import numpy
import pytest

import prims
from prims import Attr, PrimitiveDesc, Scale, ZeroPoint, post_ops, testing
from prims.memory.rounding import convert

D = prims.MemoryDesc.parse
A100, H100, MI300 = map(prims.Target.named, ("sm_80", "sm_90a", "gfx942"))
KINDS = ("gemm", "inner_product", "gated_mlp")


def mlp(src="16x64:bf16", weights="bf16:ba", hidden=128):
    channels = D(src).dims[-1]
    gate, down = D(f"{channels}x{hidden}:{weights}"), D(f"{hidden}x{channels}:{weights}")
    return prims.GatedMlp(D(src), gate, gate, down)


def layer(src, weights, prop="forward_inference", dtype="f16", bias=None):
    src, weights = D(f"8x16x3x2:{dtype}:{src}"), D(f"24x16x3x2:{dtype}:{weights}")
    return prims.InnerProduct(src, weights, bias and D(bias), prop=prop)


def nested_kinds(pd):
    return [step.pd.op.kind for step in pd.plan.steps]


GEMM = prims.Gemm(D("64x72:f16"), D("80x64:f16"), alpha=2, beta=1, transa=True, transb=True)
QUANTIZED = Attr(
    [post_ops.Binary("add", D("2x5x64:bf16"), "weights")],
    {name: Scale((0, 1), (32, 1), "bf16") for name in ("weights_gate", "weights_up", "weights_down")},
    {"weights_up": ZeroPoint((-1,), dtype="s8")},
)
SELECT = post_ops.Binary("select", D("9:s8"), "src", condition=D("5x1:bool"))
CASES = {
    "gemm": (
        prims.Gemm.from_blas("T", "N", 5, 9, 33, "f32", lda=40, ldc=7, alpha=-2, beta=0.5, order="column_major"),
        None,
    ),
    "gemm with attributes": (
        prims.Gemm(D("2x12x5:f32"), D("9x12:s8"), D("9:f32"), transa=True, transb=True),
        Attr([SELECT], {"a": Scale((-1,)), "b": Scale((0,)), "src": Scale((0,))}),
    ),
    "forward": (layer("nhwc", "any", bias="24:f32"), None),
    "forward, two layouts": (layer("nChw8c", "oihw", dtype="f32"), Attr(scales={"weights": Scale((0,))})),
    "backward data, two layouts": (
        layer("nchw", "ohwi", "backward_data", "f32"),
        Attr([post_ops.Prelu(D("16x1x1:f32"))]),
    ),
    "backward weights": (layer("nhwc", "ohwi", "backward_weights", "f32", "24:f32"), None),
    "gated": (mlp("3x40:f32", "f32:ab", hidden=300), None),
    "gated and quantized": (mlp("2x5x64:bf16", "s4:any"), QUANTIZED),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("case", CASES)
def test_results(kernel_engine, case):
    """An inner product's catch-all is convolution's, which has its own tests on a GPU."""
    op, attr = CASES[case]
    impl = "nested:*" if op.kind == "inner_product" and kernel_engine.kind == "gpu" else "nested:*,generic:*"
    assert testing.assert_correct(op, kernel_engine, attr, impl=impl, every_instance=False)[0].startswith("nested:")


@pytest.mark.parametrize("kind, count", [("gemm", 5), ("inner_product", 6), ("gated_mlp", 3)])
def test_random_problems(kind, count):
    for op, attr, _ in testing.problems(kind, count, plain=False, seed=2):
        testing.assert_correct(op, "emulator", attr, skip="mma:*", every_instance=False)


@pytest.mark.parametrize("kind", KINDS)
def test_every_problem_has_a_plan_with_no_scratchpad_and_every_argument_a_place(kind):
    for op, attr, _ in testing.problems(kind, 40):
        assert PrimitiveDesc(op, A100, attr, impl="generic:*").scratchpad_bytes == 0
        pd = PrimitiveDesc(op, MI300, attr)
        for step in pd.plan.steps:
            assert not isinstance(step, prims.Nested) or step.args.keys() == step.pd.parameters.keys(), pd.case_line()


def test_the_catch_all_gated_mlp_covers_wide_rows_and_padding():
    op = mlp("3x2100:f32:AB2a8b", "f32:ab", hidden=2)
    testing.assert_correct(op, "emulator", Attr([post_ops.Eltwise("exp")]), impl="generic:*")


@pytest.mark.parametrize(
    "op",
    [
        prims.Gemm(D("0x2:f32"), D("0x3:f32"), D("3:f32"), beta=2, transa=True),
        prims.InnerProduct(D("0x2x2:f32"), D("3x2x2:f32"), D("3:f32"), prop="backward_weights"),
        prims.InnerProduct(D("2x0:f32"), D("3x0:f32"), D("3:f32")),
        mlp("2x3:f32", "f32", hidden=0),
    ],
    ids=lambda op: op.kind,
)
def test_an_empty_sum_still_writes_its_output(op):
    testing.assert_correct(op, "cpu")
    testing.assert_correct(op, "emulator")


@pytest.mark.parametrize(
    "op, attr, kinds",
    [
        (layer("nhwc", "ohwi"), None, ["matmul"]),
        (layer("nchw", "any"), None, ["matmul"]),
        (layer("nchw", "ohwi"), None, ["reorder", "matmul"]),
        (layer("nChw8c", "aBcd8b"), None, ["convolution"]),
        (layer("abCd2c", "abCd2c", dtype="f32"), None, ["reorder", "reorder", "matmul"]),  # no tuned convolution
        (layer("nchw", "ohwi"), Attr(max_scratchpad=0), ["convolution"]),
        (layer("nChw8c", "ohwi", "backward_data"), None, ["matmul"]),
        (layer("nhwc", "any", "backward_weights", bias="24:f32"), None, ["matmul", "reduction"]),
    ],
)
def test_an_inner_product_takes_the_cheapest_decomposition(op, attr, kinds):
    pd = PrimitiveDesc(op, A100, attr)
    assert (pd.impl_name, nested_kinds(pd)) == ("nested:inner_product", kinds)


def test_instances_are_those_of_the_nested_problem():
    pd = PrimitiveDesc(GEMM, H100, impl="nested:*")
    inner = [other.instance_name for other in pd.plan.steps[0].pd.alternatives()]
    names = [other.instance_name for other in pd.alternatives()]
    assert names == [f"nested:gemm/{name}" for name in inner if name != "generic:matmul"]
    assert names[0].startswith("nested:gemm/hopper:matmul/") and names[0].partition("/")[2] in pd.explain()
    assert PrimitiveDesc(GEMM, H100, impl=names[-1]).instance_name == names[-1]


@pytest.mark.parametrize("op", [GEMM, layer("nhwc", "ohwi"), mlp()], ids=lambda op: op.kind)
def test_skip_reaches_what_is_nested(op):
    def families(skip):
        pd = PrimitiveDesc(op, H100, skip=skip)
        return {each.impl_name for each in pd.plan.nested() if each.op.kind == "matmul"} or pd.impl_name

    assert all(name.startswith("mma:") for name in families("hopper:*"))
    assert families("hopper:*,mma:*") == {"generic:matmul_tiled"}
    assert families("hopper:*,mma:*,*_tiled") == f"generic:{op.kind}"


def test_the_batch_of_a_gated_mlp_joins_its_rows_where_it_can():
    for src, dims in (("4x2x64:bf16", (8, 64)), ("4x2x64:bf16:strides=256,64,1", (4, 2, 64))):
        assert PrimitiveDesc(mlp(src), A100).plan.steps[0].pd.op.src.dims == dims


def test_weights_given_as_any_are_packed_as_the_nested_matmul_wants():
    packed = PrimitiveDesc(prims.Matmul(D("16x64:bf16"), D("64x128:bf16:any")), MI300).desc("weights")
    assert packed.blocks
    assert PrimitiveDesc(mlp(weights="bf16:any"), MI300).desc("weights_up") == packed
    linear = prims.InnerProduct(D("16x64:bf16"), D("128x64:bf16:any"))
    assert PrimitiveDesc(linear, MI300).desc("weights") == packed.permute(1, 0)


def test_a_problem_that_no_tuned_kernel_takes_says_why():
    pd = PrimitiveDesc(prims.Gemm(D("8x8:s32"), D("8x8:s32")), A100)
    assert pd.impl_name == "generic:gemm" and "both integers" in pd.refusals[0].reason


def test_misaligned_pointers_fall_back_inside_the_nested_plan():
    op, engine = mlp("4x8:f32", "f32:ab", hidden=8), prims.Engine("emulator")
    pd = PrimitiveDesc(op, engine, skip="hopper:*,mma:*")
    addresses = dict.fromkeys(pd.parameters, 256) | {"src": 260, "weights_down": 260}
    assert pd.for_addresses(addresses).impl_name == "nested:gated_mlp"

    inputs, primitive, results = testing.make_inputs(pd), prims.Primitive(pd), []
    for offset in (0, 1):
        arguments = {}
        for name, values in inputs.items():
            desc = prims.MemoryDesc(values.shape, "f32", offset=offset * (addresses[name] > 256))
            arguments[name] = prims.Memory.empty(desc, engine)
            arguments[name].assign(convert(values, desc.dtype))
        results.append(prims.Memory.of(primitive.execute(**arguments)["dst"]).to_numpy())
    assert numpy.abs(results[0]).min() > 0
    numpy.testing.assert_allclose(*results, rtol=1e-4)
