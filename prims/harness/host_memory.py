"""Keeping a check within the host's memory.

A GPU refuses an allocation that is too large, but the host may grant it and then kill the process.
"""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.errors import EngineError
from prims.testing import Checker
from prims.testing.sampling import LazyTensor

TOO_LARGE = "too large for this machine"

_CHECKED_COPIES = 6  # of each tensor: the live one, its image, and the reference's own in a wider type
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SHARE = 0.9  # of the free memory, so that the machine stays usable


def prepared_checker(pd: PrimitiveDesc, pinned: Mapping[str, Sequence[int]] | None = None) -> Checker:
    """With the reference's outputs. Raises `EngineError` or `MemoryError` for a problem that does not fit."""
    needed, room = _CHECKED_COPIES * _bytes_on_host(pd), free_bytes()
    if needed > room:
        raise EngineError(f"{TOO_LARGE}: a check needs {needed / 2**30:,.1f} GiB, and {room / 2**30:,.1f} are free")
    with within_free_memory():
        return Checker(pd, pinned=pinned).prepared()


def _bytes_on_host(pd: PrimitiveDesc) -> int:
    """A GPU fills and screens the dense tensors itself."""
    return sum(
        p.desc.nbytes
        for p in pd.parameters.values()
        if pd.target.engine != "gpu" or not LazyTensor.can_have(p.desc) or p.desc.dtype.bits < 8
    )


@contextlib.contextmanager
def within_free_memory() -> Iterator[None]:
    """On Linux, an allocation beyond the free memory raises `MemoryError` meanwhile, as does a reference's temporary
    that no tensor's size foretells. Not for work on a GPU, whose allocations take addresses too."""
    if (mapped := _kilobytes("/proc/self/status", "VmSize")) is None or math.isinf(room := free_bytes()):
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    cap = 1024 * mapped + int(room)
    resource.setrlimit(resource.RLIMIT_AS, (cap if soft == resource.RLIM_INFINITY else min(soft, cap), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def free_bytes() -> float:
    """What this process may still take of the machine's memory, or of its container's."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    if (available := _kilobytes("/proc/meminfo", "MemAvailable")) is not None:
        limits.append(1024 * available)
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_bytes()) - 1024 * (_kilobytes("/proc/self/status", "VmRSS") or 0))
    return _SHARE * max(min(limits), 0)


def _kilobytes(path: str, field: str) -> int | None:
    with contextlib.suppress(OSError):
        if match := re.search(rf"^{field}:\s*(\d+)".encode(), Path(path).read_bytes(), re.MULTILINE):
            return int(match[1])
    return None
