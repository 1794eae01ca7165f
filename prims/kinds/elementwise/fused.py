"""A group of elementwise operations and row reductions as one operation. A graph's fusion makes it; users do not."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from prims.errors import InvalidArguments
from prims.kinds.attr import Attr
from prims.kinds.elementwise.expression import Step, exact_values, rounded_values
from prims.kinds.frozen import integer
from prims.kinds.operation import Argument, Operation, axis_index, broadcast_dims, forward_table, real_dtype_for, tensor
from prims.memory import DType, MemoryDesc, dtypes
from prims.memory.derived import derived
from prims.memory.desc import integers
from prims.memory.tags import Tag


class Fused(Operation):
    """Straight-line code on tensors that broadcast to one index space. The values are numbered: the sources, then
    the steps. `dsts[i]` gets the value `results[i]`.

    Every reduction is over `axes`. A *row* is what one total covers, and a dst has the space's dims or one element
    for each row.
    """

    kind = "fused"
    ARGUMENTS = forward_table(
        Argument("srcs", may_alias="dst0", quantizable=False), Argument("dsts", is_output=True, quantizable=False)
    )
    MAX_STEPS, MAX_TENSORS = 128, 16  # more would spill registers, or overflow a kernel's parameters

    srcs: tuple[MemoryDesc, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    dsts: tuple[MemoryDesc, ...]
    axes: tuple[int, ...]
    space: tuple[int, ...]  # its dims, only where the tensors broadcast to fewer elements than a reduction covers

    def __init__(
        self,
        srcs: Sequence[MemoryDesc],
        steps: Sequence[Step | Mapping[str, Any]],
        results: Sequence[int],
        dsts: Sequence[MemoryDesc],
        axes: Sequence[int] = (),
        *,
        space: Sequence[int] = (),
        prop: str = "forward_inference",
    ) -> None:
        if not (srcs and len(dsts) == len(results) > 0 and len(srcs) + len(dsts) <= self.MAX_TENSORS):
            raise InvalidArguments(f"it needs a source, a dst for each result, and at most {self.MAX_TENSORS} tensors")
        if len(steps) > self.MAX_STEPS:
            raise InvalidArguments(f"it has {len(steps)} steps, but the most is {self.MAX_STEPS}")
        self._set(prop=self._prop(prop), srcs=tuple(srcs), dsts=tuple(dsts))
        self._set(steps=tuple([step if isinstance(step, Step) else Step(**step) for step in steps]))
        self._set(results=tuple([integer("result", value, least=len(srcs)) for value in results]))
        shapes = {name: tensor(name, desc).dims for name, desc in self.tensors().items()}
        dims = broadcast_dims(space=integers("space", space), **shapes)
        self._set(space=() if dims == broadcast_dims(**shapes) else dims)
        self._set(axes=tuple(sorted({axis_index("axis", axis, self.dims) for axis in axes})))
        self._check()

    @derived
    def dims(self) -> tuple[int, ...]:
        """Of the index space."""
        shapes = [self.space, *[desc.dims for desc in self.tensors().values()]]
        axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
        return tuple([next((size for size in sizes if size != 1), 1) for sizes in axes][::-1])

    @property
    def row_dims(self) -> tuple[int, ...]:
        return tuple([1 if axis in self.axes else size for axis, size in enumerate(self.dims)])

    @property
    def sum_length(self) -> int:
        """The number of elements in a row."""
        return math.prod([self.dims[axis] for axis in self.axes])

    @derived
    def numbered(self) -> dict[int, Step]:
        """The steps by the numbers of their values."""
        return dict(enumerate(self.steps, len(self.srcs)))

    @derived
    def exact(self) -> set[int]:
        return exact_values(self.numbered)

    @derived
    def rounded(self) -> set[int]:
        """The values that are rounded to their types. The others may keep the precision that they were computed in."""
        return rounded_values(self.numbered, self.results)

    @derived
    def varying(self) -> set[int]:
        """The values that differ within a row. With no reduction, that is all of them."""
        found = {value for value, src in enumerate(self.srcs) if self.varies(src)}
        for value, step in self.numbered.items():
            if not self.axes or not (step.is_reduction or found.isdisjoint(step.operands)):
                found.add(value)
        return found

    @derived
    def rounds(self) -> list[list[int]]:
        """The reductions, in groups of one operation that depend only on earlier groups."""
        depths, groups = [0] * len(self.srcs), dict[tuple[int, str], list[int]]()
        for value, step in self.numbered.items():
            depths.append(max([depths[operand] for operand in step.operands], default=0) + step.is_reduction)
            if step.is_reduction:
                groups.setdefault((depths[value], step.op), []).append(value)
        return [groups[key] for key in sorted(groups)]

    @property
    def is_integer_valued(self) -> bool:
        return all(step.math == dtypes.s64 or step.op == "constant" for step in self.steps)

    def varies(self, desc: MemoryDesc) -> bool:
        """Whether a tensor has more than one element for a row."""
        return not self.axes or any(desc.expand_rank(len(self.dims)).dims[axis] != 1 for axis in self.axes)

    def needed(self, wanted: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """In order, the values that it takes to get from `known` to `wanted`."""
        known, found = set(known), set(wanted)
        for value, step in reversed(self.numbered.items()):
            if value in found and value not in known:
                found.update(step.operands)
        return sorted(found - known)

    def table(self) -> Sequence[Argument]:
        source, result = self.ARGUMENTS[self.prop]
        rows = [(source if name.startswith("src") else result, name, desc) for name, desc in self.tensors().items()]
        return [
            row._replace(name=name, may_alias=row.may_alias if desc.dims == self.dims == self.dsts[0].dims else None)
            for row, name, desc in rows
        ]

    def tensors(self) -> dict[str, MemoryDesc]:
        sides = {"src": self.srcs, "dst": self.dsts}
        return {f"{side}{index}": desc for side, descs in sides.items() for index, desc in enumerate(descs)}

    def with_tensors(self, descs: Mapping[str, MemoryDesc]) -> Self:
        both = [descs.get(name, desc) for name, desc in self.tensors().items()]
        return self.replace(srcs=both[: len(self.srcs)], dsts=both[len(self.srcs) :])

    def for_attr(self, attr: Attr) -> Self:
        return self._without_attributes(attr, "make them steps")

    def default_layout(self, name: str, known: Mapping[str, MemoryDesc]) -> MemoryDesc:
        """That of the first tensor that is not broadcast. Totals have its axis order, and no blocks."""
        desc = self.tensors()[name]
        whole = [other for other in known.values() if other.dims == self.dims and not other.may_overlap_itself]
        if not whole or desc.ndim != len(self.dims):
            return MemoryDesc(desc.dims, desc.dtype)
        if desc.dims == self.dims:
            return whole[0].like(dtype=desc.dtype)
        return MemoryDesc(desc.dims, desc.dtype, Tag(whole[0].axis_order))

    def real_dtype(self) -> DType:
        types = [dtype for step in self.steps if step.op != "constant" for dtype in (step.dtype, step.math)]
        return real_dtype_for([*types, *[desc.dtype for desc in self.srcs]])

    def operation_count(self) -> int:
        return math.prod(self.dims) * len(self.varying & self.numbered.keys())

    def _check(self) -> None:
        for value, step in self.numbered.items():
            if max(step.operands, default=-1) >= value:
                raise InvalidArguments(f"value {value} is {step}, which reads a later one")
            if self.axes and step.math == dtypes.s64:
                raise InvalidArguments(f"rows are held as floats, but value {value} computes in s64")
        if bool(self.rounds) != bool(self.axes) or not self.sum_length:
            raise InvalidArguments(f"reductions, and only those, need axes that have elements, not {self.axes}")
        for index, (value, dst) in enumerate(zip(self.results, self.dsts, strict=True)):
            if value not in self.numbered:
                raise InvalidArguments(f"dst{index} gets value {value}, which no step gives")
            if dst.dims != self.dims and (dst.dims != self.row_dims or value in self.varying):
                raise InvalidArguments(f"dst{index} has dims {dst.dims}, but its value has {self.dims}")
