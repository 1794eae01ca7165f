"""Horizontal fusion: many small, independent elementwise operations, with one launch for all that are alike."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import prims
from prims import codegen
from prims.dispatch.impl import Declined
from prims.dispatch.plan import Step
from prims.kinds.composite import Composite, Stage

from ..common.catch_all import BLOCK
from ..common.integers import ints
from ..common.param_bytes import PARAMETER_BYTES, parameter_bytes
from ..elementwise.planner import Vectorized
from ..fused.runs import on_runs
from .stages import as_fused, relocated

_MAX_ITEMS = 128


class _Item(NamedTuple):
    expression: codegen.Piece
    outputs: codegen.Piece
    blocks: int


class Foreach(Vectorized):
    name = "generic:foreach"
    kind = "composite"

    def plan(self, op: Composite, attr: prims.Attr, target: prims.Target, has_vectors: bool) -> prims.Plan:
        prims.require(not any(stage.links for stage in op.stages), "its stages depend on each other")
        items: dict[Stage, _Item | None] = {}  # layers repeat
        alike: dict[tuple[str, str], list[tuple[_Item, prims.Struct]]] = {}
        others: list[Step] = []
        for stage, names in zip(op.stages, op.names, strict=True):
            if stage not in items:
                items[stage] = _item(stage, target, has_vectors)
            if item := items[stage]:
                value = relocated(prims.Struct((item.expression.value, item.outputs.value)), names)
                alike.setdefault((item.expression.type, item.outputs.type), []).append((item, value))
            else:
                pd = prims.PrimitiveDesc(stage.op, target, stage.attr)
                others.append(prims.Nested(pd, {role: prims.Arg(name) for role, name in names.items()}))
        launches = [launch for members in alike.values() for launch in _launches(members, target)]
        prims.require(launches and len(launches) + len(others) < len(op.stages), "no two of its stages are alike")
        return prims.Plan([*launches, *others], op.tensors())

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        weights = [prims.MemoryDesc((rows, 24), "f32") for rows in (7, 300, 64)]
        yield Composite([Stage(prims.Reorder(each, each.like(dtype="bf16"))) for each in weights]), prims.Attr()


def _item(stage: Stage, target: prims.Target, has_vectors: bool) -> _Item | None:
    """None for a stage that needs a kernel of its own, as a transposition does."""
    try:
        op, roles = as_fused(stage)
        expression, loop = on_runs(op, target, has_vectors)
    except Declined:
        return None
    expression = expression._replace(value=relocated(expression.value, roles))
    return None if loop.shared_bytes else _Item(expression, loop.outputs, int(loop.grid))


def _launches(members: Sequence[tuple[_Item, prims.Struct]], target: prims.Target) -> Iterator[prims.Launch]:
    """The table of items is always full, so that any number of them share the kernel."""
    first, value = members[0]
    capacity = min(_MAX_ITEMS, (PARAMETER_BYTES - 8) // (parameter_bytes(value) + 4))
    types: dict[str, codegen.Constant] = {
        "Expression": first.expression,
        "Outputs": first.outputs,
        "kCapacity": capacity,
    }
    for start in range(0, len(members), capacity):
        items, values = zip(*members[start : start + capacity], strict=True)
        ends, spare = [*itertools.accumulate(item.blocks for item in items)], capacity - len(items)
        table = prims.Struct([prims.Struct([*values, *[value] * spare]), ints([0, *ends[:-1], *ends[-1:] * spare])])
        parameters, early = {"table": table}, target.starts_early
        yield codegen.launch("composite/foreach.cu", "foreach", ends[-1], BLOCK, parameters, types, early_start=early)
