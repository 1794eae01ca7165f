import runpy
from pathlib import Path

import pytest

from prims.harness.readers.benchdnn import DRIVERS

ROOT = Path(__file__).parents[2]
STOCK = ROOT.parent / "shared" / "benchdnn_inputs"
main = runpy.run_path(ROOT / "examples" / "conformance.py")["main"]


def rows(out):
    cells = [line.strip("| ").split(" | ") for line in out.splitlines()[2:]]
    return {driver: [int(count.replace(",", "")) for count in counts] for driver, *counts in cells}


def test_the_table_counts_each_status(tmp_path, capsys):
    (folder := tmp_path / "eltwise").mkdir()
    (folder / "test_eltwise_smoke").write_text("--dir=FWD_D,BWD_D --alg=round --dt=f32,f4_e3m0 3 4")
    (folder / "test_eltwise_ci").write_text("--alg=exp 1 2 3 4 5")
    assert main([str(tmp_path), "--engine", "cpu", "--per-file", "3"]) == 0
    assert rows(capsys.readouterr().out)["eltwise"] == [5, 0, 2, 4]
    assert main([str(tmp_path), "--read", "--drivers", "eltwise"]) == 0
    found = [line.split(" | ")[1:3] for line in capsys.readouterr().out.splitlines()[2:]]
    assert found == [["7", "described"], ["2", "invalid"], ["4", "unsupported"]]


@pytest.mark.skipif(not STOCK.exists(), reason="benchdnn's input files are not beside this checkout")
def test_a_sample_of_onednns_files(capsys):
    assert main([str(STOCK), "--engine", "cpu", "--per-driver", "12", "--small"]) == 0
    found = rows(capsys.readouterr().out)
    assert all(found[driver][0] for driver in DRIVERS)
    assert {driver for driver in DRIVERS if found[driver][2]} <= {"eltwise", "pool", "rnn"}
    assert {driver for driver in DRIVERS if found[driver][3]} <= {"matmul", "reorder"}
