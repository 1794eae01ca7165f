"""Which problems may have complex tensors."""

from collections.abc import Mapping

from prims.errors import InvalidArguments
from prims.kinds import post_ops
from prims.kinds.algorithms import COMPLEX_ONLY, ON_COMPLEX, REAL_VALUED
from prims.kinds.attr import Attr
from prims.kinds.operation import Operation
from prims.memory import DType


def check_complex(op: Operation, attr: Attr, types: Mapping[str, DType]) -> None:
    """Raises unless every step has a meaning for these types, and no imaginary part is dropped unasked."""
    steps = {"alg": op.alg} if hasattr(op, "alg") else {}
    for index, post_op in enumerate(attr.post_ops):
        steps[f"post_ops[{index}]"] = "add" if isinstance(post_op, post_ops.Sum) else getattr(post_op, "alg", "prelu")
    name = next((name for name, dtype in types.items() if dtype.is_complex), None)
    for step, alg in steps.items():
        if alg in COMPLEX_ONLY and name is None:
            raise InvalidArguments(f"{step} is {alg!r}, which is for complex numbers, but no tensor is c64 or c128")
    if name is None:
        return

    given = f"{name} is {types[name]}"
    if not op.takes_complex:
        what = op.kind if op.is_forward else f"{op.kind} ({op.prop})"
        raise InvalidArguments(f"{given}, but {what} takes no complex numbers")
    for field in ("scales", "zero_points", "dropout", "rounding"):
        if field in attr.demands:
            raise InvalidArguments(f"attr has {field}, which a problem with complex numbers does not take: {given}")
    for step, alg in steps.items():
        if alg not in ON_COMPLEX:
            known = ", ".join(ON_COMPLEX)
            raise InvalidArguments(f"{step} is {alg!r}, which has no meaning where {given}. These have one: {known}")

    is_real_valued = op.real_dtype().is_complex and [None, *steps.values()][-1] in REAL_VALUED
    for row in op.table():
        if row.is_output and not types[row.name].is_complex and not (row.name == op.result and is_real_valued):
            raise InvalidArguments(
                f"{given}, but {row.name} is {types[row.name]}, which would drop the imaginary part: make it complex, "
                "or take a part with the eltwise algorithm 'real', 'imag' or 'abs'"
            )
