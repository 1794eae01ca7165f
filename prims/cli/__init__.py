"""The `prims` command."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

from prims.cli.arguments import parse
from prims.errors import Error
from prims.harness.report.text import printable, shortened

PASSED, FAILED, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130
_MAX_MESSAGE = 2000  # characters. An error quotes what is wrong, which may be a whole file


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            return _run(argv)
    except SystemExit as request:  # --help, --version, or SIGTERM during a conversion
        return int(request.code or 0)
    except Error as error:
        _say("error", error)
        return BAD_USAGE
    except MemoryError as error:
        _say("error", f"out of memory: {error}".removesuffix(": "))
        return BAD_USAGE
    except KeyboardInterrupt:
        _say("interrupted", "with --json FILE, the same command and --resume go on from here")
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`; Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED


def _run(argv: Sequence[str] | None) -> int:
    arguments = parse(argv)
    if arguments.command == "info":
        from prims.cli.info import show_info

        show_info(arguments.json)
        return PASSED
    if arguments.command == "inspect":
        from prims.cli.inspect import run_inspect

        run_inspect(arguments.source, arguments.json)
        return PASSED
    if arguments.command == "convert":
        from prims.cli.convert import run_convert

        try:
            run_convert(arguments)
        except KeyboardInterrupt:
            _say("interrupted", "no partial output is left")
            return INTERRUPTED
        return PASSED
    if arguments.command == "calibrate":
        from prims.cli.calibrate import run_calibrate

        try:
            return PASSED if run_calibrate(arguments) else FAILED
        except KeyboardInterrupt:
            _say("interrupted", "the report has what was done")
            return INTERRUPTED
    from prims.cli.commands import run_command

    statuses = set(run_command(arguments))
    if not statuses & {"passed", "failed"}:
        _say("error", f"nothing ran: every case is {' or '.join(sorted(statuses))}")
        return BAD_USAGE
    return FAILED if "failed" in statuses else PASSED


def _say(level: str, message: object) -> None:
    text = " ".join(shortened(str(message), _MAX_MESSAGE).split())
    print(f"prims: {level}: {printable(text)}", file=sys.stderr)
