"""The primitive cache: one bounded, least-recently-used map for the process."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from prims import settings
from prims.kinds.frozen import integer


class PrimitiveCache:
    """Keeps prepared primitives by their whole description. Available as `prims.primitive_cache`.

    Compiled kernels are kept by their engine and on disk, so an eviction never causes a compile.
    """

    def __init__(self, capacity: int) -> None:
        self._entries: OrderedDict[Hashable, tuple[Hashable, Any]] = OrderedDict()
        self._capacity, self._lock = capacity, threading.Lock()

    @property
    def capacity(self) -> int:
        """The most entries that it keeps. 0 turns it off."""
        return self._capacity

    @capacity.setter
    def capacity(self, capacity: int) -> None:
        with self._lock:
            self._capacity = integer("capacity", capacity, least=0)
            self._evict()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(entry[0])  # the stored key, which is found again without a comparison
            return entry[1]

    def put(self, key: Hashable, value: Any) -> None:
        with self._lock:
            self._entries[key] = key, value
            self._evict()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def __len__(self) -> int:
        return len(self._entries)

    def _evict(self) -> None:
        while len(self._entries) > self._capacity:
            self._entries.popitem(last=False)


primitive_cache = PrimitiveCache(settings.cache_capacity())
