"""An int8 convolution and its epilogue as one graph of cuDNN's graph API (nvidia-cudnn-frontend)."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from prims.dispatch.impl import Declined, require
from prims.harness.peers.torch.formula import OLD, Descs, Formula, Function, Tensors, torch_dtype
from prims.harness.peers.torch.quantization import spread
from prims.kinds import post_ops
from prims.kinds.attr import Attr
from prims.memory import MemoryDesc, dtypes
from prims.memory.tags import channels_last
from prims.runtime.engine import Engine
from prims.tuning import gpu_lock
from prims.tuning.timer import Runnable, time_roughly

_MAX_PLANS = 10  # as in PyTorch's autotuner. One with an epilogue is compiled, which takes a second
_ACTIVATIONS = {"logistic": "sigmoid", "tanh": "tanh", "gelu_erf": "gelu", "swish": "swish", "relu": "relu"}


def int8_convolution(op: Any, attr: Attr, descs: Descs) -> Formula:
    """Every tensor becomes channels-last, which is the one layout that these engines take."""
    require(op.kind == "convolution" and op.is_forward, "cuDNN has int8 in the forward convolution alone")
    require(op.src.dtype == op.weights.dtype == dtypes.s8 and op.spatial_rank == 2, "cuDNN's int8 is s8 and 2-D")
    require(torch.cuda.is_available() and torch.version.cuda, "cuDNN needs an NVIDIA GPU")
    require(importlib.util.find_spec("cudnn"), "nvidia-cudnn-frontend is not installed")
    descs |= {name: descs[name].with_format(channels_last(4)) for name in ("src", "dst")}
    descs["weights"] = op.default_layout("weights", {})
    for heuristic in (_cudnn().heur_mode.A, _cudnn().heur_mode.FALLBACK):  # the first has nothing for large filters
        try:
            with gpu_lock.released():
                graph = _Graph(op, attr, descs, heuristic)
        except (RuntimeError, _cudnn().cudnnGraphNotSupportedError) as error:
            reason = str(error).strip()[:200]
        else:
            return Formula("cuDNN graph", graph.execute, worth_compiling=False, prepare=graph.prepare)
    raise Declined(f"cuDNN's graph API has no engine for it: {reason}")


class _Graph:
    """The first call picks the fastest of the plans that cuDNN's heuristics offer."""

    def __init__(self, op: Any, attr: Attr, descs: Descs, heuristic: Any) -> None:
        cudnn, self._dst, self._handle = _cudnn(), descs["dst"], handle_for(torch.cuda.current_device())
        f32, s32 = cudnn.data_type.FLOAT, cudnn.data_type.INT32
        self._graph = graph = cudnn.pygraph(intermediate_data_type=f32, compute_data_type=f32, handle=self._handle)
        self._inputs: list[tuple[Any, MemoryDesc, Function]] = []

        dims = (op.dst.dims[1], *op.weights.dims[-3:])
        flipped = (-2, -1) if op.flip else ()
        src = self._input(op.src, lambda t: t["src"])
        weights = self._input(MemoryDesc(dims, dtypes.s8), lambda t: t["weights"].flip(flipped).reshape(dims))
        lows, highs = map(list, zip(*op.padding, strict=True))
        window = {"pre_padding": lows, "post_padding": highs, "stride": op.stride, "dilation": op.dilation}
        x = graph.conv_fprop(image=src, weight=weights, compute_data_type=s32, **window).set_data_type(s32)
        self._output = self._epilogue(x, op, attr).set_output(True).set_data_type(torch_dtype(op.dst.dtype))
        self._output.set_dim(self._dst.dims).set_stride(self._dst.strides)

        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([heuristic])
        graph.check_support()
        self._plans: list[int] = []
        for index in range(graph.get_execution_plan_count()):
            with contextlib.suppress(RuntimeError, cudnn.cudnnGraphNotSupportedError):
                if len(self._plans) < _MAX_PLANS:
                    graph.build_plan_at_index(index)
                    self._plans.append(index)
        if not self._plans:
            raise RuntimeError("it builds no plan")
        self._workspace: Any = None

    def _epilogue(self, x: Any, op: Any, attr: Attr) -> Any:
        require(attr.scales.keys() <= {"src", "weights", "dst"}, "cuDNN's graph takes no scales on post-ops")
        channels = MemoryDesc((1, op.dst.dims[1], 1, 1), dtypes.f32)
        scales = {name: spread(name, op.tensors()[name], form) for name, form in attr.scales.items()}
        for name, form in attr.scales.items():
            axes = form.varying_axes(name, op.tensors()[name]).keys()
            require(axes <= ({0, op.has_group_axis} if name == "weights" else set()), "{}'s scale varies", name)
        if factors := [scales[name] for name in op.factors if name in scales]:
            shape = (*op.weights.dims[:-3], 1, 1, 1)

            def scale(t: Tensors) -> Any:
                return functools.reduce(torch.mul, [f(t) for f in factors]).expand(shape).reshape(channels.dims)

            x = self._graph.mul(x, self._input(channels, scale))
        if op.bias is not None:
            x = self._graph.add(x, self._input(channels, lambda t: t["bias"].reshape(channels.dims)))
        x = self._affine(x, op.alpha, 0)
        for post_op in attr.post_ops:
            x = self._post_op(x, post_op)
        return self._graph.mul(x, self._scalar(lambda t: 1 / scales["dst"](t))) if "dst" in scales else x

    def _post_op(self, x: Any, post_op: post_ops.PostOp) -> Any:
        graph = self._graph
        match post_op:
            case post_ops.Eltwise(alg="linear", alpha=alpha, beta=beta):
                return self._affine(x, alpha, beta)
            case post_ops.Eltwise(alg="clip" | "clip_v2", alpha=0, beta=beta):
                return graph.relu(x, lower_clip=0.0, upper_clip=beta)
            case post_ops.Eltwise(alg=alg) if alg in _ACTIVATIONS and post_op == post_ops.Eltwise(alg):
                return getattr(graph, _ACTIVATIONS[alg])(x)
            case post_ops.Binary(alg="add" | "mul" as alg, desc=desc, name=name):
                return getattr(graph, alg)(x, self._input(desc.expand_rank(4), lambda t: t[str(name)]))
            case post_ops.Sum(scale=scale, zero_point=0, dtype=None) if scale:
                return graph.add(x, self._affine(self._input(self._dst, lambda t: t[OLD]), scale, 0))
        raise Declined(f"no cuDNN graph is written for {post_op}")

    def _affine(self, x: Any, alpha: float, beta: float) -> Any:
        x = x if alpha == 1 else self._graph.mul(x, self._scalar(lambda t: torch.tensor(alpha)))
        return x if beta == 0 else self._graph.add(x, self._scalar(lambda t: torch.tensor(beta)))

    def _scalar(self, value: Function) -> Any:
        return self._input(MemoryDesc((1, 1, 1, 1), dtypes.f32), value)

    def _input(self, model: MemoryDesc, values: Function) -> Any:
        """A channels-last tensor of the graph, with the dims and type of `model`."""
        desc = MemoryDesc(model.dims, model.dtype, channels_last(4))
        tensor = self._graph.tensor(dim=desc.dims, stride=desc.strides, data_type=torch_dtype(desc.dtype))
        self._inputs.append((tensor, desc, values))
        return tensor

    def prepare(self, t: Tensors) -> Tensors:
        bound = {tensor: _empty(desc, t["src"]).copy_(values(t)) for tensor, desc, values in self._inputs}
        return {**t, "bound": bound}

    def execute(self, t: Tensors) -> Any:
        dst = _empty(self._dst, t["src"])
        bound = t["bound"] | {self._output: dst}
        if self._workspace is None:
            self._autotune(bound, dst)
        self._run(bound, self._plans[0], torch.cuda.current_stream().cuda_stream)
        return dst

    def _autotune(self, bound: dict, dst: Any) -> None:
        size = max(map(self._graph.get_workspace_size_plan_at_index, self._plans))
        self._workspace = dst.new_empty(max(size, 1), dtype=torch.uint8)
        calls: list[Callable[[int], object]] = [functools.partial(self._run, bound, plan) for plan in self._plans]
        times = time_roughly([Runnable([call]) for call in calls], Engine(f"gpu:{dst.device.index}"))
        self._plans = [self._plans[times.index(min(times))]]

    def _run(self, bound: dict, plan: int, stream: int) -> None:
        _cudnn().set_stream(handle=self._handle, stream=stream)
        self._graph.execute_plan_at_index(bound, self._workspace, plan, handle=self._handle)


def _empty(desc: MemoryDesc, beside: Any) -> Any:
    return beside.new_empty_strided(desc.dims, desc.strides, dtype=torch_dtype(desc.dtype))


def _cudnn() -> Any:
    return importlib.import_module("cudnn")


@functools.cache
def handle_for(device: int) -> Any:
    """For `device`, which is the current one."""
    return _cudnn().create_handle()
