"""`.npy`: one array in physical order, with its record in a JSON file beside it."""

import math
import os
import tokenize
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy
from numpy.lib import format as npy

from prims import files
from prims.errors import InvalidArguments
from prims.io.entry import (
    Bytes,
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


def paths(path: Path) -> list[Path]:
    return [path, path.with_name(f"{path.name}.json")]


def read(path: Path) -> Contents:
    with reading(path), path.open("rb") as file:
        shape, is_fortran, dtype = read_header(file)
        start, nbytes = file.tell(), math.prod(shape) * dtype.itemsize
        require_length(path.stat().st_size, start + nbytes)

    def fetch() -> Bytes:
        raw = read_bytes(path, start, 0, nbytes)
        if not dtype.isnative:
            raw.view(dtype).byteswap(inplace=True)
        if is_fortran:
            return raw.view(f"V{dtype.itemsize}").reshape(shape, order="F").ravel().view(numpy.uint8)
        return raw

    entry, sidecar = Entry(path.stem, dtype.name, shape, nbytes, fetch, file=path), paths(path)[1]
    if sidecar.exists():
        with reading(sidecar):
            records = parse_records(files.read_text(sidecar))
            if len(records) != 1:
                raise InvalidArguments(f"it describes {len(records)} tensors, but a .npy file holds one")
            name, record = records.popitem()
        entry = with_record(replace(entry, name=name), record, str(sidecar))
    return Contents([entry], {}, paths(path))


def write(path: Path, contents: Contents, progress: Progress = no_progress) -> None:
    (entry,), sidecar = contents.entries, paths(path)[1]
    if sidecar.exists():
        try:
            parse_records(files.read_text(sidecar))
        except InvalidArguments:
            raise InvalidArguments(f"cannot write {path}: its record would destroy {sidecar}. Move that away") from None
    entry = replace(entry, element=entry.bits_element)
    header = {"descr": numpy.dtype(entry.element).str, "fortran_order": False, "shape": entry.shape}
    # The record is renamed first. After a kill between the two, its checksum then refuses the old data.
    with files.replacing(path) as file, files.replacing(sidecar, like=path) as record:
        npy.write_array_header_1_0(file, header)
        crc32 = "0" * 8
        with stream([entry], progress) as pieces:
            for _, data in pieces:
                file.write(data.data)
                crc32 = checksum(data, crc32)
        file.flush()
        os.fsync(file.fileno())  # a full disk must show before either file is replaced
        record.write(f"{dump_records([entry], {} if entry.is_plain else {entry.name: crc32})}\n".encode())


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, numpy.dtype]:
    magic = file.read(len(npy.MAGIC_PREFIX))
    if magic.startswith(b"\x80"):
        raise InvalidArguments("it is a pickle, which prims never loads: save an array with numpy.save")
    if not npy.MAGIC_PREFIX.startswith(magic):
        raise InvalidArguments("it is not a .npy file")
    file.seek(0)
    try:
        major, _ = npy.read_magic(file)
        shape, is_fortran, dtype = (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError, MemoryError, RecursionError) as error:
        raise InvalidArguments(f"its header is {'truncated' if 'EOF:' in str(error) else 'damaged'}") from None
    if major > 3:
        raise InvalidArguments(f"it has .npy version {major}, but this prims reads up to 3")
    if dtype.hasobject:
        raise InvalidArguments("it holds pickled objects, which prims never loads: save an array of numbers")
    if dtype.kind not in "biufcV" or dtype.names or not dtype.itemsize or min(shape, default=0) < 0:
        raise InvalidArguments(f"it holds {dtype} of shape {shape}, which is no array of numbers")
    return shape, is_fortran, dtype
