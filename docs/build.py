"""Builds the manual into build/manual.

    python docs/build.py

Zensical gets a copy of the pages, with each kind's tables generated from the code, a benchmark's cases from its results
file, and no links to what lies outside the manual.
"""

import inspect
import itertools
import json
import posixpath
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import prims
from prims.dispatch import registry
from prims.kinds import algorithms
from prims.kinds.catalog import kind_class
from prims.kinds.signature import signature

DOCS = Path(__file__).resolve().parent
RENDERED = DOCS.parent / "build" / "pages"

# What follows it on a kind's page is for those who read the Markdown itself. The tables take its place.
MARKER = "<!-- tables -->"

_CASES = re.compile(r"<!-- cases: (\S+) -->")
_LINK = re.compile(r"\[([^]]+)\]\((\.\./[^)#]*)[^)]*\)")
_SHARED_KEYWORDS = ("out", "dtype", "options")  # of every function in prims.ops

# The constant that lists a field's values: in the kind's own module, or else among those shared with the post-ops.
_CHOICES = {
    "alg": "ALGORITHMS",
    "activation": "ACTIVATIONS",
    "causal": "CORNERS",
    "cell": "CELLS",
    "direction": "DIRECTIONS",
}
_SHARED_ALGORITHMS: dict[str, Iterable[str]] = {"binary": algorithms.BINARY, "eltwise": algorithms.ELTWISE}


def render(page: str) -> str:
    """The Markdown that is published for a page, given its path in the manual."""
    (folder, name), markdown = posixpath.split(page), (DOCS / page).read_text(encoding="utf-8")
    markdown = _CASES.sub(lambda marker: cases(DOCS / folder / marker[1]), markdown)
    if MARKER in markdown:
        markdown = markdown.partition(MARKER)[0] + tables(name.removesuffix(".md"))

    def unlinked(link: re.Match[str]) -> str:
        return link[1] if posixpath.normpath(posixpath.join(folder, link[2])).startswith("..") else link[0]

    return _LINK.sub(unlinked, markdown)


def cases(results: Path) -> str:
    """A table for each suite of a file from `prims bench --json`. Losses are in bold."""

    def row(case: dict[str, Any]) -> list[str]:
        times = [f"{case[key]:.1f}" if case[key] else "" for key in ("us", "peer_us", "floor_us")]
        ratio = case["peer_us"] / case["us"] if case["us"] and case["peer_us"] else None
        speed_up = "" if ratio is None else f"**{ratio:.2f}**" if ratio < 0.995 else f"{ratio:.2f}"
        return [f"`{case['case']}`", *times, speed_up]

    suites: dict[str, list[list[str]]] = {}
    for case in json.loads(results.read_text(encoding="utf-8"))["cases"]:
        suites.setdefault(case["suite"], []).append(row(case))
    heads = ("Case", "Ours, µs", "Peer", "Roofline", "Speed-up")
    return "\n\n".join(f"### `{suite}`\n\n{_table(heads, rows)}" for suite, rows in suites.items())


def tables(kind: str) -> str:
    cls = kind_class(kind)
    sections = {
        "Functions": _functions(kind),
        "Descriptor": _fields(cls),
        "Algorithms": _algorithms(cls),
        "Arguments": _arguments(cls),
        "Attributes": _attributes(cls),
        "Implementations": _implementations(cls),
    }
    parts = [f"### {title}\n\n{text}" for title, text in sections.items() if text]
    return "\n\n".join(["## Reference", "The [rules for every kind](../kinds.md#rules-for-every-kind) apply.", *parts])


def choices(cls: type[prims.Operation]) -> dict[str, list[str]]:
    """The values of each field that takes one of several names."""
    module = sys.modules[cls.__module__]
    return {
        field: list(getattr(module, constant, None) or _SHARED_ALGORITHMS[cls.kind])
        for field, constant in _CHOICES.items()
        if field in cls.FIELDS
    }


def passes(cls: type[prims.Operation]) -> list[tuple[list[str], Sequence[prims.Argument]]]:
    """Each distinct argument table, with the props that have it."""
    return [(list(props), rows) for rows, props in itertools.groupby(cls.ARGUMENTS, cls.ARGUMENTS.__getitem__)]


def bare_signature(function: Callable[..., Any], without: Sequence[str] = ()) -> str:
    """Names and defaults, with no annotations."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name not in without]))


def _functions(kind: str) -> str:
    names = [name for name in prims.ops.__all__ if name == kind or name.startswith(f"{kind}_")]
    lines = [f"- `prims.ops.{name}{bare_signature(getattr(prims.ops, name), _SHARED_KEYWORDS)}`" for name in names]
    note = "A function that runs a pass also takes [the shared keywords](../guide/dispatch.md#one-call-functions)."
    return "\n".join([*lines, "", note])


def _fields(cls: type[prims.Operation]) -> str:
    def described(parameter: inspect.Parameter) -> tuple[str, str]:
        annotation = re.sub(r"(\w+\.)+", "", inspect.formatannotation(parameter.annotation))
        return f"`{annotation}`", "required" if parameter.default is parameter.empty else f"`{parameter.default!r}`"

    alike = itertools.groupby(inspect.signature(cls).parameters.values(), described)
    rows = [(_code(field.name for field in fields), *description) for description, fields in alike]
    return f"`prims.{cls.__name__}` takes these, in order.\n\n" + _table(("Field", "Type", "Default"), rows)


def _algorithms(cls: type[prims.Operation]) -> str:
    rows = [(f"`{field}`", _code(values)) for field, values in choices(cls).items()]
    return _table(("Field", "Values"), rows) if rows else ""


def _arguments(cls: type[prims.Operation]) -> str:
    def names(arguments: Iterable[prims.Argument]) -> str:
        return ", ".join(f"\\[`{row.name}`\\]" if row.optional else f"`{row.name}`" for row in arguments)

    rows = [
        (
            _code(props),
            names(row for row in table if not row.is_output),
            names(row for row in table if row.is_output),
            ", ".join(f"`{row.name}` as `{row.may_alias}`" for row in table if row.may_alias),
        )
        for props, table in passes(cls)
    ]
    note = "The keywords of `execute`. Those in brackets are there only if the descriptor has them."
    if "srcs" in cls.FIELDS:
        note += " `srcs` is a list that stands for `src0`, `src1` and so on, of which only `src0` can be in place."
    return f"{note}\n\n" + _table(("`prop`", "Inputs", "Outputs", "In place"), rows)


def _attributes(cls: type[prims.Operation]) -> str:
    """A descriptor of each pass is asked what it takes."""
    probes = {"post_ops": prims.Attr([prims.post_ops.Eltwise("relu")]), "dropout": prims.Attr(dropout=True)}
    rows = []
    for props, table in passes(cls):
        drawn = prims.testing.problems(cls.kind, 1000, attributes=False)
        op = next(problem.op for problem in drawn if problem.op.prop in props)
        taken = ["yes" if _takes(op, attr) else "no" for attr in probes.values()]
        rows.append((_code(props), *taken, _code(row.name for row in table if row.quantizable) or "no"))
    note = "Every pass takes the other [attributes](../guide/attributes.md)."
    return _table(("`prop`", *(f"`{name}`" for name in probes), "`scales`, `zero_points`"), rows) + f"\n\n{note}"


def _takes(op: prims.Operation, attr: prims.Attr) -> bool:
    try:
        signature(op.for_attr(attr), attr)
    except prims.InvalidArguments:
        return False
    return True


def _implementations(cls: type[prims.Operation]) -> str:
    listed = {entry.name: entry for prop in cls.ARGUMENTS for entry in registry.candidates(cls.kind, prop)}
    impls = [entry.load() for entry in listed.values() if not entry.is_plugin]
    rows = [(f"`{impl.name}`", ", ".join(impl.engines), _code(impl.needs) or "nothing") for impl in impls]
    note = "In the order in which they are offered a problem. `pd.explain()` says why one declines."
    return f"{note}\n\n" + _table(("Name", "Engines", "Needs"), rows)


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))


def main() -> int:
    shutil.rmtree(RENDERED, ignore_errors=True)
    shutil.copytree(DOCS, RENDERED, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    for path in RENDERED.rglob("*.md"):
        path.write_text(render(path.relative_to(RENDERED).as_posix()), encoding="utf-8")
    return subprocess.run(
        [sys.executable, "-m", "zensical", "build", "--clean", "--strict"], cwd=DOCS.parent
    ).returncode


if __name__ == "__main__":
    sys.exit(main())
