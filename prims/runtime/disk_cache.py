"""The disk cache: a file per key, shared by any number of processes without a lock.

An entry appears by atomic rename and carries a checksum, so a reader gets either what was stored or a miss. Nothing
here raises for a damaged, read-only or full disk: that costs the caller time, never a result.
"""

import contextlib
import fnmatch
import functools
import os
import time
from typing import NamedTuple

from prims import settings

FORMAT_VERSION = 1
_SUFFIX = ".bin"
_CHECKSUM_BYTES = 32  # of SHA-256
_ABANDONED_SECONDS = 600  # a draft that nobody has written to for so long has lost its writer


class Usage(NamedTuple):
    """What the cache holds."""

    folder: str
    entries: int
    bytes: int


def make_key(*parts: object) -> str:
    """The key of `parts`, which are strings, numbers and containers of them: anything whose `repr` is its value."""
    return _sha256(repr(parts).encode()).hex()[:40]


def folder() -> str:
    """Where the entries are. Each format has a folder of its own, so two versions of prims can share a cache."""
    return os.path.join(settings.cache_directory(), f"kernels-v{FORMAT_VERSION}")


def load(key: str) -> bytes | None:
    """What was stored under `key`, or None if it is absent or damaged."""
    try:
        with open(os.path.join(folder(), key + _SUFFIX), "rb") as file:
            checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return payload if checksum == _checksum(key, payload) else None


def store(key: str, payload: bytes) -> bool:
    """Publishes `payload` under `key`, and returns whether the disk took it."""
    directory = folder()
    remove_abandoned_drafts(directory, "*.draft")
    draft = os.path.join(directory, f"{key}.{os.urandom(8).hex()}.draft")
    try:
        os.makedirs(directory, exist_ok=True)
        with open(draft, "xb") as file:
            file.write(_checksum(key, payload) + payload)  # no fsync: the checksum catches a torn file
        os.replace(draft, os.path.join(directory, key + _SUFFIX))
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        return False
    return True


@functools.cache
def remove_abandoned_drafts(directory: str, pattern: str) -> None:
    """Clears up after writers that were killed. Once in a process is enough: each process leaves at most its last."""
    with contextlib.suppress(OSError):
        for name in fnmatch.filter(os.listdir(directory), pattern):
            with contextlib.suppress(OSError):  # another process may remove it meanwhile
                if time.time() - os.path.getmtime(path := os.path.join(directory, name)) > _ABANDONED_SECONDS:
                    os.unlink(path)


def usage() -> Usage:
    """The cache's folder, and the number and total size of its entries."""
    directory, sizes = folder(), []
    with contextlib.suppress(OSError), os.scandir(directory) as files:
        for file in files:
            if file.name.endswith(_SUFFIX):
                with contextlib.suppress(OSError):  # another process may remove it meanwhile
                    sizes.append(file.stat().st_size)
    return Usage(directory, len(sizes), sum(sizes))


def _checksum(key: str, payload: bytes) -> bytes:
    # It covers the key, so that an intact file under the wrong name is a miss too.
    return _sha256(key.encode() + payload)


def _sha256(data: bytes) -> bytes:
    import hashlib  # it loads OpenSSL, which `import prims` has no time for

    return hashlib.sha256(data).digest()
