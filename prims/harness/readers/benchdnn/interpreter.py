"""Turning benchdnn's tokens into cases, one at a time: a few lines of options can stand for millions of them."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from prims.errors import Error, InvalidArguments, Unimplemented, unknown
from prims.files import MAX_LINE, read_lines
from prims.harness.case import Case
from prims.harness.readers.benchdnn import convolution, data_movement, elementwise, normalization, stencil
from prims.harness.readers.benchdnn.driver import Driver
from prims.harness.readers.benchdnn.matmul import MATMUL
from prims.harness.readers.benchdnn.rnn import RNN
from prims.harness.readers.benchdnn.sdpa import SDPA

_FAMILIES = (convolution, elementwise, data_movement, stencil, normalization)
DRIVERS = {driver.name: driver for driver in (*(d for family in _FAMILIES for d in family.DRIVERS), MATMUL, RNN, SDPA)}

_UNREAD_DRIVERS = ("brgemm", "graph", "self")
# These steer benchdnn itself or name oneDNN's implementations, and say nothing about the problem.
_IGNORED = (
    *("engine", "mode", "mode-modifier", "verbose", "max-ms-per-prb", "fix-times-per-prb", "repeats-per-prb"),
    *("start", "canonical", "cold-cache", "allow-enum-tags-only", "fast-ref", "mem-check", "perf-template"),
    *("impl", "skip-impl", "global-impl", "global-skip-impl", "ctx-init", "ctx-exe", "cpu-isa-hints", "memory-kind"),
    *("stream-kind", "num-streams", "execution-mode", "summary", "check-alg", "debug-check-ws"),
    "check-ref-impl",
)
MAX_NESTING = 64
MAX_IDLE_BATCHES = 1000  # in a row with no problem. Files that each name the next one twice would never end


class _Choice(NamedTuple):
    """An element of an option's list."""

    spelling: str  # in a case's name, where a default is left out
    value: Any


class Interpreter:
    """The settings that tokens change, from left to right. A batch file shares them with whoever names it.

    Without `builds`, a case has its name and shape but no fields, which is many times quicker.
    """

    def __init__(self, builds: bool = True) -> None:
        self._builds = builds
        self.driver: Driver | None = None
        self._lists: dict[str, list[_Choice]] = {}
        self._match = re.compile("")
        self._open_files: list[Path] = []
        self._folders: dict[Path, None] = {}  # of the batch files so far, oldest first
        self._idle_batches = 0

    def read(self, token: str) -> Iterator[Case]:
        """The cases of a problem or a batch file. Any other token changes the settings."""
        name, has_value, value = token.removeprefix("--").partition("=")
        if token.startswith("--batch="):
            yield from self._batch(value)
        elif not token.startswith("-"):
            yield from self._cases(token)
        elif not has_value and (name in DRIVERS or name in _UNREAD_DRIVERS):
            self._start(name)
        elif token == "--reset":
            self._start(self._driver_for(token).name)
        elif token.startswith("--match="):
            try:
                self._match = re.compile(value)
            except (re.error, OverflowError, RecursionError) as error:
                raise InvalidArguments(f"{token}: not a regular expression: {error}") from None
        elif not (name in _IGNORED or re.fullmatch(r"-v[0-9]+", token)):
            self._set(token)

    def _start(self, name: str) -> None:
        if name not in DRIVERS:
            raise InvalidArguments(f"benchdnn's {name} driver is not supported. These are: {', '.join(DRIVERS)}")
        self.driver, self._match = DRIVERS[name], re.compile("")
        self._lists = {name: [_Choice("", item.parse(item.default))] for name, item in self.driver.options.items()}

    def _driver_for(self, token: str) -> Driver:
        if self.driver is None:
            what = "unknown option" if token.startswith("-") else "cannot read"
            raise InvalidArguments(f"{what} {token}. If it is benchdnn's, put a driver such as --matmul before it")
        return self.driver

    def _set(self, token: str) -> None:
        driver = self._driver_for(token)
        name, has_value, text = token.removeprefix("--").partition("=")
        name = driver.old_spellings.get(name, name)
        if name not in driver.options:
            raise unknown(f"{driver.name} option", f"--{name}", [f"--{known}" for known in driver.options])
        if not has_value:
            raise InvalidArguments(f"{token} needs a value, as in {token}=VALUE")
        parse, default = driver.options[name]
        try:
            items = [item or default for item in text.split(",")]
            self._lists[name] = [_Choice(f"--{name}={item} " * (item != default), parse(item)) for item in items]
        except InvalidArguments as error:
            raise InvalidArguments(f"--{name}: {error}") from None

    def _cases(self, descriptor: str) -> Iterator[Case]:
        driver, self._idle_batches = self._driver_for(descriptor), 0
        try:
            problem = driver.parse(descriptor)
        except InvalidArguments as error:
            raise InvalidArguments(f"{driver.name} problem {descriptor!r}: {error}") from None
        suite, shape = f"benchdnn_{driver.name}", f"{driver.name} {problem}"
        for choices in itertools.product(*self._lists.values()):
            name = "".join(choice.spelling for choice in choices) + descriptor
            if not self._match.search(f"--{driver.name} {name}"):
                continue
            if not self._builds:
                yield Case(suite, name, {}, shape=shape)
                continue
            values = {option: choice.value for option, choice in zip(self._lists, choices, strict=True)}
            form, in_place = values.get("dir", values.get("prop", "")).upper(), values.get("inplace", False)
            try:
                fields = driver.build(problem, values)
                case = Case(suite, name, fields, form, None, shape, in_place, pinned=fields.pop("pinned", {}))
            except (InvalidArguments, Unimplemented) as error:
                case = Case(suite, name, {}, form, error.with_traceback(None), shape)
            yield case

    def _batch(self, name: str) -> Iterator[Case]:
        places = [Path(name), *(folder / name for folder in self._folders)]
        if self._open_files:  # stock files of different drivers share names
            places.insert(0, self._open_files[-1].parent / name)
        if (path := next((place for place in places if os.path.isfile(place)), None)) is None:
            raise InvalidArguments(f"--batch={name}: no such file")
        if any(path.samefile(other) for other in self._open_files):
            raise InvalidArguments(f"--batch={name}: it includes itself")
        if len(self._open_files) >= MAX_NESTING:
            raise InvalidArguments(f"--batch={name}: batch files nest at most {MAX_NESTING} deep")
        self._idle_batches += 1
        if self._idle_batches > MAX_IDLE_BATCHES:
            raise InvalidArguments(f"--batch={name}: {MAX_IDLE_BATCHES:,} batch files in a row have held no problem")
        folder = path.resolve().parent.name
        if self.driver is None and (folder in DRIVERS or folder in _UNREAD_DRIVERS):
            self._start(folder)
        self._folders[path.parent] = None
        self._open_files.append(path)
        where = str(path)
        try:
            for line, token in _tokens(read_lines(path)):
                where = f"{path}:{line}"
                yield from self.read(token)
                where = str(path)
        except Error as error:
            raise InvalidArguments(f"{where}: {error}") from None
        finally:
            self._open_files.pop()


def _tokens(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each token with the number of its first line. A backslash at a token's end, or alone, glues on the next."""
    start, token, is_open = 0, "", False
    for number, line in enumerate(lines, 1):
        for word in itertools.takewhile(lambda word: not word.startswith("#"), line.split()):
            if not (is_open or word == "\\"):
                if token:
                    yield start, token
                start, token = number, ""
            token += word.removesuffix("\\")
            is_open = word.endswith("\\")
            if len(token) > MAX_LINE:
                raise InvalidArguments(f"the token from line {start} on has more than {MAX_LINE:,} characters")
    if token:
        yield start, token
