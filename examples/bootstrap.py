"""Installs prims into this checkout's `.venv`, with the extra that suits the machine's GPU, and then uses it.

    python3 examples/bootstrap.py                  runs examples/quickstart.py
    python3 examples/bootstrap.py test [OPTIONS]   runs the tests; the options are pytest's

It needs only Python, and leaves the system's packages alone. Later runs install nothing unless setup.cfg has changed.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SETUP = ROOT / "setup.cfg"
VENV = ROOT / ".venv"
STAMPS = VENV / "installed"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

OLDEST_PYTHON = (3, 11)
COMPUTE_CAPABILITY = (75, 76)  # the driver's attributes for its major and minor parts


def gpu_extra() -> tuple[str | None, str]:
    """The extra for this machine's GPU, or None, and what was found."""
    if nvidia := nvidia_gpu():
        version, capability = nvidia
        found = f"an NVIDIA sm_{capability} GPU, whose driver has CUDA {version // 1000}.{version % 1000 // 10}"
        if version < 12000:
            return None, f"{found}; prims needs a driver with CUDA 12 or later"
        return "cuda13" if version >= 13000 and capability >= 75 else "cuda12", found  # CUDA 13 starts at sm_75
    if os.path.exists("/dev/kfd"):
        return "rocm", "AMD's compute driver"
    return None, "no NVIDIA or AMD GPU. Once a GPU and its driver are there, this command installs what they need"


def nvidia_gpu() -> tuple[int, int] | None:
    """The driver's CUDA version (13000 is 13.0) and the first GPU's compute capability (90 is sm_90)."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    version, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version))
    for value, attribute in zip((major, minor), COMPUTE_CAPABILITY, strict=True):
        failed = failed or driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, 0)
    return None if failed else (version.value, 10 * major.value + minor.value)


def extras_for(gpu: str | None, testing: bool) -> list[str]:
    """The `test` extra is built on CUDA 13, so a machine that needs CUDA 12 has one of its own."""
    if testing and gpu == "cuda12":
        return ["test-cuda12"]
    return [extra for extra in (gpu, "test" if testing else None) if extra]


def succeeds(*command: object, quiet: bool = False) -> bool:
    return subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=quiet).returncode == 0


def make_environment() -> None:
    if PYTHON.exists() and succeeds(PYTHON, "-m", "pip", "--version", quiet=True):
        return
    print(f"Creating {VENV}", flush=True)
    shutil.rmtree(STAMPS, ignore_errors=True)
    if succeeds(sys.executable, "-c", "import ensurepip", quiet=True):
        made = succeeds(sys.executable, "-m", "venv", VENV)
    else:  # Debian ships ensurepip apart from Python, but any pip can seed an environment
        made = succeeds(sys.executable, "-m", "venv", "--without-pip", VENV) and succeeds(
            sys.executable, "-m", "pip", "--python", PYTHON, "install", "pip", quiet=True
        )
    if not made:
        sys.exit(f"Could not make {VENV} with pip in it. On Debian or Ubuntu, run `sudo apt install python3-venv`.")


def install(extras: list[str]) -> bool:
    """An editable install, so that what runs is the checkout. A stamp file remembers it."""
    requirement = f".[{','.join(extras)}]" if extras else "."
    stamp = STAMPS / hashlib.sha256(f"{ROOT} {requirement}".encode() + SETUP.read_bytes()).hexdigest()
    if not stamp.exists():
        print(f"Running pip install -e '{requirement}'", flush=True)
        if not succeeds(PYTHON, "-m", "pip", "install", "--disable-pip-version-check", "-e", requirement):
            return False
        STAMPS.mkdir(exist_ok=True)
        stamp.touch()
    return True


def main(arguments: list[str]) -> int:
    testing = arguments[:1] == ["test"]
    if arguments and not testing:
        print(__doc__)
        return 0 if arguments[0] in ("-h", "--help") else 2
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"prims needs Python 3.11 or later, but this is {sys.version.split()[0]}.")

    gpu, found = gpu_extra()
    print(f"Found {found}.", flush=True)
    make_environment()
    installed = install(extras_for(gpu, testing))
    if gpu and not installed:
        print(f"The {gpu} extra did not install, so this goes on without the GPU.", flush=True)
        installed = install(extras_for(None, testing))
    if not installed:
        sys.exit("The installation failed: pip's messages are above.")

    if testing:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already fill the cores
        command = ["-m", "pytest", "-n", "auto", "--maxprocesses", "8", "--dist", "worksteal", *arguments[1:]]
    else:
        command = ["examples/quickstart.py"]
    return subprocess.run([str(PYTHON), *command], cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
