"""Engines as fixtures. With a GPU, every test that takes `engine` or `kernel_engine` runs there too."""

import numpy
import pytest

import prims
from prims.memory.libraries import import_cupy
from prims.runtime.backend import LaunchShape, Region
from prims.runtime.source import KernelSource


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("hopper"):
            item.add_marker(pytest.mark.gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := prims.Engine.why_no_gpu()):
        pytest.skip(reason.partition(".")[0])
    if item.get_closest_marker("hopper") and prims.Engine("gpu").target.arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")


GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", "emulator", GPU])
def engine(request):
    return prims.Engine(request.param)


@pytest.fixture(params=["emulator", GPU])
def kernel_engine(request):
    """The engines that run kernel source."""
    return prims.Engine(request.param)


@pytest.fixture
def run_kernel():
    """Launches the kernel `k` of a source text with no dispatch in between.

    The keywords are its arguments, in order: NumPy scalars, and host arrays, which it updates in place. A read-only
    array is an input.
    """

    def run(engine, text, *, grid=1, block=32, shared_bytes=0, **arguments):
        engine = prims.Engine(engine)
        image, offsets, regions, copies = b"", [], [], []
        for name, value in arguments.items():
            if isinstance(value, numpy.ndarray):
                address = value.ctypes.data
                if engine.kind == "gpu":
                    copies.append((value, import_cupy().asarray(value.reshape(-1).view("u1"))))
                    address = copies[-1][1].data.ptr
                regions.append(Region(name, address, address + value.nbytes, value.flags.writeable))
                value = numpy.uint64(address)
            image += bytes(-len(image) % value.dtype.alignment)
            offsets.append(len(image))
            image += value.tobytes()
        grid, block = ((*numpy.ravel(sizes).tolist(), 1, 1)[:3] for sizes in (grid, block))
        shape = LaunchShape(grid, block, shared_bytes, tuple(offsets), len(image))
        engine.load(KernelSource(text), "k").launcher(shape)(image, 0, regions)
        for host, device in copies:
            if host.flags.writeable:
                host.reshape(-1).view("u1")[:] = device.get()

    return run


@pytest.fixture(params=["cupy", "torch"])
def to_gpu(request):
    """Copies a NumPy array to the GPU, as each library's array in turn. For tests with the `gpu` marker."""
    library = pytest.importorskip(request.param)
    if request.param == "cupy":
        return library.asarray
    if not library.cuda.is_available():
        pytest.skip("this PyTorch has no GPU support")
    return lambda array: library.tensor(array, device="cuda")
