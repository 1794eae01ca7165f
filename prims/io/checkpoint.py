"""`prims.Checkpoint`."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from prims.errors import InvalidArguments
from prims.io import formats, linear
from prims.io.entry import Entry, reading
from prims.io.memories import tensor_of
from prims.io.quantized.schemes import assembled
from prims.io.quantized.stored import StoredWeights, swapped
from prims.memory import HOST
from prims.runtime.engine import Engine


class Checkpoint(Mapping[str, Any]):
    """The tensors of a folder, an index or a file, each read when it is asked for, to `engine` or else to the host.

    A tensor is a `Memory`, as from `prims.load`. Quantized weights are one `QuantizedWeights`, under the name that they
    had before, and the tensors that make them up are not listed. Nothing is kept, so asking again reads again.
    """

    path: Path
    config: dict[str, Any]  # the folder's config.json, or a GGUF file's fields. Empty if there is none

    def __init__(self, path: str | os.PathLike[str], engine: Engine | str | None = None) -> None:
        self.path, self._device = Path(path), HOST if engine is None else Engine(engine).device
        contents = formats.read(self.path)
        self.config = contents.config
        with reading(self.path):
            self._items = assembled(contents, self.path)
        self._k_first = linear.k_first_names(contents.entries)

    def weights(self, name: str) -> Any:
        """A linear layer's weights as `matmul` takes them, [..., K, N], whether they are quantized or not."""
        if isinstance(item := self._items[name], StoredWeights):
            return self[name]
        if (desc := item.desc) is None or desc.ndim < 2 or desc.dtype.kind != "float" or desc.dtype.bits < 16:
            raise InvalidArguments(f"{name!r} is {item}: no matrix of plain weights, nor of a known quantization")
        memory = self[name]
        return memory if name in self._k_first else memory.view(swapped(memory.desc))

    def __getitem__(self, name: str) -> Any:
        item = self._items[name]
        return tensor_of(item, self._device) if isinstance(item, Entry) else item.read().to(self._device)

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"<prims.Checkpoint of {len(self)} tensors in {self.path}>"

    # A mapping would compare by reading every tensor.
    __eq__, __hash__ = object.__eq__, object.__hash__
