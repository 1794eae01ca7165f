"""Choosing a file's format by its name."""

from pathlib import Path
from typing import Protocol

from prims.errors import InvalidArguments
from prims.io import npy_file, safetensors_file
from prims.io.entry import Contents


class FileFormat(Protocol):
    def paths(self, path: Path) -> list[Path]:
        """`path` and the files that go with it."""

    def read(self, path: Path) -> Contents:
        """Checks the file and lists its tensors, without reading their data."""

    def write(self, path: Path, contents: Contents) -> None:
        """Writes all of it or nothing, with one tensor in memory at a time."""


def format_of(path: Path) -> FileFormat:
    formats: dict[str, FileFormat] = {".npy": npy_file, ".safetensors": safetensors_file}
    if path.suffix.lower() not in formats:
        raise InvalidArguments(f"the name {path} must end in .npy or .safetensors")
    return formats[path.suffix.lower()]
