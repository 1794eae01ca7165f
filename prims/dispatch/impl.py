"""`Impl`: one way to run a kind of operation."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, ClassVar, NamedTuple

from prims.dispatch.plan import Plan
from prims.kinds.attr import Attr
from prims.kinds.operation import Operation
from prims.runtime.target import Target
from prims.symbolic import is_tracing


class Trial(NamedTuple):
    """A tiny problem whose result is exact on inputs of small integers, and the instance that has to get it right."""

    op: Operation
    attr: Attr
    impl: str


class Declined(Exception):
    """An implementation does not accept the problem. The message says why."""


def require(condition: object, reason: str, *values: object) -> None:
    """Declines the problem unless `condition` holds. `values` fill the `{}` in `reason`, and only when it declines."""
    if not condition:
        raise Declined(reason.format(*values) if values and not is_tracing() else reason)  # text would pin them


class Impl:
    """The base of every implementation, built-in or plugin."""

    name: ClassVar[str]  # "family:what"
    kind: ClassVar[str]
    engines: ClassVar[Sequence[str]] = ("gpu", "emulator")  # "cpu" is the third
    archs: ClassVar[Sequence[str]] = ("*",)  # patterns for the target's architecture
    needs: ClassVar[Sequence[str]] = ()  # fields of `Target.features`, such as "matrix_cores"
    attrs: ClassVar[Sequence[str]] = ()  # those of `Attr.demands` and `Operation.demands` that it meets
    catch_all: ClassVar[bool] = False  # it accepts every problem. Only such a one is offered empty tensors
    symbolic: ClassVar[bool] = False  # a plugin whose `init` may run on symbolic sizes, as the built-in ones do
    before: ClassVar[str | None] = None  # a plugin's place: ahead of the first name that matches this pattern,
    after: ClassVar[str | None] = None  # or behind the last. The default is the front of the list

    def init(self, op: Any, attr: Attr, target: Target) -> Plan:
        """Returns a plan, or declines through `require`. A pure function of its arguments."""
        raise NotImplementedError(f"{type(self).__name__} must define init")

    def instances(self, op: Any, attr: Attr, target: Target) -> Iterator[Plan]:
        """Every plan that it has for the problem, each with its own name, the default first."""
        yield self.init(op, attr, target)

    def examples(self, target: Target) -> Iterator[tuple[Operation, Attr]]:
        """Problems that between them reach each of its instances on `target`. `prims compile` builds them all."""
        yield from ()

    def self_test(self, pd: Any) -> Trial | None:
        """What it must pass, once, before it runs the `PrimitiveDesc`. A failure bars it from that target."""
        return None

    def why_not_on(self, target: Target) -> str | None:
        """Why `engines`, `archs` or `needs` rule the target out, or None if they admit it."""
        if target.engine not in self.engines:
            return f"runs on {' and '.join(self.engines)} engines, not on {target.engine}"
        if target.arch not in self.archs and not any(fnmatchcase(target.arch, pattern) for pattern in self.archs):
            return f"runs on {', '.join(self.archs)}, not on {target.arch}"
        for feature in self.needs:
            if not getattr(target.features, feature):
                return f"needs {feature}, which {target.arch} lacks"
        return None
