"""What holds for every problem. Hypothesis picks the seeds of each kind's generator."""

import numpy
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import prims
from prims import MemoryDesc as Desc
from prims import testing
from prims.kinds.cases import from_case, to_case
from prims.kinds.catalog import BUILT_IN, kind_class
from prims.kinds.sequences import INDICES
from prims.runtime.target import TARGETS

CPU = prims.Engine("cpu")
EXAMPLES = settings().max_examples
SEEDS = st.integers(1, 2**32)


def problem(kind, seed, **options):
    return next(testing.problems(kind, seed=seed, **options))


@pytest.mark.parametrize("kind", BUILT_IN)
@settings(max_examples=EXAMPLES // 15)
@given(SEEDS)
def test_every_target_has_an_implementation_that_it_can_launch(kind, seed):
    op, attr, _ = problem(kind, seed)
    assert from_case(to_case(op, attr)) == (op.for_attr(attr), attr)
    for target in TARGETS.values():
        for launch in prims.PrimitiveDesc(op, target, attr).plan.launches():
            first, *rest = numpy.ravel(launch.grid)
            assert 0 < first < 2**31 and max(rest, default=1) < 2**16 and numpy.prod(launch.block) <= 1024


@settings(max_examples=EXAMPLES // 15)
@given(st.sampled_from(BUILT_IN), SEEDS)
def test_every_implementation_that_accepts_agrees_with_the_reference(kernel_engine, kind, seed):
    op, attr, inputs = problem(kind, seed)
    testing.assert_correct(op, kernel_engine, attr, every_instance=False, inputs=inputs)


def run(op, **values):
    pd = prims.PrimitiveDesc(op, CPU)
    old = {name: 0 for name, p in pd.parameters.items() if p.accumulates}
    return testing.run(pd, **old, **{name: values[name] for name, p in pd.parameters.items() if not p.is_output})


def in_f64(fields):
    """The same problem on row-major f64 tensors, less those that follow from the others."""
    found = {}
    for name, value in fields.items():
        if isinstance(value, str) and ":" in value and name not in ("indices", "labels", "positions", *INDICES):
            desc = Desc.parse(value)
            value = str(Desc(desc.dims, "bool" if name == "mask" and not desc.dtype.is_float else "f64"))
        if not name.startswith("diff_") and name not in ("workspace", "loss"):
            found[name] = value
    return found


DIFFERENTIABLE = [kind for kind in BUILT_IN if any("backward" in p for p in kind_class(kind).ARGUMENTS)]


@pytest.mark.parametrize("kind", DIFFERENTIABLE)
@settings(max_examples=EXAMPLES // 10)
@given(SEEDS)
def test_the_backward_pass_is_the_adjoint_of_the_forward_one(kind, seed):
    """<dy, J dx> = <J^T dy, dx>, with J dx from a central difference."""
    problems = testing.problems(kind, 20, seed=seed, dtypes=["f32"], attributes=False)
    fields = next(
        (in_f64(to_case(op)) for op, *_ in problems if not op.is_forward and op.operation_count() < 10**6), None
    )
    assume(fields is not None and not (kind.endswith("convolution") and fields.get("beta")))
    final_states = {"final_state": True} if kind == "rnn" else {}
    backward, forward = (from_case(fields | final_states | change)[0] for change in ({}, {"prop": "forward_training"}))

    rng, rows = numpy.random.default_rng(seed), {row.name: row for row in forward.table()}
    draw = {
        name: rng.uniform(0.2, 1, desc.dims) for name, desc in forward.tensors().items() if not rows[name].is_output
    }
    is_positive = fields.get("alg", "").startswith(("log", "rsqrt", "sqrt", "pow"))
    x = {
        name: values if name == "variance" or is_positive else (values - 0.6) * (2 if "weights_" not in name else 0.3)
        for name, values in draw.items()
    }
    if kind == "top_k":  # a step must not change their order
        x["src"] = rng.permutation(x["src"].size).reshape(x["src"].shape) / max(x["src"].size, 1)
    x |= {"mask": x["mask"] > -0.5} if "mask" in x and not forward.mask.dtype.is_float else {}
    x |= {name: rng.integers(valid.stop, size=x[name].shape) for name in x if (valid := forward.index_range(name))}
    x |= {name: related for name in x if (related := forward.draw_indices(name, rng, False)) is not None}
    y = run(forward, **x)
    assume(all(numpy.isfinite(y[name]).all() for name in y if name != "workspace"))  # a maximum of nothing is -inf
    dy = {name: rng.normal(size=y[name].shape) for name in y if f"diff_{name}" in backward.tensors()}
    gradients = run(backward, **x, **y, **{f"diff_{name}": values for name, values in dy.items()})
    gradients = {name.removeprefix("diff_"): values for name, values in gradients.items()}
    dx = {name: rng.normal(size=x[name].shape) for name in gradients if name in x}

    step = 1e-8
    above, below = (run(forward, **x | {name: x[name] + sign * step * dx[name] for name in dx}) for sign in (1, -1))
    terms = [((above[name] - below[name]) / (2 * step) * dy[name]).ravel() for name in dy]
    adjoint = sum((gradients[name] * dx[name]).sum() for name in dx)
    size = numpy.linalg.norm(numpy.concatenate(terms))
    assert sum(map(numpy.sum, terms)) == pytest.approx(adjoint, abs=1e-4 * size + 1e-5), fields
