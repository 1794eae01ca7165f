"""Converting a file: which tensors change, and into what."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy

from prims import files
from prims.errors import InvalidArguments
from prims.io import npy_file
from prims.io.entry import Bytes, Contents, Entry
from prims.io.formats import format_of
from prims.io.reordering import reorder
from prims.memory import DType, MemoryDesc, as_memory
from prims.memory.tags import Tag, parse_tag


@dataclass(frozen=True)
class Request:
    """The options of `prims convert`. None keeps what a tensor has."""

    format: str | None = None
    dtype: DType | None = None
    select: Sequence[str] = ()
    from_format: str | None = None
    from_dtype: DType | None = None
    from_dims: Sequence[int] | None = None
    allow_loss: bool = False


def convert(
    source: Path, target: Path, request: Request, progress: Callable[[str, int, int], None] = lambda *_: None
) -> list[tuple[Entry, Entry]]:
    """Writes `target`, and returns each of its tensors as it was and as it is.

    An error leaves `target` as it was. `progress` gets each tensor's name, the bytes done and the total.
    """
    reader, writer = format_of(source), format_of(target)
    contents = reader.read(source)
    for output in writer.paths(target):
        files.require_writable(output)
        if output.exists() and any(path.exists() and output.samefile(path) for path in reader.paths(source)):
            raise InvalidArguments(f"{output} would overwrite the input: choose another name")
    selected = _select(contents.entries, request.select)
    if writer is npy_file and len(selected) != 1:
        raise InvalidArguments(f"a .npy file holds one tensor, not {len(selected)}: choose one with --select")
    changes = _plan(selected, request)
    kept = selected if writer is npy_file else contents.entries
    pairs = [changes.get(entry.name, (entry, entry)) for entry in kept]
    done, total = 0, sum(new.nbytes for _, new in pairs)

    def fetch(entry: Entry) -> Bytes:
        nonlocal done
        progress(entry.name, done, total)
        done += entry.nbytes
        try:
            return entry.fetch()
        except InvalidArguments as error:
            raise InvalidArguments(f"tensor {entry.name!r}: {error}") from None

    entries = [replace(new, fetch=functools.partial(fetch, new)) for _, new in pairs]
    writer.write(target, Contents(entries, contents.metadata))
    return pairs


def _select(entries: Sequence[Entry], patterns: Sequence[str]) -> list[Entry]:
    names: set[str] = set()
    for pattern in patterns:
        matches = {entry.name for entry in entries if entry.name == pattern or fnmatchcase(entry.name, pattern)}
        if not matches:
            known = ", ".join(entry.name for entry in entries[:5]) + ", ..." * (len(entries) > 5)
            raise InvalidArguments(f"no tensor matches {pattern!r}. The file has: {known}")
        names |= matches
    return [entry for entry in entries if entry.name in names or not patterns]


def _plan(selected: Sequence[Entry], request: Request) -> dict[str, tuple[Entry, Entry]]:
    """With no pattern, the options pass over tensors that they do not fit, provided that they fit one."""
    changes, refusals = {}, []
    is_named = bool(request.select or request.from_dtype) or len(selected) == 1

    def change(entry: Entry, src: MemoryDesc, tag: Tag | None) -> None:
        # A checkpoint's integers are indices, masks or packed bits, which a float type is not meant for. Nor is
        # any type meant for the elements or scales of a block format.
        is_block_format = src.dtype.name in ("f4_e2m1", "e8m0")
        applies = request.dtype and (
            is_named or (not is_block_format and (src.dtype.is_float or not request.dtype.is_float))
        )
        dst = MemoryDesc(src.dims, request.dtype if applies else src.dtype, tag)
        new = Entry.of(entry.name, dst, lambda: reorder(entry.fetch(), src, dst, request.allow_loss))
        changes[entry.name] = replace(entry, record=src), new

    for entry in selected:
        try:
            src = _source(entry, request)
            change(entry, src, src.tag if request.format is None else parse_tag(request.format, src.ndim))
        except InvalidArguments as error:
            refusals.append((entry, error))
    if refusals and (request.select or not changes):
        entry, reason = refusals[0]
        raise InvalidArguments(f"tensor {entry.name!r} ({entry}): {reason}")
    for entry, _ in refusals:  # a cast applies at any rank
        if request.dtype and not request.from_dtype and (desc := entry.desc):
            change(entry, desc, desc.tag)
    if (
        request.dtype
        and changes
        and not any(new.desc and new.desc.dtype == request.dtype for _, new in changes.values())
    ):
        raise InvalidArguments(f"{request.dtype} applies to floats, and the file has none: name tensors with --select")
    return changes


def _source(entry: Entry, request: Request) -> MemoryDesc:
    """What the file says of a tensor, or else what the `from_` options say."""
    is_described = any(option is not None for option in (request.from_format, request.from_dtype, request.from_dims))
    if entry.record and is_described:
        raise InvalidArguments("the file records its layout and type, so leave out the --from options")
    if entry.desc and not is_described:
        return entry.desc
    bits = re.fullmatch(r"(?:uint|void)(8|16|32|64)", entry.bits_element)
    if entry.desc is None and not (bits and request.from_dtype):
        hint = ". If it holds another type's bits, name that with --from-dtype" if bits else ""
        raise InvalidArguments(f"prims has no such type or rank{hint}")
    untouched = numpy.empty(entry.shape, f"uint{bits[1]}" if bits else entry.element)  # so it takes no memory
    dtype = request.from_dtype or entry.element
    return as_memory(untouched, request.from_format or "row_major", dims=request.from_dims, dtype=dtype).desc
