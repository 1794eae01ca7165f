"""Recognizing a call like an earlier one, in as few Python operations as there can be."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from prims.memory.libraries import library_of
from prims.memory.memory import PROBES, Memory

Matcher = Callable[[Mapping[str, Any]], tuple | bool]
"""From the arguments to their addresses, if their names, types and layouts are the earlier call's. Else False, or a
KeyError. It does not compare devices, which a known address implies."""

_MEMORY, _OTHER = ("x.address", "x.token"), ("(probed := PROBES[type(x)](x))[0]", "probed[1]")


def matcher(arguments: Mapping[str, Any]) -> Matcher:
    """The function for calls like this one. The addresses come in the order of these arguments."""
    form = tuple([_expressions(value) for value in arguments.values()])
    return _write(form)(*arguments, *arguments.values())


def _expressions(value: Any) -> tuple[str, ...]:
    library = library_of(value)
    return _MEMORY if isinstance(value, Memory) else (library and library.expressions(value)) or _OTHER


@functools.lru_cache(maxsize=256)
def _write(form: tuple[tuple[str, ...], ...]) -> Callable[..., Matcher]:
    # Written out, as namedtuple does it: a loop with a call for each argument would add a seventh to an execution.
    # Names and values are bound at run time, so that the text holds nothing of the caller's.
    indices, known, tests = range(len(form)), [], [f"len(arguments) == {len(form)}"]
    for i, (address, *layout) in enumerate(form):
        known += [f"x = value{i}; type{i} = type(x); {address}", *[f"known{i}_{j} = {e}" for j, e in enumerate(layout)]]
        tests += [f"type(x := arguments[name{i}]) is type{i}", f"(address{i} := {address}) is not None"]
        tests += [f"{expression} == known{i}_{j}" for j, expression in enumerate(layout)]
    parameters = ", ".join([*[f"name{i}" for i in indices], *[f"value{i}" for i in indices]])
    result = f"lambda arguments: {' and '.join(tests)} and ({''.join(f'address{i}, ' for i in indices)})"
    exec(f"def make({parameters}): {'; '.join(known)}; return {result}", scope := {"PROBES": PROBES})
    return scope["make"]  # type: ignore[return-value]
