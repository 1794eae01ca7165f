"""A compiled translation unit (cubin, AMD code object or host library), and its kernels' resource usage."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from prims.errors import InvalidArguments, unknown
from prims.runtime.compilers import elf
from prims.runtime.source import PREFIX
from prims.runtime.target import Target


class Resources(NamedTuple):
    """What one kernel takes from the hardware."""

    registers: int  # per thread; on AMD, VGPRs and AGPRs together
    spill_bytes: int  # per thread
    stack_bytes: int  # per thread, spills included
    shared_bytes: int  # per block; static only


class Binary(NamedTuple):
    """What `compile_kernel` returns."""

    target: Target
    image: bytes
    log: str  # the compiler's output, also when the result came from the cache
    listing: str  # the assembly, where the compiler makes it on its way
    from_cache: bool

    @contextlib.contextmanager
    def as_file(self) -> Iterator[str]:
        """A path that holds the image until the block ends, for loaders that take nothing else.

        Each call gives a new name, because CuPy and `dlopen` both remember what they have loaded by its path.
        """
        import tempfile

        with tempfile.TemporaryDirectory(prefix="prims-") as folder:
            Path(folder, "kernel.bin").write_bytes(self.image)
            yield f"{folder}/kernel.bin"

    def resources(self, entry: str) -> Resources:
        """The registers and memory of the kernel named `entry`."""
        if self.target.engine == "emulator":
            raise InvalidArguments(f"a binary for {self.target} is host code; compile for {self.target.arch} instead")
        kernels = _amd_resources(self.image) if self.target.vendor == "amd" else _ptxas_resources(self.log)
        kernels = {name.removeprefix(PREFIX): each for name, each in kernels.items()}
        if entry not in kernels:
            raise unknown("kernel", entry, kernels)
        return kernels[entry]


def _amd_resources(image: bytes) -> dict[str, Resources]:
    kernels = {}
    for name, fields in elf.amd_kernels(image).items():
        stack_bytes = fields[".private_segment_fixed_size"]
        # The count includes values parked in AGPRs, which never reach the stack.
        spill_bytes = min(4 * fields[".vgpr_spill_count"], stack_bytes)
        kernels[name] = Resources(fields[".vgpr_count"], spill_bytes, stack_bytes, fields[".group_segment_fixed_size"])
    return kernels


def _ptxas_resources(log: str) -> dict[str, Resources]:
    kernels = {}
    for report in log.split("Compiling entry function '")[1:]:
        figures = (
            re.search(rf"(\d+) {label}", report)
            for label in ("registers", "bytes spill stores", "bytes stack frame", "bytes smem")
        )
        kernels[report.partition("'")[0]] = Resources(*(int(figure[1]) if figure else 0 for figure in figures))
    return kernels
