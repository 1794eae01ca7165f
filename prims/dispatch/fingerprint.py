"""Recognizing a call whose arrays have been seen before, in as few Python operations as there can be."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from prims.memory.libraries import library_of
from prims.memory.memory import PROBES

Fingerprinter = Callable[[Mapping[str, Any]], tuple]
"""From the arguments to a flat tuple that is equal only for calls on the same memory, seen in the same way.

For arguments of other names or types it raises, or gives a tuple that no such call has given.
"""


def fingerprinter(arguments: Mapping[str, Any]) -> Fingerprinter:
    """The function for calls with these names and types."""
    return _write(tuple([(name, _fields(value)) for name, value in arguments.items()]))


def _fields(value: Any) -> str:
    library = library_of(value)
    return library.FINGERPRINT if library and library.FINGERPRINT else "PROBES[type(x)](x)"


@functools.lru_cache(maxsize=256)
def _write(form: tuple[tuple[str, str], ...]) -> Fingerprinter:
    # Written out, as namedtuple does it: a loop with a call for each argument would add a seventh to an execution.
    # The names and the form's identity go in as values, so that the text holds nothing of the caller's.
    fields = [f"type(x := arguments[name{index}]), {text}" for index, (_, text) in enumerate(form)]
    scope = {f"name{index}": name for index, (name, _) in enumerate(form)}
    return eval(
        f"lambda arguments: (form, len(arguments), {', '.join(fields)})", {**scope, "form": object(), "PROBES": PROBES}
    )
