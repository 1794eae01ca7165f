"""The steps of a fused expression, and which of their roundings may be skipped."""

from collections.abc import Collection, Sequence

from prims.errors import InvalidArguments
from prims.kinds.algorithms import BINARY, ELTWISE, USE_DST, choice
from prims.kinds.frozen import Frozen, integer
from prims.memory import DType, DTypeLike, as_dtype, dtypes

BACKWARD = "_backward"
REDUCE = "reduce_"

_FORWARD = [alg for alg in ELTWISE if not alg.endswith(USE_DST)]

# How many operands and constants each operation has.
_ARITIES = {
    **dict.fromkeys(_FORWARD, (1, 2)),
    **{alg + BACKWARD: (2, 2) for alg in ELTWISE if alg != "round"},
    **dict.fromkeys((*BINARY, "prelu"), (2, 0)),
    **{REDUCE + alg: (1, 0) for alg in ("sum", "mul", "max", "min")},
    "select": (3, 0),
    "constant": (0, 1),
    "count": (0, 0),  # of the elements in a row
    "cast": (1, 0),  # it always rounds
    "copy": (1, 0),  # it rounds as other steps do
    "fast_exp": (1, 2),  # exp as softmax computes it
    "shrunk_square": (1, 0),  # at a scale where it cannot overflow
    "variance": (2, 0),  # the variance or, if its sum has overflowed, the shrunk one scaled back
    "rstd": (2, 1),  # 1 / sqrt(variance + eps), of the variance or, if that has overflowed, of the shrunk one
}

_PIECEWISE = ("abs", "clip", "clip_v2", "clip_v2" + USE_DST, "hardsigmoid", "hardswish", "relu", "relu" + USE_DST)
_DISCONTINUOUS = {"ge", "gt", "le", "lt", "eq", "ne", "floor", "round", *[alg + BACKWARD for alg in _PIECEWISE]}


class Step(Frozen):
    """One operation on earlier values, which are given by number. It computes in `math`, and gives a `dtype`.

    `math` is f32, f64, or s64 for saturating integer arithmetic.
    """

    op: str
    operands: tuple[int, ...]
    dtype: DType
    math: DType
    constants: tuple[float, ...]  # an int stays one

    def __init__(
        self, op: str, operands: Sequence[int], dtype: DTypeLike, math: DTypeLike, constants: Sequence[float] = ()
    ) -> None:
        op, dtype, math = choice("step", op, _ARITIES), as_dtype(dtype), as_dtype(math)
        if (len(operands), len(constants)) != _ARITIES[op]:
            wanted = "{} operands and {} constants".format(*_ARITIES[op])
            raise InvalidArguments(f"{op} takes {wanted}, not {operands} and {constants}")
        if math not in (dtypes.f32, dtypes.f64, dtypes.s64):
            raise InvalidArguments(f"a step computes in f32, f64 or s64, not in {math}")
        if op.startswith(REDUCE) and dtype != math:
            raise InvalidArguments(f"{op} gives the {math} that it computes in, not {dtype}: add a copy")
        self._set(op=op, operands=tuple([integer("operand", each, least=0) for each in operands]), dtype=dtype)
        self._set(math=math, constants=tuple([each if type(each) is int else float(each) for each in constants]))

    @property
    def is_reduction(self) -> bool:
        return self.op.startswith(REDUCE)


def exact_values(steps: dict[int, Step]) -> set[int]:
    """The values on which an integer, an fp8 or a comparison depends. A skipped rounding would move their jumps."""
    found: set[int] = set()
    for value, step in reversed(steps.items()):
        if value in found or step.op in _DISCONTINUOUS or not step.dtype.is_float or step.dtype.bits == 8:
            found |= {value, *step.operands}
        elif step.op == "select":
            found.add(step.operands[2])
    return found


def rounded_values(steps: dict[int, Step], results: Collection[int]) -> set[int]:
    """The values that are rounded to their types: the exact ones, casts, constants and the results."""
    kept = {value for value, step in steps.items() if step.op in ("cast", "constant")}
    return kept | exact_values(steps) | set(results)
