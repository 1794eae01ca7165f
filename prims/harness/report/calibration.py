"""The report of `prims calibrate`, as Markdown to attach to a bug. It names no user, machine or path."""

import contextlib
import getpass
import json
import platform
import re
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from prims.harness.calibration import Calibration
from prims.harness.case import Case
from prims.harness.report.results import Result
from prims.harness.report.text import printable, shortened

_MAX_REASON = 1500  # characters
# From a root, a home or a drive to the end of the word, and on through folders whose names have spaces.
_PATH = re.compile(r"""(?<![\w.+*)\]])(?:~|[A-Za-z]:)?[/\\](?=[^\s/\\])(?:[^\n"'/\\]*[/\\])*[^\s"':,;()]*""")


def markdown(run: Calibration, versions: Mapping[str, str]) -> str:
    target = run.engine.target
    facts = [
        (
            "GPU",
            f"{run.engine.description}: {target}, {target.sm_count} SMs, {target.shared_bytes} bytes of shared memory",
        ),
        ("System", f"{platform.system()} on {platform.machine()}"),
        *versions.items(),
        ("Run", f"seed {run.seed}, {time.monotonic() - run.started:.0f} s of {run.seconds:g}"),
    ]
    refits = [
        (
            *(each.model, each.layers, _figure(each.old_error, ".1%"), _figure(each.new_error, ".1%")),
            *(_figure(each.gain), _figure(each.least_gain), anonymous(each.verdict)),
        )
        for each in run.refits
    ]
    timings = [
        (f"{r.suite}: {r.case}", r.impl, *map(_figure, (r.us, r.peer_us, r.speed_up)), anonymous(r.peer or r.status))
        for r in run.timings
    ]
    constants = [f"{each.model}: {dict(each.fitted.constants)}" for each in run.refits if each.fitted]
    missed = ", ".join(_implementations(run.sample)[len(_implementations(run.sample[: len(run.checks)])) :])
    blocks = [
        f"# prims calibrate: {'passed' if run.passed else 'FAILED'}",
        _table(("", ""), facts),
        *map(anonymous, run.errors),
        *(["## Failures", *[_failure(run.engine.name, result) for result in run.failures]] if run.failures else []),
        "## Checks",
        checks_summary(run),
        *([f"There was no time for {missed}."] if missed else []),
        "## Cost models",
        _table(("Model", "Layers", "Old error", "New error", "Speed-up", "Least", "Outcome"), refits),
        *([_code(constants)] if constants else []),
        "## Speed",
        _table(("Case", "Implementation", "µs", "Vendor's µs", "Speed-up", "Vendor"), timings),
    ]
    return "\n\n".join(blocks) + "\n"


def checks_summary(run: Calibration) -> str:
    statuses = Counter(result.status for result in run.checks)
    reached, every = (len(_implementations(cases)) for cases in (run.sample[: len(run.checks)], run.sample))
    counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common()) or "None ran"
    return f"{counts}, of {len(run.sample)} cases, on {reached} of {every} implementations."


def _implementations(cases: Sequence[Case]) -> list[str]:
    return list(dict.fromkeys(f"{case.impl} ({case.fields['kind']})" for case in cases))


def anonymous(text: str) -> str:
    """A message without paths, and without the names of the user and the machine."""
    names = [platform.node(), platform.node().partition(".")[0]]
    with contextlib.suppress(OSError, KeyError):  # a container's user may have no name
        names.append(getpass.getuser())
    text = _PATH.sub("<path>", text)
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", "<name>", text)
    return shortened(text, _MAX_REASON)


def _failure(engine: str, result: Result) -> str:
    chosen = ["--impl", result.impl] if result.impl else []
    command = shlex.join(["prims", "check", "--engine", engine, json.dumps(result.problem), *chosen])
    return _code([command, *anonymous(result.reason).splitlines()])


def _figure(value: float | None, form: str = ".2f") -> str:
    return "" if value is None else format(value, form)


def _code(lines: Iterable[str]) -> str:
    return "\n".join(["```", *map(printable, lines), "```"])


def _table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(printable(" ".join(str(cell).split())).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(heading), "|---" * len(heading) + "|", *map(line, rows)])
