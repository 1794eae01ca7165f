"""`Compiled`: one of AOTAutograd's graphs, with a program for each set of sizes that it has been called with."""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from prims.dispatch.cache import primitive_cache
from prims.runtime.engine import Engine
from prims.torch._tensors import allows_tf32
from prims.torch.backend.layouts import SYMBOLIC, is_strided
from prims.torch.backend.partition import Partitioner, Program

SIGNATURES = 256  # that one graph keeps


class Compiled:
    """Dynamo's guards fix whatever is not symbolic, so a signature holds only the rest."""

    def __init__(
        self,
        module: fx.GraphModule,
        engine: Engine,
        device: torch.device,
        *,
        frozen: Sequence[int] = (),
        saved: Collection[int] = (),
        is_backward: bool = False,
    ) -> None:
        self._boxed_call = True  # AOTAutograd then passes one list, which we may empty
        self._partitioner = functools.partial(
            Partitioner, module, engine=engine, device=device, frozen=frozen, saved=saved
        )
        fakes = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        tensors = [i for i, fake in enumerate(fakes) if isinstance(fake, Tensor) and is_strided(fake)]
        dynamic = [i for i in tensors if free_symbols(fakes[i])]
        numbers = [i for i, fake in enumerate(fakes) if isinstance(fake, SYMBOLIC)]
        self.is_backward, self._frozen = is_backward, _picker(frozen)
        readers = (
            (operator.pos, numbers),
            (Tensor.size, dynamic),
            (Tensor.stride, tensors if is_backward else dynamic),  # a saved tensor has the layout that suited us
            (id, frozen),  # Dynamo shares one graph among the modules of a class
        )
        self._readers = [(read, _picker(positions)) for read, positions in readers if positions]
        self._programs: dict[Hashable, Program] = {}
        self._lock = threading.RLock()

    def __call__(self, args: list[Any]) -> Any:
        results = self.program(args).module.forward(args)
        args.clear()
        return results

    def program(self, args: Sequence[Any]) -> Program:
        key = [tuple(map(read, pick(args))) for read, pick in self._readers]
        signature = primitive_cache.generation, allows_tf32(is_convolution=True), *key
        return self._programs.get(signature) or self._partition(signature, args)

    def _partition(self, signature: Hashable, args: Sequence[Any]) -> Program:
        with self._lock, torch.no_grad(), torch._C._DisableAutocast():
            if signature not in self._programs:
                program = self._partitioner(args).run()
                if len(self._programs) == SIGNATURES:
                    del self._programs[next(iter(self._programs))]
                self._programs[signature] = program
                for tensor in self._frozen(args):  # or a later tensor could take its id
                    weakref.finalize(tensor, _forget, weakref.ref(self), signature)
            return self._programs[signature]


def _forget(compiled: weakref.ref[Compiled], signature: Hashable) -> None:
    if (alive := compiled()) is not None:
        alive._programs.pop(signature, None)


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`itemgetter`, but it gives a sequence for any count."""
    return operator.itemgetter(*positions) if len(positions) > 1 else lambda args: [args[each] for each in positions]
