"""The path that every one-call function shares: arrays to a descriptor, through the cache, to a result."""

import functools
import sys
import threading
from collections import namedtuple
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy

from prims.dispatch.cache import primitive_cache
from prims.dispatch.execution.arguments import adopt, as_argument, as_memories, export, probe_all
from prims.dispatch.execution.checks import check_writable
from prims.dispatch.execution.convention import autograd_guard
from prims.dispatch.execution.invocation import Invocation
from prims.dispatch.primitive import Primitive
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.errors import InvalidArguments
from prims.kinds.attr import Attr
from prims.kinds.frozen import exact_key, flag
from prims.kinds.operation import Operation, given_or, retyped_for
from prims.memory import HOST, DTypeLike, Memory, MemoryDesc, as_dtype
from prims.memory.libraries import is_traced, stream_handle, untraced
from prims.runtime.engine import Engine

Descs = Mapping[str, MemoryDesc]
Describe = Callable[..., Operation]
"""`describe(descs, dtype, *constants)` builds the descriptor. `descs` has each array that was passed, even outputs."""


class StandIn:
    """What takes an array's place: a traced tensor, or a `prims.constant`."""

    desc: MemoryDesc

    @property
    def key(self) -> Hashable:
        """Its part of a jitted function's signature."""
        raise NotImplementedError

    def array(self, beside: Memory | None) -> Any:
        """The array, for a call outside any trace whose first real array is `beside`."""
        raise NotImplementedError


class Bundle:
    """Several arrays that are passed as one argument, as quantized weights are."""

    __slots__ = ()

    def map(self, function: Callable[[Any], Any]) -> Any:
        """The same, with `function(array)` for each array."""
        raise NotImplementedError

    def expand(
        self, name: str, describe: Describe, arrays: dict[str, Any], attr: Attr | None, options: dict[str, Any]
    ) -> tuple[Describe, Attr]:
        """Puts its arrays in place of `arrays[name]`, and gives the rest of the call that takes them."""
        raise NotImplementedError


class _Tracing(threading.local):
    tracer: Any = None  # while a function is traced, it records the calls, also those on nothing but real arrays


tracing = _Tracing()


def call(
    describe: Describe,
    constants: tuple,
    arrays: dict[str, Any],
    /,
    *,
    attr: Attr | None = None,
    engine: Engine | str | None = None,
    impl: Any = None,
    stream: Any = None,
    _calls: list[tuple[Invocation, Mapping[str, Any]]] | None = None,
    **operands: Any,
) -> Any:
    """Runs an operation on `arrays`, which has its first input first and None for whatever was not passed.

    `constants` must hold everything else that `describe` depends on, since it is the cache key, and begin with the
    `dtype` asked for. `_calls` is told what ran on what, for a caller that wants to run it again.
    """
    if "torch._dynamo" in sys.modules and is_traced():
        return untraced(call)(
            describe, constants, arrays, attr=attr, engine=engine, impl=impl, stream=stream, **operands
        )
    if operands:
        if clash := operands.keys() & arrays.keys():
            raise InvalidArguments(f"{min(clash)} is not a keyword of this function; an output is passed as out=")
        if attr is None:
            raise InvalidArguments(f"{min(operands)!r} is not a keyword of this function, and there is no attr")
        arrays = arrays | operands
    if tracing.tracer is not None:
        describe, arrays, attr = _unbundled(describe, arrays, attr, engine, stream)
        results = tracing.tracer.call(describe, constants, arrays, attr, engine, impl, stream)
        return results.popitem()[1] if len(results) == 1 else _pack(results)
    if stream is not None:
        stream = stream_handle(stream)

    adopted = arrays
    if (probed := probe_all(values := tuple(arrays.values()))) is None:
        if any(isinstance(value, StandIn | Bundle) for value in values):
            describe, arrays, attr = _unbundled(describe, arrays, attr, engine, stream)
            options: dict[str, Any] = {"attr": attr, "engine": engine, "impl": impl, "stream": stream}
            return call(describe, constants, _with_arrays(arrays), **options)
        first, own_stream = values[0], stream if engine is None else None  # with an engine, it may be another device's
        adopted, probed = adopt(arrays, first, own_stream)
        values = tuple(adopted.values())

    addresses, tokens = probed
    key = (describe, tokens, attr, engine, exact_key(constants), None if impl is None else exact_key(impl), *arrays)
    try:
        invocation = primitive_cache.get(key)
    except TypeError as error:
        raise InvalidArguments(f"attr, engine or a constant is of the wrong type ({error})") from None
    if invocation is None:
        primitive_cache.put(key, invocation := _find(describe, constants, adopted, tokens, attr, engine, impl))
    if _calls is not None:
        _calls.append((invocation, arrays))

    results = invocation.run(values, addresses, stream)
    if adopted is not arrays:
        results = export(results, arrays, first, None if isinstance(invocation, _Staged) else stream)
    if len(results) == 1:
        return results.popitem()[1]
    return _pack(results)


def forward(cls: type[Operation], *fields: str) -> Describe:
    """The `describe` of a forward pass, whose constants are the result's type and then the values of `fields`.

    Make it once, since it is part of the cache key.
    """

    def describe(descs: Descs, dtype: DTypeLike, *values: Any) -> Operation:
        rows = cls.ARGUMENTS["forward_training"]  # it has all that inference has
        given = {row.name: descs.get(row.name) if row.optional or row.is_output else descs[row.name] for row in rows}
        return cls(**given | dict(zip(fields, values, strict=True), dst_dtype=dtype))

    return describe


def forward_prop(training: Any) -> str:
    return "forward_training" if flag("training", training) else "forward_inference"


def desc_of(name: str, array: Any) -> MemoryDesc:
    return array.desc if isinstance(array, StandIn) else as_argument(name, array).desc


def outputs(out: Any, *names: str) -> dict[str, Any]:
    """`out=` of a function with several outputs, as one entry for each. An array alone is the first of them."""
    if isinstance(out, list | tuple):
        raise InvalidArguments(f"out must be an array, or a dict with keys among {', '.join(names)}")
    if not isinstance(out, Mapping):
        out = {names[0]: out}
    if extra := out.keys() - set(names):
        raise InvalidArguments(f"out has the key {min(extra)!r}, but the outputs are {', '.join(names)}")
    return {name: out.get(name) for name in names}


def wants_gradient(name: str, value: Any) -> bool:
    """A backward function's flag, which is easily mistaken for the tensor of that name."""
    if not isinstance(value, bool | numpy.bool_):
        raise InvalidArguments(
            f"{name} says whether to compute diff_{name}, so it is True or False, not a {type(value).__name__}"
        )
    return bool(value)


def sources(descs: Descs, count: int) -> list[MemoryDesc]:
    """The descriptors of src0, src1 and so on."""
    return [descs[f"src{index}"] for index in range(count)]


def gradients(descs: Descs, dtype: DTypeLike) -> dict[str, Any]:
    """The keywords of a backward pass whose diff_src has diff_dst's dims, and by default its layout and type.

    What the gradient of integers is depends on the operation, so that is left to the descriptor.
    """
    diff_dst, out = descs["diff_dst"], descs.get("diff_src")
    is_open = out is None and dtype is None and not diff_dst.dtype.is_float
    diff_src = None if is_open else given_or("out", out, diff_dst.like(), dtype)
    return {"prop": "backward_data", "diff_dst": diff_dst, "diff_src": diff_src}


class _Descs(dict[str, MemoryDesc]):
    def __missing__(self, name: str) -> MemoryDesc:
        raise _not_an_array(name)


def _not_an_array(name: str) -> InvalidArguments:
    return InvalidArguments(f"{name} must be an array or a prims.Memory, not a number or None")


def _unbundled(
    describe: Describe, arrays: dict[str, Any], attr: Attr | None, engine: Engine | str | None, stream: Any
) -> tuple[Describe, dict[str, Any], Attr | None]:
    expanded = dict(arrays)
    for name, value in arrays.items():
        if isinstance(value, Bundle):
            describe, attr = value.expand(name, describe, expanded, attr, {"engine": engine, "stream": stream})
    return describe, expanded, attr


def _with_arrays(arrays: dict[str, Any]) -> dict[str, Any]:
    if not (stand_ins := {name: value for name, value in arrays.items() if isinstance(value, StandIn)}):
        return arrays
    beside = next(iter(as_memories({n: v for n, v in arrays.items() if n not in stand_ins}).values()), None)
    return {**arrays, **{name: value.array(beside) for name, value in stand_ins.items()}}


def described(
    describe: Describe, constants: tuple, first: str, descs: Descs, attr: Attr | None
) -> tuple[Operation, Attr | None]:
    """The problem of a call whose arrays have these descriptors. `first` names its first input."""
    if first not in descs:
        raise _not_an_array(first)
    if isinstance(attr, Attr) and attr.post_ops:  # an operand has its array's layout. `attr` fixes its dims and type
        declared = attr.operands()
        given = {name: descs.get(name, desc) for name, desc in declared.items()}
        if given != declared and all((d.dims, d.dtype) == (given[n].dims, given[n].dtype) for n, d in declared.items()):
            attr = attr.with_operands(given)
    op, dtype = describe(_Descs(descs), *constants), constants[0]
    if isinstance(attr, Attr) and not op.is_forward and (dtype is None or as_dtype(dtype).is_float):
        # `describe` may have given a gradient for its layout's sake, and then `for_attr` leaves its type alone.
        new = [row.name for row in op.table() if row.is_output and row.name not in descs]
        if integers := [name for name in new if not op.tensors()[name].dtype.is_float]:
            op = op.with_tensors({name: retyped_for(attr, op, name) for name in integers})
    return op, attr


def invocation_for(
    primitive: Primitive, arrays: Mapping[str, Any], memories: Mapping[str, Memory], tokens: tuple, may_copy: bool
) -> "Invocation | _Staged":
    """`may_copy` says that the caller named the engine, so arrays that live elsewhere are copied there."""
    if may_copy and any(memory.device != primitive.engine.device for memory in memories.values()):
        return _Staged(primitive, arrays, memories)
    return primitive.invocation(arrays, tokens)


def _find(
    describe: Describe,
    constants: tuple,
    arrays: Mapping[str, Any],
    tokens: tuple,
    attr: Attr | None,
    engine: Engine | str | None,
    impl: Any,
) -> "Invocation | _Staged":
    """Describes the operation from its arrays, and dispatches it."""
    memories, first = as_memories(arrays), next(iter(arrays))
    op, attr = described(describe, constants, first, {name: memory.desc for name, memory in memories.items()}, attr)
    device = memories[first].device
    chosen = Engine(engine if engine is not None else "cpu" if device == HOST else f"gpu:{device}")
    primitive = Primitive(PrimitiveDesc(op, chosen, attr, impl=impl))
    return invocation_for(primitive, arrays, memories, tokens, engine is not None)


class _Staged:
    """A call that copies the arrays that are not on the primitive's device there, and the results back."""

    def __init__(self, primitive: Primitive, arrays: Mapping[str, Any], memories: Mapping[str, Memory]) -> None:
        for name, parameter in primitive.pd.parameters.items():
            if parameter.is_output and name in memories:
                check_writable(name, memories[name])
        self._primitive, self._names = primitive, tuple(arrays)
        self._guard = autograd_guard(primitive.pd, arrays, memories)

    def run(self, values: Sequence[Any], addresses: tuple, stream: int | None) -> dict[str, Any]:
        """An output that the caller passed comes back as it is. A new one is an array of the first input's library."""
        arrays, device = dict(zip(self._names, values, strict=True)), self._primitive.engine.device
        memories = as_memories(arrays)
        home = next(iter(memories.values()))
        moved = {name: memory.to(device) for name, memory in memories.items()}
        results = self._primitive.execute(stream=stream, **arrays | moved)
        for name, result in results.items():
            target, result = memories.get(name), Memory.of(result)
            if (target or home).device != device:
                with result.library.on_stream(device, stream):
                    computed = result.to_numpy()
                target = target or Memory.allocate(result.desc, home.library, home.device)
                target.assign(computed)
                results[name] = target.to_array()
            if name in memories:
                results[name] = arrays[name]
        if self._guard:
            self._guard(values, results)
        return results


def _pack(results: dict[str, Any]) -> Any:
    return _result_type(tuple(results))(**results)


@functools.cache
def _result_type(names: tuple[str, ...]) -> type:
    class Result(namedtuple("Result", names)):  # type: ignore[misc]
        __slots__ = ()

        def __reduce__(self) -> tuple:
            return _pack, (self._asdict(),)  # pickle could not find this class by its name

    return Result
