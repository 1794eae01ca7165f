"""The kernels of the fused kind against its reference."""

import pickle

import numpy
import pytest

import prims
from prims import testing
from prims.impls.fused.catch_all import FusedCatchAll
from prims.impls.fused.rows import FusedRows
from prims.impls.fused.runs import FusedRuns
from prims.kinds.algorithms import COARSE
from prims.kinds.cases import from_case, to_case
from prims.kinds.elementwise.expression import Step
from prims.kinds.elementwise.fused import Fused
from prims.testing.expected import Expectations
from prims.testing.rule import rule_for
from prims.testing.sampling import everything

T = prims.MemoryDesc.parse
H100 = prims.Target.named("sm_90a")


def centred(text, axes, results=(7, 2, 3)):
    """x + bias, its maximum, and the elements less that over the sum of their squares. Two rounds of reductions."""
    x = T(text)
    steps = [Step("add", [0, 1], x.dtype, "f32"), Step("reduce_max", [2], "f32", "f32")]
    steps += [Step("sub", [2, 3], "f32", "f32"), Step("square", [4], "f32", "f32", [0, 0])]
    steps += [Step("reduce_sum", [5], "f32", "f32"), Step("div", [4, 6], x.dtype, "f32")]
    row = prims.MemoryDesc([1 if axis in axes else size for axis, size in enumerate(x.dims)], "f32")
    dsts = [row if value in (3, 6) else x.like() for value in results]
    return Fused([x, prims.MemoryDesc(x.dims[-1:], "f32")], steps, results, dsts, axes)


def gated(gate, up, alpha=1.0):
    steps = [Step("swish", [0], "f16", "f32", [alpha, 0]), Step("mul", [2, 1], "f16", "f32")]
    return Fused([T(gate), T(up)], steps, [3, 2], [T(up).like(), T(up).like(dtype="f32")])


rarely = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("op", "instance"),
    [
        (gated("70x136:f16:ba", "70x136:f16"), "generic:fused_vectorized/vector"),
        (centred("3x5x6:f16:aBc4b", [1]), "generic:fused"),
        (centred("2x40001:f16", [1]), "generic:fused_rows/streamed"),
        pytest.param(gated("3:f16", "2x3x5x3:f16:nChw8c"), "generic:fused_vectorized/vector", marks=rarely),
        pytest.param(centred("9x1001:f16", [1]), "generic:fused_rows/resident", marks=rarely),
        pytest.param(centred("9000x8:f32", [0]), "generic:fused_rows/streamed", marks=rarely),
        pytest.param(centred("90000x3:f16", [1]), "generic:fused_rows/resident", marks=rarely),
        pytest.param(centred("700x16x7x7:f16", [0, 2, 3]), "generic:fused_rows/streamed", marks=rarely),
        pytest.param(centred("300x400:f32", [0, 1], results=[6]), "generic:fused_rows/streamed", marks=rarely),
        pytest.param(centred("2x16x9x8:f16:nChw8c", [1]), "generic:fused_rows/resident", marks=rarely),
    ],
)
def test_each_loop(kernel_engine, op, instance):
    pd = prims.PrimitiveDesc(op, kernel_engine, skip="hopper:*")
    assert pd.instance_name == instance
    checker = testing.Checker(pd)
    for in_place in (None, *testing.checker.aliases(pd)):
        assert (report := checker.check(pd, in_place=in_place)), report.message


def test_a_cluster_holds_a_long_row(sm90_engine):
    assert testing.assert_correct(centred("2x40001:f16", [1]), sm90_engine, impl="hopper:*") == [
        "hopper:fused/resident"
    ]


@rarely
@pytest.mark.parametrize("cls", [FusedRuns, FusedRows, FusedCatchAll])
def test_random_expressions(kernel_engine, cls):
    testing.check_impl(cls, kernel_engine, count=16)


def test_the_reference_passes_its_rule_and_the_bounds_are_sharp():
    sharp = []
    for op, attr, _ in testing.problems("fused", 40):
        assert from_case(to_case(op))[0] == op == pickle.loads(pickle.dumps(op))
        pd = prims.PrimitiveDesc(op, "cpu")
        assert (report := testing.check(pd)), f"{report.message}\n{pd.case_line()}"
        value, error = Expectations(rule_for(op, attr), testing.make_inputs(pd)).at(everything(op.dims))[0].estimate
        sharp.append((error <= 1e-3 * abs(value) + 1e-5).mean() > 0.9)
    assert sum(sharp) > 32


def test_sizes_and_constants_are_launch_arguments():
    ops = [gated(f"{rows}x64:f16", f"{rows}x64:f16", alpha) for rows, alpha in ((8, 1), (999, 1.702))]
    assert len({launch.source for op in ops for launch in prims.PrimitiveDesc(op, H100).plan.launches()}) == 1


def test_values_that_outlive_a_reduction_get_registers():
    """Four sources are all read again after the sum, so a thread takes fewer elements of each."""

    def threads(last):
        x = T("4096x4096:f32")
        steps = [Step("add", pair, "f32", "f32") for pair in ([0, 1], [4, 2], [5, 3])]
        steps += [Step("reduce_sum", [6], "f32", "f32")]
        steps += [Step("mul", [7 + index, value], "f32", "f32") for index, value in enumerate(last)]
        (launch,) = prims.PrimitiveDesc(Fused([x] * 4, steps, [7 + len(last)], [x], [1]), H100).plan.launches()
        return launch.grid * launch.block

    assert threads([0, 1, 2, 3]) == 2 * threads([6])


X, ROW = T("4x6:f32"), T("4x1:f32")
TOTAL, COPY = Step("reduce_sum", [0], "f32", "f32"), Step("copy", [0], "f32", "f32")


@pytest.mark.parametrize(
    ("describe", "message"),
    [
        (lambda: Step("add", [0], "f32", "f32"), "add takes 2 operands and 0 constants"),
        (lambda: Step("copy", [0], "f32", "f16"), "computes in f32, f64 or s64"),
        (lambda: Fused([X], [COPY.replace(operands=[1])], [1], [X]), "reads a later one"),
        (lambda: Fused([X], [COPY], [2], [X]), "which no step gives"),
        (lambda: Fused([X], [TOTAL], [1], [X]), "need axes"),
        (lambda: Fused([X], [TOTAL, COPY], [2], [ROW], [1]), r"dst0 has dims \(4, 1\)"),
        (lambda: Fused([X] * 16, [COPY], [16], [X]), "at most 16 tensors"),
        (lambda: prims.PrimitiveDesc(Fused([X], [COPY], [1], [X]), "cpu", prims.Attr(dropout=True)), "no dropout"),
    ],
)
def test_bad_descriptors(describe, message):
    with pytest.raises(prims.InvalidArguments, match=message):
        describe()


@pytest.mark.parametrize("alg", COARSE)
def test_a_coarse_activation_is_right_on_every_value(alg, kernel_engine):
    x = prims.MemoryDesc((2**16,), "bf16")
    values = numpy.arange(2**16, dtype="u2").view(x.dtype.numpy)
    step = Step(alg, [1, 0] if alg.endswith("backward") else [0], "bf16", "f32", [1, 0])
    pd = prims.PrimitiveDesc(Fused([x, x], [step], [2], [x]), kernel_engine)
    assert "eltwise_coarse::" in next(pd.plan.launches()).source
    assert (report := testing.check(pd, inputs={"src0": values, "src1": 1})), report.message
