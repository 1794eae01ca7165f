"""The CPU back end. Its implementations are Python functions, so it has no kernels."""

import platform

from prims.errors import EngineError, InvalidArguments
from prims.memory import HOST
from prims.runtime.backend import Backend, Kernel
from prims.runtime.source import KernelSource
from prims.runtime.target import TARGETS


class CpuBackend:
    name = "cpu"
    description = f"NumPy on {platform.machine()}"
    target = TARGETS["cpu"]
    device = HOST

    def load(self, source: KernelSource, entry: str) -> Kernel:
        raise EngineError(f"the CPU engine cannot launch the kernel {entry!r}: use Engine('emulator'), or a Call step")

    def synchronize(self) -> None:
        """Execution on the CPU is synchronous."""


def open_backend(argument: str) -> Backend:
    if argument not in ("", "0"):
        raise InvalidArguments(f"there is one CPU engine, 'cpu', and no 'cpu:{argument}'")
    return CpuBackend()
