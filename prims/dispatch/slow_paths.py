"""`PerformanceWarning`: the two falls off the tuned kernels that cost an order of magnitude or more."""

import functools
import warnings
from typing import NamedTuple

from prims.dispatch import registry
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.dispatch.selection import Verdict
from prims.errors import PerformanceWarning
from prims.kinds.operation import Product

_LARGE_PROBLEM = 2**26  # operations
_SIMT_GEMMS = ("generic:matmul_tiled", "generic:grouped_matmul_tiled", "generic:conv_tiled")

_warned: set[tuple[str, ...]] = set()


class Fall(NamedTuple):
    pd: PrimitiveDesc  # the primitive itself, or one that it nests
    onto: str

    @property
    def nearest(self) -> list[Verdict]:
        """The refusals that say most: those of the portable matrix-core kernels, or else the first."""
        declined = [verdict for verdict in self.pd.refusals if verdict.status == "declined"]
        return [verdict for verdict in declined if verdict.name.startswith("mma:")] or declined[:1]

    def __str__(self) -> str:
        reasons = [f"{verdict.name} declined: {verdict.reason}" for verdict in self.nearest]
        why = "; ".join(reasons) or f"{self.pd.target} has no faster implementation"
        return f"this {self.pd.op.kind} runs on {self.onto}; {why}"


def find_fall(pd: PrimitiveDesc, least_operations: int) -> Fall | None:
    """A step of that much work on a catch-all, or an 8- or 16-bit GEMM or convolution that leaves matrix cores idle."""
    for step in (pd, *pd.plan.nested()):
        if not isinstance(step, PrimitiveDesc) or step.op.operation_count() < least_operations:
            continue
        if not all(desc.size for desc in step.op.tensors().values()):  # a fill, which only a catch-all is offered
            continue
        if registry.is_catch_all(step.op.kind, step.op.prop, step.impl_name):
            return Fall(step, f"the slow catch-all {step.impl_name}")
        if step.impl_name in _SIMT_GEMMS and _has_matrix_instruction(step):
            return Fall(step, f"{step.impl_name}, which does not use the matrix cores")
    return None


def warn_if_slow(pd: PrimitiveDesc) -> None:
    """Warns once for each implementation that turns a large problem over to a slow one."""
    if pd.model and not _may_fall(pd.model):  # a replayed problem is not planned just to find nothing
        return
    if pd.target.engine != "gpu" or pd.tuning or (fall := find_fall(pd, _LARGE_PROBLEM)) is None:
        return
    if any(verdict.status in ("excluded", "accepts") for verdict in (*pd.refusals, *fall.pd.refusals)):
        return  # the caller asked for this one
    if (key := (fall.pd.impl_name, *(verdict.name for verdict in fall.nearest))) not in _warned:
        _warned.add(key)
        warnings.warn(str(fall), PerformanceWarning, stacklevel=5)


@functools.lru_cache(maxsize=1024)
def _may_fall(model: PrimitiveDesc) -> bool:
    return find_fall(model, 0) is not None


def _has_matrix_instruction(pd: PrimitiveDesc) -> bool:
    """An integer factor, or the narrower of two floats, widens exactly to the type of some instruction."""
    assert isinstance(pd.op, Product)
    narrow, wide = sorted((pd.desc(name).dtype for name in pd.op.factors), key=lambda dtype: dtype.bits)
    needed = {dtype.name for dtype in (narrow, wide) if dtype.is_float and dtype.bits == wide.bits}
    return wide.bits <= 16 and any(needed <= set(names) for names in pd.target.features.mma_types)
