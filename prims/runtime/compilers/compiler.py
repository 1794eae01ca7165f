"""What `compile_kernel` asks of a compiler."""

import hashlib
import os
from collections.abc import Iterator
from typing import NamedTuple, Protocol

MAIN_FILE = "kernel.cu"  # what diagnostics call the source's own text


class Job(NamedTuple):
    """All of a compiler's input. With the compiler's identity, this is the cache key."""

    text: str
    headers: dict[str, str]
    options: tuple[str, ...]

    def write(self, folder: str) -> str:
        """Lays the source and its headers out in `folder`, and returns the source's path."""
        for name, text in {**self.headers, MAIN_FILE: self.text}.items():
            path = os.path.normpath(os.path.join(folder, name))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "w", encoding="utf-8") as file:
                file.write(text)
        return os.path.join(folder, MAIN_FILE)


class Output(NamedTuple):
    image: bytes
    log: str
    listing: str = ""  # the assembly, where the compiler makes it on its way


class Rejected(Exception):
    """The compiler refused its input. The argument is its log."""


class Compiler(Protocol):
    """One toolchain, set up for one target. Making one is cheap, and every method is thread-safe."""

    name: str
    prelude: str  # a header of `prims.kernels` that precedes every source, or ""

    def options(self, requested: tuple[str, ...]) -> tuple[str, ...]:
        """The whole command line, given the macros and options that a source asks for."""

    def identities(self) -> Iterator[str]:
        """Yields the installed builds whose cached output will do, cheapest to learn first. The last is the one that
        `compile` runs. Raises `EngineError` if there is none."""

    def compile(self, job: Job) -> Output:
        """Raises `Rejected` for a faulty source or option."""


def fingerprint(path: str) -> str:
    """Tells builds of a program or library apart without loading it, wherever and whenever it was installed.

    The first pages of an executable hold its build id and the size of every segment.
    """
    with open(path, "rb") as file:
        return f"{os.fstat(file.fileno()).st_size}:{hashlib.sha256(file.read(16384)).hexdigest()}"
