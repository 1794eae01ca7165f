"""Refits the constants that a cost model ships with. To fit dispatch to your own GPU, run `prims calibrate` instead.

    python examples/fit_costs.py time hopper:matmul timings.jsonl     on the GPU: every instance of seeded problems
    python examples/fit_costs.py fit timings.jsonl                    anywhere: the fit, its error and its regret
    python examples/fit_costs.py fit timings.jsonl --output impls     also writes the model's YAML table there

The error is the root mean square of log(estimate / time). The regret is how much slower the instance with the least
estimate is than the fastest one.
"""

import argparse
import contextlib
import dataclasses
import importlib.resources
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import yaml

import prims
from prims.dispatch.cost_model import fitted_names
from prims.kinds.cases import from_case, to_case
from prims.tuning.fitting import Sample, Timing, fit_constants, modelled_instances, quality, samples_by_model
from prims.tuning.subjects import SUBJECTS, draws
from prims.tuning.timer import time_roughly
from prims.tuning.workload import Workload

DRAWS_PER_PROBLEM = 50  # an implementation declines some


def instances(impl: str, where: prims.Engine | prims.Target, count: int, seed: int) -> list[list[prims.PrimitiveDesc]]:
    """Those of `impl` for each of `count` problems that it accepts."""
    found = list[list[prims.PrimitiveDesc]]()
    for op, attr in itertools.islice(draws(impl, seed), DRAWS_PER_PROBLEM * count):
        with contextlib.suppress(prims.Unimplemented):
            found.append(list(modelled_instances(prims.PrimitiveDesc(op, where, attr, tuned=False), impl)))
        if len(found) == count:
            return found
    raise prims.Unimplemented(f"{impl} accepts {len(found)} of {DRAWS_PER_PROBLEM * count} problems on {where}")


def timing_line(pds: Sequence[prims.PrimitiveDesc], times: Sequence[float]) -> str:
    first, us = pds[0], {pd.plan.name: time for pd, time in zip(pds, times, strict=True)}
    target = {name: value for name, value in dataclasses.asdict(first.target).items() if name != "costs"}
    case = to_case(first.op, first.attr)
    return json.dumps({"impl": first.impl_name, "target": target, "case": case, "us": us}) + "\n"


def record(options: argparse.Namespace) -> None:
    engine = prims.Engine(options.engine)
    problems = instances(options.impl, engine, options.count, options.seed)
    prims.precompile([pd for pds in problems for pd in pds])
    for pds in problems:
        workload = Workload(pds[0], engine)
        times = time_roughly([workload.runnable(pd) for pd in pds], engine)
        with options.timings.open("a", encoding="utf-8") as file:
            file.write(timing_line(pds, times))
        print(f"{len(pds):3} instances, {min(times):9.1f} us  {pds[0].case_line()}", flush=True)


def read_samples(path: Path) -> list[list[Sample]]:
    """Those of each model."""
    lines = list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))
    if len(targets := {prims.Target(**line["target"]) for line in lines}) != 1:
        raise prims.InvalidArguments(f"{path} needs timings of one GPU, but has those of {len(targets)}")
    timings = [Timing(line["impl"], *from_case(line["case"]), line["us"]) for line in lines]
    return list(samples_by_model(timings, targets.pop()).values())


def spelled(value: float | tuple[float, ...]) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(spelled, value))}]"
    return numpy.format_float_positional(value, trim="-")


def rewritten(text: str, row: str, constants: Any) -> str:
    """The table with these values in the place of the old ones, and its comments as they were."""
    nodes = {key.value: value for key, value in yaml.compose(text, yaml.SafeLoader).value}
    nodes = {key.value: value for key, value in nodes[row].value} if row else nodes
    for name in sorted(fitted_names(constants), key=lambda name: -nodes[name].start_mark.index):
        text = (
            text[: nodes[name].start_mark.index]
            + spelled(getattr(constants, name))
            + text[nodes[name].end_mark.index :]
        )
    return text


def fit(options: argparse.Namespace) -> None:
    tables: dict[str, str] = {}
    for samples in read_samples(options.timings):
        model, row, *_ = samples[0].candidates[0][0]
        before = model.constants(row)
        after = fit_constants(samples, before)
        print(f"{model.table} {row}: {len(samples)} problems, {sum(len(each.times) for each in samples)} timings")
        for label, constants in (("before", before), ("after", after)):
            print("  {:6}  error {:6.1%}  regret {:6.1%}, at worst {:6.1%}".format(label, *quality(samples, constants)))
        for name in fitted_names(before):
            print(f"  {name}: {spelled(getattr(before, name))} -> {spelled(getattr(after, name))}")
        shipped = importlib.resources.files("prims.impls").joinpath(model.table).read_text(encoding="utf-8")
        tables[model.table] = rewritten(tables.get(model.table, shipped), row, after)
    for table, text in tables.items() if options.output else ():
        (options.output / table).parent.mkdir(parents=True, exist_ok=True)
        (options.output / table).write_text(text, encoding="utf-8")
        print("wrote", options.output / table)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    timing = commands.add_parser("time")
    timing.set_defaults(run=record)
    timing.add_argument("impl", choices=SUBJECTS)
    timing.add_argument("timings", type=Path, help="gains a line for each problem")
    timing.add_argument("--count", type=int, default=60, help="of problems")
    timing.add_argument("--seed", type=int, default=0)
    timing.add_argument("--engine", default="gpu")
    fitting = commands.add_parser("fit")
    fitting.set_defaults(run=fit)
    fitting.add_argument("timings", type=Path)
    fitting.add_argument("--output", type=Path, help="the folder to write tables to, at their paths within impls/")
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (prims.Error, OSError, json.JSONDecodeError) as error:
        sys.exit(f"fit_costs.py: {error}")


if __name__ == "__main__":
    main()
