"""`Case`: a named problem."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.errors import Error
from prims.kinds.attr import Attr
from prims.kinds.cases import from_case
from prims.kinds.catalog import BUILT_IN
from prims.kinds.operation import Operation
from prims.runtime.engine import Engine
from prims.runtime.target import Target

_KINDS = {kind.replace("_", ""): kind for kind in BUILT_IN}  # so that a descriptor's class name spells its kind too


class Case(NamedTuple):
    """`fields` is validated only when the case runs, so that a bad case costs no more than its own result."""

    suite: str
    name: str
    fields: Mapping[str, Any]  # as `prims.kinds.cases` defines them
    form: str = ""  # cases of one suite and form share a mean
    refusal: Error | None = None  # why the notation that it came in has no `fields` for it
    shape: str = ""  # equal for the cases that one benchdnn descriptor makes, whatever their options
    in_place: bool = False  # a check passes one memory as an input and the output, if the problem allows that
    impl: str = ""  # the implementation that it is meant for, unless the caller names others
    pinned: Mapping[str, Sequence[int]] = {}  # the inputs whose values it states, such as offsets

    @property
    def identity(self) -> str:
        """Equal for cases that state one problem, whatever their names."""
        return json.dumps(
            [self.fields or self.name, self.in_place, *filter(None, [self.impl, self.pinned])], sort_keys=True
        )

    def problem(self) -> tuple[Operation, Attr]:
        """Raises `InvalidArguments` for an inconsistent problem, and `Unimplemented` for one beyond prims."""
        if self.refusal is not None:
            raise self.refusal
        if kind := _KINDS.get(str(self.fields.get("kind")).lower().replace("_", "")):
            return from_case({**self.fields, "kind": kind})
        return from_case(self.fields)

    def describe(
        self, where: Engine | Target, impl: Sequence[str] = (), skip: Sequence[str] = (), tuned: bool = True
    ) -> PrimitiveDesc:
        op, attr = self.problem()
        return PrimitiveDesc(op, where, attr, impl=impl or self.impl, skip=skip, tuned=tuned)


def summary(fields: Mapping[str, Any]) -> str:
    """A name for a case that has none: its kind, its pass and its tensors."""
    values = [item for value in fields.values() for item in (value if isinstance(value, list) else [value])]
    tensors = [value for value in values if isinstance(value, str) and ":" in value]
    return " ".join([str(fields[key]) for key in ("kind", "prop", "alg") if key in fields] + tensors[:3]) or "case"
