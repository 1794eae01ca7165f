"""Every instance on the GPU that is there."""

import itertools

import pytest

import prims
from prims.impls.mma import examples
from prims.testing import assert_correct

pytestmark = pytest.mark.gpu

SHARES = 16  # so that the workers of a parallel run compile side by side


@pytest.mark.parametrize("share", range(SHARES))
def test_every_instance(share):
    target = prims.Engine("gpu").target
    for op, attr in itertools.islice([*examples.convolutions(target), *examples.matmuls(target)], share, None, SHARES):
        assert assert_correct(op, "gpu", attr, impl="mma:*")
