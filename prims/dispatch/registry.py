"""Each kind's ordered list: the built-in names of `lists.yaml`, with plugins placed among them."""

import contextlib
import functools
import importlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from prims import plugins
from prims.dispatch.cache import primitive_cache
from prims.dispatch.impl import Impl
from prims.errors import InvalidArguments
from prims.kinds.catalog import is_kind, kind_class, kind_names, module_of
from prims.runtime import disk_cache
from prims.runtime.engine import KINDS as ENGINE_KINDS

ImplClass = TypeVar("ImplClass", bound=type[Impl])

_registered: dict[tuple[str, str], type[Impl]] = {}


class Candidate(NamedTuple):
    """An entry of a list. A built-in one's module is imported only when dispatch reaches it."""

    name: str
    load: Callable[[], Impl]
    is_plugin: bool = False


def register(cls: ImplClass) -> ImplClass:
    """Adds an implementation to its kind's list, in place of any earlier plugin of that name. Works as a decorator."""
    try:
        _check(cls)
    except TypeError as error:
        raise InvalidArguments(str(error)) from None
    _registered[cls.kind, cls.name] = cls
    _forget_choices()
    return cls


def unregister(cls: type[Impl]) -> None:
    """Undoes `register`."""
    if _registered.get((cls.kind, cls.name)) is not cls:
        raise InvalidArguments(f"{cls.name} was not added with prims.register")
    del _registered[cls.kind, cls.name]
    _forget_choices()


@contextlib.contextmanager
def registered(cls: type[Impl]) -> Iterator[None]:
    """`register` for the length of a `with` block, after which any plugin that it displaced is back."""
    before = dict(_registered)
    register(cls)
    try:
        yield
    finally:
        unregister(cls)
        if displaced := before.get((cls.kind, cls.name)):
            register(displaced)


def is_built_in(cls: type[Impl]) -> bool:
    name = getattr(cls, "name", "")
    return name in _built_in_names(getattr(cls, "kind", "")) and type(_built_in(name, cls.kind)) is cls


@functools.cache
def candidates(kind: str, prop: str) -> tuple[Candidate, ...]:
    """The list for a pass of a kind, in the order in which it is tried. All its passes have the same one."""
    entries = [Candidate(name, functools.partial(_built_in, name, kind)) for name in _built_in_names(kind)]

    loaded = entry_points(kind)
    installed = {(plugin.value.kind, plugin.value.name): plugin.value for plugin in loaded if not plugin.error}
    added = [cls for key, cls in sorted((installed | _registered).items(), reverse=True) if key[0] == kind]
    entries[:0] = [_plugin(cls) for cls in reversed(added) if not (cls.before or cls.after)]
    waiting = [cls for cls in added if cls.before or cls.after]
    while waiting:  # a plugin placed relative to another goes in after that one
        ready = [
            cls for cls in waiting if not any(_refers_to(cls, other.name) for other in waiting if other is not cls)
        ]
        # Inserting behind a name reverses the order of arrival, and inserting ahead of it keeps it.
        for cls in [c for c in ready or waiting if c.after] + [c for c in reversed(ready or waiting) if c.before]:
            matches = [index for index, entry in enumerate(entries) if _refers_to(cls, entry.name)]
            entries.insert(0 if not matches else matches[0] if cls.before else matches[-1] + 1, _plugin(cls))
            waiting.remove(cls)
    return tuple(entries)


def find(kind: str, prop: str, name: str) -> Impl | None:
    """The implementation of that name, if the list has it."""
    for candidate in candidates(kind, prop):
        if candidate.name == name:
            return candidate.load()
    return None


def is_catch_all(kind: str, prop: str, name: str) -> bool:
    return (impl := find(kind, prop, name)) is not None and impl.catch_all


def all_lists() -> dict[tuple[str, str], tuple[Candidate, ...]]:
    """The list of each kind and prop."""
    return {(kind, prop): candidates(kind, prop) for kind in kind_names() for prop in kind_class(kind).ARGUMENTS}


@functools.cache
def entry_points(kind: str | None = None) -> list[plugins.Plugin]:
    """The installed plugins, working or broken. Given a kind, it imports none that is known to serve only others.

    An entry point does not say its kind. So the disk cache notes that on the first import, for as long as the files
    of the plugin's package stay as they are.
    """
    found = []
    for entry in plugins.declared("prims.impls"):
        key = disk_cache.make_key("plugin", entry.value, entry.dist and str(entry.dist.locate_file("")))
        kinds, files = json.loads(disk_cache.load(key) or "[[], {}]")
        is_known = files and files == _stamps(files)
        if is_known and kind and kind not in kinds:
            continue
        found.append(plugin := plugins.load(entry, _check))
        if not is_known and not plugin.error:
            disk_cache.store(key, json.dumps(_kinds_and_files(plugin)).encode())
    return found


def _kinds_and_files(plugin: plugins.Plugin) -> tuple[list[str], dict[str, int]]:
    """Importing a plugin may also `register` other classes of its package."""
    packages = {re.split("[.:]", name)[0] for name in (plugin.origin, plugin.value.__module__)}
    classes = [plugin.value, *(cls for cls in _registered.values() if cls.__module__.split(".")[0] in packages)]
    modules = (module for name, module in list(sys.modules.items()) if name.split(".")[0] in packages)
    return [cls.kind for cls in classes], _stamps(filter(None, (getattr(m, "__file__", None) for m in modules)))


def _stamps(paths: Iterable[str]) -> dict[str, int]:
    return {path: os.stat(path).st_mtime_ns for path in paths if os.path.exists(path)}


@functools.cache
def read_table(name: str) -> Any:
    """A YAML file of `prims.impls`, by its path there.

    Importing a YAML parser would take a third of a warm start, so the disk cache keeps each table as JSON.
    """
    spec = importlib.util.find_spec("prims.impls")
    assert spec and spec.origin, "prims is not installed: run `pip install .` in its checkout"
    text = (Path(spec.origin).parent / name).read_text(encoding="utf-8")
    key = disk_cache.make_key("table", text)
    if (parsed := disk_cache.load(key)) is None:
        import yaml

        parsed = json.dumps(yaml.safe_load(text)).encode()
        disk_cache.store(key, parsed)
    return json.loads(parsed)


def _built_in_names(kind: str) -> list[str]:
    return read_table("lists.yaml")["lists"].get(kind, [])


@functools.cache
def _built_in(name: str, kind: str) -> Impl:
    """Kinds may share a name. A class that states no kind serves each one that has no class of its own."""
    usual = "reference." + module_of(kind).partition(".")[0] if name.startswith("reference:") else module_of(kind)
    path = read_table("lists.yaml")["modules"].get(name, usual)
    members = vars(importlib.import_module(f"prims.impls.{path}")).values()
    named = {getattr(cls, "kind", None): cls for cls in members if _is_impl(cls) and getattr(cls, "name", "") == name}
    return (named.get(kind) or type(named[None].__name__, (named[None],), {"kind": kind}))()


def _plugin(cls: type[Impl]) -> Candidate:
    return Candidate(cls.name, functools.cache(cls), is_plugin=True)


def _refers_to(cls: type[Impl], name: str) -> bool:
    return fnmatchcase(name, cls.before or cls.after or "")


def _is_impl(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Impl)


def _check(cls: Any) -> None:
    if not _is_impl(cls):
        raise TypeError(f"{cls!r} is not a subclass of prims.Impl")
    name, kind = getattr(cls, "name", None), getattr(cls, "kind", "")
    if not isinstance(name, str) or not name or set(name) & set("/*?[, "):
        raise TypeError(f"{cls.__name__}.name must be text such as 'acme:relu', not {name!r}")
    if not is_kind(kind):
        raise TypeError(f"{cls.__name__}.kind is {kind!r}, but the kinds are {', '.join(kind_names())}")
    if name in _built_in_names(kind):
        raise TypeError(f"{cls.__name__}.name is {name!r}, which is a built-in implementation's")
    if isinstance(cls.engines, str) or not set(cls.engines) <= set(ENGINE_KINDS):
        raise TypeError(f"{cls.__name__}.engines must be a tuple drawn from {ENGINE_KINDS}, not {cls.engines!r}")
    if cls.before and cls.after:
        raise TypeError(f"{cls.__name__} sets both before and after")
    if not all(isinstance(pattern, str | None) for pattern in (cls.before, cls.after)):
        raise TypeError(f"{cls.__name__}.before and .after must each be one name pattern, such as 'generic:*'")


def _forget_choices() -> None:
    candidates.cache_clear()
    primitive_cache.clear()
