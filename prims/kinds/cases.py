"""A problem as plain data: one case of a YAML suite, and what a log line holds.

    {"kind": "matmul", "src": "64x32:f16:ab", "weights": "32x16:f16:ba",
     "attr": {"post_ops": [{"eltwise": {"alg": "relu"}}], "scales": {"src": {"axes": [0]}}}}

The keys are the fields of the descriptor and of `Attr`, and a tensor is the text that `MemoryDesc.parse` reads.
"""

import inspect
import json
import math
from collections.abc import Mapping
from typing import Any, TypeVar

from prims.errors import InvalidArguments, unknown
from prims.kinds import post_ops
from prims.kinds.attr import NO_ATTR, Attr, Scale, ZeroPoint
from prims.kinds.catalog import kind_class
from prims.kinds.composite import Composite, Stage
from prims.kinds.frozen import Frozen
from prims.kinds.operation import Operation
from prims.memory import DType, MemoryDesc

F = TypeVar("F", bound=Frozen)

_POST_OPS = {cls.__name__.lower(): cls for cls in (post_ops.Eltwise, post_ops.Sum, post_ops.Binary, post_ops.Prelu)}


def to_case(op: Operation, attr: Attr = NO_ATTR) -> dict[str, Any]:
    """The case that `from_case` turns back into this problem."""
    if op.kind == "graph":  # its steps have cases of their own
        return {"kind": op.kind, "tensors": _plain(op.tensors())}
    case = {"kind": op.kind, **_fields(op.for_attr(attr))}
    case.pop("dst_dtype", None)
    if attr != NO_ATTR:
        case["attr"] = {name: value for name, value in _fields(attr).items() if value not in ({}, [])}
    return case


def case_line(op: Operation, attr: Attr = NO_ATTR) -> str:
    """`to_case` on one line, as JSON, which is also YAML."""
    return json.dumps(to_case(op, attr))


def from_case(case: Any) -> tuple[Operation, Attr]:
    fields = _mapping("a case", case)
    if not isinstance(fields.get("kind"), str):
        found = f"its kind is {fields['kind']!r:.80}" if "kind" in fields else f"this one has the keys {list(fields)}"
        raise InvalidArguments(f"a case needs a 'kind', but {found}")
    cls, attr = kind_class(fields.pop("kind")), _mapping("attr", fields.pop("attr", {}))
    if cls is Composite and isinstance(fields.get("stages"), list):
        fields["stages"] = [_stage(_mapping("a stage", each)) for each in fields["stages"]]
    if cls.kind == "pointwise_depthwise" and isinstance(fields.get("between"), list):
        fields["between"] = [_post_op(item) for item in fields["between"]]
    if "post_ops" in attr:
        chain = attr["post_ops"]
        attr["post_ops"] = [_post_op(item) for item in (chain if isinstance(chain, list) else [chain])]
    for name, form in (("scales", Scale), ("zero_points", ZeroPoint)):
        attr[name] = {key: _build(form, value) for key, value in _mapping(name, attr.get(name, {})).items()}
    return _build(cls, fields), _build(Attr, attr)


def _fields(value: Frozen) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    defaults = inspect.signature(type(value)).parameters
    plain = {name: _plain(field) for name, field in value.__getstate__().items()}
    return {name: field for name, field in plain.items() if repr(field) != repr(defaults[name].default)}


def _plain(value: Any) -> Any:
    if isinstance(value, MemoryDesc | DType) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    if isinstance(value, Stage):
        return to_case(value.op, value.attr) | {"links": dict(value.links)}
    if isinstance(value, post_ops.PostOp):
        return {type(value).__name__.lower(): _fields(value)}
    if isinstance(value, Frozen):
        return _fields(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def _build(cls: type[F], fields: Any) -> F:
    fields, parameters = _mapping(cls.__name__, fields), inspect.signature(cls).parameters
    for name in fields.keys() - parameters.keys():
        raise unknown(f"{cls.__name__} field", name, parameters)
    if missing := [name for name, p in parameters.items() if p.default is p.empty and name not in fields]:
        raise InvalidArguments(f"{cls.__name__} needs {' and '.join(missing)}")
    return cls(**{name: value if name == "name" else _typed(value) for name, value in fields.items()})


def _typed(value: Any) -> Any:
    """Text that spells a tensor or a number, as that. YAML leaves `1e-05` and `inf` as text."""
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if not isinstance(value, str):
        return value
    if ":" in value:
        return MemoryDesc.parse(value)
    try:
        return float(value)
    except ValueError:
        return value


def _stage(case: dict[str, Any]) -> Stage:
    links = _mapping("links", case.pop("links", None))
    return Stage(*from_case(case), links)


def _post_op(item: Any) -> Frozen:
    if len(entry := _mapping("a post-op", item)) != 1:
        raise InvalidArguments(f"a post-op has one key, as in {{eltwise: {{alg: relu}}}}, not {list(entry)}")
    ((name, fields),) = entry.items()
    if name not in _POST_OPS:
        raise unknown("post-op", name, _POST_OPS)
    return _build(_POST_OPS[name], fields)


def _mapping(what: str, value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise InvalidArguments(f"{what} must be a mapping, not {value!r:.80}")
    return dict(value or {})
