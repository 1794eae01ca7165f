"""What the CUDA and ROCm back ends share: both load a finished binary through CuPy, and launch its handle."""

import ctypes
from abc import ABC, abstractmethod
from typing import Any

from prims.errors import EngineError
from prims.memory.libraries import import_cupy
from prims.runtime.backend import Kernel, LaunchShape
from prims.runtime.compilers import compile_kernel
from prims.runtime.source import KernelSource
from prims.runtime.target import Target


class CupyBackend(ABC):
    """A GPU that CuPy sees. A subclass sets `target` from `properties`."""

    target: Target

    def __init__(self, index: int, device_count: int) -> None:
        self.cupy = import_cupy()
        self.properties = self.cupy.cuda.runtime.getDeviceProperties(index)
        self.name, self.device, self.description = f"gpu:{index}", index, self.properties["name"].decode()
        self.is_only_device = device_count == 1

    @abstractmethod
    def wrap(self, raw_kernel: Any, entry: str) -> Kernel:
        """Called with this device current, which matters: a `cupy.RawKernel` has a handle for each device."""

    def load(self, source: KernelSource, entry: str) -> Kernel:
        # Given source, CuPy would pick the architecture and flush subnormals, so it gets a finished binary instead.
        binary = compile_kernel(source, self.target)
        try:
            with self.cupy.cuda.Device(self.device), binary.as_file() as path:
                self.cupy.cuda.runtime.setDevice(self.device)  # gives a new thread its context
                return self.wrap(self.cupy.RawModule(path=path).get_function(source.symbol(entry)), entry)
        except self.cupy.cuda.driver.CUDADriverError as error:
            raise EngineError(f"the kernel {entry!r} did not load on {self.name}: {error}") from error

    def synchronize(self) -> None:
        self.cupy.cuda.Device(self.device).synchronize()


def parameter_block(shape: LaunchShape) -> tuple[ctypes.Array, ctypes.Array]:
    """A buffer for the parameter image, and the table of pointers into it that a driver takes. Keep both alive."""
    parameters = ctypes.create_string_buffer(max(shape.image_bytes, 1))
    base = ctypes.addressof(parameters)
    return parameters, (ctypes.c_void_p * len(shape.offsets))(*[base + offset for offset in shape.offsets])
