"""Loading entry points, so that a broken package costs one warning and nothing more."""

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
    if not settings.plugins_enabled():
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
