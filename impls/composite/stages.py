"""A composite stage by stage, which is its catch-all, and what its other implementations need of a stage."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import prims
from prims.dispatch.plan import SCRATCH_ALIGNMENT
from prims.graph import Node, Value
from prims.kinds.composite import Composite, Stage
from prims.kinds.elementwise.fused import Fused
from prims.memory import dtypes

from ..common.instanced import Instanced
from ..common.integers import round_up
from ..fused.lowering import KINDS, Lowered


class StageByStage(Instanced):
    name = "nested:composite"
    kind = "composite"
    attrs = ("deterministic",)
    catch_all = True

    def instances(self, op: Composite, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        yield stage_by_stage(op, target)
        yield stage_by_stage(op, target, is_aligned=False)._replace(name="unaligned")


def stage_by_stage(op: Composite, target: prims.Target, is_aligned: bool = True) -> prims.Plan:
    """Unless `is_aligned`, it takes any pointers."""
    scratch, used = dict[str, prims.Scratch](), 0
    for name in op.hidden:
        scratch[name], used = prims.Scratch(used), used + round_up(op.everything[name].desc.nbytes, SCRATCH_ALIGNMENT)
    steps = []
    for stage, names in zip(op.stages, op.names, strict=True):
        pd = prims.PrimitiveDesc(stage.op, target, stage.attr)
        if not is_aligned:
            addresses = {role: pd.desc(role).dtype.itemsize * (name not in scratch) for role, name in names.items()}
            pd = pd.for_addresses(addresses)
        steps.append(prims.Nested(pd, {role: scratch.get(name, prims.Arg(name)) for role, name in names.items()}))
    return prims.Plan(steps, op.tensors(), used)


def as_fused(stage: Stage) -> tuple[Fused, dict[str, str]]:
    """The stage as an expression, and the stage's name for each argument of that. Declines if it is none."""
    if isinstance(stage.op, Fused):
        return stage.op, {name: name for name in stage.parameters}
    prims.require(stage.op.kind in KINDS, "{} is no expression", stage.op.kind)
    inputs = {role: Value(each.desc) for role, each in stage.parameters.items() if not each.is_output}
    lowered, dst = Lowered(Node.of(stage.op, stage.attr, **inputs)), stage.parameters[stage.op.result].desc
    prims.require(len(lowered.results) == 1 and len(inputs) < Fused.MAX_TENSORS, "it has too many tensors")
    if dst.ndim < len(lowered.dims):
        dst = dst.reshape([1 if axis in lowered.axes else size for axis, size in enumerate(lowered.dims)])
    srcs = [value.desc for value in inputs.values()]
    op = Fused(srcs, lowered.steps, [*lowered.results.values()], [dst], lowered.axes, space=lowered.dims)
    return op, dict(zip(op.tensors(), [*inputs, stage.op.result], strict=True))


def summed(op: Fused, value: int) -> int:
    """The value that a result is the sum of."""
    while (step := op.numbered[value]).op in ("cast", "copy") and step.operands[0] in op.numbered:
        value = step.operands[0]
        prims.require(value not in op.rounded or op.numbered[value].dtype == dtypes.f32, "it rounds a sum twice")
    prims.require(step.op == "reduce_sum", "a total is no plain sum")
    value = step.operands[0]
    while value in op.numbered and op.numbered[value].op == "cast" and op.numbered[value].dtype == dtypes.f32:
        value = op.numbered[value].operands[0]
    return value


def relocated(value: Any, names: Mapping[str, str], scratch: int = 0) -> Any:
    """A launch or a parameter of one stage, with the composite's `names`, and its scratchpad from `scratch` on."""

    def each(values: Iterable[Any]) -> list[Any]:
        return [relocated(member, names, scratch) for member in values]

    if isinstance(value, prims.Launch):
        return value._replace(args=each(value.args))
    if isinstance(value, prims.Nested):
        return value._replace(args=dict(zip(value.args, each(value.args.values()), strict=True)))
    if isinstance(value, prims.Struct):
        return prims.Struct(each(value.members))
    if isinstance(value, prims.TensorMap):
        return value._replace(base=relocated(value.base, names, scratch))
    if isinstance(value, prims.Arg | prims.Number):
        return value._replace(name=names.get(value.name, value.name))
    return prims.Scratch(value.offset + scratch) if isinstance(value, prims.Scratch) else value
