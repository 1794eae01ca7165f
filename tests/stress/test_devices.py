"""Arrays on gpu:1 run on that device, whichever is current."""

import json
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

import prims
from prims import ops, testing

SCENARIOS = {  # of two_gpus.py, with what each must get to besides allocations, copies and launches
    "functions": {"load", "allow shared memory", "encode a tensor map"},
    "replays": set(),
    "numbers": {"load"},
    "host_arrays": {"load"},
    "foreign_arrays": {"event"},
    "mixed_devices": set(),
    "checker": {"synchronize"},
    "self_tests": {"load"},
    "timing": {"stream"},
}


def test_nothing_touches_the_current_device_of_a_stand_in():
    done = subprocess.run([sys.executable, Path(__file__).with_name("two_gpus.py")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert {(name, action) for name in seen for action, devices in seen[name] if devices != [1]} == set()
    for name, actions in SCENARIOS.items():
        assert {action for action, _ in seen[name]} >= {"allocate", "copy", "launch", *actions}, name


@pytest.mark.gpu
@pytest.mark.parametrize(("home", "current"), [(1, 0), (0, 1)])
def test_two_real_gpus(to_gpu, home, current):
    cuda = pytest.importorskip("cupy").cuda
    if cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cuda.Device(home):
        x = to_gpu(numpy.ones((1024, 1024), "f2"))
    with cuda.Device(current), cuda.Stream(non_blocking=True):
        for _ in range(3):
            product = ops.matmul(x, x)
            total = prims.Memory.of(ops.reduction(product, "sum", dtype="f32"))
            assert (prims.Memory.of(product).device, total.device, total.to_numpy()) == (home, home, 2**30)
        assert testing.check(prims.PrimitiveDesc(prims.Softmax(prims.Memory.of(x).desc), f"gpu:{home}"))
        assert cuda.runtime.getDevice() == current
