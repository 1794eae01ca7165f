"""Merging the steps of a bundle into one composite, wherever a tuned kernel takes that and their buffers allow it."""

import collections
import itertools
from collections.abc import Sequence

import prims
from prims.graph import Rewriter
from prims.kinds.composite import Composite, Stage, are_same_bytes
from prims.kinds.signature import signature

from .buffers import Buffer, Place
from .dispatcher import Dispatcher, Problem
from .fusions.bundles import MAX_MEMBERS
from .scheduler import Placed, misaligned


def merged(steps: Sequence[Placed], graph: Rewriter, dispatcher: Dispatcher) -> list[Placed]:
    uses = collections.Counter(place.buffer for step in steps for place in step.places.values())
    found: list[Placed] = []

    def bundle_of(step: Placed) -> tuple[str, int] | None:
        """Copies that follow each other are one too."""
        return graph.bundle_of(step.nodes[0]) if step.nodes else ("", -1) if graph.target.engine != "cpu" else None

    for bundle, members in itertools.groupby(steps, bundle_of):
        for run in _runs([*members]) if bundle else ():
            count, composite = _longest(run, uses, dispatcher)
            found += [composite, *run.steps[count:]]
            if bundle and bundle[0] and count < len(run.steps):
                reason = f"no kernel gains by taking {run.steps[count].nodes[0]} too"
                graph.note(run.steps[0].nodes[0], bundle[0], reason)
        found += members
    return found


class _Run:
    """Steps of which none touches what another writes, except to read all of an earlier one's output."""

    def __init__(self) -> None:
        self.steps: list[Placed] = []
        self._links: list[dict[str, str]] = []
        self._touched: dict[Buffer, list[tuple[str, Place, bool]]] = {}  # each with its name, and whether it is written

    def add(self, step: Placed) -> bool:
        """False, with nothing changed, if it cannot join."""
        parameters, links = signature(*step.problem[:2]), {}
        for role, place in step.places.items():
            for name, other, is_written in self._touched.get(place.buffer, ()):
                if (is_written or parameters[role].is_output) and place.overlaps(other):
                    is_whole = place.offset == other.offset and are_same_bytes(place.layout, other.layout)
                    if parameters[role].is_output or not is_whole:
                        return False
                    links[role] = name
        for role, place in step.places.items():
            entry = f"{role}_{len(self.steps)}", place, parameters[role].is_output
            self._touched.setdefault(place.buffer, []).append(entry)
        self.steps.append(step)
        self._links.append(links)
        return True

    def composite(self, uses: dict[Buffer, int]) -> Placed:
        stages, places = [], dict[str, Place]()
        for index, (step, links) in enumerate(zip(self.steps, self._links, strict=True)):
            op, attr = step.problem[:2]
            if opened := {n: step.places[n].layout for n, each in signature(op, attr).items() if each.desc.is_any}:
                op = op.with_tensors(opened)
            stages.append(Stage(op, attr, links))
            places |= {f"{role}_{index}": place for role, place in step.places.items() if role not in links}
        linked = dict.fromkeys(name for links in self._links for name in links.values())
        buffers = {name: places[name].buffer for name in linked if places[name].buffer.name is None}
        hidden = [name for name, buffer in buffers.items() if uses[buffer] == len(self._touched[buffer])]
        if stages[-1].op.kind == "batch_normalization":  # whose second pass reads its input again
            hidden = [name for name in hidden if name not in stages[-1].links.values()]
        places = {name: place for name, place in places.items() if name not in hidden}
        problem = Problem(Composite(stages, hidden), prims.Attr(), (), misaligned(places))
        return Placed(problem, places, tuple([node for step in self.steps for node in step.nodes]), self.steps[0].note)


def _longest(run: _Run, uses: dict[Buffer, int], dispatcher: Dispatcher) -> tuple[int, Placed]:
    """How many of its first steps become one, and that one. A product's tail may do without the batch norm after it."""
    if len(run.steps) > 1 and dispatcher.is_tuned((composite := run.composite(uses)).problem):
        return len(run.steps), composite
    if len(run.steps) > 2 and run.steps[-1].problem.op.kind == "batch_normalization":
        return _longest(_runs(run.steps[:-1])[0], uses, dispatcher)
    return 1, run.steps[0]


def _runs(steps: Sequence[Placed]) -> list[_Run]:
    runs = [_Run()]
    for step in steps:
        if len(runs[-1].steps) == MAX_MEMBERS or not runs[-1].add(step):
            runs.append(_Run())
            runs[-1].add(step)
    return runs
