"""Reading the files that users edit, and writing those that must never be half written."""

import codecs
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from prims.errors import InvalidArguments

_MAX_VALUES = 2_000_000  # of one file, aliases expanded
_MAX_DEPTH = 32


def read_text(path: Path) -> str:
    """A file as any editor or shell writes it: UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidArguments(f"cannot read it: {error.strerror}") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = {0: "utf-16-be", 1: "utf-16-le"}.get(data.find(b"\0", 0, 2), "utf-8-sig")
    return re.sub(r"\r*\n|\r", "\n", data.decode(encoding, errors="replace"))


def load_yaml(text: str) -> Any:
    """Plain data, which JSON can hold too, or an error of one line."""
    try:
        document = yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InvalidArguments(f"not valid YAML{where}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InvalidArguments(f"not valid YAML: {str(error).splitlines()[0]}") from None
    for count, (value, depth) in enumerate(_walk(document, 0)):
        if count > _MAX_VALUES or depth > _MAX_DEPTH:
            raise InvalidArguments("the YAML is nested too deeply, or its aliases expand too far")
        if not isinstance(value, dict | list | str | int | float | None):
            raise InvalidArguments(f"{value} is not text, a number, a list or a mapping: put it in quotes")
    return document


def require_writable(path: Path) -> None:
    """Fails now, not after a long run."""
    folder = path.resolve().parent
    if path.exists() and not path.is_file():
        raise InvalidArguments(f"cannot write {path}: it is not a regular file")
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InvalidArguments(f"cannot write {path}: {folder} is not a writable folder")


def write_atomically(path: Path, data: bytes) -> None:
    """A reader finds the old file or the new one, however the run ends."""
    with drafts(path) as (file,):
        file.write(data)


@contextlib.contextmanager
def drafts(*paths: Path) -> Iterator[list[BinaryIO]]:
    """Open files that take the places of `paths` once all are whole and on the disk. An error leaves none behind."""
    targets = [path.resolve() for path in paths]
    names = [target.with_name(f".prims-{os.urandom(6).hex()}.draft") for target in targets]
    try:
        with contextlib.ExitStack() as stack:
            opened: list[BinaryIO] = [stack.enter_context(name.open("wb")) for name in names]
            yield opened
            for file in opened:
                file.flush()
                os.fsync(file.fileno())
        for name, target in zip(names, targets, strict=True):
            name.replace(target)
    except OSError as error:
        raise InvalidArguments(f"cannot write {targets[0]}: {error.strerror}") from None
    finally:
        for name in names:
            name.unlink(missing_ok=True)


def _walk(value: Any, depth: int) -> Iterator[tuple[Any, int]]:
    yield value, depth
    for item in (*value, *value.values()) if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _walk(item, depth + 1)
