"""The arguments of `execute`: a kind's own table, plus those that the attributes add."""

from collections.abc import Mapping
from typing import NamedTuple

from prims.errors import InvalidArguments
from prims.kinds import dropout, quantizing
from prims.kinds.attr import Attr, Scale
from prims.kinds.complex_rules import check_complex
from prims.kinds.operation import Operation, require_broadcasts
from prims.kinds.post_ops import Sum
from prims.memory import MemoryDesc, dtypes

_KEYWORDS = ("self", "stream", "scratchpad", "srcs", "out", "dtype", "attr", "engine", "impl")


class Parameter(NamedTuple):
    """One keyword of `execute`."""

    desc: MemoryDesc
    is_output: bool = False
    accumulates: bool = False  # an output whose old value is read, so the caller must pass it
    may_alias: str | None = None
    is_quantization: bool = False  # scales or zero points: size-1 dims are optional, and one value may be a number
    default: float | None = None  # the number that stands for it if it is left out
    limits: tuple[float, float] | None = None  # of a number


def signature(op: Operation, attr: Attr) -> Mapping[str, Parameter]:
    """Every argument of the primitive, by name. Raises `InvalidArguments` where `attr` does not fit `op`."""
    last = op.__dict__.get("_signature")  # dispatch and each implementation ask in turn
    if last is None or last[0] is not attr:
        last = op.__dict__["_signature"] = attr, _signature(op, attr)
    return last[1]


def _signature(op: Operation, attr: Attr) -> Mapping[str, Parameter]:
    tensors, result, table = op.tensors(), op.result, op.table()
    sums = [post_op for post_op in attr.post_ops if isinstance(post_op, Sum)]
    for post_op in sums:
        if post_op.dtype is not None and post_op.dtype.bits != tensors[result].dtype.bits:
            raise InvalidArguments(f"a Sum cannot read {result}, which is {tensors[result].dtype}, as {post_op.dtype}")

    parameters = {}
    for row in table:
        desc = tensors[row.name]
        if row.is_output and desc.may_overlap_itself:
            raise InvalidArguments(f"{row.name} is an output, but its elements overlap: {desc}")
        summed = row.name == result and any(post_op.scale for post_op in sums)
        parameters[row.name] = Parameter(
            desc, row.is_output, row.is_output and (row.accumulates or summed or op.blend[1] != 0), row.may_alias
        )
        if row.limits and desc.size == 1:
            parameters[row.name] = Parameter(desc, is_quantization=True, limits=row.limits)

    def add(name: str, parameter: Parameter) -> None:
        if name in parameters or name in _KEYWORDS:
            raise InvalidArguments(f"the argument name {name!r} is taken: give the post-op another name")
        parameters[name] = parameter

    operands = attr.operands()
    for name, desc in operands.items():
        require_broadcasts(name, desc.dims, result, op.epilogue_dims)
        add(name, Parameter(desc, may_alias=result))
    for name, form in (*attr.scales.items(), *attr.zero_points.items()):
        quantizable = [row.name for row in table if row.quantizable] + list(operands)
        if name not in quantizable:
            raise InvalidArguments(f"{name!r} cannot have a {type(form).__name__}; these can: {', '.join(quantizable)}")
        values, is_dynamic = form.values_desc(name, parameters[name].desc), isinstance(form, Scale) and form.dynamic
        add(name + form.SUFFIX, Parameter(values, is_output=bool(is_dynamic), is_quantization=True))
    for name, desc in quantizing.arguments(op, attr).items():
        add(name, Parameter(desc, is_quantization=True))
    for name, desc in dropout.arguments(op, attr).items():
        default, limits = dropout.DEFAULTS.get(name), dropout.LIMITS.get(name)
        scalar = Parameter(desc, is_quantization=True, default=default, limits=limits)
        add(name, scalar if name in dropout.SCALARS else Parameter(desc, is_output=True))
    if op.kind not in ("composite", "graph"):  # each of their parts has been checked
        check_complex(op, attr, {name: parameter.desc.dtype for name, parameter in parameters.items()})
    for name, parameter in parameters.items():
        dtype = parameter.desc.dtype.component
        if dtype in op.DTYPES:
            continue  # before index_range, which would pin a symbolic size
        is_own_type = dtype == dtypes.e8m0 if parameter.is_quantization else op.index_range(name) is not None
        if not is_own_type:
            fix = "a wider float" if dtype.is_float else "s32 or to a float"
            raise InvalidArguments(f"{name} is {dtype}, which {op.kind} does not take: reorder it to {fix}")
    return parameters


def resolve_layouts(
    op: Operation, attr: Attr, preferred: Mapping[str, MemoryDesc] | None = None
) -> dict[str, MemoryDesc]:
    """A concrete descriptor for every argument. Each `any` becomes what `preferred` says, or the kind's default."""
    descs = {name: parameter.desc for name, parameter in signature(op, attr).items()}
    if not any(desc.is_any for desc in descs.values()):
        return descs
    descs |= {name: desc for name, desc in (preferred or {}).items() if descs[name].is_any}
    known = {name: descs[name] for name in op.tensors() if not descs[name].is_any}
    for name in op.tensors():
        if name not in known:
            descs[name] = known[name] = op.default_layout(name, known)
    result = descs[op.result]
    for name, desc in attr.operands().items():
        if descs[name].is_any:
            descs[name] = (
                result.like(dtype=desc.dtype) if desc.dims == result.dims else MemoryDesc(desc.dims, desc.dtype)
            )
    return descs
