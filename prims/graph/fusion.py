"""`Fusion`: one way to rewrite a graph, and the ordered list of them."""

import functools
import importlib
import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, ClassVar

from prims import plugins
from prims.dispatch import registry
from prims.dispatch.impl import Declined
from prims.errors import PluginWarning
from prims.graph.nodes import Node
from prims.graph.rewriter import Rewriter


class Fusion:
    """The base of every fusion, built-in or plugin. It may skip an intermediate rounding, and change nothing else."""

    name: ClassVar[str]
    kinds: ClassVar[Sequence[str] | None] = None  # the kinds of node that it is offered, or None for all
    before: ClassVar[str | None] = None  # a plugin's place: ahead of the first name that matches this pattern,
    after: ClassVar[str | None] = None  # or behind the last. The default is the front of the list
    is_plugin = False

    def rewrite(self, graph: Rewriter, node: Node) -> None:
        """Edits the graph around `node`. Where it nearly could, it declines through `require`, for `explain`."""
        raise NotImplementedError(f"{type(self).__name__} must define rewrite")

    def run(self, graph: Rewriter) -> None:
        """Offers the node that gives each value, in order, as earlier edits have left it."""
        for value in [node.result for node in graph.nodes()]:
            if (node := graph.producer(value)) and (self.kinds is None or node.op.kind in self.kinds):
                try:
                    self.rewrite(graph, node)
                except Declined as refusal:
                    graph.note(node, self.name, str(refusal))


@functools.cache
def fusions() -> tuple[Fusion, ...]:
    """The built-in list of `lists.yaml`, with those of the entry-point group `prims.fusions` placed in it."""
    found: list[Fusion] = []
    for path in registry.read_table("lists.yaml")["fusions"]:
        module, _, name = path.rpartition(".")
        found.append(getattr(importlib.import_module(f"prims.impls.{module}"), name)())
    loaded = [plugins.load(entry, _check) for entry in plugins.declared("prims.fusions")]
    for cls in [plugin.value for plugin in loaded if not plugin.error]:
        matches = [index for index, other in enumerate(found) if fnmatchcase(other.name, cls.before or cls.after or "")]
        found.insert(0 if not matches else matches[0] if cls.before else matches[-1] + 1, _Guarded(cls))
    return tuple(found)


class _Guarded(Fusion):
    """A plugin, whose failure costs one warning. Each edit is checked before it is made, so the graph stays whole."""

    is_plugin = True

    def __init__(self, cls: type[Fusion]) -> None:
        self.__dict__.update(name=cls.name, _cls=cls)

    def run(self, graph: Rewriter) -> None:
        try:
            self.__dict__["_cls"]().run(graph)
        except Exception as error:
            message = f"skipping the prims fusion {self.name!r}: {type(error).__name__}: {error}"
            warnings.warn(message, PluginWarning, stacklevel=2)


def _check(cls: Any) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Fusion) and isinstance(getattr(cls, "name", None), str)):
        raise TypeError(f"{cls!r} is not a subclass of prims.graph.Fusion with a `name`")
