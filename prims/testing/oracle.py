"""The one way from the checker to the references: a primitive on the CPU engine."""

from collections.abc import Mapping

import numpy
from numpy.typing import NDArray

from prims.dispatch import registry
from prims.dispatch.primitive import Primitive
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.kinds.operation import Operation
from prims.memory import MemoryDesc
from prims.runtime.engine import Engine


def reference(op: Operation, inputs: Mapping[str, NDArray]) -> dict[str, NDArray]:
    """The outputs of `op`, whose tensors are all row-major, by its kind's reference."""
    pd = PrimitiveDesc(op, Engine("cpu"), impl=reference_name(op), tuned=False)
    arrays = {name: numpy.asarray(values, pd.desc(name).dtype.numpy, order="C") for name, values in inputs.items()}
    return Primitive(pd).execute(stream=None, **arrays)


def reference_name(op: Operation) -> str:
    """The last built-in entry of the list, whatever plugins surround it. A plugin's kind brings "reference:KIND"."""
    built_in = [candidate.name for candidate in registry.candidates(op.kind, op.prop) if not candidate.is_plugin]
    return built_in[-1] if built_in else f"reference:{op.kind}"


def wide(dims: tuple[int, ...], is_complex: bool = False) -> MemoryDesc:
    """A tensor of the problems that the checker hands to a reference."""
    return MemoryDesc(dims, "c128" if is_complex else "f64")
