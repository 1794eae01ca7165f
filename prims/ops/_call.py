"""The path that every one-call function shares: arrays to a descriptor, through the cache, to a result."""

import functools
from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import Any

import numpy

from prims.dispatch.arguments import adopt_foreign, as_argument, check_writable, is_number, probe_all
from prims.dispatch.cache import primitive_cache
from prims.dispatch.invocation import Invocation
from prims.dispatch.primitive import Primitive
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.errors import InvalidArguments
from prims.kinds.attr import Attr
from prims.kinds.frozen import exact_key
from prims.kinds.operation import Operation, given_or
from prims.memory import HOST, DTypeLike, Memory, MemoryDesc, foreign
from prims.memory.libraries import default_library, stream_handle
from prims.runtime.engine import Engine

Descs = Mapping[str, MemoryDesc]
Describe = Callable[..., Operation]
"""`describe(descs, *constants)` builds the descriptor. `descs` has each array that was passed, outputs included."""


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

    `constants` must hold everything else that `describe` depends on, since it is the cache key. `_calls` is told what
    ran on what, for a caller that wants to run it again.
    """
    if operands:
        if clash := operands.keys() & arrays.keys():
            raise InvalidArguments(f"{min(clash)} is not a keyword of this function; an output is passed as out=")
        if attr is None:
            raise InvalidArguments(f"{min(operands)!r} is not a keyword of this function, and there is no attr")
        arrays = arrays | operands
    if stream is not None:
        stream = stream_handle(stream)
    values = tuple(arrays.values())
    if (probed := probe_all(values)) is None:
        adopted, stream = adopt_foreign(arrays, values[0], stream, None if engine is None else Engine(engine).device)
        results = call(describe, constants, adopted, attr=attr, engine=engine, impl=impl, stream=stream)
        return _exported(results, adopted, arrays)

    addresses, tokens = probed
    key = (describe, tokens, attr, engine, exact_key((impl, *constants)), *arrays)
    try:
        invocation = primitive_cache.get(key)
    except TypeError as error:
        raise InvalidArguments(f"attr, engine or a constant is of the wrong type ({error})") from None
    if invocation is None:
        memories = {n: as_argument(n, v) for n, v in arrays.items() if not (v is None or is_number(v))}
        chosen = _engine(engine, arrays, memories)
        primitive = _primitive(describe, constants, memories, chosen, attr, impl)
        if engine is not None and any(memory.device != chosen.device for memory in memories.values()):
            return _pack(_run_elsewhere(primitive, arrays, memories, stream))
        invocation = Invocation(primitive.programs, arrays)
        primitive_cache.put(key, invocation)
    if _calls is not None:
        _calls.append((invocation, arrays))
    return _pack(invocation.run(values, addresses, stream))


def outputs(out: Any, *names: str) -> dict[str, Any]:
    """`out=` of a function with several outputs, as one entry for each. An array alone is the first of them."""
    if isinstance(out, list | tuple):
        raise InvalidArguments(f"out must be an array, or a dict with keys among {', '.join(names)}")
    if not isinstance(out, Mapping):
        out = {names[0]: out}
    if extra := out.keys() - set(names):
        raise InvalidArguments(f"out has the key {min(extra)!r}, but the outputs are {', '.join(names)}")
    return {name: out.get(name) for name in names}


def weight_gradients(out: Any, bias: Any) -> dict[str, Any]:
    """`outputs` for a backward pass that gives diff_weights, and diff_bias if `bias`."""
    return outputs(out, "diff_weights", *["diff_bias"] * wants_gradient("bias", bias))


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
    """The keywords of a backward pass whose diff_src has diff_dst's dims, and by default its layout and type."""
    diff_src = given_or("out", descs.get("diff_src"), descs["diff_dst"].like(), dtype)
    return {"prop": "backward_data", "diff_dst": descs["diff_dst"], "diff_src": diff_src}


class _Descs(dict[str, MemoryDesc]):
    def __missing__(self, name: str) -> MemoryDesc:
        raise _not_an_array(name)


def _not_an_array(name: str) -> InvalidArguments:
    return InvalidArguments(f"{name} must be an array or a prims.Memory, not a number or None")


def _engine(engine: Engine | str | None, arrays: Mapping[str, Any], memories: Mapping[str, Memory]) -> Engine:
    first = next(iter(arrays))
    if first not in memories:
        raise _not_an_array(first)
    if engine is not None:
        return Engine(engine)
    return Engine("cpu" if memories[first].device == HOST else f"gpu:{memories[first].device}")


def _primitive(
    describe: Describe,
    constants: tuple,
    memories: Mapping[str, Memory],
    engine: Engine,
    attr: Attr | None,
    impl: Any,
) -> Primitive:
    """A post-op's operand has its array's layout, as every other argument does. `attr` fixes its dims and type."""
    descs = _Descs({name: memory.desc for name, memory in memories.items()})
    if isinstance(attr, Attr) and attr.post_ops:
        declared = attr.operands()
        given = {name: descs.get(name, desc) for name, desc in declared.items()}
        if given != declared and all((d.dims, d.dtype) == (given[n].dims, given[n].dtype) for n, d in declared.items()):
            attr = attr.with_operands(given)
    return Primitive(PrimitiveDesc(describe(descs, *constants), engine, attr, impl=impl))


def _run_elsewhere(
    primitive: Primitive, arrays: dict[str, Any], memories: dict[str, Memory], stream: int | None
) -> dict[str, Any]:
    """Copies the arrays that are not on the primitive's device there, and the results back.

    An output that the caller passed comes back as it is. A new one is an array of the first input's library.
    """
    device, home = primitive.engine.device, next(iter(memories.values()))
    for name, parameter in primitive.pd.parameters.items():
        if parameter.is_output and name in memories:
            check_writable(name, memories[name])
    if home.device == device and stream is None:
        stream = home.library.current_stream(device)
    with default_library(device).on_stream(device, stream):
        moved = {name: memory.to(device) for name, memory in memories.items()}
        results = primitive.execute(stream=stream, **arrays | moved)
        for name, result in results.items():
            if name in memories:
                results[name] = arrays[name]
                if memories[name].device != device:
                    memories[name].assign(result.to_numpy())
            elif home.device != device:
                result = Memory.of(result)
                copy = Memory.allocate(result.desc, home.library, home.device)
                copy.assign(result.to_numpy())
                results[name] = copy.to_array()
    return results


def _exported(results: Any, adopted: Mapping[str, Any], arrays: Mapping[str, Any]) -> Any:
    """The `results` of a call on `adopted`, as the caller's own arrays, or new ones of the first input's library."""
    if isinstance(results, tuple):
        return type(results)(*[_exported(result, adopted, arrays) for result in results])
    given = next((arrays[name] for name, memory in adopted.items() if memory is results), None)
    return foreign.export_like(results, next(iter(arrays.values()))) if given is None else given


def _pack(results: dict[str, Any]) -> Any:
    if len(results) == 1:
        (result,) = results.values()
        return result
    return _result_type(tuple(results))(**results)


@functools.cache
def _result_type(names: tuple[str, ...]) -> type:
    class Result(namedtuple("Result", names)):  # type: ignore[misc]
        __slots__ = ()

        def __reduce__(self) -> tuple:
            return _pack, (self._asdict(),)  # pickle could not find this class by its name

    return Result
