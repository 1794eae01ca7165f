"""The roofline model, which results call the floor: an estimate of a problem's time, not a lower bound."""

from collections.abc import Mapping
from typing import NamedTuple

from prims.kinds.attr import Attr
from prims.kinds.composite import Composite
from prims.kinds.operation import Operation, Product
from prims.tuning.workload import bytes_moved


class Ceilings(NamedTuple):
    """The best rates measured on a GPU, for each microsecond."""

    copied_bytes: float  # those read plus those written
    operations: Mapping[int, float]  # by the width of the operands, in bits
    launch_us: float


# From a device-to-device copy, large GEMMs through cuBLAS, and a graph of empty kernels.
KNOWN_GPUS = {"NVIDIA H100 80GB HBM3": Ceilings(3.0e6, {8: 1550e6, 16: 790e6, 32: 52e6}, 1.2)}


def floor_us(op: Operation, attr: Attr, ceilings: Ceilings) -> float:
    """The larger of the times for the arithmetic and for the bytes, plus one launch."""
    return max(_arithmetic_us(op, attr, ceilings), bytes_moved(op, attr) / ceilings.copied_bytes) + ceilings.launch_us


def copy_us(op: Operation, attr: Attr, ceilings: Ceilings) -> float | None:
    """The time for the bytes alone, or None if the arithmetic takes longer."""
    us = bytes_moved(op, attr) / ceilings.copied_bytes
    return us if us >= _arithmetic_us(op, attr, ceilings) else None


def _arithmetic_us(op: Operation, attr: Attr, ceilings: Ceilings) -> float:
    if isinstance(op, Composite):
        return sum(
            _arithmetic_us(stage.op, stage.attr, ceilings) for stage in op.stages if isinstance(stage.op, Product)
        )
    bits = max(8, max((op.tensors()[name].dtype.bits for name in getattr(op, "factors", ())), default=32))
    if bits == 32 and attr.fpmath != "strict":
        bits = 16
    rate = ceilings.operations.get(bits, max(ceilings.operations.values(), default=float("inf")))
    return op.operation_count() / rate
