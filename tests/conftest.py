"""Engines as fixtures. With a GPU, every test that takes `engine` or `kernel_engine` runs there too.

Tests come in three tiers. Those marked `slow` run with `--slow`, as in CI. Those marked `exhaustive` run with
`--exhaustive`, which also widens every seeded sample to all its cases.

A test skips where the machine lacks its GPU or its compiler. `--require-compilers` makes the latter an error.
"""

import collections
import marshal
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import pytest

import prims
from prims.memory.libraries import import_cupy
from prims.runtime import tensor_map
from prims.runtime.backend import LaunchShape, Region
from prims.runtime.compilers import amd, elf, host, nvrtc, zig
from prims.runtime.source import KernelSource

NO_ZIG = pytest.StashKey[str | None]()


def pytest_addoption(parser):
    text = "stop unless zig, NVRTC and hiprtc are all there"
    parser.addoption("--require-compilers", action="store_true", help=text)
    parser.addoption("--slow", action="store_true", help="also run the tests marked `slow`, as CI does")
    parser.addoption("--exhaustive", action="store_true", help="run every test, and every case of a sampled one")


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    folder = tempfile.mkdtemp(prefix="prims-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    patch.setenv("PRIMS_TUNING_TABLE", os.path.join(folder, "tuning.yaml"))
    if not os.environ.get("PRIMS_CACHE_DIR"):  # xdist's workers and every other child inherit it
        patch.setenv("PRIMS_CACHE_DIR", folder)

    no_zig = config.stash[NO_ZIG] = why_missing(host.identity)
    if config.getoption("require_compilers"):
        no_hiprtc = not amd.find_hiprtc() and "libhiprtc was not found: set ROCM_PATH"
        if reason := no_zig or why_missing(nvrtc._bindings) or no_hiprtc:
            raise pytest.UsageError(f"--require-compilers: {reason}")
    elif no_zig:  # every use of zig starts by asking for its identity, and no `except Exception` stops a skip
        patch.setattr(zig, "identity", lambda: pytest.skip(no_zig, allow_module_level=True))


def why_missing(find):
    try:
        find()
    except prims.EngineError as error:
        return str(error)
    return None


def outside_their_samples(items):
    cases = collections.defaultdict(list)
    for item in items:
        if (marker := item.get_closest_marker("sampled")) and not item.get_closest_marker("gpu"):
            cases[item.nodeid.partition("[")[0], *marker.args].append(item)
    return {
        item for (name, count), each in cases.items() for item in random.Random(name).sample(each, len(each))[count:]
    }


def pytest_collection_modifyitems(config, items):
    kept, dropped = [], []
    left_out = [] if config.getoption("exhaustive") else ["exhaustive", *["slow"] * (not config.getoption("slow"))]
    for item in items:
        if item.get_closest_marker("hopper"):
            item.add_marker(pytest.mark.gpu)
        (dropped if any(map(item.get_closest_marker, left_out)) else kept).append(item)
    if not config.getoption("exhaustive"):
        undrawn = outside_their_samples(kept)
        kept, dropped = [item for item in kept if item not in undrawn], [*dropped, *undrawn]
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def pytest_runtest_setup(item):
    if item.get_closest_marker("zig") and (reason := item.config.stash[NO_ZIG]):
        pytest.skip(reason)
    if item.get_closest_marker("gpu") and (reason := prims.Engine.why_no_gpu()):
        pytest.skip(reason.partition(".")[0])
    if item.get_closest_marker("hopper") and prims.Engine("gpu").target.arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(scope="session")
def exhaustive(pytestconfig):
    return pytestconfig.getoption("exhaustive")


@pytest.fixture
def sample(request, exhaustive):
    """Draws some items, the same ones in every run of a test. With `--exhaustive` it takes them all."""

    def draw(items, count):
        items = list(items)
        return items if exhaustive else random.Random(request.node.name).sample(items, min(count, len(items)))

    return draw


GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", "emulator", GPU])
def engine(request):
    return prims.Engine(request.param)


@pytest.fixture(params=["emulator", GPU])
def kernel_engine(request):
    """The engines that run kernel source."""
    return prims.Engine(request.param)


@pytest.fixture(params=["emulator:sm_90a", pytest.param("gpu", marks=pytest.mark.hopper)])
def sm90_engine(request):
    return prims.Engine(request.param)


@pytest.fixture
def run_kernel():
    """Launches the kernel `k` of a source text with no dispatch in between.

    The keywords are its arguments, in order: NumPy scalars, and host arrays, which it updates in place. A read-only
    array is an input. A pair of an array and a `MapLayout` is a tensor map.
    """

    def run(engine, text, *, grid=1, block=32, shared_bytes=0, cluster=1, **arguments):
        engine = prims.Engine(engine)
        image, offsets, regions, copies = b"", [], [], []
        for name, argument in arguments.items():
            value, layout = argument if isinstance(argument, tuple) else (argument, None)
            if isinstance(value, numpy.ndarray):
                address = value.ctypes.data
                if engine.kind == "gpu":
                    copies.append((value, import_cupy().asarray(value.reshape(-1).view("u1"))))
                    address = copies[-1][1].data.ptr
                regions.append(Region(name, address, address + value.nbytes, value.flags.writeable))
                value = numpy.uint64(address)
            image += bytes(-len(image) % (tensor_map.ALIGNMENT if layout else value.dtype.alignment))
            offsets.append(len(image))
            image += tensor_map.MapEncoder(layout)(address, engine.device) if layout else value.tobytes()
        grid, block = ((*numpy.ravel(sizes).tolist(), 1, 1)[:3] for sizes in (grid, block))
        shape = LaunchShape(grid, block, shared_bytes, tuple(offsets), len(image), cluster)
        engine.load(KernelSource(text), "k").launcher(shape)(image, 0, regions)
        for array, device in copies:
            if array.flags.writeable:
                array.reshape(-1).view("u1")[:] = device.get()

    return run


@pytest.fixture
def amd_assembly():
    """The instructions of a `Binary` for an AMD target, one to a line."""

    def disassemble(binary):
        request = marshal.dumps((amd._comgr_beside(amd.find_hiprtc()), binary.target.arch, elf.functions(binary.image)))
        script = Path(__file__).parent / "runtime" / "amd_disassembler.py"
        return subprocess.check_output([sys.executable, "-I", "-S", script], input=request).decode()

    return lambda binary: binary.listing or disassemble(binary)


@pytest.fixture(params=["cupy", "torch"])
def to_gpu(request):
    """Copies a NumPy array to the GPU, as each library's array in turn. For tests with the `gpu` marker."""
    library = pytest.importorskip(request.param)
    if request.param == "cupy":
        return library.asarray
    if not library.cuda.is_available():
        pytest.skip("this PyTorch has no GPU support")
    return lambda array: library.tensor(array, device="cuda")


@pytest.fixture
def add_impl():
    """Registers an implementation for one test. By default it is a CPU eltwise that fills dst with `fills`."""
    added = []

    def add(name, init=None, *, fills=7, **fields):
        def fill(self, op, attr, target):
            return prims.Plan([prims.Call(lambda args, stream: args["dst"].to_numpy().fill(fills))])

        fields = {"name": name, "kind": "eltwise", "engines": ("cpu",), "init": init or fill} | fields
        added.append(prims.register(type("Added", (prims.Impl,), fields)))
        return added[-1]

    yield add
    for cls in added:
        prims.unregister(cls)
