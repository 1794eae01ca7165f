"""`.safetensors`: named arrays in physical order, with their records in the metadata.

The `safetensors` package validates a file. The bytes move here, because its writer needs every tensor in memory at
once, and its NumPy reader has no fp8.
"""

import functools
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import safetensors

from prims import files
from prims.errors import InvalidArguments
from prims.io.entry import (
    Contents,
    Entry,
    checksum,
    dump_records,
    parse_records,
    read_bytes,
    reading,
    require_length,
    with_record,
)
from prims.io.streaming import Progress, no_progress, stream
from prims.memory import MemoryDesc

CODES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float8_{form}": f"F8_{form.upper()}" for form in ("e5m2", "e4m3fnuz", "e5m2fnuz")},
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn": "F4",
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
}
_ELEMENTS = {code: element for element, code in CODES.items()}
_METADATA, _RECORDS = "__metadata__", "prims"
_WORD = 8  # bytes that hold the header's length, and the alignment of the data


def read(path: Path) -> Contents:
    with reading(path):
        header, start = _read_header(path)
        metadata = header.pop(_METADATA, None) or {}
        records = parse_records(metadata.pop(_RECORDS)) if _RECORDS in metadata else {}
        entries = []
        for name, array in header.items():
            begin, end = array["data_offsets"]
            span = functools.partial(read_bytes, path, start + begin)
            element = _ELEMENTS.get(array["dtype"], array["dtype"])
            entry = Entry.of_span(name, element, tuple(array["shape"]), end - begin, span, path)
            entries.append(
                with_record(entry, records[name], f"the metadata {_RECORDS!r}") if name in records else entry
            )
    return Contents(entries, metadata, [path])


def write(path: Path, contents: Contents, progress: Progress = no_progress) -> None:
    with files.replacing(path) as file:
        dump(file, contents, progress)


def dump(file: BinaryIO, contents: Contents, progress: Progress) -> None:
    """Fetches the tensors in the order of `contents`, whatever their order in the file."""
    entries = [_as_f4(entry) for entry in contents.entries]
    if any(entry.name == _METADATA for entry in entries):
        raise InvalidArguments(f"a tensor cannot be named {_METADATA!r}, which the format reserves")
    for entry in entries:
        if entry.element not in CODES and not entry.element.isupper():  # those are its own codes, such as F6_E2M3
            raise InvalidArguments(f"tensor {entry.name!r} is {entry}, a type that .safetensors lacks: write a .npy")
    arrays: dict[str, Any] = {entry.name: {"dtype": CODES.get(entry.element, entry.element)} for entry in entries}
    # The format allows no gaps, so only this order keeps every element aligned.
    widest_first = sorted(entries, key=lambda entry: -entry.nbytes // max(1, math.prod(entry.shape)))
    end = 0
    for entry in widest_first:
        arrays[entry.name] |= {"shape": entry.shape, "data_offsets": [end, end + entry.nbytes]}
        end += entry.nbytes
    checksums = {entry.name: "0" * 8 for entry in entries if not entry.is_plain}

    def header() -> bytes:
        metadata = contents.metadata | {_RECORDS: dump_records(entries, checksums)}
        text = json.dumps({_METADATA: metadata} | arrays, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _WORD)
        _require_short("the header of the output", len(text))
        return len(text).to_bytes(_WORD, "little") + text

    start = len(header())
    places = {name: start + array["data_offsets"][0] for name, array in arrays.items()}
    with stream(entries, progress) as pieces:
        for entry, data in pieces:
            file.seek(places[entry.name])
            places[entry.name] += file.write(data.data)
            if entry.name in checksums:
                checksums[entry.name] = checksum(data, checksums[entry.name])
            del data  # before the next tensor is made
    file.seek(0)
    file.write(header())


def _as_f4(entry: Entry) -> Entry:
    """Row-major 4-bit floats need no record, because the format has a type for them."""
    desc = None if entry.quantization else entry.record
    if desc and desc == MemoryDesc(desc.dims, "f4_e2m1") and desc.dims and desc.dims[-1] % 2 == 0:
        return replace(entry, element=desc.dtype.long_name, shape=desc.dims, record=None)
    return entry


def _require_short(header: str, length: int) -> None:
    if length > files.MAX_TEXT:
        raise InvalidArguments(f"{header} takes {length:,} bytes, but the most is {files.MAX_TEXT:,}: use more files")


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """The validated header, and where the data starts."""
    size = path.stat().st_size
    with path.open("rb") as file:
        require_length(size, _WORD + 1)
        length = int.from_bytes(file.read(_WORD), "little")
        if not file.peek(1).startswith(b"{"):
            raise InvalidArguments("it is not a .safetensors file")
        require_length(size, _WORD + length)
        _require_short("its header", length)
        try:
            with safetensors.safe_open(path, "numpy"):
                return json.loads(file.read(length)), _WORD + length
        except safetensors.SafetensorError as error:
            is_cut = "not fully covered" in str(error)
            cause = "it is truncated, or has bytes after its last tensor" if is_cut else f"it is damaged: {error}"
            raise InvalidArguments(cause) from None
