import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest

import prims
from prims.dispatch.program import kernel_source

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fp8_linear.py")))


def test_it_serves_without_compiling(capsys):
    assert example.main() == 0
    assert "Compiles while serving: 0" in capsys.readouterr().out


def test_quantizing_fills_the_type_and_survives_a_row_of_zeros():
    values, scales = example.quantize(numpy.float32([[1, -8], [0, 0]]), axis=0)
    assert values.astype("f4").tolist() == [[56, -448], [0, 0]] and scales[0] == pytest.approx(8 / 448)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("arch", ["sm_90a", "sm_89", "gfx942", "gfx950", "gfx1201"])
def test_up_to_4096_rows_take_at_most_8_kernels(arch):
    def describe(rows, weights):
        return prims.PrimitiveDesc(example.layer_op(rows, weights), prims.Target.named(arch), example.SCALES)

    undecided = prims.MemoryDesc((4096, 4096), "f8_e4m3", "any")
    (packed,) = {describe(rows, undecided).desc("weights") for rows in (1, 16, 333, 4096)}
    pds = [describe(rows, packed) for rows in range(1, 4097)]
    assert not any(pd.impl_name.startswith("generic") for pd in pds)
    assert len({kernel_source(launch) for pd in pds for launch in pd.plan.launches()}) <= 8
