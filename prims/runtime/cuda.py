"""The CUDA back end: NVRTC cubins, loaded as CuPy RawKernels and launched through the driver."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

from prims.runtime import cuda_driver
from prims.runtime.backend import Backend, Kernel, Launcher, LaunchShape, Region
from prims.runtime.cuda_driver import LaunchAttribute, LaunchConfig
from prims.runtime.cupy_backend import CupyBackend, parameter_block
from prims.runtime.target import Target


class CudaBackend(CupyBackend):
    def __init__(self, index: int, device_count: int) -> None:
        super().__init__(index, device_count)
        capability = f"{self.properties['major']}{self.properties['minor']}"
        self.target = Target(
            vendor="nvidia",
            arch="sm_90a" if capability == "90" else f"sm_{capability}",
            lanes=32,
            sm_count=self.properties["multiProcessorCount"],
            shared_bytes=self.properties["sharedMemPerBlockOptin"],
        )

    def wrap(self, raw_kernel: Any, entry: str) -> Kernel:
        return CudaKernel(self, raw_kernel, entry)


class CudaKernel:
    def __init__(self, backend: CudaBackend, raw_kernel: Any, entry: str) -> None:
        self._backend, self._raw_kernel, self._entry = backend, raw_kernel, entry
        self._function = ctypes.c_void_p(raw_kernel.kernel.ptr)
        self._shared_limit = raw_kernel.max_dynamic_shared_size_bytes
        self._limit_lock = threading.Lock()

    def launcher(self, shape: LaunchShape) -> Launcher:
        """Builds the driver's structures once. A launch then copies in the parameters and sets the stream."""
        self._allow_shared(shape.shared_bytes)
        config = _launch_config(shape)
        parameters, table = parameter_block(shape)
        arguments = (ctypes.byref(config), self._function, table, None)
        launch_kernel, lock = cuda_driver.driver().cuLaunchKernelEx, threading.Lock()
        is_only_device, device, cuda = self._backend.is_only_device, self._backend.device, self._backend.cupy.cuda

        def launch(image: bytes, stream: int, regions: Sequence[Region]) -> None:
            with lock:  # the driver reads the parameters during the call, with the GIL released
                parameters.raw = image
                config.stream = stream
                is_current = is_only_device or cuda.runtime.getDevice() == device
                status = launch_kernel(*arguments) if is_current else cuda_driver.INVALID_CONTEXT
                if status == cuda_driver.INVALID_CONTEXT:  # another device is current, or in a new thread none is
                    with cuda.Device(device):
                        cuda.runtime.setDevice(device)
                        status = launch_kernel(*arguments)
            if status:
                cuda_driver.check(status, f"launching {self._entry!r}")

        return launch

    def _allow_shared(self, shared_bytes: int) -> None:
        with self._limit_lock:
            if shared_bytes > self._shared_limit:
                with self._backend.cupy.cuda.Device(self._backend.device):
                    self._raw_kernel.max_dynamic_shared_size_bytes = self._shared_limit = shared_bytes


def _launch_config(shape: LaunchShape) -> LaunchConfig:
    wanted = [(cuda_driver.CLUSTER_DIMENSION, (shape.cluster, 1, 1))] if shape.cluster > 1 else []
    wanted += [(cuda_driver.PROGRAMMATIC_STREAM_SERIALIZATION, (1, 0, 0))] if shape.early_start else []
    attributes = (LaunchAttribute * 2)(*[LaunchAttribute(*attribute) for attribute in wanted])
    return LaunchConfig(shape.grid, shape.block, shape.shared_bytes, None, attributes, len(wanted))


def open_device(index: int, device_count: int) -> Backend:
    return CudaBackend(index, device_count)
