"""A tensor in a file, and the record that gives it its logical dims, layout and type."""

import contextlib
import importlib
import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy
from numpy.typing import NDArray

from prims.errors import InvalidArguments
from prims.memory import MemoryDesc, host
from prims.memory.tags import parse_tag

VERSION = 2  # which added quantized weights. A file with none is written as version 1
# The role of each tensor that may go with quantized values, and what its name adds to theirs.
SUFFIXES = {"scales": "_scale", "zero_points": "_zero_point", "global_scale": "_scale_2", "order": "_order"}

Bytes: TypeAlias = NDArray[numpy.uint8]
Piece: TypeAlias = Callable[[], Bytes]
Span: TypeAlias = Callable[[int, int], Bytes]  # from a start and a count


class Quantized(NamedTuple):
    """What makes a tensor the values of quantized weights. They are [..., N, K], and so are its scales."""

    scheme: str
    is_k_first: bool  # whether the weights were [..., K, N] before
    parts: Mapping[str, str]  # the name of the tensor for each role that it has


class Encoded(NamedTuple):
    """The bytes in the file, where `fetch` decodes them."""

    name: str
    nbytes: int
    fetch: Piece


@dataclass(frozen=True)
class Entry:
    """An array as a file holds it. Nothing is read or computed until `fetch`, so tensors pass through one by one."""

    name: str
    element: str  # NumPy's or ml_dtypes' name for the array's type, if they have one
    shape: tuple[int, ...]
    nbytes: int
    fetch: Callable[[], Bytes]  # row-major and little-endian
    record: MemoryDesc | None = None
    file: Path | None = None  # that it comes from
    span: Span | None = None  # reads a part of it, in any thread
    pieces: Callable[[], Iterator[Piece]] | None = None  # compute it part by part, each in any thread
    quantization: Quantized | None = None
    encoded: Encoded | None = None

    @staticmethod
    def of_span(
        name: str,
        element: str,
        shape: tuple[int, ...],
        nbytes: int,
        span: Span,
        file: Path,
        encoded: Encoded | None = None,
    ) -> "Entry":
        return Entry(name, element, shape, nbytes, lambda: span(0, nbytes), None, file, span, encoded=encoded)

    @staticmethod
    def of(name: str, desc: MemoryDesc, fetch: Callable[[], Bytes]) -> "Entry":
        """The array of a gapless `desc`, in physical order. 4-bit values pair up along the last axis if it is even."""
        element, shape = desc.dtype.long_name, [size for _, size, _ in host.physical_axes(desc)]
        if desc.dtype.bits == 4:
            element = "uint8"
            shape = [*shape[:-1], shape[-1] // 2] if shape and shape[-1] % 2 == 0 else [desc.nbytes]
        return Entry(name, element, tuple(shape), desc.nbytes, fetch, desc)

    @property
    def desc(self) -> MemoryDesc | None:
        """The record, or else the array as it stands. None if prims lacks its type or rank."""
        try:
            return self.record or MemoryDesc(self.shape, self.element)
        except InvalidArguments:
            return None

    @property
    def is_plain(self) -> bool:
        """Whether the array is the tensor itself, so that a stale record could not change its meaning."""
        return self.desc == replace(self, record=None).desc

    @property
    def bits_element(self) -> str:
        """`element`, or an unsigned integer of its size where NumPy alone cannot name it."""
        if self.element.startswith("float8"):
            return "uint8"
        return "uint16" if self.element == "bfloat16" else self.element

    def __str__(self) -> str:
        return str(self.desc or f"{'x'.join(map(str, self.shape)) or 'scalar'}:{self.element}")


@dataclass(frozen=True)
class Contents:
    entries: Sequence[Entry]
    metadata: dict[str, str]  # what other programs wrote
    paths: Sequence[Path] = ()  # the files that were read
    folder: Path | None = None  # whose other files go with them
    config: dict[str, Any] = field(default_factory=dict)


class Record(NamedTuple):
    desc: MemoryDesc
    crc32: str | None  # of the array's bytes, which ties the record to them
    quantization: Quantized | None


def checksum(data: Bytes, before: str = "0") -> str:
    """Always of one length, so that a header can be written before its data. `before` is that of the earlier pieces."""
    return f"{zlib.crc32(data.data, int(before, 16)):08x}"


def dump_records(entries: Sequence[Entry], checksums: Mapping[str, str]) -> str:
    tensors = {
        entry.name: {"dims": desc.dims, "tag": str(desc.tag), "dtype": desc.dtype.name}
        | ({"crc32": checksums[entry.name]} if entry.name in checksums else {})
        | ({"quantized": _dump_quantized(entry.quantization)} if entry.quantization else {})
        for entry in entries
        if (desc := entry.record)
    }
    version = VERSION if any(entry.quantization for entry in entries) else 1
    return json.dumps({"version": version, "tensors": tensors})


def _dump_quantized(record: Quantized) -> dict[str, Any]:
    return {"scheme": record.scheme, "transposed": record.is_k_first, **record.parts}


def _parse_quantized(fields: Mapping[str, Any] | None) -> Quantized | None:
    if fields is None:
        return None
    parts = {role: str(fields[role]) for role in SUFFIXES if role in fields or role == "scales"}
    return Quantized(str(fields["scheme"]), bool(fields["transposed"]), parts)


def parse_records(text: str) -> dict[str, Record]:
    try:
        document = json.loads(text)
        if (version := document["version"]) > VERSION:
            raise InvalidArguments(f"it has format version {version}, but this prims reads {VERSION}: upgrade prims")
        tensors = document["tensors"].items()
        return {
            name: Record(
                MemoryDesc(it["dims"], it["dtype"], parse_tag(it["tag"])),
                it.get("crc32"),
                _parse_quantized(it.get("quantized")),
            )
            for name, it in tensors
        }
    except InvalidArguments:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InvalidArguments("its record of dims, tag and type is damaged") from None


def with_record(entry: Entry, record: Record, source: str) -> Entry:
    """Refuses a record of some other array, as when another program has rewritten the data. `source` holds it."""
    problem = f"{entry.name!r} is recorded as {record.desc} in {source}"

    def fetch() -> Bytes:
        data = entry.fetch()
        if record.crc32 is not None and record.crc32 != checksum(data):
            raise InvalidArguments(f"{problem}, but its data has changed since: delete that to read the array as it is")
        return data

    expected = Entry.of(entry.name, record.desc, fetch)
    if entry.shape != expected.shape or entry.element not in (expected.element, expected.bits_element):
        raise InvalidArguments(f"{problem}, which does not fit the array {entry}")
    span = entry.span if record.crc32 is None else None
    return replace(expected, file=entry.file, span=span, quantization=record.quantization)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong inside names the file."""
    try:
        yield
    except OSError as error:
        raise InvalidArguments(f"cannot read {path}: {error.strerror or error}") from None
    except InvalidArguments as error:
        raise InvalidArguments(f"cannot read {path}: {error}") from None


def require_length(actual: int, needed: int) -> None:
    if actual < needed:
        raise InvalidArguments(f"it is truncated: it has {actual} bytes, but needs {needed}")


def library(name: str) -> Any:
    """A format's own package, which the extra of that name installs."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InvalidArguments(f"its format needs the {name} package: pip install 'prims[{name}]'") from None


def row_major_bytes(array: Any) -> Bytes:
    """Of a PyTorch, CuPy or NumPy array, whether or not a `Memory` can describe it."""
    if hasattr(array, "numpy"):
        import torch

        flat = array.detach().resolve_conj().resolve_neg().flatten()  # NumPy may lack its type, so it crosses as bytes
        array = flat.as_strided((len(flat), 1), (flat.stride(0), 1)).view(torch.uint8).numpy(force=True)
    elif hasattr(array, "get"):
        array = array.get()
    return numpy.asarray(array).ravel().view(numpy.uint8)


def read_bytes(path: Path, base: int, start: int, count: int) -> Bytes:
    """Reads, because the pages of a mapping would stay resident, and would kill the process if the file shrank."""
    start += base
    with reading(path), path.open("rb") as file:
        raw = numpy.empty(count, numpy.uint8)
        file.seek(start)
        require_length(start + file.readinto(raw.data), start + count)
    return raw
