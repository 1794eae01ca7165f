"""From the PROBLEM words of a command line to cases. A new notation is one more function in `READERS`."""

import functools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path

from prims import log
from prims.errors import InvalidArguments
from prims.files import read_lines, read_text
from prims.harness.case import Case
from prims.harness.readers import suites
from prims.harness.readers.benchdnn import Interpreter
from prims.harness.readers.command_lines import PROGRAMS, benchdnn_tokens, holds_command, read_commands
from prims.harness.readers.onednn_log import holds_exec_line, read_log
from prims.plain_yaml import load_yaml, require_plain

Reader = Callable[[str], list[Case] | None]
"""The cases that a word stands for, or None if the word is not in this reader's notation."""

# A graph's own line is no case. Its steps have theirs.
_LOGGED_CASE = re.compile(r'(?:\bv(?P<version>\d{1,9})\s+)?case:\s+(?P<fields>\{"kind":\s(?!"graph").*)')
_ARGUMENTS = re.compile(r"\s--?[A-Za-z]|\s\d+\s+\d|_verbose,")  # which mark a pasted line, and not a path
_SOURCES = f"prims, oneDNN, {PROGRAMS.replace(' and ', ' or ')}"


class Problems:
    """The cases of a command line's words, in order. benchdnn's are made anew by each iteration, and never kept.

    Its tokens depend on those before them. Every other word stands alone, counts once, and has distinct names.
    """

    def __init__(self, words: Iterable[str]) -> None:
        self._parts: list[str | Case] = []  # a token, or a case
        names, seen, benchdnn = Counter[tuple[str, str]](), set(), False
        for word in words:
            if not word.startswith(("-", "{")) and (tokens := benchdnn_tokens(word)) is not None:
                self._parts += tokens
                benchdnn = True
            elif word.startswith("-") or (benchdnn and not _stands_alone(word)):
                self._parts += [word] if word.startswith("--batch=") and os.path.isfile(word[8:]) else word.split()
                benchdnn = True
            elif word not in seen:
                seen.add(word)
                self._parts += [_named_anew(case, names) for case in _cases_of(word)]

    def __iter__(self) -> Iterator[Case]:
        return self._stream(Interpreter())

    def outlines(self) -> Iterator[Case]:
        """The same cases, where only names and shapes matter. Going through them finds every malformed token."""
        return self._stream(Interpreter(builds=False))

    def _stream(self, benchdnn: Interpreter) -> Iterator[Case]:
        for part in self._parts:
            yield from benchdnn.read(part) if isinstance(part, str) else (part,)


def read_problems(words: Iterable[str]) -> list[Case]:
    """The cases of every word, in order. Within a suite each has its own name."""
    return with_distinct_names(Problems(words))


def _is_pasted(word: str) -> bool:
    return holds_command(word) or holds_exec_line(word) or _LOGGED_CASE.search(word) is not None


def _stands_alone(word: str) -> bool:
    return _is_pasted(word) or word in suites.BUILT_IN or word.lstrip().startswith("{") or os.path.isfile(word)


def _cases_of(word: str) -> list[Case]:
    for reader in READERS:
        if (found := reader(word)) is not None:
            return found
    if _ARGUMENTS.search(word):
        raise InvalidArguments(f"{word!r:.200} is no file, and no line that states a problem of {_SOURCES}")
    near = get_close_matches(word.lower(), suites.BUILT_IN, n=1)
    raise InvalidArguments(
        f"{word!r} is not a built-in suite, a file or a case.{f' Did you mean {near[0]!r}?' if near else ''} "
        f"The suites are {', '.join(suites.BUILT_IN)}"
    )


def with_distinct_names(cases: Iterable[Case]) -> list[Case]:
    names = Counter[tuple[str, str]]()
    return [_named_anew(case, names) for case in cases]


def _named_anew(case: Case, seen: Counter[tuple[str, str]]) -> Case:
    while seen[case.suite, case.name]:
        seen[case.suite, case.name] += 1
        case = case._replace(name=f"{case.name} #{seen[case.suite, case.name]}")
    seen[case.suite, case.name] = 1
    return case


def _built_in(word: str) -> list[Case] | None:
    return suites.built_in(word) if word in suites.BUILT_IN else None


def _inline(word: str) -> list[Case] | None:
    """One case as a YAML mapping."""
    return suites.expand("inline", load_yaml(word)) if word.lstrip().startswith("{") else None


def _pasted(word: str) -> list[Case] | None:
    """Lines of a log, or other programs' command lines."""
    if os.path.isfile(word) or not _is_pasted(word):
        return None
    lines = word.splitlines()
    return _logged("inline", lines) + read_log(lines) + read_commands(lines) or None


def _file(word: str) -> list[Case] | None:
    """A YAML suite, or a log: ours, oneDNN's, or one with other programs' command lines."""
    path = Path(word)
    is_path = (path.suffix or "/" in word) and not _ARGUMENTS.search(word)
    if "\0" in word or not (is_path or os.path.isfile(word)):
        return None
    suite, hint = path.stem, ""
    try:
        if path.suffix.lower() in (".yaml", ".yml"):
            return suites.parse_suite(suite, read_text(path))
        piped = None if os.path.isfile(path) else read_text(path)  # a pipe can be read only once
        lines = functools.partial(read_lines, path) if piped is None else piped.splitlines
        if logged := _logged(suite, lines()) + read_log(lines(), word, suite) + read_commands(lines(), word, suite):
            return logged
        hint = f". Nor does it hold a log line of {_SOURCES}"
        return suites.parse_suite(suite, read_text(path) if piped is None else piped)
    except InvalidArguments as error:
        raise InvalidArguments(f"{word}: {error}{hint}") from None


def _logged(suite: str, lines: Iterable[str]) -> list[Case]:
    """The distinct problems of our own log. A line that is cut short is a case with that reason."""
    cases: dict[str, list[Case]] = {}
    for number, match in enumerate(map(_LOGGED_CASE.search, lines), 1):
        if match and (version := int(match["version"] or 0)) > log.VERSION:
            raise InvalidArguments(f"the log has version {version}, but this prims reads version {log.VERSION}")
        if match and (text := match["fields"].rstrip()) not in cases:
            try:
                fields, end = json.JSONDecoder().raw_decode(text)
                require_plain(fields)
            except (ValueError, RecursionError):
                refusal = InvalidArguments(f"line {number} is cut short or damaged")
                cases[text] = [Case(suite, f"line {number}", {}, refusal=refusal)]
            else:
                cases[text[:end]] = suites.expand(suite, fields)
    return [case for found in cases.values() for case in found]


READERS: list[Reader] = [_built_in, _inline, _pasted, _file]
