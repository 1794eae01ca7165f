"""Comparing a primitive with its reference, element by element."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy
from numpy.typing import ArrayLike, NDArray

from prims.dispatch.primitive import Primitive
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.errors import InvalidArguments, unknown
from prims.kinds.attr import Attr
from prims.kinds.operation import Operation
from prims.memory.rounding import convert
from prims.runtime.engine import Engine
from prims.testing.data import as_stored, draw_inputs
from prims.testing.estimate import Estimate
from prims.testing.expected import Expectations, Expected
from prims.testing.guards import Fault, Uploads, execute_guarded, first_index
from prims.testing.oracle import reference_name
from prims.testing.rule import Rule, rule_for
from prims.testing.sampling import Tensor, everything, gather
from prims.testing.screening import Resident

Execute = Callable[[Primitive, Mapping[str, Tensor]], Mapping[str, Tensor]]


@dataclasses.dataclass(frozen=True)
class Report:
    """The outcome of a check. It is true if that passed."""

    passed: bool
    message: str
    sampled: bool = False  # only some of the values were compared

    def __bool__(self) -> bool:
        return self.passed


class Checker:
    """A problem's inputs and expected outputs, worked out once for any number of its implementations."""

    def __init__(
        self,
        pd: PrimitiveDesc,
        *,
        seed: int = 0,
        inputs: Mapping[str, ArrayLike] | None = None,
        pinned: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        """`inputs` has the values of every input. Without it they are random, but for those in `pinned`."""
        self._problem, rule, rng = (pd.op, pd.attr), rule_for(pd.op, pd.attr), numpy.random.default_rng(seed)
        if inputs is None:
            own = {name: convert(values, pd.desc(name).dtype) for name, values in (pinned or {}).items()}
            self._passes = [_Pass(rule, draw_inputs(pd, dataset, rng) | own, rng) for dataset in rule.datasets()]
        else:
            self._passes = [_Pass(rule, _typed_inputs(pd, inputs), rng)]

    def prepared(self) -> Self:
        """Runs the reference now. That needs no device, and until its first check a `Checker` can be pickled."""
        for each in self._passes:
            _ = each.expected
        return self

    def check(self, pd: PrimitiveDesc, *, in_place: str | None = None, execute: Execute | None = None) -> Report:
        """Runs `pd`, which is the same problem on any engine and implementation, and judges its outputs.

        `in_place` names one of `aliases(pd)`, to pass the same memory as that input and as the output.
        `execute(primitive, inputs)` gives the outputs in the caller's own way, in place of a run inside guards.
        """
        if in_place is not None and in_place not in aliases(pd):
            raise unknown("input that can be checked in place", in_place, aliases(pd))
        if (pd.op, pd.attr) != self._problem:
            raise InvalidArguments(f"this Checker is for {self._problem[0]}, not for {pd.op} with {pd.attr}")
        primitive = Primitive(pd)
        if primitive.impl_name != pd.impl_name:
            return Report(False, f"it failed its self-test, so {primitive.impl_name} would run in its place")
        compared = sum(part.estimate.value.size for part in self._passes[0].expected if part.name == pd.op.result)
        sampled = compared < pd.desc(pd.op.result).size
        for index, each in enumerate(self._passes):
            try:
                guarded = functools.partial(execute_guarded, in_place=in_place, uploads=each.uploads)
                complaint = each.judge((execute or guarded)(primitive, each.inputs))
            except Fault as fault:
                complaint = str(fault)
            if complaint:
                return Report(False, complaint + (f" (on data set {index + 1})" if index else ""), sampled)
        return Report(True, f"{'a sample of' if sampled else 'all'} {compared:,} values within tolerance", sampled)


def aliases(pd: PrimitiveDesc) -> list[str]:
    """The inputs that may be an output as well, where that output's old value is not read."""
    outputs = {name: p.desc for name, p in pd.parameters.items() if p.is_output and not p.accumulates}
    return [name for name, p in pd.parameters.items() if p.may_alias and outputs.get(p.may_alias) == p.desc]


def make_inputs(pd: PrimitiveDesc, seed: int = 0) -> dict[str, NDArray]:
    """Logical values for every input and accumulated output: those of the first pass of `check`."""
    return _arrays(draw_inputs(pd, rule_for(pd.op, pd.attr).datasets()[0], numpy.random.default_rng(seed)))


def check(pd: PrimitiveDesc, *, seed: int = 0, inputs: Mapping[str, ArrayLike] | None = None) -> Report:
    """Runs `pd` on its engine, inside guards, and compares it with the reference: on `inputs`, or on random data."""
    return Checker(pd, seed=seed, inputs=inputs).check(pd)


def assert_correct(
    op: Operation,
    engine: Engine | str,
    attr: Attr | None = None,
    *,
    impl: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
    every_instance: bool = True,
    seed: int = 0,
    inputs: Mapping[str, ArrayLike] | None = None,
) -> list[str]:
    """Checks every implementation that accepts the problem, each in every instance or only in its default one.

    Returns the names that it checked. Raises `AssertionError`, which lists every failure.
    """
    __tracebackhide__ = True
    first = PrimitiveDesc(op, engine, attr, impl=impl, skip=skip)
    checker, reports, seen = Checker(first, seed=seed, inputs=inputs), {}, set()
    for pd in first.alternatives():
        if every_instance or pd.impl_name not in seen:
            seen.add(pd.impl_name)
            reports[pd.instance_name] = checker.check(pd)
    if failures := [f"{name} on {first.engine}: {report.message}" for name, report in reports.items() if not report]:
        raise AssertionError("\n".join([*failures, f"case: {first.case_line()}"]))
    return list(reports)


def run(pd: PrimitiveDesc, /, **inputs: Any) -> dict[str, NDArray]:
    """The outputs for these logical inputs, which are converted and broadcast to their arguments' types and dims.

    The guards are those of `check`, and a violation raises `AssertionError`.
    """
    return _arrays(execute_guarded(Primitive(pd), _typed_inputs(pd, inputs)))


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, NDArray]:
    return {name: numpy.asarray(tensor) for name, tensor in tensors.items()}


class _Pass:
    """One set of inputs."""

    def __init__(self, rule: Rule, inputs: Mapping[str, Tensor], rng: numpy.random.Generator) -> None:
        self.inputs, self._rule, self._rng, self._expectations = inputs, rule, rng, Expectations(rule, inputs)
        self._result = rule.descs[rule.op.result]
        self.is_sampled = self._result.size > 0 and rule.cost(rule.op) > 1
        self.uploads: Uploads = {}

    @functools.cached_property
    def expected(self) -> list[Expected]:
        op, attr = self._rule.op, self._rule.attr
        outputs = {row.name: self._rule.descs[row.name] for row in op.table() if row.is_output}
        is_exact = all(op.has_exact_epilogue(attr, name) and not desc.dtype.is_float for name, desc in outputs.items())
        if not self.is_sampled and is_exact:
            # Estimates are in f64, which does not hold an s64, and integer arithmetic leaves nothing to estimate.
            pd = PrimitiveDesc(op, Engine("cpu"), attr, impl=reference_name(op), tuned=False)
            exact = _arrays(execute_guarded(Primitive(pd), self.inputs))
            return [Expected(name, everything(x.shape), Estimate(x, 0.0 * x), x, x) for name, x in exact.items()]
        samples = self._rule.samples(self._rng) if self.is_sampled else [everything(self._result.dims)]
        return [expected for picks in samples for expected in self._expectations.at(picks)]

    def judge(self, outputs: Mapping[str, Tensor]) -> str | None:
        """What is wrong with `outputs`, if anything."""
        parts, result = self.expected, outputs[self._rule.op.result]
        if (
            self.is_sampled
            and self._result.dtype.is_float
            and not (isinstance(result, Resident) and result.is_finite())
        ):
            # Reading a guard or poison makes NaN, so one anywhere joins the sample.
            with numpy.errstate(invalid="ignore"):
                is_finite = numpy.isfinite(numpy.asarray(result))
            if not is_finite.all():
                parts = parts + self._expectations.at([range(at, at + 1) for at in first_index(~is_finite)])
        settled = (self._expectations.settled(expected, outputs) for expected in parts)
        return next(filter(None, (_mismatch(expected, outputs[expected.name]) for expected in settled)), None)


def _mismatch(expected: Expected, output: Tensor) -> str | None:
    """Describes the element that is furthest outside its tolerance."""
    with numpy.errstate(all="ignore"):
        got = gather(output, expected.picks).astype(expected.low.dtype)
    return (_complex_mismatch if got.dtype.kind == "c" else _real_mismatch)(expected, got)


def _real_mismatch(expected: Expected, got: NDArray) -> str | None:
    (value, error), low, high = expected.estimate, expected.low, expected.high
    with numpy.errstate(all="ignore"):
        is_nan = numpy.isnan(got) & (numpy.isnan(low) | expected.may_be_nan)
        is_right = ((low <= got) & (got <= high)) | is_nan | ~numpy.isfinite(error)
        if is_right.all():
            return None
        excess = numpy.nan_to_num(numpy.maximum(low - 1.0 * got, 1.0 * got - high) / (error + 1e-300), nan=numpy.inf)
    at = numpy.unravel_index(numpy.where(is_right, -1, excess).argmax(), got.shape)
    index = [int(indices[position]) for indices, position in zip(expected.picks, at, strict=True)]
    low, high = (numpy.broadcast_to(bound, got.shape)[at] for bound in (low, high))
    digits = ".10g" if got.dtype.kind == "f" else ""
    allowed = f"from {low:.9g} to {high:.9g}" if low < high else f"{low:{digits}}"
    return (
        f"{expected.name}{index} is {got[at]:{digits}}, expected {value[at]:{digits}} with tolerance {error[at]:.3g}, "
        f"so {allowed} once stored; {numpy.count_nonzero(~is_right):,} of {got.size:,} values compared are wrong"
    )


def _complex_mismatch(expected: Expected, got: NDArray) -> str | None:
    """Judges each part. Where one is not finite, which of them are NaN depends on the order of the operations."""
    (value, error), low, high = expected.estimate, expected.low, expected.high
    error = numpy.where(numpy.isfinite(got) | numpy.isfinite(low), error, numpy.inf)
    for label, part in (("real", numpy.real), ("imag", numpy.imag)):
        own = expected._replace(name=f"{expected.name}.{label}", estimate=Estimate(part(value), error))
        if complaint := _real_mismatch(own._replace(low=part(low), high=part(high)), part(got)):
            return complaint
    return None


def _typed_inputs(pd: PrimitiveDesc, given: Mapping[str, ArrayLike]) -> dict[str, NDArray]:
    wanted = {name: p.desc for name, p in pd.parameters.items() if p.accumulates or not p.is_output}
    for name in given.keys() - wanted.keys():
        raise unknown("input", name, wanted)
    inputs = {}
    for name, desc in wanted.items():
        if name not in given:
            raise InvalidArguments(f"{name} is missing: pass values for {desc}")
        values = convert(given[name], desc.dtype)
        if pd.parameters[name].is_quantization and values.size == desc.size:
            values = values.reshape(desc.dims)
        try:
            inputs[name] = as_stored(numpy.broadcast_to(values, desc.dims), desc)
        except ValueError:
            raise InvalidArguments(f"{name} has shape {values.shape}, which does not broadcast to {desc}") from None
    return inputs
