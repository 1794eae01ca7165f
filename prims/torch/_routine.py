"""`Routine`: allocates an operator's outputs and fills them, the short way if it has met such arguments before."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prims.dispatch.cache import primitive_cache
from prims.dispatch.execution.arguments import probe_all
from prims.dispatch.execution.invocation import Invocation
from prims.kinds.attr import Attr

Function = Callable[..., Any]


class Shortcut(NamedTuple):
    """What a routine came to for one signature. It holds no tensor."""

    invocation: Invocation
    layouts: Sequence[tuple[Sequence[int], Sequence[int], torch.dtype]]  # of the outputs, then of any scratchpad
    pick: Function  # from (None, the inputs, what `layouts` describes) to the invocation's values
    empty: Function  # makes a tensor of a layout
    output_count: int

    def run(self, inputs: tuple, addresses: tuple) -> Any:
        """Both start with a placeholder for what is absent."""
        invocation, layouts, pick, empty, output_count = self
        first = len(inputs)
        for dims, strides, dtype in layouts:
            inputs += (made := empty(dims, strides, dtype),)
            addresses += (made.data_ptr(),)
        invocation.enqueue(pick(inputs), pick(addresses))
        return inputs[first] if output_count == 1 else inputs[first : first + output_count]


class Routine:
    """A function whose tensor arguments come first.

    `allocate(*args)` returns the uninitialized outputs. Its tensors have the names that the primitive gives them, and
    `outputs` has those of its results. `compute(outputs, *args, **options)` fills them through `prims.ops`, and hands
    `options` to each call. `attributes(args[0])` reads PyTorch's global switches, and gives one of a fixed set.

    If there was one call, which ran on the tensors themselves and not on copies, later arguments of the same signature
    skip both functions. Shortcuts live in the primitive cache, so they go when a plugin or the tuning table changes.
    """

    def __init__(
        self, allocate: Function, compute: Function, outputs: Sequence[str], attributes: Callable[[Tensor], Attr]
    ) -> None:
        self.allocate, self.compute, self.attributes = allocate, compute, attributes
        parameters = inspect.signature(allocate).parameters.values()
        inputs = [parameter.name for parameter in parameters if parameter.annotation in (Tensor, Tensor | None)]
        self.tensor_count, self.output_count, self._names = len(inputs), len(outputs), (None, *inputs, *outputs)

    def run(self, *args: Any) -> Any:
        inputs, attr, key = (None, *args[: self.tensor_count]), self.attributes(args[0]), None
        try:
            addresses, tokens = probe_all(inputs)  # type: ignore[misc]
            shortcut = primitive_cache.get(key := (self, tokens, id(attr), args[self.tensor_count :]))
        except TypeError:  # a tensor with no address, or a constant with no hash
            shortcut = key = None
        return self._run_anew(args, attr, key) if shortcut is None else shortcut.run(inputs, addresses)

    def shortcut_for(self, args: tuple) -> Shortcut | None:
        """What `run` has left for these arguments."""
        probed, attr = probe_all((None, *args[: self.tensor_count])), self.attributes(args[0])
        return primitive_cache.get((self, probed[1], id(attr), args[self.tensor_count :])) if probed else None

    def _run_anew(self, args: tuple, attr: Attr, key: tuple | None) -> Any:
        results = self.allocate(*args)
        calls: list[tuple[Invocation, Mapping[str, Any]]] = []
        self.compute(results, *args, attr=attr, _calls=calls)
        # A tensor that stands for a constant hashes by its identity, whatever value it has by then.
        if key and len(calls) == 1 and not any(isinstance(constant, Tensor) for constant in args[self.tensor_count :]):
            outputs = [results] if self.output_count == 1 else results
            if shortcut := self._shortcut(*calls[0], args[: self.tensor_count], outputs):
                primitive_cache.put(key, shortcut)
        return results

    def _shortcut(
        self, invocation: Invocation, arrays: Mapping[str, Any], inputs: Sequence[Any], outputs: Sequence[Tensor]
    ) -> Shortcut | None:
        tensors: Sequence[Any] = (None, *inputs, *outputs)
        slots = []
        for name, array in arrays.items():
            slot = self._names.index(name) if array is not None and name in self._names else 0
            if array is not None and not (slot and array.data_ptr() == tensors[slot].data_ptr()):
                return None
            slots.append(slot)
        layouts = [(tuple(output.shape), output.stride(), output.dtype) for output in outputs]
        if invocation.scratch_bytes:
            slots.append(len(tensors))
            layouts.append(((invocation.scratch_bytes,), (1,), torch.uint8))
        return Shortcut(invocation, layouts, itemgetter(*slots), allocator(outputs[0].device), len(outputs))


def allocator(device: torch.device) -> Function:
    if device.type == "cuda" and torch.cuda.device_count() == 1:
        return torch._C._dynamo.guards._empty_strided_cuda  # Inductor's, which skips the dispatcher
    return lambda dims, strides, dtype: torch.empty_strided(dims, strides, dtype=dtype, device=device)
