"""Reading the files that users edit, and writing those that must never be half written."""

import contextlib
import ctypes
import io
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from prims.errors import InvalidArguments

MAX_LINE = 1_000_000  # characters, in a file that is read line by line
MAX_TEXT = 32_000_000  # characters, in one that is read whole
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # of Linux's renameat2


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a file in UTF-8 or in the encoding of its byte order mark, with any line ends."""
    try:
        with path.open("rb") as file, io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "replace") as text:
            yield text
    except OSError as error:
        raise InvalidArguments(f"cannot read it: {error.strerror}") from None


def read_lines(path: Path) -> Iterator[str]:
    """The lines, without their ends."""
    with open_text(path) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
            if len(line := line.removesuffix("\n")) > MAX_LINE:
                raise InvalidArguments(f"line {number} has more than {MAX_LINE:,} characters")
            yield line


def read_text(path: Path) -> str:
    with open_text(path) as file:
        if len(text := file.read(MAX_TEXT + 1)) > MAX_TEXT:
            raise InvalidArguments(f"it has more than {MAX_TEXT:,} characters")
    return text


def require_writable(path: Path) -> None:
    """Fails now, not after a long run. A rename alone would replace a read-only file."""
    _require_in_writable_folder(path)
    if path.exists() and not path.is_file():
        raise InvalidArguments(f"cannot write {path}: it is not a regular file")
    _require_not_read_only(path)


def _require_in_writable_folder(path: Path) -> None:
    folder = path.resolve().parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InvalidArguments(f"cannot write {path}: {folder} is not a writable folder")


def _require_not_read_only(path: Path) -> None:
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):  # root passes `access`
        raise InvalidArguments(f"cannot write {path}: it is read-only")


@contextlib.contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[BinaryIO]:
    """A draft that takes the place of `path` once it is whole and on the disk. A reader finds the old file or the new.

    It has the permissions of the file that it replaces, or else those of `like` if that exists.
    """
    require_writable(path)
    target = path.resolve()
    try:
        with _draft_beside(target) as draft:
            with draft.open("wb") as file:
                if model := next((other for other in (target, like) if other and other.exists()), None):
                    _copy_permissions(model, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise InvalidArguments(f"cannot write {target}: {error.strerror}") from None


@contextlib.contextmanager
def replacing_folder(path: Path, check: Callable[[], None]) -> Iterator[Path]:
    """`replacing` for a folder and all that is in it. `check` may refuse the old one, before the work and after it."""
    target = path.resolve()

    def require_replaceable() -> None:
        if target.exists() and not target.is_dir():
            raise InvalidArguments(f"cannot write the folder {path}: there is a file of that name")
        if os.path.ismount(target) or Path.cwd().is_relative_to(target):
            raise InvalidArguments(f"cannot replace {path}, a mount point or the current folder: name a folder in it")
        _require_in_writable_folder(path)
        for each in (target, *target.rglob("*")):
            _require_not_read_only(each)
        check()

    try:
        require_replaceable()
        with _draft_beside(target) as draft:
            draft.mkdir()
            yield draft
            # Only now: a flush while the files are written stalls their writer for longer than it saves.
            for file in (each for each in draft.rglob("*") if each.is_file()):
                with file.open("r+b") as opened:
                    if (model := target / file.relative_to(draft)).exists():
                        _copy_permissions(model, file)
                        os.utime(file)
                    os.fsync(opened.fileno())
            require_replaceable()
            if target.exists():
                _copy_permissions(target, draft)
                _exchange(draft, target)
            else:
                draft.rename(target)
    except OSError as error:
        raise InvalidArguments(f"cannot write {target}: {error.strerror}") from None


def _exchange(draft: Path, target: Path) -> None:
    """One step where the file system can. Elsewhere the old folder steps aside, to where no later writer removes it."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if renameat2 and renameat2(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
        return
    aside = target.with_name(f"{target.name}.old{draft.parent.stem}")
    try:
        target.rename(aside)
        draft.rename(target)
    finally:
        if aside.exists():
            aside.rename(draft if target.exists() else target)


@contextlib.contextmanager
def _draft_beside(target: Path) -> Iterator[Path]:
    """A draft lies in a private folder, which its writer keeps locked. So a free lock shows that the writer was killed,
    and the next writer removes the folder. A file system with no locks can still be written to."""
    from filelock import FileLock

    for other in target.parent.glob(".prims-*.draft/data"):
        with contextlib.suppress(OSError, NotImplementedError):
            with FileLock(other.with_name("lock"), timeout=0):
                (shutil.rmtree if other.is_dir() else os.unlink)(other)
            shutil.rmtree(other.parent)
    with (
        tempfile.TemporaryDirectory(".draft", ".prims-", target.parent, ignore_cleanup_errors=True) as folder,
        contextlib.ExitStack() as held,
    ):
        with contextlib.suppress(OSError, NotImplementedError):
            held.enter_context(FileLock(Path(folder, "lock"), timeout=0))
        yield Path(folder, "data")


def _copy_permissions(model: Path, draft: Path) -> None:
    """Only root can give a file away, and a group that cannot be kept must not pass its rights to another."""
    status = model.stat()
    for owner in (-1, status.st_uid):
        with contextlib.suppress(OSError, AttributeError):  # Windows has no owners
            os.chown(draft, owner, status.st_gid)
    with contextlib.suppress(PermissionError):  # FAT has no modes. Writing sets the times again
        shutil.copystat(model, draft)
        if draft.stat().st_gid != status.st_gid:
            draft.chmod(status.st_mode & ~0o070)
