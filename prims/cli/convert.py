"""`prims convert`: a progress bar on stderr if that is a terminal, then a line on stdout for each tensor."""

import signal
import sys
from argparse import Namespace

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn

from prims.cli.inspect import STDOUT, described, require_report_path, shown, write_json
from prims.io.conversion import Change, Report, Request, convert
from prims.memory import as_dtype
from prims.runtime.target import Target


def run_convert(arguments: Namespace) -> None:
    request = _request(arguments)
    require_report_path(arguments.json, arguments.source, arguments.target)
    columns = BarColumn(), DownloadColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task("reading", total=None)

    def show(name: str, done: int, total: int) -> None:
        bar.update(task, description=repr(name), completed=done, total=total)

    if sys.stderr.isatty():
        bar.start()
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinding removes the draft
    try:
        report = convert(arguments.source, arguments.target, request, show)
    finally:
        signal.signal(signal.SIGTERM, previous)
        bar.live.stop()
    if arguments.json:
        keys = ("name", "shape", "dtype", "layout")
        tensors = [{key: described(new)[key] for key in keys} | {"error": error} for _, new, error in report.changes]
        write_json(arguments.json, {"tensors": tensors})
    if arguments.json != STDOUT:
        _print(report)


def _request(arguments: Namespace) -> Request:
    dtype, from_dtype = (None if name is None else as_dtype(name) for name in (arguments.dtype, arguments.from_dtype))
    same = "format select exclude from_format from_dims allow_loss quantize group engine"
    return Request(
        dtype=dtype,
        from_dtype=from_dtype,
        pack_for=None if arguments.pack_for is None else Target.named(arguments.pack_for),
        shard_bytes=arguments.shard_size,
        **{name: getattr(arguments, name) for name in same.split()},
    )


def _print(report: Report) -> None:
    for change in report.changes:
        print(f"{shown(change.old.name)}  {change.old}  {_outcome(change)}")
    if errors := {change.old.name: change.error for change in report.changes if change.error is not None}:
        worst = max(errors, key=errors.__getitem__)
        print(f"tensors quantized: {len(errors)}. The largest relative error is {errors[worst]:.3g}, in {shown(worst)}")
    for what, paths in (("copied", report.copied), ("left out, as other copies of the weights", report.left_out)):
        if paths:
            print(f"{what}: {', '.join(shown(path.as_posix()) for path in paths)}")


def _outcome(change: Change) -> str:
    old, new, error = change
    if error is not None and new.quantization:
        return f"-> {new}  {new.quantization.scheme}, relative error {error:.3g}"
    if old.encoded:
        return f"-> {new}  decoded from {old.encoded.name}"
    return "unchanged" if old.desc == new.desc else f"-> {new}"
