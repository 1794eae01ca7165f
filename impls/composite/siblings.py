"""Horizontal fusion of alike matmuls, such as q, k and v: one launch, in which each has an equal share of the SMs."""

import dataclasses
from collections.abc import Iterator
from typing import cast

import prims
from prims.kinds.composite import Composite, Stage

from ..common.hardware import max_active_clusters
from ..gemm.sm90.launches import HopperImpl
from ..gemm.sm90.matmul import Matmul
from .stages import relocated, stage_by_stage

_MAX_SIBLINGS = 4
_MAX_OPERATIONS = 2**35  # of one. Beyond about 50 us on an H100, a launch's ramps and its last wave matter little


class Siblings(HopperImpl):
    name = "hopper:siblings"
    kind = "composite"

    def instances(self, op: Composite, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        first, count = op.stages[0], len(op.stages)
        is_alike = all(stage == first for stage in op.stages) and not first.links
        prims.require(is_alike and isinstance(first.op, prims.Matmul), "its stages are not alike, independent matmuls")
        assert isinstance(first.op, prims.Matmul)
        prims.require(1 < count <= min(_MAX_SIBLINGS, target.sm_count), "it has {} stages", count)
        prims.require(first.op.operation_count() <= _MAX_OPERATIONS, "each is long enough for a launch of its own")
        apart = stage_by_stage(op, target)
        prims.require((alone := next(apart.nested()).impl_name) == Matmul.name, "each runs on {}", alone)

        share, found = dataclasses.replace(target, sm_count=target.sm_count // count), False
        for plan in Matmul().instances(first.op, first.attr, share):
            launch, *others = plan.launches()
            blocks = cast(int, launch.grid)
            fits = count * blocks <= launch.cluster * max_active_clusters(launch.cluster, target.sm_count)
            if fits and not others and not plan.scratchpad_bytes:
                problems = prims.Struct([prims.Struct(relocated(launch, names).args) for names in op.names])
                joined = launch._replace(grid=(blocks, count), args=[problems], defines={"PRIMS_SIBLINGS": count})
                found = True
                yield prims.Plan([joined], op.tensors(), apart.total_scratchpad_bytes, plan.name)
        prims.require(found, "each needs more than one kernel")

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        x, weights = prims.MemoryDesc((136, 200), "bf16"), prims.MemoryDesc((200, 264), "bf16", "ba")
        yield Composite([Stage(prims.Matmul(x, weights, prims.MemoryDesc((264,), "bf16")))] * 3), prims.Attr()
