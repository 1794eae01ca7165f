"""The results of an earlier run. They wait in a temporary database, so that their number costs no memory."""

import itertools
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from prims import files
from prims.errors import InvalidArguments
from prims.harness.case import Case
from prims.harness.results import STATUSES, VERSION, Result
from prims.runtime.compilers.binary import Resources

_OPENING, _CLOSING = '"cases": [', "]}"  # how a `Journal`'s first line ends, and its last line


class Earlier:
    """Those in the file at `path`, whose run must have had the same `header`. With no path there are none."""

    def __init__(self, path: Path | None, header: Mapping[str, Any]) -> None:
        self._table, self._is_empty = sqlite3.connect(""), path is None
        self._table.execute("CREATE TABLE results (name, problem, impl, fields, is_edited)")
        self._table.execute("CREATE UNIQUE INDEX keys ON results (name, problem, impl)")
        try:
            rows = map(_row, _read(path, header) if path else ())
            self._table.executemany("REPLACE INTO results VALUES (?, ?, ?, ?, NULL)", rows)
        except (ValueError, KeyError, TypeError, RecursionError, sqlite3.Error) as error:
            self.close()
            is_explained = isinstance(error, InvalidArguments | sqlite3.Error)
            cause = error if is_explained else "it is not a result file of prims"
            raise InvalidArguments(f"cannot resume from {path}: {cause}") from None

    def close(self) -> None:
        self._table.close()

    def forget_edited(self, cases: Iterable[Case]) -> None:
        """Drops the results whose names are now only those of other problems."""
        keys = () if self._is_empty else (_key(Result.of(case, None, "")) for case in cases)
        update = "UPDATE results SET is_edited = coalesce(is_edited, 1) AND problem != ? WHERE name = ?"
        self._table.executemany(update, ((problem, name) for name, problem in keys))
        self._table.execute("DELETE FROM results WHERE is_edited")

    def of(self, case: Case) -> list[Result]:
        if self._is_empty:
            return []
        return list(self._select("WHERE name = ? AND problem = ?", *_key(Result.of(case, None, ""))))

    def __iter__(self) -> Iterator[Result]:
        return self._select("")

    def _select(self, condition: str, *values: str) -> Iterator[Result]:
        rows = self._table.execute(f"SELECT fields FROM results {condition} ORDER BY rowid", values)
        return (Result(**json.loads(fields)) for (fields,) in rows)


def _key(result: Result) -> tuple[str, str]:
    """Equal for the results of one case, as long as its problem is unchanged."""
    return json.dumps([result.suite, result.case]), json.dumps(result.problem, sort_keys=True)


def _row(result: Result) -> tuple[str, ...]:
    return *_key(result), json.dumps(result.impl), json.dumps(vars(result))


def _read(path: Path, header: Mapping[str, Any]) -> Iterator[Result]:
    """A file is read line by line, unless another program has laid it out anew."""
    lines = files.read_lines(path, files.MAX_TEXT)
    first = next(lines, "").rstrip()
    if first.startswith('{"version"') and first.endswith(_OPENING):
        document = json.loads(first + _CLOSING)
        own = itertools.takewhile(_CLOSING.__ne__, filter(None, map(str.strip, lines)))
        document["cases"] = (json.loads(line.removesuffix(",")) for line in own)
    else:
        document = json.loads(files.joined(itertools.chain([first], lines)))
    if document["version"] != VERSION:
        raise InvalidArguments(f"it has version {document['version']!r}, but this prims reads version {VERSION}")
    for name, value in header.items():
        if document[name] != value:
            raise InvalidArguments(f"its {name} is {document[name]!r}, but this run's is {value!r}")
    for fields in document["cases"]:
        if not _is_sound(result := Result(**fields)):
            raise ValueError
        yield result


def _is_sound(result: Result) -> bool:
    """Whether it can be shown and summed up."""
    if not isinstance(details := result.details, dict):
        return False
    texts = [result.suite, result.case, result.reason, result.form, result.impl or "", result.peer or ""]
    texts += [details.get("explanation", ""), details["default_impl"] if details.get("default_us") else ""]
    numbers = [result.us, result.peer_us, result.floor_us, result.copy_share, details.get("default_us")]
    for kernel in details.get("kernels", ()):
        texts.append(kernel["entry"])
        numbers += [kernel[field] + 0 for field in Resources._fields]
    return (
        result.status in STATUSES
        and all(isinstance(text, str) for text in texts)
        and all(x is None or (isinstance(x, int | float) and 0 <= x < 2**63) for x in numbers)
    )
