"""What a fusion makes of the rotations of a layer's queries and keys, and of the writes to its cache."""

from prims.kinds.indexing.rope import TABLES, Rotating
from prims.kinds.operation import Argument, forward_table
from prims.memory import MemoryDesc

PARTS = {"dst_queries": "queries", "dst_keys": "keys", "key_cache": "keys", "value_cache": "values"}
"""The input of each output."""


class RopeQkv(Rotating):
    """`rope` of queries and keys, and `scatter` at `slots` of the rotated keys and of the values.

    Each output is optional. A cache is [slots, heads, head size].
    """

    kind = "rope_qkv"
    ARGUMENTS = forward_table(
        *[Argument(name, optional=name != "keys") for name in ("keys", "queries", "values")],
        *TABLES,
        Argument("slots", optional=True, quantizable=False),
        *[Argument(name, is_output=True, optional=True, accumulates=name.endswith("cache")) for name in PARTS],
    )

    keys: MemoryDesc
    queries: MemoryDesc | None
    values: MemoryDesc | None
    slots: MemoryDesc | None
    dst_queries: MemoryDesc | None
    dst_keys: MemoryDesc | None
    key_cache: MemoryDesc | None
    value_cache: MemoryDesc | None

    def __init__(
        self,
        keys: MemoryDesc,
        cos: MemoryDesc,
        sin: MemoryDesc,
        *,
        positions: MemoryDesc | None = None,
        interleaved: bool = False,
        queries: MemoryDesc | None = None,
        values: MemoryDesc | None = None,
        slots: MemoryDesc | None = None,
        dst_queries: MemoryDesc | None = None,
        dst_keys: MemoryDesc | None = None,
        key_cache: MemoryDesc | None = None,
        value_cache: MemoryDesc | None = None,
        prop: str = "forward_inference",
    ) -> None:
        self._set_tables(keys, cos, sin, positions, interleaved)
        self._set(prop=self._prop(prop), keys=keys, queries=queries, values=values, slots=slots)
        self._set(dst_queries=dst_queries, dst_keys=dst_keys, key_cache=key_cache, value_cache=value_cache)

    def index_range(self, name: str) -> range | None:
        return range(-1, self.key_cache.dims[0]) if name == "slots" and self.key_cache else super().index_range(name)

    def operation_count(self) -> int:
        return 3 * sum(self.tensors()[name].size for name in ("queries", "keys", "values") if getattr(self, name))
