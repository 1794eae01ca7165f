"""Memory for PyTorch's temporaries in a CUDA graph that PyTorch does not know of.

A graph writes to them at each launch. PyTorch's allocator would meanwhile have given them to another tensor.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

import torch

import prims

_NO_DESTRUCTOR_SYNC = _MOVE = 1  # flags of a user object, and of a graph's reference to one
_SEMAPHORE_BYTES = 64

_replay = threading.local()
_lock = threading.Lock()


def for_replay() -> Callable[[], contextlib.AbstractContextManager]:
    """The `pool` of a `Call`, for a graph of prims' own."""
    pool_on = functools.cache(_new_pool)

    @contextlib.contextmanager
    def using() -> Iterator[None]:
        _replay.pool_on = pool_on
        try:
            yield
        finally:
            _replay.pool_on = None

    return using


def for_capture(stream: int, device: int) -> contextlib.AbstractContextManager:
    """The context for work on a stream that is being captured, by prims or by anyone else but PyTorch."""
    pool_on = getattr(_replay, "pool_on", None)
    return torch.cuda.use_mem_pool(pool_on(device) if pool_on else _pool_of_capture(stream, device), device)


def _new_pool(device: int) -> Any:
    with torch.cuda.device(device):
        return torch.cuda.MemPool()


class _Lease:
    """A pool, which is one graph's until the driver destroys that graph and its instantiations.

    The driver tells of that on a thread of its own, which must not wait for the GIL. So it only posts a semaphore.
    """

    def __init__(self, device: int) -> None:
        self.pool, self.device, self.capture = _new_pool(device), device, 0
        self._semaphore = c_void_p(_libc().malloc(_SEMAPHORE_BYTES))  # never freed: a graph may outlive Python
        _libc().sem_init(self._semaphore, 0, 0)

    def reclaim(self) -> bool:
        return _libc().sem_trywait(self._semaphore) == 0

    def give(self, capture: int, graph: c_void_p) -> None:
        self.capture, user = capture, c_void_p()
        _check(_driver().cuUserObjectCreate(byref(user), self._semaphore, _libc().sem_post, 1, _NO_DESTRUCTOR_SYNC))
        _check(_driver().cuGraphRetainUserObject(graph, user, 1, _MOVE))


_leases: list[_Lease] = []


def _pool_of_capture(stream: int, device: int) -> Any:
    if torch.version.hip:
        raise prims.EngineError("on ROCm, prims-vendor is captured only with PyTorch's tensors: pass skip='vendor:*'")
    capture, graph = c_uint64(), c_void_p()
    results = byref(c_int()), byref(capture), byref(graph), None, None
    _check(_driver().cuStreamGetCaptureInfo_v2(c_void_p(stream), *results))
    with _lock:
        leases = [lease for lease in _leases if lease.device == device]
        if (lease := next((each for each in leases if each.capture == capture.value), None)) is None:
            if (lease := next((each for each in leases if each.reclaim()), None)) is None:
                _leases.append(lease := _Lease(device))
            lease.give(capture.value, graph)
        return lease.pool


def _check(status: int) -> None:
    if status:
        raise prims.EngineError(f"CUDA error {status} while tying PyTorch's memory to a graph")


@functools.cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _libc() -> Any:
    library = ctypes.CDLL(None)
    library.malloc.restype = c_void_p
    return library
