"""The streamlined step of `mma:sdpa`, whose rows' maxima move only after a vote."""

import numpy
import pytest

import prims


@pytest.mark.parametrize("where", ["emulator:sm_90a", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("size", "causal"), [(128, "bottom_right"), (64, None)])
def test_a_late_large_score_in_one_lane_moves_the_maximum(where, size, causal):
    queries, keys = (prims.MemoryDesc((1, 3, length, size), "f16") for length in (260, 420))
    op = prims.Sdpa(queries, keys, keys, causal=causal, prop="forward_training")
    pd = prims.PrimitiveDesc(op, where, impl="mma:sdpa/*_128x*_w4s*")
    rng = numpy.random.default_rng(0)
    inputs = {name: rng.standard_normal(pd.desc(name).dims).astype("f2") for name in ("queries", "keys", "values")}
    inputs["keys"][0, 1, 101] = 4 * inputs["queries"][0, 1, 77]  # its probability would overflow f16
    assert (report := prims.testing.check(pd, inputs=inputs)), report.message
