"""`.npz`: a zip archive of `.npy` arrays, compressed or not."""

import contextlib
import functools
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy

from prims.errors import InvalidArguments
from prims.io.entry import Bytes, Contents, Entry, reading, require_length
from prims.io.formats import npy_file


def read(path: Path) -> Contents:
    entries = []
    with _opened(path) as archive:
        for member in archive.infolist():
            if member.is_dir() or member.filename.startswith("__MACOSX/"):
                continue
            with archive.open(member) as file:
                try:
                    shape, _, dtype = npy_file.read_header(file)
                    require_length(member.file_size, file.tell() + (nbytes := math.prod(shape) * dtype.itemsize))
                except InvalidArguments as error:
                    raise InvalidArguments(f"{member.filename!r}: {error}") from None
            fetch = functools.partial(_fetch, path, member.filename)
            entries.append(Entry(member.filename.removesuffix(".npy"), dtype.name, shape, nbytes, fetch, file=path))
    return Contents(entries, {}, [path])


def _fetch(path: Path, member: str) -> Bytes:
    with _opened(path) as archive, archive.open(member) as file:
        array = numpy.lib.format.read_array(file, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False).ravel().view(numpy.uint8)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    with reading(path):
        try:
            with zipfile.ZipFile(path) as archive:
                yield archive
        except InvalidArguments:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
            raise InvalidArguments(f"it is truncated, damaged or no .npz file ({error})") from None
