"""PyTorch's work as a `Call`: on our tensors and our stream, and untouched by the modes that the caller has set."""

import contextlib
import operator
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

    def bind(args: dict[str, prims.Memory]) -> Callable[[int], object]:
        device = next(iter(args.values())).device
        with _C._InferenceMode(False), _C.DisableTorchFunction():  # the tensors outlast the caller's modes
            work = bound({name: _tensor(args[name].address, desc, device) for name, desc in views.items()})
        is_native = all(memory.library is _PYTORCH for memory in args.values())
        return _runner(switches.strictly(needed, work), device, is_native)

    least = 16 if target.engine == "gpu" and kind != "matmul" else 1  # some of cuDNN's kernels load vectors regardless
    aligned = [prims.Arg(name, max(least, desc.dtype.itemsize)) for name, desc in views.items() if name != "scratchpad"]
    return prims.Call(operator.call, pools.for_replay, bind, aligned)


def _tensor(address: int, desc: prims.MemoryDesc, device: int) -> Any:
    return _PYTORCH.view(None, address, desc.dims, desc.strides, desc.dtype, device)


def _runner(work: Work, device: int, is_native: bool) -> Callable[[int], object]:
    """`is_native` says that the caller's arrays are PyTorch's, and so is any graph that is being captured."""
    current_stream, is_on_host = _PYTORCH.stream_finder(device), device < 0
    is_captured = (lambda: False) if is_on_host or is_native else _C._cuda_isCurrentStreamCapturing

    def run(stream: int) -> object:
        is_in_place = is_on_host or (current_stream(device) == stream and (is_native or not is_captured()))
        if is_in_place and not (_has_autocast() or _has_function_mode()):
            return work()
        with (
            _C._DisableAutocast(),
            _C.DisableTorchFunction(),
            _PYTORCH.on_stream(device, stream),
            pools.for_capture(stream, device) if is_captured() else contextlib.nullcontext(),
        ):
            return work()

    return run
