"""Flags in the manner of AMD's tools: `-n 8`, `--batchsize 8` or `--batchsize=8`. The last repeat wins."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from prims.errors import InvalidArguments, unknown

T = TypeVar("T")
Values = Mapping[str, Any]
"""By each flag's long name."""

_BOOLEANS = {"1": True, "true": True, "0": False, "false": False}


def parse(program: str, words: Sequence[str], defaults: Mapping[str, Any], ignored: str = "") -> dict[str, Any]:
    """A key of `defaults` is "name" or "name,letter", and the default's type is the flag's. A bool needs no value.

    `ignored` lists, in the same form, the flags that steer the program itself and say nothing about the problem.
    """
    names: dict[str, str] = {}
    for key in (*ignored.split(), *defaults):
        name, _, letter = key.partition(",")
        names |= {f"--{name}": name} | ({f"-{letter}": name} if letter else {})
    values = {key.partition(",")[0]: default for key, default in defaults.items()}
    waiting = deque(words)
    while waiting:
        word = waiting.popleft()
        flag, _, text = word.partition("=")
        if flag not in names:
            raise unknown(f"{program} flag", word, [known for known in names if known.startswith("--")])
        if not text and waiting and not re.match(r"-[^0-9.]", waiting[0]):
            text = waiting.popleft()
        default = values.get(names[flag], "")
        if not text and not isinstance(default, bool):
            raise InvalidArguments(f"{flag} needs a value")
        values[names[flag]] = _typed(flag, text, default)
    return values


def _typed(flag: str, text: str, default: Any) -> Any:
    if isinstance(default, bool):
        return choice(flag, text.lower() or "1", _BOOLEANS)
    if isinstance(default, int):
        return whole(flag, text)
    try:
        return type(default)(text)
    except ValueError:
        raise InvalidArguments(f"{flag} needs a number, not {text!r}") from None


def whole(what: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise InvalidArguments(f"{what} needs a whole number, not {text!r}")
    return int(text)


def choice(what: str, value: Any, meanings: Mapping[Any, T]) -> T:
    if value not in meanings:
        raise InvalidArguments(f"{what} is {value!r}, but the choices are {', '.join(map(str, meanings))}")
    return meanings[value]
