"""PyTorch's process-wide switches that trade precision or determinism for speed.

Each is made strict for the length of a call, and put back. None is ever loosened, so another thread that meets one
meanwhile loses nothing but speed. The properties of `torch.backends` wrap these functions, at ten times the cost.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import prims

_C = torch._C
_lock = threading.RLock()


class Switch(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], None]
    strict: tuple  # the values that will do, the one to set first


def needed(kind: str, dtype: prims.DType, target: prims.Target) -> list[Switch]:
    """Those that reach a problem of this kind and type."""
    is_filter = kind.endswith("convolution")
    if target.engine == "cpu":  # a small convolution is a matmul there. Without oneDNN, NNPACK would run Winograd
        nnpack = [_flag("nnpack_enabled", False)] * (is_filter and not torch.backends.mkldnn.is_available())
        return [_f32("mkldnn", "matmul"), *[_f32("mkldnn", "conv")] * is_filter, *nnpack]
    found = [_flag("cudnn_deterministic", True), _flag("cudnn_benchmark", False)] * is_filter
    if dtype.name == "f32":
        found += [_f32("cuda", "matmul"), *[_f32("cuda", "conv")] * is_filter]
    if dtype.bits == 16:
        found.append(_reduction("fp16" if dtype.name == "f16" else "bf16"))
    return found + [_flag("cublas_allow_fp16_accumulation", False)] * (dtype.name == "f16")


def strictly(switches: Sequence[Switch], work: Callable[[], object]) -> Callable[[], object]:
    """`work`, with each of the switches strict."""
    for switch in switches:
        work = _under(*switch, work)
    return work


def _under(get: Callable[[], Any], put: Callable[[Any], None], strict: tuple, work: Callable[[], object]) -> Any:
    def run() -> object:
        with _lock:  # or this thread could take another's setting for the user's
            if (value := get()) not in strict:
                put(strict[0])
                try:
                    return work()
                finally:
                    put(value)
        return work()

    return run


def _flag(name: str, strict: bool) -> Switch:
    return Switch(getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}"), (strict,))


def _reduction(dtype: str) -> Switch:
    """Its value says whether split-K may add in 16 bits, and whether there may be split-K at all."""
    get, put, _ = _flag(f"cublas_allow_{dtype}_reduced_precision_reduction", False)
    return Switch(get, lambda pair: put(*pair), ((False, True), (False, False)))


def _f32(backend: str, operator: str) -> Switch:
    get = functools.partial(_C._get_fp32_precision_getter, backend, operator)

    def put(value: str) -> None:
        """With "none" it follows the back end's own switch. If that gives the value, it must go on following."""
        _C._set_fp32_precision_setter(backend, operator, "none")
        if get() != value:
            _C._set_fp32_precision_setter(backend, operator, value)

    return Switch(get, put, ("ieee", "none"))
