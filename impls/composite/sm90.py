"""A product on the Hopper GEMM with the operation that reads its result: an expression of any elementwise steps, with
several results or the sums of its columns, or the statistics of a batch normalization, forward or backward."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import prims
from prims.kinds.composite import Composite, Stage
from prims.kinds.operation import Product

from ..common.integers import round_up
from ..conv.implicit_gemm.sm90 import Convolution
from ..gemm.sm90 import launches, tiles
from ..gemm.sm90.cost import Choice
from ..gemm.sm90.launches import GemmProblem, HopperImpl, Instance
from ..gemm.sm90.matmul import Matmul
from .stages import relocated, stage_by_stage
from .tails import Tail, tail_of

_PRODUCTS: dict[str, Any] = {"hopper:matmul": Matmul, "hopper:conv": Convolution}
_DRAM_BYTES, _LAUNCH = 2.6e6, 2.0  # of an elementwise kernel on an H100: in a microsecond, and in microseconds
_ALIGNMENT = 256


class ProductAndTail(HopperImpl):
    name = "hopper:composite"
    kind = "composite"

    def instances(self, op: Composite, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        prims.require(len(op.stages) in (2, 3) and op.stages[1].links, "it is not one operation on another's result")
        product, names = op.stages[0], op.names[0]
        is_single = product.op.kind in ("matmul", "convolution") and product.op.prop != "backward_weights"
        prims.require(is_single, "its first stage is no matmul, fprop or dgrad")
        assert isinstance(product.op, Product)
        is_narrow = all(product.parameters[name].desc.dtype.bits == 16 for name in product.op.factors)
        prims.require(is_narrow, "the product's factors are not of 16 bits")
        prims.require(not product.parameters[product.op.result].accumulates, "the product adds to its result")
        apart = stage_by_stage(op, target)
        first, *_, last = (step.pd for step in apart.steps if isinstance(step, prims.Nested))
        prims.require((alone := first.impl_name) in _PRODUCTS, "the product runs on {}", alone)
        if last.op.kind == "batch_normalization":
            is_streamed = last.instance_name == "generic:normalization_lines/streamed"
            prims.require(is_streamed, "the normalization runs on {}", last.instance_name)

        # The pointer to a hidden result is never followed.
        names = names | {product.op.result: op.result} if names[product.op.result] in op.hidden else names
        for plan in _PRODUCTS[alone]().instances(product.op, product.attr, target, functools.partial(_instances, op)):
            room = max(plan.scratchpad_bytes, apart.total_scratchpad_bytes)  # for a misaligned pointer
            yield prims.Plan([relocated(step, names) for step in plan.steps], op.tensors(), room, plan.name)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        x, image = prims.MemoryDesc((4096, 512), "bf16"), prims.MemoryDesc((8, 64, 28, 28), "bf16", "nhwc")
        matmul, link = Stage(prims.Matmul(x, prims.MemoryDesc((512, 512), "bf16"))), {"src": "dst_0"}
        gradient = Stage(prims.Eltwise(x, "gelu_erf", prop="backward_data"), links={"diff_dst": "dst_0"})
        conv = Stage(prims.Convolution(image, prims.MemoryDesc((64, 64, 3, 3), "bf16", "nhwc"), padding=1))
        yield Composite([matmul, Stage(prims.Eltwise(x, "gelu_erf"), links=link)]), prims.Attr()
        yield Composite([matmul, gradient], hidden=["dst_0"]), prims.Attr()
        yield Composite([matmul, Stage(prims.Reduction(x, "sum", 0), links=link)]), prims.Attr()
        yield (
            Composite([conv, Stage(prims.BatchNormalization(image, prop="forward_training"), links=link)]),
            prims.Attr(),
        )


def _instances(
    op: Composite, gemms: Sequence[GemmProblem], target: prims.Target, suits: launches.Suits | None
) -> Iterator[Instance]:
    """Declines if the last stage would be quicker apart."""
    found = _ranked(op, gemms, target, suits)
    if len(op.stages) > 2:
        alone = _ranked(Composite(op.stages[:2], op.hidden), gemms, target, suits)[0][0]
    else:
        alone = min(next(launches.ranked(gemm, target))[0] for gemm in gemms)
    saved = found[0][3].saved_bytes / _DRAM_BYTES + _LAUNCH
    prims.require(found[0][0] < alone + saved, "it would slow the product by more than it takes alone")

    for _, gemm, choice, tail in found:
        set_rows = launches.panel_rows(gemm, choice.tile, target)
        output, after, used = tail.summarized(set_rows, round_up(gemm.scratchpad_bytes, _ALIGNMENT))
        name, steps, _ = launches.instance(gemm._replace(output=output), choice, target)
        yield Instance(name, [*steps, *after], used)


def _ranked(
    op: Composite, gemms: Sequence[GemmProblem], target: prims.Target, suits: launches.Suits | None
) -> list[tuple[float, GemmProblem, Choice, Tail]]:
    """The choices with a packed store, the fastest first."""
    found = list[tuple[float, GemmProblem, Choice, Tail]]()
    for gemm in gemms:
        tail = tail_of(op, gemm, target)
        if not (output := tail.output()).is_packable:
            continue
        fused = gemm._replace(output=output, overlaps_rows=False, most_kernels=0, shape=tail.shape())
        for us, _, choice in launches.ranked(fused, target):
            if tiles.can_pack(choice.tile, output.store_kind, target.shared_bytes, output.slots):
                found += [(us, fused, choice, tail)] * (suits is None or suits(choice.tile))
    prims.require(found, "the product has no packed store with room for it")
    return sorted(found, key=lambda row: row[0])
