"""Loading entry points, so that a broken package costs one warning and nothing more."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from prims import settings
from prims.errors import PluginWarning


class Plugin(NamedTuple):
    """An entry point, with what it loaded or why it did not."""

    name: str
    origin: str  # "module:attribute"
    value: Any
    error: str | None


def load(group: str, check: Callable[[Any], None]) -> list[Plugin]:
    """Loads a group's entry points. `check` raises for a value that the group cannot use."""
    if not settings.plugins_enabled() or not _may_be_declared(group):
        return []
    from importlib.metadata import entry_points

    found = []
    for entry in sorted(entry_points(group=group), key=lambda entry: entry.name):
        try:
            value = entry.load()
            check(value)
            found.append(Plugin(entry.name, entry.value, value, None))
        except (Exception, SystemExit) as error:
            found.append(Plugin(entry.name, entry.value, None, f"{type(error).__name__}: {error}"))
            message = f"skipping the prims plugin {entry.name!r} ({entry.value}): {found[-1].error}"
            warnings.warn(message, PluginWarning, stacklevel=2)
    return found


def _may_be_declared(group: str) -> bool:
    """False only if no package on `sys.path` declares the group.

    `importlib.metadata` parses every package's entry points, which takes longer than the rest of a first call.
    """
    for folder in sys.path:
        try:
            names = os.listdir(folder or ".")
        except OSError:
            if os.path.isfile(folder):  # a zip archive
                return True
            continue
        for name in names:
            if name.lower().endswith((".dist-info", "egg-info")):
                with contextlib.suppress(OSError), open(os.path.join(folder, name, "entry_points.txt"), "rb") as file:
                    if group.encode() in file.read():
                        return True
    return False
