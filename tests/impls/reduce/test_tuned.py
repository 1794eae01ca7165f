"""Softmax, reduction and the normalizations as row reductions, and the normalizations' catch-all."""

import dataclasses
import itertools
from unittest import mock

import numpy
import pytest

import prims
from prims import testing
from prims.dispatch import registry
from prims.dispatch.program import kernel_source
from prims.harness.readers import suites
from prims.impls.reduce import planner, tiles
from prims.kinds.cases import from_case
from prims.runtime.compilers import compile_kernel

H100 = prims.Target.named("sm_90a")
NORMALIZATIONS = ["batch_normalization", "group_normalization", "layer_normalization"]
KINDS = ["softmax", "reduction", *NORMALIZATIONS]
TRAINING, BACKWARD = {"prop": "forward_training"}, {"prop": "backward"}
SHIFTED = {"post_ops": [{"eltwise": {"alg": "linear", "alpha": 2, "beta": 1}}]}


def problem(kind, src, **fields):
    """A normalization gets a scale and a shift."""
    if kind in ("softmax", "reduction"):
        return from_case({"kind": kind, "src": src, **fields})
    parameter = f"{prims.MemoryDesc.parse(src).dims[-1 if kind == 'layer' else 1]}:f32"
    return from_case({"kind": f"{kind}_normalization", "src": src, "scale": parameter, "shift": parameter, **fields})


def fused(desc):
    post_ops = [{"binary": {"alg": "mul", "desc": desc}}, {"eltwise": {"alg": "relu"}}]
    return {"post_ops": post_ops, "scales": {"src": {}, "dst": {}}}


def tuned_impl(op):
    return next(entry for entry in registry.candidates(op.kind, op.prop) if entry.name.endswith("_lines")).load()


def check_as_large(engine, op, attr, instance, inputs=None):
    """Checks the plan for a GPU so small that the problem gets the shapes of a large one, in place where it can be."""

    class OnTwoSms(type(tuned_impl(op))):
        name, worth_tuning = "test:two_sms", 0

        def instances(self, op, attr, target):
            return super().instances(op, attr, dataclasses.replace(target, sm_count=2))

    with (
        registry.registered(OnTwoSms),
        mock.patch.object(tiles, "_SMALL_BYTES", 0),
        mock.patch.object(planner, "_WORTH_A_KERNEL", 0),
    ):
        pd = prims.PrimitiveDesc(op, engine, attr, impl=f"{OnTwoSms.name}/{instance}")
        checker = testing.Checker(pd, inputs=inputs)
        report = checker.check(pd, in_place=next(iter(testing.checker.aliases(pd)), None))
    assert report, report.message
    return [launch.entry for launch in pd.plan.launches()]


SINGLE_PASS = {
    "peeled rows": problem("softmax", "77x197:f16"),
    "rows over several warps": problem("softmax", "5x2312:bf16", log=True, attr=fused("2312:f16")),
    "columns": problem("softmax", "3x21x44:f32", axis=1),
    "columns over several warps": problem("softmax", "2x150x24:f16", axis=1, **BACKWARD),
    "gaps and f64": problem("softmax", "9x30:f64:strides=-32,1:offset=256", log=True, **BACKWARD),
    "peeled rows with parameters": problem("layer", "3x11x101:bf16", attr=fused("3x1x101:bf16"), **TRAINING),
    "rms in columns": problem("layer", "2x12x5x7:f32:nhwc", rms=True, **TRAINING),
    "groups": problem("group", "3x12x6x8:f16", groups=3, **TRAINING),
    "a channel in extents": problem("batch", "5x6x24:f16", relu=True, src1="5x6x24:f16", **TRAINING),
    "a channel's gradients": problem("batch", "5x6x24:f16", relu=True, src1="5x6x24:f16", **BACKWARD),
    "groups' gradients in segments": problem("group", "3x12x6x8:f16", groups=4, **BACKWARD),
    "groups that are peeled": problem("group", "3x9x7x7:f16", groups=3, **TRAINING),
    "channels that end inside vectors": problem("group", "3x16x7x7:f16", groups=2, **BACKWARD),
    "rows over three warps": problem("softmax", "7x2800:f16"),
    "rows of 2": problem("softmax", "5x60x2:bf16", attr=fused("60x1:f32")),
    "rows of 3": problem("softmax", "1100x3:f32", **BACKWARD),
    "rows of 6 with parameters": problem("layer", "100x6:f16", **TRAINING),
    "two kinds of block": problem("batch", "8x16x5:f16:ABc4a8b", **TRAINING),
    "blocks": problem("softmax", "3x32x5:f16:aBc8b", axis=1, attr=fused("32x1:f32")),
    "a broadcast gradient": problem("layer", "9x64:f32", diff_dst="9x64:f32:strides=0,0", prop="backward_data"),
    "persistent rows": problem("layer", "301x264:bf16", **BACKWARD),
    "persistent columns": problem("layer", "7x24x9x13:f16:nhwc", rms=True, **BACKWARD),
}
TWO_PASS = {
    "split peeled rows": (problem("softmax", "2x41003:f32"), 3),
    "split columns' gradient": (problem("softmax", "700x96:f32", axis=0, **BACKWARD), 3),
    "a split sum of everything": (problem("reduction", "83x1001:f16", alg="mean", dst_dtype="f32"), 2),
    "alternating axes": (problem("reduction", "3x5x7x40:s8", alg="sum", axis=[1, 3], dst_dtype="s32"), 1),
    "short inner axes": (problem("reduction", "700x12x4:f32", alg="norm_lp_sum", p=3, axis=[0, 2]), 2),
    "columns with post-ops": (problem("reduction", "33x24:bf16", alg="max", axis=0, attr=fused("24:f32")), 1),
    "rows of 2": (problem("reduction", "600x2:f16", alg="max", axis=1), 1),
    "padded blocks": (problem("reduction", "6x20x9:f16:ABc4a8b", alg="mean", axis=2, attr=SHIFTED), 3),
    "a mean of bytes": (problem("reduction", "2x16x9x9:u8:nhwc", alg="mean", axis=[2, 3], dst_dtype="u8"), 1),
    "a padded sum": (problem("reduction", "3x20x9:f32:aBc8b", alg="mean", axis=1), 1),
    "split columns of s64": (problem("reduction", "9000x6:s64", alg="sum", axis=0), 2),
    "channels last": (problem("batch", "9x24x26x27:f16:nhwc", **TRAINING), 3),
    "an odd image": (problem("batch", "20x5x19x19:f16", **BACKWARD), 3),
    "a small odd image": (problem("batch", "90x8x7x7:f16", **BACKWARD), 3),
    "a small odd image's statistics": (problem("batch", "90x8x7x7:f16", **TRAINING), 3),
    "a broadcast gradient": (problem("softmax", "9x64:f32", diff_dst="9x64:f32:strides=0,1", **BACKWARD), 2),
    "global statistics": (problem("batch", "3x4x99:f32", global_stats=True, relu=True), 1),
    "groups of odd channels": (problem("group", "2x40x9x11:f16:nhwc", groups=8), 3),
    "groups within blocks": (problem("group", "2x32x37:f16:aBc16b", groups=8, **TRAINING), 3),
    "groups' gradients": (problem("group", "3x12x67:f32", groups=4, **BACKWARD), 4),
    "long layers' gradients": (problem("layer", "5x520:f16", **BACKWARD), 3),
}


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", SINGLE_PASS)
def test_single_pass(kernel_engine, name):
    check_as_large(kernel_engine, *SINGLE_PASS[name], "resident")


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", TWO_PASS)
def test_two_pass(kernel_engine, name):
    (op, attr), launches = TWO_PASS[name]
    assert len(check_as_large(kernel_engine, op, attr, "streamed")) == launches


@pytest.mark.parametrize("name", ["rows over several warps", "columns over several warps"])
def test_warps_of_64_lanes(name):
    check_as_large("emulator:gfx942", *SINGLE_PASS[name], "resident")


def test_tiles_of_minus_infinity_do_not_spoil_a_split_row(kernel_engine):
    (op, attr), _ = TWO_PASS["split peeled rows"]
    rows = numpy.full(op.src.dims, -numpy.inf)
    rows[1, -2:] = 10_000
    check_as_large(kernel_engine, op, attr, "streamed", {"src": rows})


def test_split_columns_of_minus_infinity_can_give_zeros(kernel_engine):
    op, attr = problem("softmax", "5000x12:f32", axis=0, inf_as_zero=True)
    assert len(check_as_large(kernel_engine, op, attr, "streamed")) == 3


def test_a_two_pass_variance_survives_a_large_mean(kernel_engine):
    (op, attr), _ = TWO_PASS["channels last"]
    values = 2000 + numpy.random.default_rng(0).integers(3, size=op.src.dims)
    check_as_large(kernel_engine, op, attr, "streamed", {"src": values, "scale": 1, "shift": 0})


EXTREMES = {
    "inner": problem("layer", "4x1369:f32", **TRAINING),
    "outer": problem("batch", "300x4:f32", **TRAINING),
    "groups": problem("group", "4x6x50:f32:nwc", groups=1, **TRAINING),
    "split": problem("layer", "4x40000:bf16", **TRAINING),
    "f64": problem("layer", "4x1369:f64", **TRAINING),
    "rms": problem("layer", "4x1369:f32", rms=True, **TRAINING),
}


def every_result(engine, op, attr, **inputs):
    """The outputs of the reference, and of every instance that a large problem would have."""

    class AtAnySize(type(tuned_impl(op))):
        name, worth_tuning = "test:any_size", 0

    with registry.registered(AtAnySize):
        for pd in (prims.PrimitiveDesc(op, "cpu", attr), *prims.PrimitiveDesc(op, engine, attr).alternatives()):
            if not pd.impl_name.endswith("_lines"):
                yield pd.instance_name, testing.run(pd, **inputs)


def for_each_statistic(op, values):
    return op.spread("mean", numpy.reshape(values, op.statistics_dims))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", [name for name in EXTREMES if name != "rms"])
def test_a_constant_row_gives_exactly_its_shift(kernel_engine, name):
    op, attr = EXTREMES[name]
    constants = numpy.array([9876.543, 7654321, -3e38, 1e-30]).astype(op.src.dtype.numpy)
    for instance, out in every_result(kernel_engine, op, attr, src=for_each_statistic(op, constants), scale=3, shift=2):
        assert (out["dst"] == 2).all() and not out["variance"].any(), instance
        assert out["mean"].ravel().tolist() == constants.tolist(), instance


def test_a_constant_row_with_a_scale_gives_zeros(kernel_engine):
    op, attr = problem("batch", "300x4:s8", dst_dtype="f32", attr={"scales": {"src": {}}})
    for instance, out in every_result(kernel_engine, op, attr, src=113, src_scale=87.654, scale=1, shift=0):
        assert not out["dst"].any(), instance


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", EXTREMES)
def test_squares_that_overflow_give_the_right_values(kernel_engine, name):
    """Row 1 overflows only in the sum of its squares, and row 3 not at all."""
    op, attr = EXTREMES[name]
    sizes = numpy.array([2.0**600, 2.0**509, 2.0**1000, 1] if name == "f64" else [2.0**65, 2.0**61, 2.0**100, 1])
    unit = numpy.random.default_rng(0).integers(-3, 5, op.src.dims).astype(float)
    centred = unit - (0 if op.rms else op.spread("mean", op.average(unit)))
    variance = op.average(centred**2)
    inputs = {"src": unit * for_each_statistic(op, sizes), "scale": 1, "shift": 0}
    for instance, out in every_result(kernel_engine, op, attr, **inputs):
        expected, rtol = centred / op.spread("mean", variance) ** 0.5, 2**-8 if name == "split" else 1e-5
        numpy.testing.assert_allclose(out["dst"].astype(float), expected, rtol, 1e-6, err_msg=instance)
        saved = variance.ravel() * [numpy.inf, sizes[1] ** 2, numpy.inf, 1]
        numpy.testing.assert_allclose(out["variance"].ravel(), saved, 1e-5, err_msg=instance)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["inner", "outer", "groups", "rms"])
def test_a_variance_that_overflowed_gives_nan_gradients(kernel_engine, name):
    op = EXTREMES[name][0].replace(prop="backward")
    inputs = {"src": 3e19, "diff_dst": 1, "variance": numpy.inf, "scale": 1} | ({} if op.rms else {"mean": 0})
    for instance, out in every_result(kernel_engine, op, prims.Attr(), **inputs):
        assert numpy.isnan(out["diff_src"]).all() and numpy.isnan(out["diff_scale"]).all(), instance


@pytest.mark.parametrize(
    "row, result, passes",
    [([9876.543] * 4, 0, True), ([9876.543] * 4, 1e-9, False), ([9876.543] * 4, numpy.nan, False)]
    + [([3e19, -3e19] * 2, result, passes) for result, passes in (([1, -1] * 2, True), (numpy.nan, True), (0, False))],
)
def test_the_checker_takes_no_plausible_wrong_number(row, result, passes):
    pd = prims.PrimitiveDesc(prims.LayerNormalization(prims.MemoryDesc((4,), "f32")), "cpu")
    outputs = {"dst": numpy.broadcast_to(numpy.float32(result), 4)}
    assert bool(testing.Checker(pd, inputs={"src": row}).check(pd, execute=lambda *_: outputs)) == passes


@pytest.mark.parametrize("src", ["40x96:f32", "9x2000:f32", "2x24x6:f32:acb"])
def test_rows_that_are_read_again_leave_their_neighbours_alone(kernel_engine, src):
    """In place too, where the neighbours' results have replaced their inputs by then."""
    op, attr = problem("layer", src, **TRAINING)
    rows = numpy.random.default_rng(0).normal(size=op.src.dims)
    pd = prims.PrimitiveDesc(op, kernel_engine, attr)
    before = testing.run(pd, src=rows, scale=1, shift=0)["dst"]
    rows[..., 1, :], rows[..., 2, :] = 9876.543, 3e19 * rows[..., 2, :]
    check_as_large(kernel_engine, op, attr, "resident", {"src": rows, "scale": 1, "shift": 0})
    after = testing.run(pd, src=rows, scale=1, shift=0)["dst"]
    assert (after[..., 4:, :] == before[..., 4:, :]).all()


def test_a_large_first_element_costs_the_others_no_precision(kernel_engine):
    op, attr = EXTREMES["inner"]
    rows = numpy.random.default_rng(0).normal(size=op.src.dims)
    rows[:, 0] = 1e6
    rows[2:] *= 1e14  # the squares of the last two overflow
    for instance in ("resident", "streamed"):
        check_as_large(kernel_engine, op, attr, instance, {"src": rows, "scale": 1, "shift": 0})


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype, sizes", [("f32", [1e19, 1e-25, 1, 0]), ("f64", [1e200, 1e-200, 1, 0])])
@pytest.mark.parametrize("p", [2, 50])
def test_norms_neither_overflow_nor_vanish(kernel_engine, dtype, sizes, p):
    op, attr = problem("reduction", f"4x60000:{dtype}", alg="norm_lp_sum", axis=1, p=p)
    expected = numpy.multiply(sizes, (20_000 * (3.0**p + 4.0**p)) ** (1 / p))
    for instance, out in every_result(kernel_engine, op, attr, src=numpy.outer(sizes, [3, -4, 0] * 20_000)):
        numpy.testing.assert_allclose(out["dst"], expected, 1e-5, err_msg=instance)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "src, alg, values, expected",
    [
        ("300:u8", "sum", 200, 60_000),
        ("70000:u16", "sum", 65_535, 4_587_450_000),
        ("70000:s64", "max", 2**60 + numpy.arange(70_000), 2**60 + 69_999),
        ("3:s64", "max", -(2**63), -(2**63)),
        ("3:s64", "min", [2**63 - 1, 2**63 - 2, 2**63 - 1], 2**63 - 2),
        ("4:s64", "sum", [2**62, 2**62, -(2**62), 1], 2**62 + 1),
        ("39:s16", "mul", -3, -(3**39)),
        ("41:s16", "mul", -3, -(2**63)),
    ],
)
def test_integer_results_are_exact_in_s64(kernel_engine, src, alg, values, expected):
    op, attr = problem("reduction", src, alg=alg)
    assert prims.PrimitiveDesc(op, H100).impl_name == "generic:reduction_lines"
    for instance, out in every_result(kernel_engine, op, attr, src=values):
        assert out["dst"].item() == expected, instance


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", KINDS)
def test_random_problems_of_16_and_64_bit_integers(kernel_engine, kind, exhaustive):
    for op, attr, _ in testing.problems(kind, 40 if exhaustive else 2, dtypes=["s16", "u16", "s64"]):
        testing.assert_correct(op, kernel_engine, attr)


@pytest.mark.parametrize("sm_count, cluster", [(132, 8), (7, 4), (2, 2), (1, 1)])
def test_a_cluster_fits_its_slice_of_the_gpu(sm_count, cluster):
    plan = prims.PrimitiveDesc(
        problem("softmax", "512x32768:bf16")[0], dataclasses.replace(H100, sm_count=sm_count)
    ).plan
    assert [launch.cluster for launch in plan.launches()] == [cluster]


def test_a_misaligned_pointer_falls_back_on_single_elements(kernel_engine):
    op, attr = problem("softmax", "512x64:f16:offset=1")
    testing.assert_correct(op, kernel_engine, impl="generic:softmax_lines", every_instance=False)
    assert set(prims.PrimitiveDesc(op, H100, attr, impl="*/unaligned").plan.alignments().values()) == {1}


@pytest.mark.parametrize(
    "op, attr",
    [
        problem(
            "batch", "2x3x5:f16:aBc4b", relu=True, src1="2x3x5:s8", mean="3:f32:A2a", global_stats=False, **TRAINING
        ),
        problem("group", "2x6x5:bf16:aBc4b", groups=2, attr={"scales": {"src": {"axes": 1}}}, **BACKWARD),
        problem("layer", "3x33:u4", rms=True, dst_dtype="f32", variance="3:f16"),
    ],
    ids=NORMALIZATIONS,
)
def test_the_catch_all_takes_what_the_tuned_kernels_decline(kernel_engine, op, attr):
    assert testing.assert_correct(op, kernel_engine, attr) == ["generic:normalization"]


def test_without_a_scratchpad_long_rows_go_to_the_catch_all():
    op, _ = problem("batch", "64x64x56x56:f16:nhwc", **TRAINING)
    assert prims.PrimitiveDesc(op, H100, prims.Attr(max_scratchpad=0)).impl_name == "generic:normalization"


@pytest.mark.parametrize(
    "described, instance, launches",
    [
        (problem("softmax", "4096x8000:bf16"), "generic:softmax_lines/resident", 1),
        (problem("softmax", "512x128256:bf16"), "hopper:softmax/resident", 1),
        (problem("softmax", "8x1000000:f32"), "generic:softmax_lines/streamed", 3),
        (problem("group", "32x320x64x64:f16", groups=32), "hopper:normalization/resident", 1),
        (problem("group", "32x320x64x64:f16:nhwc", groups=32), "generic:normalization_lines/streamed", 3),
        (problem("layer", "8192x1024:bf16", **BACKWARD), "generic:normalization_lines/resident", 2),
    ],
)
def test_a_row_is_read_once_where_it_fits(described, instance, launches):
    pd = prims.PrimitiveDesc(described[0], H100)
    assert (pd.instance_name, len(pd.plan.steps)) == (instance, launches)


def test_a_grid_that_loops_has_no_pdl():
    for op, _ in (
        problem("reduction", "9000x4000:f32", alg="sum", axis=0),
        problem("layer", "9000x4000:f32", **BACKWARD),
    ):
        assert [launch.early_start for launch in prims.PrimitiveDesc(op, H100).plan.launches()] == [False, True]


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@pytest.mark.parametrize(
    "kind, src, fields",
    [
        ("softmax", "12x{0}x{0}:f16", {}),
        ("group", "2x128x{0}x{1}:f16", {"groups": 32}),
        ("group", "2x128x{0}x{1}:f16:nhwc", {"groups": 32}),
        ("batch", "8x64x{0}x{1}:f16:nhwc", TRAINING),
        ("reduction", "{1}x{0}x768:f32", {"alg": "mean", "axis": 1}),
    ],
)
def test_a_layer_reaches_few_kernels(target, kind, src, fields, exhaustive):
    sizes = numpy.random.default_rng(0).integers(16, 512, (200 if exhaustive else 40, 2))
    pds = [
        prims.PrimitiveDesc(problem(kind, src.format(*each), **fields)[0], prims.Target.named(target)) for each in sizes
    ]
    assert len({launch.source for pd in pds for launch in pd.plan.launches()}) <= 10


def test_the_number_of_rows_does_not_change_the_kernel():
    plans = [prims.PrimitiveDesc(problem("layer", f"{rows}x1024:bf16")[0], H100).plan for rows in (3000, 3001, 70_000)]
    assert len({launch.source for plan in plans for launch in plan.launches()}) == 1


@pytest.mark.parametrize("name", ["layer_norm bf16 32768x4096", "layer_norm_bwd bf16 32768x4096"])
def test_the_fullest_kernels_do_not_spill(name):
    pytest.importorskip("cuda.bindings.nvrtc")
    case = next(case for case in suites.built_in("bandwidth") if case.name == name)
    launch = next(case.describe(H100).plan.launches())
    assert compile_kernel(kernel_source(launch), H100).resources(launch.entry).stack_bytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [0, 1, None])
def test_every_run_gives_the_same_bits(axis):
    import cupy

    x = cupy.random.default_rng(0).standard_normal((3001, 4099), cupy.float32)
    assert len({prims.ops.reduction(x, "sum", axis).get().tobytes() for _ in range(20)}) == 1


@pytest.mark.parametrize(
    "op, attr",
    [
        problem("softmax", "5x50257:f16"),
        problem("softmax", "3x60000:f32", log=True, **BACKWARD),
        problem("layer", "300x24000:bf16", **BACKWARD),
        problem("group", "2x20x80x80:f16", groups=2, **TRAINING),
        problem("batch", "9x4x56x56:f32", relu=True, **BACKWARD),
    ],
)
def test_clusters(op, attr, hopper):
    testing.assert_correct(op, hopper, attr, impl="hopper:*")


@pytest.mark.parametrize("rms", [False, True])
def test_clusters_on_constant_and_huge_rows(sm90_engine, rms):
    op, attr = problem("layer", "3x20001:f32", rms=rms, **TRAINING)
    rows = numpy.stack([numpy.resize(row, 20_001) for row in (9876.543, [3e19, -3e19], [5e18, 1])])
    pd = prims.PrimitiveDesc(op, sm90_engine, attr, impl="hopper:*")
    dst = testing.run(pd, src=rows, scale=1, shift=0)["dst"]
    numpy.testing.assert_allclose(dst, prims.ops.layer_normalization(rows, rms=rms), 1e-5, 1e-12)
    assert rms or not dst[0].any()


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_random_problems_and_hard_cases(kernel_engine, kind):
    for op, attr, inputs in itertools.chain(testing.problems(kind, 40), testing.hard_cases(kind)):
        testing.assert_correct(op, kernel_engine, attr, inputs=inputs)
