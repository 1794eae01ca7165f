"""The implementations that have failed their self-test, which dispatch skips.

A failure holds for that implementation, target and version of prims, and is kept in the disk cache.
"""

import functools
import importlib
import warnings

from prims.dispatch.cache import primitive_cache
from prims.dispatch.impl import Impl
from prims.errors import SelfTestWarning
from prims.runtime import disk_cache
from prims.runtime.target import Target

_failed_here: dict[tuple[str, Target], str] = {}  # holds even if the disk cache is read-only


def failure(impl: Impl, target: Target) -> str | None:
    """How the implementation failed its self-test on `target`, if it did."""
    if type(impl).self_test is Impl.self_test:  # it has none, so the disk need not be asked
        return None
    target = target.hardware
    return _failed_here.get((impl.name, target)) or _failure_on_disk(impl.name, target)


def add(name: str, target: Target, complaint: str) -> None:
    _failed_here[name, target] = complaint
    primitive_cache.layers.clear()
    disk_cache.store(_failure_key(name, target), complaint.encode())
    warnings.warn(
        f"{name} failed its self-test on {target}, so the next implementation runs in its place: {complaint}. "
        f"To try it again, empty {disk_cache.folder()}",
        SelfTestWarning,
        stacklevel=6,
    )


@functools.cache
def _failure_on_disk(name: str, target: Target) -> str | None:
    return (disk_cache.load(_failure_key(name, target)) or b"").decode() or None


def _failure_key(name: str, target: Target) -> str:
    return disk_cache.make_key("self-test failed", importlib.import_module("prims").__version__, name, target)
