"""The commands that work through a list of cases."""

import contextlib
import importlib.util
import itertools
import os
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase

from prims import files
from prims.cli.display import SURVEYED, Display
from prims.dispatch import registry, tuning_table
from prims.dispatch.selection import patterns
from prims.errors import InvalidArguments, Unimplemented, unknown
from prims.harness import jobs, parallel, selection
from prims.harness.case import Case
from prims.harness.compilation import covering_cases
from prims.harness.readers.problems import Problems
from prims.harness.report import plot
from prims.harness.report.result_file import ResultFile
from prims.harness.survey import survey_cases
from prims.runtime.compilers import compile_kernel
from prims.runtime.engine import Engine
from prims.runtime.source import KernelSource
from prims.runtime.target import Target


def run_command(arguments: Namespace) -> Counter[str]:
    """How many results have each status. Whatever is wrong with the command line raises before the first case runs."""
    problems = Problems(arguments.problems)
    if arguments.problems and not sum(1 for _ in itertools.islice(problems.outlines(), SURVEYED)):
        raise InvalidArguments(f"there is no problem in `{' '.join(arguments.problems)}`")
    _require_outputs(arguments)
    command, options = arguments.command, _options(arguments)
    where = options.where
    target, device = (where.target, where.description) if isinstance(where, Engine) else (where, str(where))
    settings = {"impl": arguments.impl, "skip": arguments.skip, "all_impls": options.all_impls}
    settings |= {"peer": options.peer, "tuned": options.tuned} | ({"with_relu": True} if options.with_relu else {})
    header = {"device": device, "command": command, "options": settings}
    cases = _chosen(problems if arguments.problems else _own_cases(command, target, options), arguments)

    # A tee would hold all the finished cases that lie before the next one to run.
    job, (shown, waiting) = jobs.JOBS[command], (cases(), cases()) if arguments.resume else itertools.tee(cases())
    with (
        Display(command, device, cases(outlines=True)) as display,
        ResultFile(arguments.json, header, cases() if arguments.resume else None) as saved,
        contextlib.closing(parallel.run(job, itertools.filterfalse(saved.earlier, waiting), options)) as outcomes,
    ):
        for case in shown:
            display.show_start(case)
            if not (found := saved.earlier(case)):
                saved.add(found := next(outcomes))
            display.show_results(found)
    display.show_summary()
    if arguments.plot is not None:
        plot.draw(arguments.plot, device, display.results)
    return display.counts


def _require_outputs(arguments: Namespace) -> None:
    inputs = [word.removeprefix("--batch=") for word in arguments.problems]
    outputs = [path for path in (arguments.json, arguments.plot) if path is not None]
    for path in outputs:
        files.require_writable(path)
        if path.exists() and any(os.path.exists(word) and path.samefile(word) for word in inputs):
            raise InvalidArguments(f"{path} would overwrite a PROBLEM: choose another file")
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise InvalidArguments("--plot would overwrite the --json file: choose another")
    if arguments.resume and arguments.json is None:
        raise InvalidArguments("--resume needs the --json FILE to go on from")
    if arguments.plot is not None:
        plot.require_drawable(arguments.plot)
    if arguments.command == "tune":
        tuning_table.require_recordable()


def _chosen(source: Problems | list[Case], arguments: Namespace) -> Callable[..., Iterator[Case]]:
    """A function that goes through the cases to run, or with `outlines` through those of `Problems.outlines`."""
    if arguments.shapes:
        source = selection.sample_of_shapes(source, arguments.shapes)
    if arguments.sample:
        source = selection.sample(selection.filtered(source, arguments.filter), arguments.sample)

    def cases(outlines: bool = False) -> Iterator[Case]:
        found = source.outlines() if outlines and isinstance(source, Problems) else source
        return selection.filtered(found, arguments.filter)

    return cases


def _options(arguments: Namespace) -> jobs.Options:
    impl, skip = (patterns(name, ",".join(getattr(arguments, name))) for name in ("impl", "skip"))
    names = sorted({candidate.name for entries in registry.all_lists().values() for candidate in entries})
    for pattern in impl:
        if not any(fnmatchcase(name, pattern.partition("/")[0]) for name in names):
            raise unknown("implementation", pattern, names)
    all_impls = arguments.all_impls or arguments.command == "compile"
    if arguments.command == "tune":
        return jobs.Options(_where(arguments), tuned=False, candidates=(impl, skip))
    if arguments.with_relu and not importlib.util.find_spec("torch"):
        raise InvalidArguments("--with-relu needs PyTorch: pip install 'prims[bench]'")
    switches = {"peer": not arguments.no_peer, "tuned": arguments.tuned, "with_relu": arguments.with_relu}
    return jobs.Options(_where(arguments), impl, skip, all_impls, **switches)


def _where(arguments: Namespace) -> Engine | Target:
    if arguments.target is not None and arguments.engine is not None:
        raise InvalidArguments("give --engine or --target, not both")
    if arguments.command == "compile":
        if arguments.target is None and Engine.why_no_gpu():
            raise InvalidArguments("there is no GPU to compile for: name one, as in --target sm_90a")
        target = Engine("gpu").target if arguments.target is None else Target.named(arguments.target)
        compile_kernel(KernelSource(""), target)  # a missing compiler is one error, not a failure of every case
        return target
    if arguments.target is not None:
        return Target.named(arguments.target)
    if arguments.engine is None and (reason := Engine.why_no_gpu()):
        print(f"prims: using the CPU engine. {reason}", file=sys.stderr)
    return Engine(arguments.engine)


def _own_cases(command: str, target: Target, options: jobs.Options) -> list[Case]:
    """Where the user named no problem, one that the chosen implementations do not take is of no interest."""
    cases = covering_cases(target) if command == "compile" else survey_cases(target)

    def is_accepted(case: Case) -> bool:
        try:
            return bool(options.dispatch(case))
        except Exception as error:
            return not isinstance(error, Unimplemented)

    if not (accepted := [case for case in cases if is_accepted(case)]):
        raise InvalidArguments(f"those implementations accept none of the built-in problems on {options.where}")
    return accepted
