"""Timing PyTorch, and through it cuBLAS and cuDNN, on our own buffers. Importing this loads PyTorch."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from prims.dispatch.impl import Declined, require
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.harness.peers.torch import formulas
from prims.harness.peers.torch.formula import EAGER, OLD, Descs, Finish, Formula, Function, Tensors, torch_dtype
from prims.harness.peers.torch.quantization import converted
from prims.kinds.attr import Attr
from prims.kinds.operation import Product
from prims.kinds.post_ops import Sum
from prims.kinds.signature import resolve_layouts
from prims.memory import DType, Memory, MemoryDesc
from prims.memory.rounding import limits
from prims.runtime.engine import Engine
from prims.tuning import gpu_lock
from prims.tuning.timer import Replay, Runnable
from prims.tuning.workload import Workload, reordered

_COARSE_ERROR = 0.05  # of an element's size plus the mean size of all


class Peer(Runnable):
    """One `Formula` that is ready to run. `comparable` makes of its result the dense physical array of `desc`."""

    def __init__(
        self, name: str, formula: Formula, sets: Sequence[Tensors], desc: MemoryDesc, engine: Engine, comparable: Finish
    ) -> None:
        # The allocator would hand out one buffer again and again, which would stay in L2 while our outputs rotate.
        self._results = results = collections.deque[Any](maxlen=len(sets) - 1)
        function = formula.function

        def call(tensors: Tensors, stream: int) -> Any:
            results.append(result := function(tensors))
            return result

        super().__init__([functools.partial(call, tensors) for tensors in sets])
        self.name, self._desc, self._engine, self._is_coarse = name, desc, engine, formula.is_coarse
        self._is_random = formula.is_random
        self._first_result = comparable(function(sets[0]), sets[0])  # the first call also autotunes

    def run(self, launches: int, stream: int) -> None:
        with _on(stream, self._engine):
            super().run(launches, stream)

    def capture(self, launches: int, stream: Any) -> Replay:
        """PyTorch does the capturing, so that the graph owns whatever is allocated meanwhile."""
        graph = torch.cuda.CUDAGraph()
        with _on(stream.ptr, self._engine):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                super().run(launches, stream.ptr)
            finally:
                graph.capture_end()
        self._results.clear()

        def replay() -> None:
            with _on(stream.ptr, self._engine):
                graph.replay()

        return replay

    def difference(self, ours: Memory) -> float:
        """The norm of the difference from our result on the first set, over the norm of the peer's result.

        For a coarse peer it is the share of the elements that are clearly different.
        """
        if self._is_random:
            return 0.0
        desc = self._desc
        ours = ours if ours.desc == desc else reordered([ours], desc, self._engine)[0]
        wide = torch.complex128 if desc.dtype.is_complex else torch.float64 if desc.dtype.bits > 16 else torch.float32
        actual = _as_tensor(ours, MemoryDesc((desc.size,), desc.dtype)).to(wide)
        expected = self._first_result.reshape(-1).to(wide)
        if self._is_coarse:
            return _share_apart(actual, expected, desc.dtype)
        agree = (actual == expected) | (actual.isnan() & expected.isnan())
        error = (actual - expected).masked_fill_(agree, 0).norm().item()
        return error and error / max(expected.nan_to_num(0, 0, 0).norm().item(), 1e-300)


def _share_apart(actual: Any, expected: Any, dtype: DType) -> float:
    """An overflow counts as the largest finite value. Among a few elements one or two are no evidence."""
    largest = min(float(limits(dtype).highest), 1e30)
    actual, expected = (values.nan_to_num(0, largest, -largest) for values in (actual, expected))
    typical = expected.abs().mean().item()
    close = torch.isclose(actual, expected, _COARSE_ERROR, _COARSE_ERROR * typical + dtype.is_integer)
    apart = close.numel() - close.count_nonzero().item()
    return max(apart - min(3, close.numel() // 8), 0) / close.numel()


def find_peers(
    pd: PrimitiveDesc,
    workload: Workload,
    engine: Engine,
    compiled: bool,
    backend: Any = "inductor",
    may_convert: bool = True,
) -> list[Peer]:
    """Every peer that runs the problem. If there is none, it declines with the reason.

    Where PyTorch lacks the types, they are converted. So they are beside a library's int8 product with an epilogue,
    which can be slower than the same layer in 16 bits.
    """
    require(engine.kind != "gpu" or torch.cuda.is_available(), "this PyTorch has no GPU support")
    require(pd.attr.rounding == "nearest", "PyTorch has no stochastic rounding")
    op, attr, finder = pd.op, pd.attr, _Finder(pd, workload, engine, backend if compiled else None)
    has_epilogue = attr.post_ops or attr.scales or "bias" in op.tensors()
    is_fused_int8 = isinstance(op, Product) and pd.desc(op.factors[0]).dtype.is_integer and has_epilogue
    finder.add(formulas)
    if may_convert and (is_fused_int8 or not finder.peers):
        finder.add(functools.partial(converted, formulas))
    require(finder.peers, "{}", "; ".join(dict.fromkeys(finder.failures or finder.refusals[-1:])))
    for peer in finder.peers if finder.failures else ():  # the fastest may be among those that failed
        peer.name += f" ({'; '.join(finder.failures)})"
    return finder.peers


class _Finder:
    """Makes peers of formulas, and keeps the reasons for which others are missing."""

    def __init__(self, pd: PrimitiveDesc, workload: Workload, engine: Engine, backend: Any) -> None:
        self._pd, self._workload, self._engine, self._backend = pd, workload, engine, backend
        self.peers: list[Peer] = []
        self.refusals: list[str] = []
        self.failures: list[str] = []
        self._has_compiled = False

    def add(self, build: Callable[[Any, Attr, Descs], Sequence[Formula]]) -> None:
        pd = self._pd
        defaults = resolve_layouts(pd.op, pd.attr)  # for a layout that we chose and PyTorch lacks
        descs = {name: p.desc if p.desc.is_plain else defaults[name] for name, p in pd.parameters.items()}
        try:
            found = build(pd.op, pd.attr, descs)
            sets = self._sets(descs)
        except Declined as refusal:
            self.refusals.append(str(refusal))
            return
        self._engine.synchronize()
        prepared = functools.cache(lambda prepare: [prepare(tensors) for tensors in sets])
        for formula in found:
            for name, is_compiled in self._forms(formula):
                try:
                    peer = self._peer(name, formula, prepared(formula.prepare), descs[pd.op.result], is_compiled)
                    self.peers.append(peer)
                except Exception as error:  # PyTorch has no one class for "I cannot do that"
                    self.failures.append(f"{name} failed: {(str(error).strip() or repr(error)).splitlines()[0]}")

    def _forms(self, formula: Formula) -> Iterator[tuple[str, bool]]:
        """The name of each new peer that the formula gives, and whether it is compiled. The CPU has no vendor's."""
        eager = formula.name if self._engine.kind == "gpu" else EAGER + " fused" * formula.name.endswith("fused")
        forms = [(eager, False), *[("torch.compile", True)] * bool(self._backend and formula.worth_compiling)]
        for name, is_compiled in forms:
            if all(peer.name != name + formula.remark for peer in self.peers):
                yield name + formula.remark, is_compiled

    def _sets(self, descs: Descs) -> list[Tensors]:
        parameters, result = self._pd.parameters, self._pd.op.result
        desc = descs[result]
        is_whole = desc.is_dense and desc.size and not desc.offset and desc.dtype.bits > 4
        require(is_whole, "PyTorch cannot allocate {} as {}", result, desc)
        inputs = {name: (name, descs[name]) for name in descs if not parameters[name].is_output}
        if parameters[result].accumulates:
            types = {step.dtype or desc.dtype for step in self._pd.attr.post_ops if isinstance(step, Sum)}
            require(len(types) <= 1, "none reads the old values as two types")
            inputs[OLD] = result, desc.with_dtype(types.pop() if types else desc.dtype)
        for name, desc in inputs.values():
            is_strided = desc.is_plain and desc.dtype.bits > 4 and desc.reach[0] == 0
            require(is_strided, "PyTorch cannot take {} as {}", name, desc)
        columns = [
            [_as_tensor(memory, desc) for memory in self._workload.sets(name, descs[name])]
            for name, desc in inputs.values()
        ]
        return [dict(zip(inputs, row, strict=True)) for row in zip(*columns, strict=True)]

    def _peer(self, name: str, formula: Formula, sets: list[Tensors], desc: MemoryDesc, is_compiled: bool) -> Peer:
        store, compute, finish = _storing_as(desc, self._pd.op.kind == "reorder"), formula.function, formula.finish

        def comparable(result: Any, tensors: Tensors) -> Any:
            return result if finish is None else store(finish(result, tensors))

        function = compute if finish else lambda t: store(compute(t))
        if is_compiled:
            with gpu_lock.released():
                if not self._has_compiled:  # or it would soon take our formulas for dynamic, and run them eagerly
                    torch.compiler.reset()
                self._has_compiled, function = True, _compiled(function, sets[0], self._backend)
        return Peer(name, formula._replace(function=function), sets, desc, self._engine, comparable)


class _IsCompiled(Exception):
    """Ends the first call of a compiled function before its kernels run."""


def _compiled(function: Function, tensors: Tensors, backend: Any) -> Function:
    """Compiled but not yet run: that needs the GPU to itself, because the first run picks the block sizes."""
    may_run = False

    def compile_graph(graph: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        kernels = torch._dynamo.lookup_backend(backend)(graph, inputs)

        def run(*arguments: Any) -> Any:
            if not may_run:
                raise _IsCompiled
            return kernels(*arguments)

        return run

    compiled = torch.compile(function, backend=compile_graph, dynamic=False, fullgraph=True)
    with contextlib.suppress(_IsCompiled):
        compiled(tensors)
    may_run = True
    return compiled


def compile_in_this_process() -> None:
    """For one of many processes, which has a core to itself and shares the GPU. Inductor times GEMMs as it compiles."""
    from torch._inductor import config
    from torch._inductor.runtime.benchmarking import benchmarker

    config.compile_threads = 1
    benchmarker.benchmark_gpu = gpu_lock.held()(benchmarker.benchmark_gpu)  # type: ignore[method-assign]


def append_relu(runnable: Runnable, engine: Engine) -> None:
    """Follows each call with PyTorch's relu on its result, in place."""
    views: dict[int, Any] = {}  # made now, since taking a CuPy array is not allowed in a capture
    for call in runnable.calls:
        if isinstance(result := call(0), Memory):
            dtype = torch_dtype(result.desc.dtype) if result.desc.dtype.bits > 8 else torch.int8
            views[id(result)] = torch.from_dlpack(result.buffer).view(dtype)
    engine.synchronize()

    def with_relu(call: Callable[[int], Any], stream: int) -> None:
        result = call(stream)
        values = views[id(result)] if isinstance(result, Memory) else result
        with _on(stream, engine):
            (values.view(torch.int8) if values.itemsize == 1 else values).relu_()

    runnable.calls = [functools.partial(with_relu, call) for call in runnable.calls]


def _on(stream: int, engine: Engine) -> contextlib.AbstractContextManager:
    return torch.cuda.stream(torch.cuda.ExternalStream(stream, engine.device)) if stream else contextlib.nullcontext()


@contextlib.contextmanager
def precision_of(pd: PrimitiveDesc) -> Iterator[None]:
    """PyTorch at its fastest for what the problem allows: autotuned, and with TF32 only if `fpmath` permits it."""
    cudnn, tf32 = torch.backends.cudnn, pd.attr.fpmath != "strict"
    settings = [(cudnn, "benchmark", True), (cudnn, "deterministic", pd.attr.deterministic)]
    settings += [(cudnn, "allow_tf32", tf32), (torch.backends.cuda.matmul, "allow_tf32", tf32)]
    with contextlib.ExitStack() as stack:
        for owner, name, value in settings:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _storing_as(desc: MemoryDesc, copy: bool) -> Callable[[Any], Any]:
    """What gives logical values the type and physical order of `desc`. That is free where they have them already."""
    sizes = [(axis, size) for axis, size in enumerate(desc.outer_dims)] + list(desc.blocks)
    split = sorted(range(len(sizes)), key=lambda index: sizes[index][0])  # each axis, followed by its blocks
    shape = [sizes[index][1] for index in split]
    order = [split.index(index) for index in (*desc.axis_order, *range(desc.ndim, len(sizes)))]
    dtype = torch_dtype(desc.dtype)

    def stored(values: Any) -> Any:
        physical = values.reshape(shape).permute(order)
        if copy or physical.dtype != dtype:
            return physical.to(dtype, copy=True, memory_format=torch.contiguous_format)
        return physical.contiguous()

    return stored


def _as_tensor(memory: Memory, desc: MemoryDesc) -> Any:
    """A view with the strides of `desc`, which may differ from the memory's own on axes of size 1."""
    elements = torch.from_dlpack(memory.buffer).view(torch_dtype(desc.dtype))
    return elements.as_strided(desc.dims, desc.strides, desc.offset)
