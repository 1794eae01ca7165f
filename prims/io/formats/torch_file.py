"""PyTorch's `.bin` and `.pt`, through its weights-only loader, which builds tensors and containers and runs no code."""

import functools
import itertools
import math
import pickle
import re
import threading
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from prims.errors import InvalidArguments
from prims.io.entry import Bytes, Contents, Entry, library, reading, row_major_bytes
from prims.io.formats.safetensors_file import CODES

_SAFE_RELEASE = "2.6"  # before it, a pickle could run code in spite of `weights_only`
_RESIDENT_BYTES = 64 << 20
_MAX_DEPTH, _MAX_VALUES = 32, 1_000_000  # a container may hold itself, or another many times


def read(path: Path) -> Contents:
    """Nested dicts and lists give dotted names. Numbers and strings, such as an epoch, become metadata."""
    entries, metadata = [], {"format": "pt"}
    for name, value in _load(path).items():
        if isinstance(value, bool | int | float | str):
            metadata.setdefault(name, str(value))
        elif hasattr(value, "untyped_storage"):
            entries.append(_entry(path, name, value))
    if not entries:
        raise InvalidArguments(f"cannot read {path}: it holds no tensors")
    return Contents(entries, metadata, [path])


def _entry(path: Path, name: str, tensor: Any) -> Entry:
    element, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    if element == "float4_e2m1fn_x2" and shape:
        element, shape = "float4_e2m1fn", (*shape[:-1], 2 * shape[-1])
    if element not in CODES or tensor.is_meta or str(tensor.layout) != "torch.strided":
        what = "has no data" if tensor.is_meta else f"is {element if element not in CODES else tensor.layout}"
        raise InvalidArguments(f"cannot read {path}: {name!r} {what}, and prims reads dense tensors of plain types")
    span = functools.partial(_mapping.read, path, name)
    fetch = functools.partial(span, 0, tensor.nbytes)
    return Entry(name, element, shape, tensor.nbytes, fetch, file=path, span=span if tensor.is_contiguous() else None)


class _Mapping:
    """The file that was read last. Mapped pages stay resident, so it is mapped anew once enough have been touched."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._key: tuple[Path, int, int] | None = None
        self._tensors: dict[str, Any] = {}
        self._room: float = 0

    def read(self, path: Path, name: str, start: int, count: int) -> Bytes:
        with reading(path):
            status = path.stat()
        with self._lock:
            if (key := (path, status.st_ino, status.st_mtime_ns)) != self._key:
                self._key, self._tensors = None, {}
                self._key, self._tensors = key, _load(path)
                self._room = _RESIDENT_BYTES if zipfile.is_zipfile(path) else math.inf  # the old format loads whole
            tensor, self._room = self._tensors[name], self._room - count
            if self._room < 0:
                self._key, self._tensors = None, {}
        return row_major_bytes(tensor)[start : start + count].copy()


_mapping = _Mapping()


def _load(path: Path) -> dict[str, Any]:
    with reading(path):
        torch = library("torch")
        if torch.__version__ < _SAFE_RELEASE:
            raise InvalidArguments(f"PyTorch {torch.__version__} cannot load pickles safely: it takes {_SAFE_RELEASE}")
        try:
            with warnings.catch_warnings(action="ignore"):
                found = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except (PermissionError, MemoryError):
            raise
        except Exception as error:  # an unpickler fails in many ways
            raise InvalidArguments(_cause(error)) from None
        if len(leaves := list(itertools.islice(_leaves(found, ()), _MAX_VALUES + 1))) > _MAX_VALUES:
            raise InvalidArguments(f"it holds more than {_MAX_VALUES:,} values")
        if len(named := {name or path.stem: value for name, value in leaves}) < len(leaves):
            raise InvalidArguments("two of its tensors have the same dotted name")
    return named


def _cause(error: Exception) -> str:
    advice = "which prims never runs: save the model's state_dict() alone"
    if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL ([\w.]+)", str(error))):
        return f"it is a pickle with code in it ({found[1]}), {advice}"
    if "TorchScript" in str(error):
        return f"it is a TorchScript program, {advice}"
    return "it is truncated, damaged or no PyTorch file of weights"


def _leaves(tree: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if len(keys) > _MAX_DEPTH:
        raise InvalidArguments(f"its containers nest more than {_MAX_DEPTH} deep")
    if isinstance(tree, Mapping | list | tuple):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _leaves(item, (*keys, str(key)))
    else:
        yield ".".join(keys), tree
