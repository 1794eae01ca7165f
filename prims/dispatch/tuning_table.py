"""The tuning table: which instance won each problem on each device, and the cost models that were refitted to it.

    version: 1
    devices:
      NVIDIA H100 80GB HBM3:
      - problem: {kind: matmul, src: '64x512:f16:ab', weights: '512x512:f16:ba', dst: '64x512:f16:ab'}
        impl: hopper:matmul/64x64
        us: 3.1
        default_us: 3.6
    costs:
      Tesla T4:
      - {table: gemm/mma/costs.yaml, row: sync_staged, revision: 5d1c09a3, constants: {multiply: 980, l2: 17.2}}

Every layout of a problem is concrete. A process reads the file once, and where there is none it loads no YAML parser.
"""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from prims import settings
from prims.dispatch import cost_model
from prims.dispatch.cache import primitive_cache
from prims.errors import Error, InvalidArguments, TuningWarning
from prims.kinds.attr import Attr
from prims.kinds.operation import Operation
from prims.runtime.engine import Engine
from prims.runtime.target import Fitted, Target

VERSION = 1

Problem = tuple[Operation, Attr]
Outline = tuple[str, tuple[tuple[int, ...], ...]]  # a kind, and the dims of its tensors
Document = dict[str, Any]

_warned: set[tuple[str, float]] = set()  # each state of a file warns once


class Entry(NamedTuple):
    impl: str  # the instance's full name
    us: float
    default_us: float


@functools.cache
def entries(device: str) -> Mapping[Problem, Entry]:
    """The winners on a device, which is named by its engine's description."""
    rows = _document().get("devices", {}).get(device, [])
    return {problem: Entry(*map(row.get, Entry._fields)) for row in rows if (problem := _problem(row))}


def outline(op: Operation) -> Outline:
    """What is known of a problem's key before its layouts are resolved."""
    return op.kind, tuple([desc.dims for desc in op.tensors().values()])


@functools.cache
def outlines(device: str) -> frozenset[Outline]:
    """A problem with any other has no entry."""
    return frozenset([outline(op) for op, _ in entries(device)])


def calibrated(engine: Engine) -> Target:
    """The engine's target, with its refitted constants. Those of a model that has changed since are left out."""
    costs = _costs(engine.description)
    return _with_costs(engine.target, costs) if costs else engine.target


@functools.cache
def _costs(device: str) -> frozenset[Fitted]:
    return frozenset([_fitted(row) for row in _document().get("costs", {}).get(device, []) if _is_current(row)])


@functools.lru_cache(maxsize=64)
def _with_costs(target: Target, costs: frozenset[Fitted]) -> Target:
    return dataclasses.replace(target, costs=costs)


def reload() -> None:
    """Makes dispatch read the file again, and `prims.ops` forget what it chose before."""
    for cached in (_document, entries, outlines, _costs):
        cached.cache_clear()
    primitive_cache.clear()


def require_recordable() -> None:
    """Fails now, not after a long run."""
    from pathlib import Path

    from prims import files

    if (path := settings.tuning_table()) is not None:
        with contextlib.suppress(OSError):  # the next line says what is wrong
            os.makedirs(os.path.dirname(os.path.realpath(path)), exist_ok=True)
        files.require_writable(Path(path))


def record(device: str, problem: Problem, entry: Entry) -> bool:
    """Adds or replaces an entry. Returns False if the table is turned off, or is one that must be left as it is."""
    from prims.kinds.cases import to_case

    row = {"problem": to_case(*problem), **entry._asdict()}
    return _record(functools.partial(_add_winners, {device: [row]}, True))


def record_costs(device: str, costs: Iterable[Fitted]) -> bool:
    """`record` for refitted models."""

    def add(document: Document) -> None:
        rows = document.setdefault("costs", {}).get(device, [])
        for table, row, constants in costs:
            values = {name: list(value) if isinstance(value, tuple) else value for name, value in constants}
            rows.append({"table": table, "row": row, "revision": cost_model.revision(table, row), "constants": values})
        document["costs"][device] = list({(each["table"], each["row"]): each for each in rows}.values())

    return _record(add)


def _record(change: Callable[[Document], None]) -> bool:
    if (path := settings.tuning_table()) is None or not _rewrite(path, change):
        return False
    reload()
    return True


@functools.cache
def _document() -> Document:
    path = _move_out_of_cache(settings.tuning_table())
    return (_read(path) if path is not None and os.path.exists(path) else None) or {}


def _move_out_of_cache(path: str | None) -> str | None:
    """Merges a table from the cache folder, where prims 0.1 kept it, into the default one. Returns the file to read."""
    cached = os.path.join(settings.cache_directory(), "tuning.yaml")
    if path is None or not os.path.exists(cached) or path != settings.default_tuning_table():
        return path
    with contextlib.suppress(InvalidArguments, OSError):  # either folder may be read-only
        is_same = os.path.realpath(cached) == os.path.realpath(path)
        document = None if is_same else _read(cached)
        if document and _rewrite(path, functools.partial(_add_winners, document["devices"], False)):
            os.remove(cached)
    return path if os.path.exists(path) else cached


def _add_winners(devices: Mapping[str, list[dict[str, Any]]], replace: bool, document: Document) -> None:
    """`replace` says whether they win over those that it has for the same problems."""
    for device, new in devices.items():
        old = document["devices"].get(device, [])
        rows = [*old, *new] if replace else [*new, *old]
        document["devices"][device] = list({_problem(row) or repr(row): row for row in rows}.values())


def _rewrite(path: str, change: Callable[[Document], None]) -> bool:
    from pathlib import Path

    import yaml
    from filelock import FileLock

    from prims import files

    require_recordable()
    try:
        # Writers take turns from reading to renaming. The lock is on another file, since the rename replaces this one.
        with FileLock(os.path.realpath(path) + ".lock"):
            if (document := _read(path)) is None:
                return False
            change(document)
            dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
            with files.replacing(Path(path)) as file:
                yaml.dump(document, file, dumper, encoding="utf-8", sort_keys=False, default_flow_style=None, width=999)
    except (OSError, NotImplementedError) as error:
        raise InvalidArguments(f"cannot lock the tuning table {path}: {error}") from None
    return True


def _read(path: str) -> Document | None:
    """The file's content, which is an empty table if there is no file. A bad one gives None, and one warning."""
    from pathlib import Path

    from prims import files
    from prims.plain_yaml import load_yaml

    try:
        document = load_yaml(files.read_text(Path(path))) if os.path.exists(path) else None
        if document is None:
            return {"version": VERSION, "devices": {}}
        _validate(document)
        return document
    except InvalidArguments as error:
        if (state := (path, os.path.getmtime(path) if os.path.exists(path) else 0)) not in _warned:
            _warned.add(state)
            message = f"the tuning table {path} is ignored and left as it is: {error}. To tune again, move it away"
            warnings.warn(message, TuningWarning, stacklevel=2)
        return None


def _validate(document: Any) -> None:
    if not isinstance(document, dict) or "version" not in document:
        raise InvalidArguments("it is not a mapping with a 'version'")
    if type(document["version"]) is not int or document["version"] != VERSION:
        raise InvalidArguments(f"it has version {document['version']!r}, but this prims reads version {VERSION}")
    devices = document.get("devices")
    if not isinstance(devices, dict) or not all(isinstance(rows, list) for rows in devices.values()):
        raise InvalidArguments("its 'devices' does not give a list for each device")
    types: dict[str, Any] = {"problem": dict, "impl": str, "us": int | float, "default_us": int | float}
    for device, rows in devices.items():
        for number, row in enumerate(rows, 1):
            if not isinstance(row, dict) or not all(isinstance(row.get(key), kind) for key, kind in types.items()):
                raise InvalidArguments(f"entry {number} of {device} needs {', '.join(types)}")
            try:
                _problem(row)
            except Error as error:
                raise InvalidArguments(f"entry {number} of {device} is damaged ({error})") from None
    _validate_costs(document.get("costs", {}))


def _validate_costs(costs: Any) -> None:
    if not isinstance(costs, dict) or not all(isinstance(rows, list) for rows in costs.values()):
        raise InvalidArguments("its 'costs' does not give a list for each device")
    types = {"table": str, "row": str, "revision": str, "constants": dict}
    for device, rows in costs.items():
        for number, row in enumerate(rows, 1):
            if not isinstance(row, dict) or not all(isinstance(row.get(key), kind) for key, kind in types.items()):
                raise InvalidArguments(f"cost model {number} of {device} needs {', '.join(types)}")
            values = [x for value in row["constants"].values() for x in (value if type(value) is list else [value])]
            if not all(type(value) in (int, float) for value in values):
                raise InvalidArguments(f"cost model {number} of {device} has a constant that is no number")
            if _is_current(row) and (reason := cost_model.why_not_applicable(_fitted(row))):
                raise InvalidArguments(f"cost model {number} of {device} is damaged ({reason})")


def _is_current(row: Mapping[str, Any]) -> bool:
    return row["revision"] == cost_model.revision(row["table"], row["row"])


def _fitted(row: Mapping[str, Any]) -> Fitted:
    constants = [(name, tuple(value) if type(value) is list else value) for name, value in row["constants"].items()]
    return Fitted(row["table"], row["row"], tuple(constants))


def _problem(row: Mapping[str, Any]) -> Problem | None:
    """None for a kind that this process does not have, such as an absent plugin's."""
    from prims.kinds.cases import from_case
    from prims.kinds.catalog import is_kind

    kind = row["problem"].get("kind")
    return None if isinstance(kind, str) and not is_kind(kind) else from_case(row["problem"])
