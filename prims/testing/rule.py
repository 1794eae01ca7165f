"""`Rule`: what the checker must know about a kind. The defaults suit a simple one."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import numpy

from prims.kinds.attr import Attr
from prims.kinds.operation import Operation
from prims.kinds.post_ops import Eltwise
from prims.memory import MemoryDesc, dtypes
from prims.memory.rounding import limits
from prims.testing.estimate import Arithmetic, Estimate, magnitude
from prims.testing.oracle import reference
from prims.testing.sampling import Part, Picks, Tensor, everything, scattered

if TYPE_CHECKING:
    from prims.testing.expected import Expected

TYPICAL = 4.0  # values up to this size exercise every activation function without saturating it

RuleClass = TypeVar("RuleClass", bound="type[Rule]")

_rules: dict[str, "type[Rule]"] = {}


class Data(NamedTuple):
    """Random values for a tensor, after its zero point and scale: magnitudes from `low` to `high`, and never 0."""

    low: float
    high: float
    sign: int = 0  # +1, -1, or 0 for either
    whole: bool = False  # integers only, also in a float type
    zeros: bool = False  # half of them are 0 after all, as a condition needs
    masked: float = 0  # the share of them that are -inf instead


class Rule:
    """Data, error bounds and sampling for one problem of a kind. Attributes are the checker's own business."""

    kind: ClassVar[str]

    def __init__(self, op: Any, attr: Attr) -> None:
        self.op, self.attr = op, attr
        self.descs: Mapping[str, MemoryDesc] = op.tensors()
        self.inputs = [row.name for row in op.table() if not row.is_output]
        self.math = Arithmetic(op.real_dtype())

    # Data

    def datasets(self) -> list[dict[str, Data]]:
        """One pass of a check each: the data of every input, and under the result's name the size to expect of it."""
        return [dict.fromkeys([*self.inputs, self.op.result], Data(TYPICAL / 64, TYPICAL))]

    def is_plain_integer(self, name: str) -> bool:
        return not self.descs[name].dtype.is_float and name not in self.attr.scales

    def capacity(self) -> float:
        """How large the result may get before its type, or a post-op, hides its value."""
        result = self.op.result
        if any(isinstance(post_op, Eltwise) and post_op.alg != "relu" for post_op in self.attr.post_ops):
            return TYPICAL
        if self.is_plain_integer(result):
            return limits(self.descs[result].dtype).highest
        return 2.0**30 if result in self.attr.scales else min(limits(self.descs[result].dtype).highest / 4, 2.0**30)

    def fit(self, name: str, limit: float, typical: float = TYPICAL) -> float:
        """The largest magnitude for an input, given that beyond `limit` the result would exceed its capacity."""
        highest = limits(self.descs[name].dtype).highest
        if self.is_plain_integer(name):
            return max(1.0, min(limit, highest))
        return min(limit, min(highest, 256.0) if self.is_plain_integer(self.op.result) else typical)

    # Bounds

    def estimate(self, op: Any, inputs: Mapping[str, Estimate]) -> dict[str, Estimate]:
        """The outputs of `op`, a part of the problem, before their epilogues. The default allows a few roundings of
        each value, and of a typical one."""
        outputs = self.exact(op, inputs)
        typical = {name: magnitude(value).sum() / max(value.size, 1) for name, value in outputs.items()}
        return {n: self.math.blurred(Estimate(v, 16 * self.math.unit * typical[n]), 16) for n, v in outputs.items()}

    def written(self, op: Any, inputs: Mapping[str, Estimate]) -> numpy.ndarray | None:
        """For a kind that writes only some elements of its result, a mask of those. The others keep their values."""
        return None

    def may_overflow(self, op: Any, inputs: Mapping[str, Estimate]) -> bool:
        """Whether intermediates may overflow on these inputs though the outputs do not. NaN is then right too."""
        return False

    def exact(self, op: Operation, inputs: Mapping[str, Estimate]) -> dict[str, numpy.ndarray]:
        """The reference's outputs."""
        return reference(op, {name: x.value for name, x in inputs.items()})

    # Sampling

    def carried_axes(self, name: str) -> Mapping[int, int]:
        """The axes of an argument along which the problem separates, and which axes of the result they are.

        With none, as by default, the whole problem is compared however large it is.
        """
        return {}

    def cost(self, op: Any) -> float:
        """The time that checking `op` takes, roughly in seconds. Up to 1, every output is compared."""
        sizes = {name: desc.size for name, desc in op.tensors().items()}
        return max(op.operation_count() / 2**32, sum(sizes.values()) / 2**23, sizes[op.result] / 2**20)

    def samples(self, rng: numpy.random.Generator) -> list[Picks]:
        """The elements of the result to compare, when all of them would cost too much."""
        dims = self.descs[self.op.result].dims
        counts = {axis: dims[axis] for axis in self.carried_axes(self.op.result)}
        while True:
            picks = [scattered(size, counts.get(axis, size), rng) for axis, size in enumerate(dims)]
            if max(counts.values(), default=0) <= 4 or self.cost(self.part(picks).op) <= 0.5:
                return [picks]
            longest = max(counts, key=counts.__getitem__)
            counts[longest] = max(4, math.ceil(counts[longest] / 2))

    def part(self, picks: Picks) -> Part:
        """The problem that yields at least these elements of the result."""
        chosen, descs, widest = {}, {}, dtypes.promote(self.math.real, dtypes.f64)
        for row in self.op.table():
            desc, carried = self.descs[row.name], self.carried_axes(row.name)
            chosen[row.name] = [
                picks[carried[axis]] if axis in carried and len(indices) > 1 else indices
                for axis, indices in enumerate(everything(desc.dims))
            ]
            is_number = desc.dtype.is_float or row.quantizable  # rather than a mask or an index
            descs[row.name] = MemoryDesc(map(len, chosen[row.name]), widest if is_number else desc.dtype)
        return Part(self.resized(descs), chosen)

    def in_pieces(self, inputs: Mapping[str, Tensor], picks: Picks) -> "list[Expected] | None":
        """For a kind whose inputs say how it falls apart into other problems: what those give of the picks."""
        return None

    def resized(self, descs: Mapping[str, MemoryDesc]) -> Operation:
        """The operation on these tensors."""
        return self.op.with_tensors(descs)


def register_rule(cls: RuleClass) -> RuleClass:
    """Makes the checker use `cls` for its `kind`. Works as a decorator."""
    _rules[cls.kind] = cls
    return cls


def rule_for(op: Operation, attr: Attr) -> Rule:
    return _rules.get(op.kind, Rule)(op, attr)
