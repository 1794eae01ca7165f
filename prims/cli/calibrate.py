"""`prims calibrate`."""

import os
import statistics
from argparse import Namespace

from prims import files, settings
from prims.cli.info import versions
from prims.dispatch import tuning_table
from prims.errors import InvalidArguments
from prims.harness.calibration import Calibration
from prims.harness.report import calibration as report
from prims.harness.report.results import Result
from prims.harness.report.text import printable
from prims.runtime.engine import Engine


def run_calibrate(arguments: Namespace) -> bool:
    """Whether everything passed. The report is written even if the run is interrupted."""
    files.require_writable(arguments.report)
    if (table := settings.tuning_table()) and os.path.realpath(table) == os.path.realpath(arguments.report):
        raise InvalidArguments(f"--report {arguments.report} would overwrite the tuning table: choose another file")
    run = Calibration(_engine(arguments.engine), arguments.budget, arguments.seed)
    tuning_table.require_recordable()
    try:
        _show_phases(run)
    except KeyboardInterrupt:
        run.errors.append("The run was interrupted")
        raise
    finally:
        with files.replacing(arguments.report) as file:
            file.write(report.markdown(run, versions()).encode())
        print(f"The report is in {arguments.report}")
    return run.passed


def _engine(name: str | None) -> Engine:
    engine = Engine(name or "gpu")
    if engine.kind != "gpu":
        raise InvalidArguments(f"calibrate measures a GPU, not {engine}. `prims check --engine {engine}` checks that")
    return engine


def _show_phases(run: Calibration) -> None:
    print(f"Checking every implementation on {run.engine.description}, in about {run.seconds:g} s for all")
    for result in run.check():
        if result.status == "failed":
            _show_failure(result)
    print(f"  {report.checks_summary(run)}\nRefitting the cost models")
    for each in run.refit():
        gain = f", speed-up {each.gain:.3f}" if each.gain else ""
        print(printable(f"  {each.model}: {each.verdict} ({each.layers} layers{gain})"))
    if any(each.fitted for each in run.refits):
        where = (
            f"are in {settings.tuning_table()}" if run.recorded else "were not recorded: the table is off or unusable"
        )
        print(f"  The new constants {where}")
    print("Timing beside the vendor")
    for result in run.time():
        if result.status == "failed":
            _show_failure(result)
        elif result.us:
            ratio = f"{result.speed_up:6.2f}" if result.speed_up else f"{'-':>6}"
            print(printable(f"  {result.us:10.1f} us {ratio}  {result.suite}: {result.case}  (peer: {result.peer})"))
    if ratios := [result.speed_up for result in run.timings if result.speed_up]:
        print(f"  The vendor's time over ours is {statistics.geometric_mean(ratios):.2f}, over {len(ratios)} cases")
    for error in run.errors:
        print(printable(error))


def _show_failure(result: Result) -> None:
    print(printable(f"  FAILED {result.impl or ''} on {result.case}: {' '.join(result.reason.split())}"))
