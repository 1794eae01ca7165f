"""PyTorch's work as a `Call`: on our tensors and our stream, and untouched by the modes that the caller has set."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

import prims
from prims.memory.libraries import library_of
from prims_vendor.pytorch import pools, switches

Work = Callable[[], object]

_C = torch._C
_PYTORCH: Any = library_of(torch.empty(0))
_has_autocast, _has_function_mode = _C._is_any_autocast_enabled, _C._is_torch_function_mode_enabled


def call(
    kind: str, views: Mapping[str, prims.MemoryDesc], target: prims.Target, bound: Callable[[dict[str, Any]], Work]
) -> prims.Call:
    """`bound` gets each argument as a tensor with the descriptor in `views`, once for each set of addresses."""
    needed = switches.needed(kind, next(iter(views.values())).dtype, target)  # the first is a factor

    def bind(args: dict[str, prims.Memory]) -> _Step:
        device = next(iter(args.values())).device
        with _C._InferenceMode(False), _C.DisableTorchFunction():  # the tensors outlast the caller's modes
            work = bound({name: _tensor(args[name].address, desc, device) for name, desc in views.items()})
        return _Step(work, needed, device, all(memory.library is _PYTORCH for memory in args.values()))

    least = 16 if kind == "sdpa" else 1  # cuDNN's attention loads vectors, and does not look first
    aligned = [prims.Arg(name, max(least, desc.dtype.itemsize)) for name, desc in views.items() if name != "scratchpad"]
    return prims.Call(_Step.run, pools.for_replay, bind, aligned)


def _tensor(address: int, desc: prims.MemoryDesc, device: int) -> Any:
    return _PYTORCH.view(None, address, desc.dims, desc.strides, desc.dtype, device)


class _Step:
    def __init__(self, work: Work, needed: list[switches.Switch], device: int, is_native: bool) -> None:
        """`is_native` says that the caller's arrays are PyTorch's, and so is any graph that is being captured."""
        self._work = functools.partial(switches.run_strictly, needed, work)
        self._device, self._current_stream = device, _PYTORCH.stream_finder(device)
        self._is_on_host, self._is_native = device < 0, is_native

    def run(self, stream: int) -> None:
        is_in_place = self._is_on_host or (
            self._current_stream(self._device) == stream
            and (self._is_native or not _C._cuda_isCurrentStreamCapturing())
        )
        if is_in_place and not (_has_autocast() or _has_function_mode()):
            return self._work()
        with _C._DisableAutocast(), _C.DisableTorchFunction(), _PYTORCH.on_stream(self._device, stream):
            is_captured = not (self._is_on_host or self._is_native) and _C._cuda_isCurrentStreamCapturing()
            with pools.for_capture(stream, self._device) if is_captured else contextlib.nullcontext():
                return self._work()
