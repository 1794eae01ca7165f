"""Dynamic scales and stochastic rounding for a kernel that has neither: it writes reals, and a reorder narrows them."""

from collections.abc import Iterator

import prims
from prims.dispatch.registry import is_catch_all

from ..common.instanced import Instanced
from .builder import is_slow


class Requantize(Instanced):
    name = "nested:requantize"
    attrs = (
        "post_ops",
        "scales",
        "zero_points",
        "deterministic",
        "dropout",
        "dynamic_scales",
        "rounding",
        "padding_mode",
    )

    def instances(self, op: prims.Operation, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        """The best of each step, and then the best that take any address."""
        steps = _Steps(op, attr, target)
        prims.require(not is_slow(steps.pds[-2]), "no tuned kernel computes its reals")
        yield (first := steps.plan(steps.pds))
        unaligned = [next(filter(_takes_any_address, pd.alternatives())) for pd in steps.pds]
        if (second := steps.plan(unaligned)).name != first.name:
            yield second


class RequantizeCatchAll(Requantize):
    name = "generic:requantize"
    catch_all = True

    def instances(self, op: prims.Operation, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        prims.require("dynamic_scales" in attr.demands, "{} has no dynamic scale", op.result)
        steps = _Steps(op, attr, target)
        yield steps.plan([next(filter(_is_catch_all, pd.alternatives())) for pd in steps.pds])._replace(name="")


class _Steps:
    """The operation on a temporary, and the reorder from there. One that adds to its result first copies that."""

    def __init__(self, op: prims.Operation, attr: prims.Attr, target: prims.Target) -> None:
        prims.require({"dynamic_scales", "rounding"} & {*attr.demands}, "it needs no second pass to round its result")
        self._op, self._descs, name = op, prims.resolve_layouts(op, attr), op.result
        result = self._descs[name]
        reals = result.like(dtype=op.real_dtype())
        self._scratchpad_bytes = reals.nbytes
        is_reinterpreted = any(isinstance(each, prims.post_ops.Sum) and each.dtype for each in attr.post_ops)
        prims.require(not is_reinterpreted, "a Sum post-op reads {} as another type", name)
        prims.require(not op.is_exact(attr), "reals do not hold its integers")

        # Forward weights given as `any` are the nested kernel's to lay out.
        given = {key: desc for key, desc in self._descs.items() if key != "weights" or not op.is_forward}
        inner = attr.without_quantization(name).with_operands(self._descs)
        compute = prims.PrimitiveDesc(op.with_tensors(given | {name: reals}), target, inner)
        narrowing = attr.for_arguments({"dst": name}).replace(dropout=False, rounding=attr.rounding)
        narrow = prims.PrimitiveDesc(prims.Reorder(reals, result), target, narrowing)

        self.pds = [compute, narrow]
        self._places: list[dict[str, prims.Arg | prims.Scratch]] = [
            {key: prims.Scratch() if key == name else prims.Arg(key) for key in compute.parameters},
            {key: prims.Arg(key.replace("dst", name)) for key in narrow.parameters} | {"src": prims.Scratch()},
        ]
        if compute.parameters[name].accumulates:
            self.pds.insert(0, prims.PrimitiveDesc(prims.Reorder(result, reals), target))
            self._places.insert(0, {"src": prims.Arg(name), "dst": prims.Scratch()})

    def plan(self, pds: list[prims.PrimitiveDesc]) -> prims.Plan:
        steps = [prims.Nested(pd, places) for pd, places in zip(pds, self._places, strict=True)]
        descs = self._descs | {name: pds[-2].desc(name) for name in self._op.tensors() if name == "weights"}
        return prims.Plan(steps, descs, self._scratchpad_bytes, "+".join(pd.instance_name for pd in pds))


def _takes_any_address(pd: prims.PrimitiveDesc) -> bool:
    return all(align <= pd.desc(name).dtype.itemsize for name, align in pd.plan.alignments().items())


def _is_catch_all(pd: prims.PrimitiveDesc) -> bool:
    return is_catch_all(pd.op.kind, pd.op.prop, pd.impl_name)
