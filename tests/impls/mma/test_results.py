"""Results of the mma kernels on generated problems."""

import random

import pytest

import prims
from prims.testing import check
from prims.testing.generators import problems

TARGETS = ["sm_89", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
GPU = pytest.param("gpu", 12, marks=pytest.mark.gpu)


@pytest.mark.parametrize("kind", ["matmul", "convolution"])
@pytest.mark.parametrize("dtype", ["f16", "s8"])
@pytest.mark.parametrize(("engine", "count"), [*[(f"emulator:{arch}", 1) for arch in TARGETS], GPU])
def test_generated_problems_on_a_random_instance(engine, count, dtype, kind):
    rng = random.Random(f"{engine} {dtype} {kind}")
    for op, attr, _ in problems(kind, 50 * count, seed=rng.randrange(1000), dtypes=[dtype]):
        try:
            pd = rng.choice(list(prims.PrimitiveDesc(op, engine, attr, impl="mma:*").alternatives()))
        except prims.Unimplemented:
            continue
        report = check(pd)
        assert report, f"{pd.instance_name}: {report.message}\n{pd.case_line()}"
        if (count := count - 1) == 0:
            return
    pytest.fail("too few problems were accepted")
