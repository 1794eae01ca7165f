"""Passing tensors to a writer in small pieces, which other threads read and compute ahead of it."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeAlias

import numpy

from prims.errors import InvalidArguments
from prims.io.entry import Bytes, Entry, Piece
from prims.memory import MemoryDesc

PIECE_BYTES = 4 << 20  # large enough to hide the interpreter, and small enough for the allocator to recycle
_MOST_THREADS = 8  # beyond that, the one writer and the interpreter's lock set the pace

Progress: TypeAlias = Callable[[str, int], None]
"""Gets a tensor's name, and how many more of its bytes are done."""


def no_progress(name: str, count: int) -> None:
    pass


def spans(entry: Entry, step: int = PIECE_BYTES) -> Iterator[tuple[int, Piece]]:
    """Each `step` bytes of it, and where they start. If the format cannot read a part, this reads it whole."""
    span = entry.span or functools.partial(_slice, entry.fetch())
    for start in range(0, entry.nbytes, step):
        yield start, functools.partial(span, start, min(step, entry.nbytes - start))


@contextlib.contextmanager
def stream(entries: Iterable[Entry], progress: Progress = no_progress) -> Iterator[Iterator[tuple[Entry, Bytes]]]:
    """The bytes of each entry in order, in one or more pieces.

    An entry that has no pieces is fetched in the calling thread when its turn comes. So no two of them are in memory
    at once, and it may rely on all that came before it.
    """
    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    pool = ThreadPoolExecutor(threads, "prims-io")

    def started() -> Iterator[tuple[Entry, Piece]]:
        for entry in entries:
            if not (entry.pieces or entry.span):
                yield entry, entry.fetch
                continue
            with _naming(entry):
                for piece in entry.pieces() if entry.pieces else (piece for _, piece in spans(entry)):
                    yield entry, pool.submit(piece).result

    def finished(entry: Entry, result: Piece) -> tuple[Entry, Bytes]:
        progress(entry.name, 0)
        with _naming(entry):
            data = result()
        progress(entry.name, data.nbytes)
        return entry, data

    def ordered() -> Generator[tuple[Entry, Bytes], None, None]:
        window = collections.deque[tuple[Entry, Piece]]()
        for each in started():
            window.append(each)
            if len(window) > threads + 2:
                yield finished(*window.popleft())
        while window:
            yield finished(*window.popleft())

    try:
        yield ordered()
    finally:
        pool.shutdown(cancel_futures=True)


def computed(name: str, desc: MemoryDesc, pieces: Callable[[], Iterator[Piece]]) -> Entry:
    """A tensor that is made in pieces, which a fetch joins."""

    def fetch() -> Bytes:
        whole, end = numpy.empty(desc.nbytes, numpy.uint8), 0
        with stream([replace(entry, name="")]) as results:
            for _, data in results:
                whole[end : end + data.nbytes] = data
                end += data.nbytes
        return whole

    entry = replace(Entry.of(name, desc, fetch), pieces=pieces)
    return entry


def _slice(data: Bytes, start: int, count: int) -> Bytes:
    return data[start : start + count]


@contextlib.contextmanager
def _naming(entry: Entry) -> Iterator[None]:
    try:
        yield
    except InvalidArguments as error:
        raise InvalidArguments(f"tensor {entry.name!r}: {error}" if entry.name else str(error)) from None
