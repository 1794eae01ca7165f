"""Choosing few problems that between them reach all the code of every kernel."""

import re
from collections.abc import Iterator
from pathlib import Path

import prims
from prims import testing
from prims.files import read_text
from prims.kinds.cases import from_case
from prims.kinds.catalog import kind_class, kind_names
from prims.plain_yaml import load_yaml
from prims.runtime.source import kernel_directory

MAX_CATCH_ALL_OPERATIONS = 20_000_000  # those kernels are slow enough without a sanitizer


def file_of(launch: prims.Launch) -> str:
    return re.findall(r'#include "(.*\.cu)"', launch.source)[-1]


def files_of(pd: prims.PrimitiveDesc) -> set[str]:
    return set(map(file_of, pd.plan.launches()))


def kernel_files(target: prims.Target) -> list[str]:
    """Every file that can run on the target."""
    names = sorted(path.relative_to(kernel_directory()).as_posix() for path in kernel_directory().rglob("*.cu"))
    return [name for name in names if target.features.wgmma or "sm90" not in name]


def problems() -> Iterator[tuple[prims.Operation, prims.Attr]]:
    cases = load_yaml(read_text(Path(__file__).with_suffix(".yaml")))["cases"]
    for case in cases:
        passes = [prop for prop in kind_class(case["kind"]).ARGUMENTS if prop != "forward_inference"]
        for prop in [case["prop"]] if "prop" in case else passes:
            yield from_case(case | {"prop": prop})
    for kind in kind_names():
        count = 2 if any(case["kind"] == kind for case in cases) else 6
        for plain in (True, False):
            yield from ((op, attr) for op, attr, _ in testing.problems(kind, count, plain=plain))


def features(pd: prims.PrimitiveDesc) -> set[tuple]:
    """What sets an instance's code apart from another's. A nested primitive counts for its entry points alone."""
    found: set[tuple] = {(file_of(launch), launch.entry) for launch in pd.plan.launches()}
    if own := [step for step in pd.plan.steps if isinstance(step, prims.Launch)]:
        variants = re.findall("[a-z]{4,}", re.sub(r"\+.*|.*:.*", "", pd.plan.name)) or ["plain"]
        if pd.impl_name.startswith("hopper:"):  # each combination has its own protocol of barriers
            variants = [" ".join(word for word in variants if word not in ("swapped", "unaligned"))]
        found |= {(pd.impl_name, pd.op.is_forward, variant) for variant in variants}
    for launch in own:
        switches = re.findall(r"constexpr bool (\w+) = true", launch.source) + ["cluster"] * (launch.cluster > 1)
        found |= {(pd.impl_name, file_of(launch), launch.entry)} | {(file_of(launch), switch) for switch in switches}
        found |= {(header,) for header in re.findall(r'#include "(.*)"', launch.source)}
    return found


def choose(target: prims.Target) -> list[prims.PrimitiveDesc]:
    chosen, seen = [], set[tuple]()
    for op, attr in problems():
        is_small = op.operation_count() <= MAX_CATCH_ALL_OPERATIONS
        pds = prims.PrimitiveDesc(op, target, attr).alternatives()
        candidates = [(pd, features(pd)) for pd in pds if is_small or pd.plan.name]
        while (best := max(candidates, key=lambda candidate: len(candidate[1] - seen)))[1] - seen:
            chosen.append(best[0])
            seen |= best[1]
    return chosen
