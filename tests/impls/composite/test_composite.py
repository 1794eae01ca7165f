"""Several operations in one kernel, against the same stages one by one."""

import fnmatch

import pytest

import prims
from prims import Attr, MemoryDesc, ops, post_ops, testing
from prims.kinds.cases import from_case, to_case
from prims.kinds.composite import Composite, Stage
from prims.kinds.elementwise.expression import Step
from prims.kinds.elementwise.fused import Fused

desc = MemoryDesc.parse
X, TOKENS, VECTOR = desc("200x136:bf16"), desc("4x50x136:bf16"), desc("136:f32")
IMAGE = desc("9x72x19x17:bf16:nhwc")
MATMUL = Stage(prims.Matmul(desc("200x72:bf16"), desc("72x136:bf16:ba"), VECTOR))
DGRAD = prims.Convolution(IMAGE, desc("40x72x1x1:bf16:nhwc"), prop="backward_data")
NORM_GRADIENT = Stage(
    prims.BatchNormalization(IMAGE, desc("72:f32"), desc("72:f32"), prop="backward"), links={"diff_dst": "diff_src_1"}
)


def statistics(dtype, taps):
    image = IMAGE.with_dtype(dtype)
    conv = prims.Convolution(
        desc(f"9x64x19x17:{dtype}:nhwc"), desc(f"72x64x{taps}x{taps}:{dtype}:nhwc"), padding=taps // 2
    )
    norm = prims.BatchNormalization(image, desc("72:f32"), desc("72:f32"), prop="forward_training")
    return Composite([Stage(conv), Stage(norm, Attr([post_ops.Eltwise("relu")]), {"src": "dst_0"})])


def masked(residuals, *more):
    dgrad = Stage(DGRAD, Attr([post_ops.Binary("add", IMAGE)] * residuals))
    relu = Stage(prims.Eltwise(IMAGE, "relu", prop="backward_data"), links={"diff_dst": "diff_src_0"})
    return Composite([dgrad, relu, *more], ["diff_src_0"])


def step(op, *operands, dtype="bf16", constants=()):
    return Step(op, operands, dtype, "f32", constants)


SWIGLU_BACKWARD = [step("mul", 0, 2), step("swish_backward", 3, 1, constants=(1, 0))]
SWIGLU_BACKWARD += [step("swish", 1, constants=(1, 0)), step("mul", 0, 5)]
WITH_SUM = [step("mul", 0, 2), step("gelu_erf_backward", 3, 1, constants=(0, 0)), step("reduce_sum", 4, dtype="f32")]
WITH_SUM += [step("copy", 5, dtype="f32")]
TAILS = {
    "second result": Composite([MATMUL, Stage(prims.Eltwise(TOKENS, "gelu_erf"), links={"src": "dst_0"})]),
    "two gradients": Composite(
        [MATMUL, Stage(Fused([X] * 3, SWIGLU_BACKWARD, [4, 6], [X, X]), links={"src0": "dst_0"})], ["dst_0"]
    ),
    "gradient and its sum": Composite(
        [MATMUL, Stage(Fused([X, X, VECTOR], WITH_SUM, [4, 6], [X, desc("1x136:f32")], [0]), links={"src0": "dst_0"})],
        ["dst_0"],
    ),
    "sum": Composite([MATMUL, Stage(prims.Reduction(TOKENS, "sum", (0, 1)), links={"src": "dst_0"})]),
    "mask": masked(0),
    "a norm's gradient": masked(0, NORM_GRADIENT),
    "residual and a norm's gradient": masked(1, NORM_GRADIENT),
    "statistics": statistics("bf16", 1),
    "statistics with a halo": statistics("f16", 3),
}


@pytest.fixture(params=["emulator:sm_90a", pytest.param("gpu", marks=pytest.mark.gpu)])
def hopper(request):
    if not (engine := prims.Engine(request.param)).target.features.wgmma:
        pytest.skip("it needs Hopper")
    return engine


def instances(op, engine, *patterns):
    first = prims.PrimitiveDesc(op, engine, impl="hopper:composite")
    found = {pd.instance_name: pd for pd in first.alternatives()}
    return [found[name] for name in found if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", TAILS)
def test_a_product_with_its_tail(name, hopper, sample, exhaustive):
    if hopper.kind != "gpu" and not exhaustive and not any(word in name for word in (" and ", "two", "halo")):
        pytest.skip("a longer tail covers it")
    found = instances(TAILS[name], hopper, "*_sliding" if "halo" in name else "*")
    checker = testing.Checker(found[0])
    reports = {pd.instance_name: checker.check(pd) for pd in sample(found, 4 if hopper.kind == "gpu" else 1)}
    assert not {instance: report.message for instance, report in reports.items() if not report}


@pytest.mark.parametrize(
    ("image", "hidden"),
    [
        ("3x144x9x7:bf16", 6),
        pytest.param("70x24x30x41:f16", 10, marks=pytest.mark.exhaustive),
        ("20x1520x1x3:bf16", 72),
    ],
)
def test_squeeze_and_excitation_is_one_launch(image, hidden, hopper):
    def block(x, first, second, bias):
        means = ops.reduction(x, "mean", (2, 3), keepdims=True)
        inner = ops.eltwise(ops.convolution(means, first), "swish").reshape(len(x), -1)
        gate = ops.eltwise(ops.inner_product(inner, second, bias), "logistic")
        return ops.eltwise(x * gate[..., None, None] + x, "relu")

    x = desc(f"{image}:nhwc")
    first, second, bias = (
        MemoryDesc(dims, x.dtype) for dims in [(hidden, x.dims[1], 1, 1), (x.dims[1], hidden), x.dims[1:2]]
    )
    pd = prims.PrimitiveDesc(prims.Graph.trace(block, x=x, first=first, second=second, bias=bias), hopper)
    assert [step.pd.impl_name for step in pd.plan.steps] == ["hopper:squeeze_excite"], pd.explain()
    assert (report := testing.check(pd)), report.message


def test_rows_and_the_sums_of_their_columns_take_one_pass(kernel_engine):
    rows = desc("700x136:f32")
    steps = [step("mul", 0, 1, dtype="f32"), step("reduce_sum", 2, dtype="f32"), step("sub", 0, 3)]
    first = Stage(Fused([rows, rows], steps, [4, 2], [rows.with_dtype("bf16"), rows], [1]))
    sums = [Stage(prims.Reduction(dst, "sum", 0), links={"src": f"dst{i}_0"}) for i, dst in enumerate(first.op.dsts)]
    pd = prims.PrimitiveDesc(Composite([first, *sums], ["dst1_0"]), kernel_engine)
    assert pd.impl_name == "generic:column_sums" and testing.check(pd)


def casts_and_updates():
    weights = [desc(text) for text in ("7x3:f32", "3000:f32", "8x5x3x3:f32:nhwc", "1:f32")]
    stages = [Stage(prims.Reorder(each, each.like(dtype="bf16"))) for each in weights * 30]
    stages += [Stage(prims.Binary(desc(f"{size}:f32"), desc("scalar:f32"), "mul")) for size in (64, 256, 2050)]
    return Composite([*stages, Stage(prims.Reorder(desc("64x64:f32"), desc("64x64:f32:ba")))])


def test_alike_stages_share_a_launch(kernel_engine):
    pd = prims.PrimitiveDesc(casts_and_updates(), kernel_engine)
    assert pd.impl_name == "generic:foreach" and len(list(pd.plan.launches())) <= 6
    assert testing.check(pd)


def test_any_composite_runs_stage_by_stage(kernel_engine):
    assert testing.check(prims.PrimitiveDesc(TAILS["gradient and its sum"], kernel_engine, impl="nested:composite"))


def test_a_misaligned_pointer_falls_back_within_the_scratchpad():
    pd = prims.PrimitiveDesc(TAILS["two gradients"], prims.Target.named("sm_90a"))
    assert pd.impl_name == "hopper:composite"
    assert pd.for_addresses(dict.fromkeys(pd.parameters, 0) | {"dst0_1": 2}).impl_name == "nested:composite"


@pytest.mark.parametrize("name", TAILS)
def test_it_is_a_case(name):
    assert from_case(to_case(TAILS[name]))[0] == TAILS[name]


def test_a_link_must_be_the_same_bytes():
    with pytest.raises(prims.InvalidArguments, match="cannot be the earlier output 'dst_0'"):
        Composite([MATMUL, Stage(prims.Eltwise(desc("200x128:bf16"), "relu"), links={"src": "dst_0"})])
