"""`prims.save` and `prims.load`."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (NumPy then knows its types by name)
import numpy

from prims.errors import InvalidArguments
from prims.io import formats
from prims.io.entry import SUFFIXES, Bytes, Contents, Entry, Quantized, row_major_bytes
from prims.io.formats import safetensors_file
from prims.io.quantized.stored import swapped
from prims.io.quantized.weights import QuantizedWeights
from prims.io.reordering import reorder
from prims.memory import HOST, Memory, MemoryDesc
from prims.runtime.engine import Engine

_F4 = "float4_e2m1fn"  # ml_dtypes gives a value a byte. PyTorch and the file pack two, the first in the low half


def save(path: str | os.PathLike[str], tensors: Mapping[str, Any]) -> None:
    """Writes a `.safetensors` file. A `Memory` keeps its layout, less any gaps, and an array is stored row-major."""
    path = Path(path)
    if path.suffix.lower() != ".safetensors":
        raise InvalidArguments(f"the name {path} must end in .safetensors")
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise InvalidArguments("tensors must map names to tensors, as in {'weights': memory}")
    entries: dict[str, Entry] = {}
    for name, tensor in tensors.items():
        for entry in _quantized(name, tensor) if isinstance(tensor, QuantizedWeights) else [_entry(name, tensor)]:
            if entries.setdefault(entry.name, entry) is not entry:
                raise InvalidArguments(f"{entry.name!r} names both a tensor and a part of quantized weights")
    safetensors_file.write(path, Contents(list(entries.values()), {}))


def load(path: str | os.PathLike[str], engine: Engine | str | None = None) -> dict[str, Any]:
    """Each stored tensor of a file or a folder, as a `Memory` on `engine`, or on the host if there is none.

    A type that prims lacks, such as uint32, gives a NumPy array.
    """
    path, device = Path(path), HOST if engine is None else Engine(engine).device
    return {entry.name: tensor_of(entry, device) for entry in formats.read(path).entries}


def _quantized(name: str, weights: QuantizedWeights) -> list[Entry]:
    entries = {}
    for role, part in weights._asdict().items():
        if part is not None:
            memory = Memory.of(part)
            stored = memory.view(swapped(memory.desc)) if len(memory.shape) > 1 else memory
            entries[role] = _entry(name + SUFFIXES.get(role, ""), stored)
    values = entries.pop("values")
    record = Quantized(weights.dtype.name, False, {role: entry.name for role, entry in entries.items()})
    return [replace(values, quantization=record), *entries.values()]


def _entry(name: str, tensor: Any) -> Entry:
    element = str(getattr(tensor, "dtype", "")).removeprefix("torch.")
    if element in (_F4, f"{_F4}_x2"):
        return _f4_entry(name, tensor, is_packed=element != _F4)
    if element in safetensors_file.CODES and hasattr(tensor, "nbytes"):
        entry = Entry(name, element, tuple(tensor.shape), tensor.nbytes, lambda: row_major_bytes(tensor))
        if entry.desc is None:
            return entry
    try:
        memory = Memory.of(tensor.resolve_conj().resolve_neg() if hasattr(tensor, "resolve_conj") else tensor)
    except InvalidArguments as error:
        raise InvalidArguments(f"tensor {name!r}: {error}") from None
    src = memory.desc
    dst = MemoryDesc(src.dims, src.dtype, src.tag if tensor is memory else None)
    return Entry.of(name, dst, lambda: reorder(memory.host_bytes(), src, dst))


def _f4_entry(name: str, tensor: Any, is_packed: bool) -> Entry:
    shape = (*tensor.shape[:-1], 2 * math.prod(tensor.shape[-1:])) if is_packed else tensor.shape
    if math.prod(shape) % 2:
        raise InvalidArguments(f"tensor {name!r} has an odd number of 4-bit values, which the format cannot hold")

    def fetch() -> Bytes:
        raw = row_major_bytes(tensor)
        return raw if is_packed else (raw[::2] & 15 | raw[1::2] << 4).view(numpy.uint8)

    return Entry(name, _F4, shape, math.prod(shape) // 2, fetch)


def tensor_of(entry: Entry, device: int) -> Any:
    if desc := entry.desc:
        return Memory(desc, entry.fetch()).to(device)
    if entry.element not in safetensors_file.CODES:
        raise InvalidArguments(f"tensor {entry.name!r} is {entry}, a type that prims cannot load")
    return entry.fetch().view(entry.element).reshape(entry.shape)
