"""`check_impl`, and the generators and rules that a plugin's kind can bring."""

import numpy
import pytest

import prims
from prims import MemoryDesc as Desc
from prims import testing
from prims.dispatch import registry
from prims.impls.reference.base import Reference
from prims.kinds import catalog
from prims.kinds.operation import forward_table

KERNEL = """
extern "C" __global__ void relu(const float* x, float* y, long long n) {
    const long long i = blockIdx.x * 256LL + threadIdx.x;
    BODY;
}"""


def relu_plugin(body, accepts=lambda op: op.src.is_dense):
    class Relu(prims.Impl):
        name, kind = "test:relu", "eltwise"

        def init(self, op, attr, target):
            prims.require(op.is_forward and op.alg == "relu" and not op.alpha, "only relu")
            prims.require(op.src.dtype.name == "f32" and op.dst == op.src and accepts(op), "needs dense f32")
            args = [prims.Arg("src"), prims.Arg("dst"), numpy.int64(op.src.size)]
            return prims.Plan([prims.Launch(KERNEL.replace("BODY", body), "relu", op.src.size // 256 + 1, 256, args)])

    return Relu


RIGHT = "if (i < n) y[i] = x[i] < 0 ? 0 : x[i]"


def test_a_right_plugin_passes_and_is_not_left_registered():
    assert len(testing.check_impl(relu_plugin(RIGHT), count=4)) >= 4
    assert "test:relu" not in [candidate.name for candidate in registry.candidates("eltwise", "forward_inference")]


@pytest.mark.parametrize(
    "plugin, complaint",
    [
        (relu_plugin("if (i < n) y[i] = x[i] > 0 ? x[i] : 0"), "expected nan"),
        (relu_plugin("if (i < n / 4 * 4) y[i] = x[i] < 0 ? 0 : x[i]"), "never written"),
        (relu_plugin("if (i <= n) y[i] = x[i % n] < 0 ? 0 : x[i % n]"), "past the end|out of bounds"),
        (relu_plugin("if (i < n) { y[i] = 0; if (!(x[i] < 0)) y[i] = x[i]; }"), "in place on src"),
        (relu_plugin(RIGHT, lambda op: False), "accepted no problem.*needs dense f32"),
        (relu_plugin(RIGHT, lambda op: op.src.dims[7]), "must accept or decline, but raised IndexError"),
    ],
    ids=["swallows NaN", "no tail", "overruns", "not in place", "accepts nothing", "raises"],
)
def test_a_wrong_plugin_fails(plugin, complaint):
    with pytest.raises(AssertionError, match=complaint):
        testing.check_impl(plugin, count=8)


def test_a_plugin_that_ignores_padding_fails():
    with pytest.raises(AssertionError, match="is padding"):
        op = prims.Eltwise(Desc((2, 3), "f32", "aB4b"), "relu")
        testing.check_impl(relu_plugin(RIGHT, lambda op: True), problems=[testing.Problem(op)])


def test_a_built_in_implementation_can_be_checked():
    reference = registry.find("matmul", "forward_inference", "reference:matmul")
    assert len(testing.check_impl(type(reference), count=2)) > 2


@pytest.mark.sampled(12)
@pytest.mark.parametrize("kind", catalog.BUILT_IN)
def test_hard_cases_pass_on_the_cpu(kind):
    for op, attr, inputs in testing.hard_cases(kind):
        testing.assert_correct(op, "cpu", attr, inputs=inputs)


def test_generators_follow_their_seed_and_limits():
    first, again, other = (list(testing.problems("convolution", 30, seed=seed)) for seed in (5, 5, 6))
    assert first == again != other
    assert {problem.op.prop for problem in first} == {"forward_inference", "backward_data", "backward_weights"}
    for op, attr, _ in testing.problems("matmul", 20, dtypes=["f16"], plain=True, attributes=False):
        assert {desc.dtype.name for desc in op.tensors().values()} == {"f16"} and attr == prims.Attr()
    with pytest.raises(prims.InvalidArguments, match="Did you mean 'matmul'"):
        testing.problems("matmull")


class Cube(prims.Operation):
    kind = "cube"
    ARGUMENTS = forward_table(prims.Argument("src"), prims.Argument("dst", is_output=True))

    src: Desc
    dst: Desc

    def __init__(self, src, *, prop="forward_inference", dst=None):
        self._set(prop=self._prop(prop), src=src, dst=dst or src.like())


def cube(impl_name, power):
    class Power(Reference):
        name, kind = impl_name, "cube"

        def compute(self, op, args):
            return {"dst": args.load("src") ** power}

    return Power


def test_a_new_kind_needs_only_a_reference_and_a_generator(monkeypatch):
    monkeypatch.setattr(catalog, "_plugin_kinds", lambda: {"cube": Cube})
    testing.register_generator("cube")(lambda dice: Cube(dice.tensor(dice.dims())))
    with registry.registered(cube("reference:cube", 3)):
        assert len(testing.check_impl(cube("test:right", 3), count=10)) == 10
        with pytest.raises(AssertionError, match="values compared are wrong"):
            testing.check_impl(cube("test:wrong", 5), count=10)
