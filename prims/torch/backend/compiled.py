"""`Compiled`: one of AOTAutograd's graphs, with a program for each set of sizes that it has been called with."""

import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils.weak import WeakIdKeyDictionary

from prims.dispatch.cache import primitive_cache
from prims.torch._tensors import allows_tf32
from prims.torch.backend.layouts import is_strided, is_symbolic
from prims.torch.backend.partition import Partitioner, Pass, Program

SIGNATURES = 256  # that one graph keeps
_VARIANTS = 16  # of one signature


class _Variant(NamedTuple):
    guards: TensorGuards
    layouts: list[tuple]
    program: Program


class Compiled:
    """A signature has the sizes that are symbolic, and finds the programs that guards then choose among.

    Dynamo's own guards do not suffice. Some releases skip a parameter's while its module's dictionary is unchanged,
    as it is after `model.to(...)`, and no guard covers the strides of a saved tensor.
    """

    def __init__(self, graph: Pass) -> None:
        self.graph, self._boxed_call = graph, True  # AOTAutograd then passes one list, which we may empty
        fakes = [node.meta.get("val") for node in graph.module.graph.find_nodes(op="placeholder")]
        tensors = [i for i, fake in enumerate(fakes) if isinstance(fake, Tensor) and is_strided(fake)]
        self._positions, self._tensors = tensors, _picker(tensors)
        self._lock, self._versions = threading.RLock(), WeakIdKeyDictionary()
        self._sizes = (
            (operator.pos, [i for i, fake in enumerate(fakes) if is_symbolic(fake)]),
            (Tensor.size, [i for i in tensors if free_symbols(fakes[i])]),
        )
        self._freeze(graph.frozen, ())

    def __call__(self, args: list[Any]) -> Any:
        return self.program(args).module.forward(args)

    def program(self, args: Sequence[Any]) -> Program:
        key = [tuple(map(read, pick(args))) for read, pick in self._readers]
        signature, tensors = (primitive_cache.generation, allows_tf32(is_convolution=True), *key), self._tensors(args)
        for variant in self._variants.get(signature, ()):
            if variant.guards.check(*tensors):
                return variant.program
        with self._lock, torch.no_grad(), torch._C._DisableAutocast():
            if not all(isinstance(each, Tensor) for each in tensors):  # the token that orders effects may be None
                self._positions = [i for i in self._positions if isinstance(args[i], Tensor)]
                self._tensors = _picker(self._positions)
                return self.program(args)
            if self._thaw(args):
                return self.program(args)
            program, layouts = self._find(signature, args)
        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._variants[signature] = [
            *self._variants.get(signature, ())[-_VARIANTS:],
            _Variant(guards, layouts, program),
        ]
        return program

    def _freeze(self, frozen: Sequence[int], watched: Sequence[int]) -> None:
        """A signature has the ids of frozen tensors, since Dynamo shares one graph among the modules of a class."""
        self.graph, self._watched = self.graph._replace(frozen=frozen), watched
        readers = (*self._sizes, (id, frozen), (operator.attrgetter("_version"), watched))
        self._readers = [(read, _picker(positions)) for read, positions in readers if positions]
        self._variants: dict[Hashable, list[_Variant]] = {}

    def _thaw(self, args: Sequence[Any]) -> bool:
        """Stops freezing what has been written, and says whether signatures have changed.

        A buffer that this graph only reads may be another graph's state, as a cache of cross-attention is. So its
        version is read at every call. An inference tensor has none.
        """

        def is_constant(x: Tensor) -> bool:
            if x.is_inference():
                return isinstance(x, torch.nn.Parameter)
            return self._versions.setdefault(x, x._version) == x._version

        frozen = tuple([i for i in self.graph.frozen if is_constant(args[i])])
        watched = tuple([i for i in frozen if not isinstance(args[i], torch.nn.Parameter)])
        if has_changed := (frozen, watched) != (self.graph.frozen, self._watched):
            self._freeze(frozen, watched)
        return has_changed

    def _find(self, signature: Hashable, args: Sequence[Any]) -> tuple[Program, list[tuple]]:
        """Guards also fail for what does not matter here, such as `requires_grad`."""
        layouts = [(each.shape, each.stride(), each.dtype, each.device) for each in self._tensors(args)]
        for variant in self._variants.get(signature, ()):
            if variant.layouts == layouts:
                return variant.program, layouts
        if len(self._variants) >= SIGNATURES:
            del self._variants[next(iter(self._variants))]
        for position in self.graph.frozen:  # or a later tensor could take its id
            weakref.finalize(args[position], _forget, weakref.ref(self), signature)
        return Partitioner(self.graph, args).run(), layouts


def _forget(compiled: weakref.ref[Compiled], signature: Hashable) -> None:
    if (alive := compiled()) is not None:
        alive._variants.pop(signature, None)


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`itemgetter`, but it gives a sequence for any count."""
    return operator.itemgetter(*positions) if len(positions) > 1 else lambda args: [args[each] for each in positions]
