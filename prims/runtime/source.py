"""Kernel source: what goes into a compiler, and the headers of `prims.kernels` that it pulls in."""

import functools
import importlib.util
import re
from pathlib import Path
from typing import NamedTuple

from prims.runtime.target import Target

PREFIX = "prims_"
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]+"([^"]+)"', re.MULTILINE)


class KernelSource(NamedTuple):
    """One translation unit. `#include "common/tensor.cuh"` names a file of `prims.kernels`."""

    text: str
    defines: tuple[tuple[str, str], ...] = ()
    options: tuple[str, ...] = ()

    def unit(self, entry: str, target: Target) -> "KernelSource":
        """What is compiled to run `entry`. For the emulator, that ends in a description of the entry point."""
        if target.engine != "emulator":
            return self
        return self._replace(text=f"{self.text}\nPRIMS_EMULATOR_ENTRY({self.symbol(entry)})\n")

    def symbol(self, entry: str) -> str:
        """The kernel's own name. Those that we ship add a prefix to `entry`, by which a profiler's user knows them."""
        prefixed = re.compile(rf"{PREFIX}{entry}\b")
        is_shipped = "__global__" not in self.text and any(map(prefixed.search, self.headers().values()))
        return PREFIX + entry if is_shipped else entry

    def headers(self) -> dict[str, str]:
        """The text of every shipped file that this source includes, directly or not, by its include name."""
        found: dict[str, str] = {}
        pending = _INCLUDE.findall(self.text)
        while pending:
            name = pending.pop()
            if name not in found and (text := _read(name)) is not None:
                found[name] = text
                pending += _INCLUDE.findall(text)
        return dict(sorted(found.items()))


@functools.cache
def kernel_directory() -> Path:
    """The folder of `prims.kernels`."""
    spec = importlib.util.find_spec("prims.kernels")
    assert spec and spec.submodule_search_locations, "prims is not installed: run `pip install .` in its checkout"
    return Path(next(iter(spec.submodule_search_locations)))


@functools.cache
def _read(name: str) -> str | None:
    path = kernel_directory() / name
    return path.read_text(encoding="utf-8") if path.is_file() else None
