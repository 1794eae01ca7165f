"""Quantized weights as a checkpoint has them, in several tensors; and those that `prims convert` wrote."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (NumPy then knows its types by name)
from numpy.typing import NDArray

from prims.errors import InvalidArguments
from prims.io.entry import Entry, Quantized
from prims.io.quantized.weights import QuantizedWeights
from prims.io.reordering import reorder
from prims.memory import DType, DTypeLike, Memory, MemoryDesc, as_dtype


class StoredWeights(NamedTuple):
    """What the headers say of one layer's weights."""

    name: str  # that they had before they were quantized
    scheme: str  # such as int4 or gptq
    dims: tuple[int, ...]  # [..., K, N]
    dtype: DType
    group: int  # inputs that share a scale
    parts: tuple[Entry, ...]  # the values first
    read: Callable[[], QuantizedWeights]  # on the host
    is_k_first: bool = False  # whether the layer's plain weights are [..., K, N], and not [..., N, K]

    @property
    def plain_dims(self) -> tuple[int, ...]:
        return self.dims if self.is_k_first else (*self.dims[:-2], self.dims[-1], self.dims[-2])


class Layer(NamedTuple):
    """A tensor that may hold quantized values, and the tensors of the same layer."""

    entry: Entry
    entries: Mapping[str, Entry]
    settings: Mapping[str, Any]  # the checkpoint's quantization_config

    @property
    def leaf(self) -> str:
        return self.entry.name.rpartition(".")[2]

    def optional(self, leaf: str) -> Entry | None:
        return self.entries.get(self.entry.name.removesuffix(self.leaf) + leaf)

    def part(self, leaf: str) -> Entry:
        self.require(found := self.optional(leaf), f"its {leaf} is missing. It may be in another shard")
        assert found is not None
        return found

    def require(self, condition: object, cause: str) -> None:
        if not condition:
            raise InvalidArguments(f"{self.entry.name!r} is quantized, but {cause}")

    def block_size(self, size: int, count: int, *stated: Any) -> int:
        """Of `count` blocks along an axis. Only the settings can tell it where the last is short."""
        fitting = [each for each in stated if isinstance(each, int) and each > 0 and -(-size // each) == count]
        self.require(fitting or size % count == 0, f"its {count} groups do not divide an axis of {size}")
        return min(size, fitting[0]) if fitting else size // count

    def weights(
        self,
        scheme: str,
        dims: tuple[int, ...],
        dtype: DTypeLike,
        group: int,
        parts: Iterable[Entry | None],
        read: Callable[[], QuantizedWeights],
    ) -> StoredWeights:
        name = self.entry.name.removesuffix(self.leaf) + "weight"
        return StoredWeights(name, scheme, dims, as_dtype(dtype), group, (self.entry, *filter(None, parts)), read)


def array_of(entry: Entry) -> NDArray:
    return entry.fetch().view(entry.element).reshape(entry.shape)


def swapped(desc: MemoryDesc) -> MemoryDesc:
    """The same memory, with the last two axes exchanged."""
    return desc.permute(*range(desc.ndim - 2), -1, -2)


def recorded(entry: Entry, record: Quantized, entries: Mapping[str, Entry]) -> StoredWeights:
    if missing := [name for name in record.parts.values() if name not in entries or not entries[name].desc]:
        raise InvalidArguments(f"{entry.name!r} is quantized, but the file lacks its tensor {missing[0]!r}")
    parts = {"values": entry} | {role: entries[name] for role, name in record.parts.items()}
    descs = {role: desc for role, part in parts.items() if (desc := part.desc)}
    for role in descs.keys() & {"values", "scales", "zero_points"}:
        if descs[role].ndim != max(2, descs["values"].ndim) or not descs[role].size:
            raise InvalidArguments(f"{entry.name!r} is {entry}, which its {role}, {parts[role]}, do not fit")
        descs[role] = swapped(descs[role])

    def part(role: str) -> Memory:
        src = descs[role]
        dst = src if role == "values" else MemoryDesc(src.dims, src.dtype)
        return Memory(dst, reorder(parts[role].fetch(), src, dst))

    def read() -> QuantizedWeights:
        return QuantizedWeights(**{role: part(role) for role in parts})

    values = descs["values"]
    form = values.dims, values.dtype, values.dims[-2] // descs["scales"].dims[-2]
    return StoredWeights(entry.name, record.scheme, *form, tuple(parts.values()), read, record.is_k_first)
