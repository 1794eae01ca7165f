"""examples/fit_costs.py, on timings that are synthesized from known constants."""

import importlib.util
import re
import sys
from pathlib import Path

import numpy
import pytest
import yaml

import prims
from prims.tuning import fitting

spec = importlib.util.spec_from_file_location("fit_costs", Path(__file__).parents[2] / "examples" / "fit_costs.py")
fit_costs = sys.modules["fit_costs"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(fit_costs)

H100 = prims.Target.named("sm_90a")
LAUNCH_US = 1.5


def synthesize(path, impl, count, change):
    """The timings of a GPU on which the model is exact, with the constants that `change` makes of the shipped ones."""
    with path.open("w") as file:
        for pds in fit_costs.instances(impl, H100, count, seed=0):
            us = {}
            for ranking, found in fitting.match(impl, pds[0].op, pds[0].attr, H100):
                estimates = ranking.estimate_us(change(ranking.model.constants(ranking.row)), list(found))
                us |= {name: estimate + LAUNCH_US for name, estimate in zip(found.values(), estimates, strict=True)}
            timed = [pd for pd in pds if pd.plan.name in us]
            file.write(fit_costs.timing_line(timed, [us[pd.plan.name] for pd in timed]))


@pytest.mark.parametrize("impl", fit_costs.SUBJECTS)
def test_every_model_is_reached_and_ranks_the_default_instance_first(impl):
    for pds in fit_costs.instances(impl, H100, 3, seed=1):
        estimates = {}
        for ranking, found in fitting.match(impl, pds[0].op, pds[0].attr, H100):
            constants = ranking.model.constants(ranking.row)
            estimates |= zip(found.values(), ranking.estimate_us(constants, list(found)), strict=True)
        if impl == "mma:quantized":  # default dispatch passes over its spare tiles, whatever their estimate
            assert pds[0].plan.name in estimates
        elif impl in ("mma:matmul", "hopper:matmul"):  # and over those that are not on the layer's shortlist
            assert min(estimates.values()) <= estimates[pds[0].plan.name] < 1.25 * min(estimates.values())
        else:
            assert estimates[pds[0].plan.name] == min(estimates.values())


def test_it_recovers_known_constants_and_keeps_the_rest_of_the_table(tmp_path, capsys):
    truth = {"multiply": 0.95, "l2": 0.3, "store": 2.0, "cluster_tile": 2.5}
    synthesize(tmp_path / "timings", "hopper:matmul", 60, lambda costs: costs._replace(**truth))
    fit_costs.main(["fit", str(tmp_path / "timings"), "--output", str(tmp_path)])

    before, after = numpy.array(re.findall(r"error +(.*?)% +regret +(.*?)%", capsys.readouterr().out), float)
    assert before[0] > 10 and after[0] < 1 and after[1] < min(0.5, before[1])
    text, shipped = (
        (root / "gemm/sm90/costs.yaml").read_text() for root in (tmp_path, Path(prims.impls.__file__).parent)
    )
    rows, old_rows = yaml.safe_load(text), yaml.safe_load(shipped)
    assert {name: rows["matmul_float"][name] for name in truth} == pytest.approx(truth, rel=0.1)
    assert rows["matmul_float"]["splits"] == old_rows["matmul_float"]["splits"] and rows["matmul_float"]["promote"] == 0
    assert rows["conv"] == old_rows["conv"] and re.findall("#.*", text) == re.findall("#.*", shipped)


@pytest.mark.parametrize("impl", fit_costs.SUBJECTS)
def test_every_model_can_be_fitted(impl, tmp_path):
    dice = numpy.random.default_rng(0)
    factors = numpy.exp(dice.normal(0, 0.25, 100))
    synthesize(tmp_path / "timings", impl, 4, lambda costs: fitting.scaled(costs, factors))
    for samples in fit_costs.read_samples(tmp_path / "timings"):
        model, row, *_ = samples[0].candidates[0][0]
        fitted = fit_costs.fit_constants(samples, model.constants(row))
        assert fit_costs.quality(samples, fitted)[0] < min(0.02, fit_costs.quality(samples, model.constants(row))[0])


def test_timings_of_two_gpus_or_of_none_are_refused(tmp_path):
    synthesize(path := tmp_path / "timings", "mma:matmul", 1, lambda costs: costs)
    line = path.read_text()
    for text in ("", line + line.replace('"sm_count": 132', '"sm_count": 114')):
        path.write_text(text)
        with pytest.raises(SystemExit, match="needs timings of one GPU"):
            fit_costs.main(["fit", str(path)])


def test_time_appends_a_line_for_each_problem(tmp_path, monkeypatch):
    op = prims.Matmul(prims.MemoryDesc((4, 32), "f32"), prims.MemoryDesc((32, 8), "f32"))
    monkeypatch.setitem(
        fit_costs.SUBJECTS, "generic:matmul_tiled", ("gemm/simt_costs.yaml", lambda _: (op, prims.Attr()))
    )
    fit_costs.main(["time", "generic:matmul_tiled", str(tmp_path / "timings"), "--count", "1", "--engine", "emulator"])
    ((sample,),) = fit_costs.read_samples(tmp_path / "timings")
    assert len(sample.times) == 6 and sample.times.min() > 0
