"""The eltwise and binary device functions, through the GPU compilers."""

import pytest

import prims
from prims.kinds.algorithms import BINARY, ELTWISE, USE_DST
from prims.runtime.compilers import compile_kernel
from prims.runtime.source import KernelSource

CALLS = [
    *[f"eltwise::{alg}(x, alpha, beta)" for alg in ELTWISE if not alg.endswith(USE_DST)],
    *[f"eltwise_backward::{alg}(y, x, alpha, beta)" for alg in ELTWISE if alg != "round"],
    *[f"binary::{alg}(x, y)" for alg in BINARY if alg != "select"],
]
SOURCE = """
#include "common/binary.cuh"
#include "common/eltwise_backward.cuh"
using namespace prims;
extern "C" __global__ void every(REAL* out, REAL x, REAL y, REAL alpha, REAL beta) {
    STORES
}
""".replace("STORES", "".join(f"*out++ = {call};" for call in CALLS))


@pytest.mark.parametrize("real", ["float", "double"])
@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_every_algorithm_compiles_without_spills(target, real):
    binary = compile_kernel(KernelSource(SOURCE, (("REAL", real),), ()), prims.Target.named(target))
    assert binary.resources("every").spill_bytes == 0
