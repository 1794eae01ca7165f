"""Running one tool of compute-sanitizer, and reading its output."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import NamedTuple, TextIO

import prims
from prims import settings

from . import child
from .problems import file_of, files_of

MAX_BARRIERS = 65536
PREFIX = "========="  # of every line that the sanitizer prints
SUMMARY = re.compile(rf"^{PREFIX} (?:ERROR|RACECHECK) SUMMARY: (\d+)", re.MULTILINE)
OVERFLOW = "overflow of tracked cuda::barrier"


class Finding(NamedTuple):
    pd: prims.PrimitiveDesc
    files: set[str]
    text: str


def read_output(output: str, pds: Sequence[prims.PrimitiveDesc]) -> tuple[list[Finding], int]:
    """What was wrong in one process, and how many of `pds` it began."""
    findings, begun, finished = [], 0, 0
    for match in re.finditer(rf"(?m)^(BEGIN|RIGHT|WRONG) \d+ (.*)|^{PREFIX} (\S.*)((?:\n{PREFIX}  .*)*)", output):
        marker, message, title, details = match.groups()
        begun, finished = begun + (marker == "BEGIN"), finished + (marker in ("RIGHT", "WRONG"))
        current = pds[max(begun - 1, 0)]
        if marker == "WRONG":
            findings.append(Finding(current, files_of(current), message))
        elif title and not re.match(r"COMPUTE-SANITIZER|\w+ SUMMARY", title):
            # A report can be printed late, so it goes to the last problem that has the kernel which it names.
            named = re.findall(r"(?:prims_)?(\w+)\+0x", title + details)
            suspects = [(pd, {file_of(at) for at in pd.plan.launches() if at.entry in named}) for pd in pds[:begun]]
            pd, files = next((each for each in reversed(suspects) if each[1]), (current, files_of(current)))
            findings.append(Finding(pd, files, title))

    summary, last_line = SUMMARY.search(output), (re.findall(r"(?m)^(?!=)\S.*", output) or ["no output"])[-1]
    if begun > finished:
        findings.append(Finding(pds[begun - 1], files_of(pds[begun - 1]), f"did not finish: {last_line}"))
    elif not begun or not summary or (int(summary[1]) and not findings):
        text = summary[0] if begun and summary else f"the sanitizer did not run to its summary: {last_line}"
        findings += [Finding(pd, files_of(pd), text) for pd in pds[:begun] or pds]
    return findings, begun


class Sanitizer:
    """One tool, on any number of processes at once."""

    def __init__(self, tool: str, arguments: argparse.Namespace, log: TextIO) -> None:
        self._tool, self._arguments, self._log = tool, arguments, log

    def finds_planted_fault(self) -> bool:
        output, _ = self._run([{"planted": self._tool}], self._arguments.barriers)
        return bool(re.search(rf"(?m)^{PREFIX} .*\b{self._tool}\+0x", output))

    def findings(self, pds: Sequence[prims.PrimitiveDesc]) -> list[Finding]:
        """After a fault, a new process takes the problems that are left."""
        found, barriers = list[Finding](), self._arguments.barriers
        while pds:
            tasks = [{"impl": pd.instance_name, "case": json.loads(pd.case_line())} for pd in pds]
            output, is_late = self._run(tasks, barriers)
            if OVERFLOW in output and barriers < MAX_BARRIERS and not is_late:  # nothing in that output can be trusted
                barriers = min(8 * barriers, MAX_BARRIERS)
                continue
            findings, begun = read_output(output, pds)
            found, pds = found + findings, pds[begun:] if begun else []
            if is_late:
                return found + [Finding(pd, files_of(pd), "not run: the process ran out of time") for pd in pds]
        return found

    def _run(self, tasks: Sequence[dict], barriers: int) -> tuple[str, bool]:
        """A process's output, and whether it ran out of time."""
        arguments, is_late = self._arguments, False
        # The driver's errors reach Python anyway, and prims tries some calls before it knows that they can succeed.
        options = ["--report-api-errors", "no", "--padding", "4096"]
        options = options if self._tool == "memcheck" else ["--num-cuda-barriers", str(barriers)]
        command = [arguments.sanitizer, "--tool", self._tool, *options, "--show-backtrace", "device"]
        command += ["--print-limit", "1000", "--max-connections", str(arguments.processes + 16)]  # each needs a port
        with tempfile.NamedTemporaryFile("w") as listed, tempfile.TemporaryFile("w+", errors="replace") as printed:
            print(*map(json.dumps, tasks), sep="\n", file=listed, flush=True)
            command += [sys.executable, child.__file__, listed.name, arguments.engine, str(arguments.timeout)]
            environment = settings.worker_environment()
            with subprocess.Popen(command, stdout=printed, stderr=printed, env=environment, process_group=0) as process:
                try:
                    process.wait(arguments.timeout)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)
                    is_late = True
            printed.seek(0)
            output = printed.read() + f"\nkilled after {arguments.timeout} s" * is_late
        self._log.write(f"$ {' '.join(command)}\n{output}\n\n")
        self._log.flush()
        return output, is_late
