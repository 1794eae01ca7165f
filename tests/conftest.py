"""Engines as fixtures. With a GPU, every test that takes `engine` or `kernel_engine` runs there too."""

import pytest

import prims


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
