"""Reading the files that users edit, and writing those that must never be half written."""

import codecs
import contextlib
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from prims.errors import InvalidArguments

MAX_LINE = 1_000_000  # characters, in a file that is read line by line
MAX_TEXT = 32_000_000  # characters, in one that is read whole


def read_lines(path: Path, longest: int = MAX_LINE) -> Iterator[str]:
    """The lines, without their ends, of a file as any editor or shell writes it: UTF-8 or UTF-16, with or without a
    byte order mark."""
    try:
        with path.open("rb") as file, io.TextIOWrapper(file, _encoding(file.peek(2)), "replace", newline="") as text:
            number, last = 0, ""
            while line := text.readline(longest + 2):
                is_second_end, last = (last, line) == ("\r", "\r\n"), line[-1]  # CRLF converted twice is CR CR LF
                if not is_second_end:
                    number, line = number + 1, line.rstrip("\r\n")
                    if len(line) > longest:
                        raise InvalidArguments(f"line {number} has more than {longest:,} characters")
                    yield line
    except OSError as error:
        raise InvalidArguments(f"cannot read it: {error.strerror}") from None


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return {0: "utf-16-be", 1: "utf-16-le"}.get(start.find(b"\0", 0, 2), "utf-8-sig")


def split_lines(text: str) -> list[str]:
    """The same for pasted text."""
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").split("\n")


def read_text(path: Path) -> str:
    return joined(read_lines(path, MAX_TEXT))


def joined(lines: Iterable[str]) -> str:
    text = io.StringIO()
    for line in lines:
        text.write(f"{line}\n")
        if text.tell() > MAX_TEXT:
            raise InvalidArguments(f"it has more than {MAX_TEXT:,} characters")
    return text.getvalue()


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
