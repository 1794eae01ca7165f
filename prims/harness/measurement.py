"""Timing the implementations of one problem against its peers and its roofline estimate."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from prims.dispatch.impl import Declined, require
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.harness.case import Case
from prims.harness.peers import cudnn
from prims.harness.roofline import KNOWN_GPUS, Ceilings, copy_us, floor_us
from prims.memory.libraries import import_cupy
from prims.runtime.engine import Engine
from prims.tuning.timer import Runnable, time_precisely, time_roughly
from prims.tuning.workload import Workload, bytes_moved

if TYPE_CHECKING:
    from prims.harness.peers.torch.peer import Peer

_Peers = Sequence["Peer | cudnn.Int8Peer"]
_CLIP = {"post_ops": [{"eltwise": {"alg": "clip", "alpha": 0, "beta": 6}}]}
_FIRST_PROBLEMS: Sequence[dict] = (
    {"kind": "convolution", "src": "1x64x8x8:f16:nhwc", "weights": "64x64x3x3:f16:nhwc", "attr": _CLIP},
    {"kind": "matmul", "src": "256x256:f16", "weights": "256x256:f16", "bias": "256:f16"},
)


class Measurement(NamedTuple):
    """Times in microseconds. The lists follow the `PrimitiveDesc`s that were measured."""

    us: list[float]
    peer: str  # the fastest peer's name, or "none" and why
    peer_us: float | None
    floor_us: float | None
    peers: dict[str, float]  # every peer's time
    differences: list[float]  # the largest relative distance of our result from a peer's; empty without one
    copy_us: float | None = None  # what a copy takes to move as many bytes, if the problem is memory-bound


def measure(
    case: Case,
    engine: Engine,
    pds: Sequence[PrimitiveDesc] | None = None,
    *,
    peer: bool = True,
    with_relu: bool = False,
    compiled: bool = True,
) -> Measurement:
    """Times `pds`, which all describe the case's problem, and its peers. The default is untuned dispatch's choice.

    `with_relu` times each call together with a PyTorch relu on its result, which keeps our launches from overlapping.
    `compiled` admits torch.compile as a peer.
    """
    pds = [case.describe(engine, tuned=False)] if pds is None else list(pds)
    try:
        measurement = _measure(case, pds, engine, peer, with_relu, compiled)
    finally:
        release_memory(engine)
    if engine.kind != "gpu" or (ceilings := ceilings_of(engine)) is None:
        return measurement
    problem = pds[0].op, pds[0].attr, ceilings
    return measurement._replace(floor_us=floor_us(*problem), copy_us=None if with_relu else copy_us(*problem))


def load_peers(engine: Engine) -> None:
    """Takes the seconds that the first peers would, to load cuDNN, cuBLAS and Inductor. It runs kernels."""
    if not importlib.util.find_spec("torch"):
        return
    from prims.harness.peers.torch.peer import compile_in_this_process

    compile_in_this_process()
    for fields in _FIRST_PROBLEMS:
        pd = Case("", "", fields).describe(engine, tuned=False)
        with contextlib.ExitStack() as stack, contextlib.suppress(Declined):
            workload = Workload(pd, engine)
            result = workload.sets(pd.op.result, pd.desc(pd.op.result))[0]
            result.buffer.fill(0)
            for peer in _find_peers(pd, workload, engine, stack):
                peer.difference(result)
                time_roughly([peer], engine)


def allowed_difference(pd: PrimitiveDesc) -> float:
    """How far two right results may be apart, by norm. For f32 it is too little for TF32 to pass."""
    by_type = {"f64": 1e-9, "f32": 2e-4 if pd.attr.fpmath == "strict" else 2e-2, "f16": 5e-3, "bf16": 2e-2}
    *operands, result = (pd.desc(name).dtype.name for name in (*getattr(pd.op, "factors", ()), pd.op.result))
    return max([by_type.get(result, 5e-2), *(by_type.get(name, 2e-2) for name in operands)])


def _measure(
    case: Case, pds: Sequence[PrimitiveDesc], engine: Engine, with_peer: bool, with_relu: bool, compiled: bool
) -> Measurement:
    workload = Workload(pds[0], engine, case.pinned)
    ours = [workload.runnable(pd) for pd in pds]
    with contextlib.ExitStack() as stack:
        try:
            require(with_peer, "not asked for")
            require(engine.kind != "emulator", "the emulator is not built for speed")
            peers = _find_peers(pds[0], workload, engine, stack, compiled)
        except Declined as refusal:
            return Measurement(_time(ours, engine, with_relu), f"none: {refusal}", None, None, {}, [])
        differences = [_difference(pd, our, workload, peers, engine) for pd, our in zip(pds, ours, strict=True)]
        times = _time([*ours, *peers], engine, with_relu)
    peer_times = {peer.name: us for peer, us in zip(peers, times[len(ours) :], strict=True)}
    fastest = min(peer_times, key=peer_times.__getitem__)
    return Measurement(times[: len(ours)], fastest, peer_times[fastest], None, peer_times, differences)


def _time(runnables: Sequence[Runnable], engine: Engine, with_relu: bool) -> list[float]:
    if with_relu:
        from prims.harness.peers.torch.peer import append_relu

        for runnable in runnables:
            append_relu(runnable, engine)
    return time_precisely(runnables, engine)


def _find_peers(
    pd: PrimitiveDesc, workload: Workload, engine: Engine, settings: contextlib.ExitStack, compiled: bool = True
) -> _Peers:
    peers: list[Peer | cudnn.Int8Peer] = []
    with contextlib.suppress(Declined):
        peers += cudnn.find_peers(pd, workload, engine) if cudnn.is_int8_convolution(pd) else ()
    try:
        require(importlib.util.find_spec("torch"), "PyTorch is not installed")
        from prims.harness.peers.torch.peer import find_peers, precision_of

        settings.enter_context(precision_of(pd))
        return peers + find_peers(pd, workload, engine, compiled and engine.kind == "gpu", may_convert=not peers)
    except Declined:
        if not peers:
            raise
        return peers


def _difference(pd: PrimitiveDesc, ours: Runnable, workload: Workload, peers: _Peers, engine: Engine) -> float:
    result = workload.sets(pd.op.result, pd.desc(pd.op.result))[0]
    old = result.buffer.copy() if pd.parameters[pd.op.result].accumulates else None
    if old is None:
        result.buffer.fill(0)  # another runnable may have left the right values there
    engine.synchronize()
    ours.run(1, 0)
    engine.synchronize()
    difference = max(peer.difference(result) for peer in peers)
    if old is not None:  # the peers have added these, and so must the next of ours
        result.buffer[:] = old
    return difference


@functools.cache
def ceilings_of(engine: Engine) -> Ceilings | None:
    """Those of a known GPU, or else what the peers reach on problems that are all copy, all arithmetic or nothing."""
    if engine.description in KNOWN_GPUS:
        return KNOWN_GPUS[engine.description]
    if not importlib.util.find_spec("torch"):
        return None
    from prims.harness.peers.torch.peer import find_peers, precision_of

    def best(fields: dict) -> tuple[PrimitiveDesc, float]:
        pd = Case("", "", fields).describe(engine)
        with precision_of(pd):
            return pd, min(time_precisely(find_peers(pd, Workload(pd, engine), engine, compiled=False), engine))

    try:
        _, launch_us = best({"kind": "eltwise", "src": "1:f32", "alg": "relu"})
        copy, copying_us = best({"kind": "reorder", "src": "67108864:f32", "dst": "67108864:f32"})
        rates = {}
        for bits, operand in ((16, "4096x4096:f16"), (32, "4096x4096:f32")):
            gemm, us = best({"kind": "matmul", "src": operand, "weights": operand})
            rates[bits] = gemm.op.operation_count() / us
    except Declined:
        return None
    finally:
        release_memory(engine)
    return Ceilings(bytes_moved(copy.op, copy.attr) / copying_us, rates | {8: 2 * rates[16]}, launch_us)


def release_memory(engine: Engine, keep: int | None = None) -> None:
    """Two allocators share the GPU, and each keeps all that it ever held. Emptying them is slow, so that waits until
    they hold more than `keep` bytes, or by default a quarter of the GPU's memory."""
    if engine.kind != "gpu":
        return
    engine.synchronize()
    with import_cupy().cuda.Device(engine.device) as device:
        pool, torch = import_cupy().get_default_memory_pool(), sys.modules.get("torch")
        held = pool.total_bytes() + (torch.cuda.memory_reserved(engine.device) if torch else 0)
        if held > (device.mem_info[1] // 4 if keep is None else keep):
            pool.free_all_blocks()
            if torch:
                torch.cuda.empty_cache()
