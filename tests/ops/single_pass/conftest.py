"""Eltwise, softmax, reduction, reorder, concat, sum and binary run here on inputs whose results are known exactly."""

import numpy
import pytest
from numpy.testing import assert_allclose

import prims
from prims import Binary, Concat, Memory, Sum
from prims.memory.libraries import default_library


def like(array):
    return Memory.of(array).desc


def poisoned(desc, engine):
    """Memory whose every bit is set, which is NaN in the common float types."""
    memory = Memory.allocate(desc, default_library(engine.device), engine.device)
    memory.buffer.fill(255)
    return memory


def on_every_impl(engine, op, attr=None, **inputs):
    """The result, as a `Memory`, of each implementation that accepts the problem."""
    inputs = {name: Memory.of(value).to(engine.device) for name, value in inputs.items()}
    pds = prims.PrimitiveDesc(op, engine, attr).alternatives()
    outputs = [prims.Primitive(pd).execute(**inputs, dst=poisoned(op.dst, engine))["dst"] for pd in pds]
    assert outputs
    return outputs


@pytest.fixture
def everywhere():
    return on_every_impl


@pytest.fixture
def expect(engine):
    """Checks the result of `kind(src..., *args)` on every implementation."""

    def check(expected, kind, arrays, *args, attr=None, rtol=0, atol=0, **keywords):
        if kind in (Concat, Sum):
            inputs, descs = {f"src{i}": x for i, x in enumerate(arrays)}, [[like(x) for x in arrays]]
        elif kind is Binary:
            inputs, descs = {"src0": arrays[0], "src1": arrays[1]}, [like(x) for x in arrays]
        else:
            inputs, descs = {"src": arrays}, [like(arrays)]
        for output in on_every_impl(engine, kind(*descs, *args, **keywords), attr, **inputs):
            values = output.to_numpy().astype(numpy.float64)
            assert_allclose(values, numpy.array(expected, numpy.float64), rtol, atol, strict=True)

    return check


@pytest.fixture
def put(engine):
    """A copy of a host array on the engine's device, as that device's kind of array."""
    return lambda array: Memory.of(array.copy()).to(engine.device).to_array()
