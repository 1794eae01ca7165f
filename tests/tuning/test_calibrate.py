"""`prims calibrate`, on a T4 whose times follow the cost model with constants that the test chooses."""

import getpass
import pickle
import platform
import shlex
import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import yaml

import prims
from prims.cli import calibrate, main
from prims.dispatch import tuning_table
from prims.harness import calibration, survey
from prims.harness.case import Case
from prims.harness.report.calibration import anonymous
from prims.impls.gemm.mma.cost import MODEL
from prims.runtime.target import Fitted
from prims.tuning import fitting, refit, subjects

D = prims.MemoryDesc.parse
T4 = prims.Engine("emulator:sm_75")
TABLE, ROW = "gemm/mma/costs.yaml", "sync_staged"
SHIPPED = MODEL.constants(ROW)
OTHER = SHIPPED._replace(multiply=8000.0, l2=200.0, shared=2000.0, store=6.0, launch=90_000.0, start=9000.0)
SLOW_SPLITS = Fitted(TABLE, ROW, (("launch", 1e9),))
SPLIT = prims.Matmul(D("40x4096:f16"), D("4096x40:f16:ba"))


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIMS_TUNING_TABLE", str(path := tmp_path / "table.yaml"))
    monkeypatch.chdir(tmp_path)
    tuning_table.reload()
    yield path
    monkeypatch.undo()
    tuning_table.reload()


def modelled_us(pds, constants):
    us = {}
    for ranking, found in fitting.match("mma:matmul", pds[0].op, pds[0].attr, pds[0].target):
        us |= zip(found.values(), ranking.estimate_us(constants, list(found)), strict=True)
    return [us.get(pd.plan.name, 1e9) + 2 for pd in pds]


@pytest.fixture
def gpu(monkeypatch):
    """`rough` and `precise` are the constants behind the first timings and the second ones. Nothing runs."""
    state = SimpleNamespace(rough=OTHER, precise=OTHER, report=prims.testing.Report)
    (done := Future()).set_result(None)
    monkeypatch.setattr(refit.Workers, "compile_plans", lambda self, pds: [done])
    monkeypatch.setattr(refit, "Workload", lambda *_: SimpleNamespace(runnable=lambda pd: pd))
    monkeypatch.setattr(refit, "time_roughly", lambda pds, _: modelled_us(pds, state.rough))
    monkeypatch.setattr(refit, "time_precisely", lambda pds, _: [modelled_us([pd], state.precise)[0] for pd in pds])
    monkeypatch.setattr(refit, "Checker", lambda _: SimpleNamespace(check=lambda pd: state.report))
    monkeypatch.setattr(refit, "_MAX_LAYERS", 12)
    monkeypatch.setattr(subjects, "SUBJECTS", {"mma:matmul": subjects.SUBJECTS["mma:matmul"]})
    return state


def outcomes(seconds=600, barred=()):
    return list(refit.refit(T4, T4.target, time.monotonic() + seconds, 0, barred))


def test_a_refit_makes_dispatch_faster_on_layers_that_it_never_saw(gpu):
    (outcome,) = outcomes()
    assert outcome.verdict == "refitted" and outcome.gain > 1.02 and outcome.new_error < 0.05 < outcome.old_error
    assert tuning_table.record_costs(T4.description, [outcome.fitted])
    ops = [op for (op, _), _ in zip(subjects.draws("mma:matmul", 1), range(20), strict=False) if op.src.dims[0] > 16]
    before, after = (
        [modelled_us([prims.PrimitiveDesc(op, T4, tuned=tuned)], OTHER)[0] for op in ops] for tuned in (False, True)
    )
    assert sum(b / a for a, b in zip(after, before, strict=True)) / len(ops) > 1.02


def test_a_fit_to_misleading_timings_is_not_kept(gpu):
    gpu.precise = SHIPPED
    (outcome,) = outcomes()
    assert outcome.least_gain < 1 and outcome.fitted is None and outcome.verdict == "the fit is no faster"


def test_a_fit_that_turns_to_a_wrong_instance_is_not_kept(gpu):
    gpu.report = type("Failed", (), {"__bool__": lambda _: False, "message": "dst is off"})()
    (outcome,) = outcomes()
    assert outcome.is_wrong and outcome.fitted is None and "dst is off" in outcome.verdict


def test_nothing_is_timed_without_time_or_after_a_failed_check(gpu):
    assert outcomes(seconds=0) == outcomes(barred={"mma:matmul"}) == []


def test_the_constants_reach_one_device_its_nested_primitives_and_pickles():
    nested = prims.InnerProduct(D("40x4096:f16"), D("40x4096:f16"))
    assert all("split" in prims.PrimitiveDesc(op, T4).instance_name for op in (SPLIT, nested))
    tuning_table.record_costs(T4.description, [SLOW_SPLITS])
    for op in (SPLIT, nested):
        pd = prims.PrimitiveDesc(op, T4)
        assert "split" not in pd.instance_name and prims.testing.check(pd)
        assert pickle.loads(pickle.dumps(pd)).instance_name == pd.instance_name
    for where, tuned in ((T4, False), (T4.target, True), ("emulator:sm_80", True)):
        assert "split" in prims.PrimitiveDesc(SPLIT, where, tuned=tuned).instance_name


def test_winners_and_constants_keep_each_other(table):
    winner = tuning_table.Entry("generic:matmul", 1.0, 2.0)
    tuning_table.record_costs(T4.description, [SLOW_SPLITS._replace(constants=(("launch", 7.0),))])
    tuning_table.record(T4.description, prims.PrimitiveDesc(SPLIT, T4).pinned(), winner)
    tuning_table.record_costs(T4.description, [SLOW_SPLITS])
    assert tuning_table.calibrated(T4).costs == {SLOW_SPLITS} and prims.PrimitiveDesc(SPLIT, T4).tuning == winner


def edited(table, /, **fields):
    tuning_table.record_costs(T4.description, [SLOW_SPLITS])
    document = yaml.safe_load(table.read_text())
    document["costs"][T4.description][0] |= fields
    table.write_text(yaml.safe_dump(document))
    tuning_table.reload()


@pytest.mark.parametrize("fields", [{"revision": "00000000"}, {"table": "gone.yaml"}, {"row": "gone"}, {"table": "."}])
def test_the_fit_of_a_model_that_has_changed_or_gone_is_left_out(table, fields):
    edited(table, **fields)
    assert tuning_table.calibrated(T4) == T4.target


@pytest.mark.parametrize("constants", [{"l2": 0}, {"l2": -1}, {"l2": "x"}, {"l2": [1]}, {"l3": 1}, {"l2": 1e999}, []])
def test_damaged_constants_warn_and_are_left_alone(table, constants):
    edited(table, constants=constants)
    text = table.read_text()
    with pytest.warns(prims.TuningWarning, match="cost model 1 of sm_75"):
        assert "split" in prims.PrimitiveDesc(SPLIT, T4).instance_name
    assert not tuning_table.record_costs(T4.description, [SLOW_SPLITS]) and table.read_text() == text


def test_a_table_leaves_replay_on_but_for_the_problems_that_it_has():
    def layer(rows):
        return prims.PrimitiveDesc(prims.InnerProduct(D(f"{rows}x256:f16"), D("64x256:f16")), T4)

    def product(rows):
        return prims.PrimitiveDesc(prims.Matmul(D(f"{rows}x512:f16"), D("512x64:f16")), T4)

    winner = tuning_table.Entry("mma:matmul/sync_staged_128x64x32_w4s2", 1.0, 2.0)
    for pd in (product(108), *layer(108).plan.nested()):
        tuning_table.record(T4.description, pd.pinned(), winner)
    tuning_table.record_costs(T4.description, [SLOW_SPLITS])
    for describe in (product, layer):
        pds = {rows: describe(rows) for rows in range(100, 112)}
        assert [rows for rows, pd in pds.items() if pd.instance_name.endswith(winner.impl)] == [108]
        assert all(pds[rows].model for rows in (106, 107, 109, 110))


@pytest.fixture
def command(gpu, monkeypatch):
    relu = {"kind": "eltwise", "src": "4x64:f32", "alg": "relu"}
    monkeypatch.setattr(calibrate, "_engine", lambda _: T4)
    monkeypatch.setattr(calibration, "survey_cases", lambda *_: [Case("survey", "relu", relu, impl="generic:eltwise")])
    monkeypatch.setattr(calibration, "benchmark_cases", lambda _: [Case("tiny", "relu", relu)])
    return lambda *flags: main(["calibrate", *flags])


def test_the_command_writes_the_table_and_a_report(command, tmp_path):
    assert command() == 0
    report = (tmp_path / "prims-report.md").read_text()
    assert report.startswith("# prims calibrate: passed") and "1 passed, of 1 cases, on 1 of 1 impl" in report
    assert "| refitted |" in report and "| tiny: relu | generic:eltwise_streamed" in report
    assert [fitted.name for fitted in tuning_table.calibrated(T4).costs] == [f"{TABLE} {ROW}"]


def test_a_failure_is_reported_with_a_command_that_repeats_it_and_with_no_path(command, gpu, monkeypatch, tmp_path):
    def fail(*_, **__):
        raise prims.EngineError(f"the source is saved as {tmp_path}/kernel.cu")

    monkeypatch.setattr(prims.testing.Checker, "check", fail)
    monkeypatch.setattr(refit, "time_roughly", fail)
    assert command("--report", "bug.md") == 1
    report = (tmp_path / "bug.md").read_text()
    assert "FAILED" in report and "The refit stopped: the source is saved as <path>" in report
    assert tmp_path.name not in report
    assert main(shlex.split(next(line for line in report.splitlines() if line.startswith("prims check")))[1:]) == 1
    assert not tuning_table.calibrated(T4).costs


def test_messages_lose_paths_and_names(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "some_user")
    monkeypatch.setattr(platform, "node", lambda: "box7.example")
    for path in ("/home/some_user/a.cu", "/Users/Some User/x y/a.so", r"C:\Users\Some User\a.cu", "~/.cache/prims"):
        assert anonymous(f"cannot load '{path}'") == "cannot load '<path>'"
    assert (
        anonymous("some_user on box7: mma:conv/sync_8 is 1 / 2 off") == "<name> on <name>: mma:conv/sync_8 is 1 / 2 off"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--engine cpu", "measures a GPU, not cpu"),
        ("--budget 0", "'0' is not a positive count"),
        ("--report table.yaml", "would overwrite the tuning table"),
        ("--report missing/report.md", "missing"),
        ("--engine gpu:sm_74", "unknown target 'sm_74'"),
        ("--engine gpu:gfx942", "as in 'gpu:0:sm_75'"),
    ],
)
def test_bad_usage_writes_nothing(flags, message, capsys, tmp_path):
    assert main(["calibrate", *flags.split()]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_survey_reaches_every_implementation():
    target = prims.Target.named("sm_90a")
    reached = {(case.fields["kind"], case.describe(target).impl_name) for case in survey.survey_cases(target)}
    lists = prims.dispatch.registry.all_lists().items()
    offered = {(kind, c.name) for (kind, _), each in lists for c in each if not c.load().why_not_on(target)}
    assert not offered - reached, "no problem reaches them: add one to their `examples`"
