"""The README's example, and the scripts in examples/, on whichever engine is the default."""

import ctypes
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import prims

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def output_of(script, *arguments):
    done = subprocess.run([sys.executable, ROOT / "examples" / script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_readme_example_runs(capsys):
    example = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]
    assert len(example.splitlines()) <= 10
    exec(example, {})
    assert "chosen" in capsys.readouterr().out


def test_quickstart_explains_runs_and_checks():
    out = output_of("quickstart.py")
    assert f"Engine: {prims.Engine()} " in out and "Check passed" in out
    assert re.search(r"(\S+) +chosen", out)[1] == re.search(r"(\S+) wrote", out)[1]
    assert ("To use a GPU" in out) == (prims.Engine().kind == "cpu")


def test_host_time_measures_every_row():
    out = output_of("host_time.py", "--calls", "3", "--rounds", "2", "--size", "64")
    times = {name: float(time) for name, time in re.findall(r"^(.*?) +([\d.]+) [um]s$", out, re.MULTILINE)}
    assert min(times.values()) > 0
    for row in ("seen arrays", "new pointers", "matmul with out=", "median", "mean", "empty disk", "warm disk"):
        assert any(row in name for name in times), out


def test_convert_time_gives_a_ratio():
    compare = runpy.run_path(str(ROOT / "examples" / "convert_time.py"))["compare"]
    assert float(compare(prims.MemoryDesc((300, 200), "f16", "ba")).split()[-1]) > 0


@pytest.fixture(scope="module")
def bootstrap():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "bootstrap.py")))


def nvidia_driver(version, capability, status=0):
    def answer(pointer, value):
        pointer._obj.value = value
        return 0

    return SimpleNamespace(
        cuInit=lambda flags: status,
        cuDriverGetVersion=lambda pointer: answer(pointer, version),
        cuDeviceGetAttribute=lambda pointer, attribute, device: answer(pointer, divmod(capability, 10)[attribute - 75]),
    )


@pytest.mark.parametrize(
    ("driver", "has_amd", "to_run", "to_test"),
    [
        (nvidia_driver(13000, 90), False, ["cuda13"], ["cuda13", "test"]),
        (nvidia_driver(13010, 120), True, ["cuda13"], ["cuda13", "test"]),
        (nvidia_driver(12080, 80), False, ["cuda12"], ["test-cuda12"]),
        (nvidia_driver(13000, 70), False, ["cuda12"], ["test-cuda12"]),
        (nvidia_driver(11080, 80), False, [], ["test"]),
        (nvidia_driver(13000, 90, status=100), False, [], ["test"]),
        (None, True, ["rocm"], ["rocm", "test"]),
        (None, False, [], ["test"]),
    ],
)
def test_bootstrap_picks_the_extra_for_the_driver(bootstrap, monkeypatch, driver, has_amd, to_run, to_test):
    def load(name):
        if driver is None:
            raise OSError(name)
        return driver

    with monkeypatch.context() as patch:
        patch.setattr(ctypes, "CDLL", load)
        patch.setattr("os.path.exists", lambda path: has_amd and path == "/dev/kfd")
        gpu, _ = bootstrap.gpu_extra()
    assert [bootstrap.extras_for(gpu, testing) for testing in (False, True)] == [to_run, to_test]
    assert all(f"\n{extra} =\n" in (ROOT / "setup.cfg").read_text() for extra in to_run + to_test)


@pytest.mark.gpu
def test_bootstrap_finds_the_real_gpu(bootstrap):
    extra, found = bootstrap.gpu_extra()
    target = prims.Engine("gpu").target
    assert extra == "rocm" if target.vendor == "amd" else extra.startswith("cuda") and target.arch.rstrip("a") in found
