"""The peer of int8 convolutions, which PyTorch lacks: cuDNN's own C API, through ctypes."""

import contextlib
import ctypes
import ctypes.util
import functools
import importlib.util
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from prims.dispatch.impl import Declined, require
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.kinds.conv.convolution import Convolution
from prims.memory import Memory, MemoryDesc, dtypes
from prims.memory.libraries import import_cupy
from prims.memory.tags import Block, Tag
from prims.runtime.engine import Engine
from prims.tuning.timer import Runnable, time_roughly
from prims.tuning.workload import Workload

# Values of the enumerations in cudnn_graph.h and cudnn_ops.h.
_NHWC, _NCHW_VECT_C = 1, 2
_INT8, _INT32, _INT8X4, _INT8X32 = 3, 4, 5, 8
_CONVOLUTION, _CROSS_CORRELATION = 0, 1
_TENSOR_OP_MATH = 1
_FORWARD_ALGORITHMS = range(8)


class _Layout(NamedTuple):
    """Of src, the weights and dst alike."""

    name: str
    format: int
    data_type: int
    vector: int  # channels

    def of(self, desc: MemoryDesc) -> MemoryDesc:
        channels, rank = desc.ndim - 3, desc.ndim  # weights may have a group axis in front
        if self.format == _NHWC:
            return desc.with_format(Tag((*range(channels), channels + 1, channels + 2, channels)))
        require(desc.dims[channels] % self.vector == 0, "the channels are not a multiple of {}", self.vector)
        return desc.with_format(Tag(tuple(range(rank)), (Block(channels, self.vector),)))


# The x32 filter is not reordered ahead of time, as conv_sample's is: on an H100 that is 20 to 40 times slower.
_LAYOUTS = (
    _Layout("nhwc", _NHWC, _INT8, 1),
    _Layout("x4", _NCHW_VECT_C, _INT8X4, 4),
    _Layout("x32", _NCHW_VECT_C, _INT8X32, 32),
)


def is_int8_convolution(pd: PrimitiveDesc) -> bool:
    return isinstance(pd.op, Convolution) and pd.op.is_forward and pd.op.src.dtype.is_integer


def find_peers(pd: PrimitiveDesc, workload: Workload, engine: Engine) -> list["Int8Peer"]:
    """The fastest of cuDNN's algorithms in any of its layouts, whichever layout we were given. Or it declines."""
    op = pd.op
    assert isinstance(op, Convolution)
    require(op.src.dtype == op.weights.dtype == op.dst.dtype == dtypes.s8, "cuDNN's int8 peer is s8 in and out")
    require(op.spatial_rank == 2 and op.dst.size and op.src.size, "cuDNN's int8 peer takes 2-D images with pixels")
    require(pd.parameters.keys() == {"src", "weights", "dst"}, "cuDNN's int8 peer takes no bias and no operands")
    require(op.border == "constant", "cuDNN pads with zeros alone")
    require(op.beta == 0 and not pd.attr.post_ops, "cuDNN's int8 peer takes no beta and no post-ops")
    require(engine.kind == "gpu" and engine.target.vendor == "nvidia", "cuDNN needs an NVIDIA GPU")

    peers, reasons = list[Int8Peer](), []
    with import_cupy().cuda.Device(engine.device):
        for layout in _LAYOUTS:
            try:
                peers += _Problem(op, layout, workload, engine).peers()
            except Declined as refusal:
                reasons.append(f"{layout.name}: {refusal}")
        require(peers, "cuDNN runs it in no layout ({})", "; ".join(reasons))
        times = time_roughly(peers, engine)  # a far slower one runs only once
        return [peers[times.index(min(times))]]


class Int8Peer(Runnable):
    """One algorithm in one layout."""

    def __init__(self, problem: "_Problem", algorithm: int, workspace: Memory) -> None:
        sets = range(len(problem.results))
        super().__init__([functools.partial(problem.forward, algorithm, workspace, index) for index in sets])
        self.name, self._problem = f"cuDNN {problem.layout.name}", problem

    def difference(self, ours: Memory) -> float:
        """The norm of the difference from our result on the first set, over the norm of the peer's result."""
        result, engine = self._problem.results[0], self._problem.engine
        result.buffer.fill(0)  # another algorithm has been there
        engine.synchronize()
        self.run(1, 0)
        engine.synchronize()
        actual, expected = (memory.to_numpy().astype(numpy.float32) for memory in (ours, result))
        return float(numpy.linalg.norm(actual - expected)) / max(float(numpy.linalg.norm(expected)), 1)


class _Problem:
    """cuDNN's descriptors and the input sets, in one layout."""

    def __init__(self, op: Convolution, layout: _Layout, workload: Workload, engine: Engine) -> None:
        self.layout, self.engine = layout, engine
        src, weights, dst = (layout.of(desc) for desc in (op.src, op.weights, op.dst))
        self._handle, self._blend = _handle(engine.device), (ctypes.c_float(op.alpha), ctypes.c_float(0))
        self._x, self._y, self._w, self._window = map(self._descriptor, ("Tensor", "Tensor", "Filter", "Convolution"))
        _call("SetTensor4dDescriptor", self._x, layout.format, layout.data_type, *src.dims)
        _call("SetTensor4dDescriptor", self._y, layout.format, layout.data_type, *dst.dims)
        _call("SetFilter4dDescriptor", self._w, layout.data_type, layout.format, dst.dims[1], *weights.dims[-3:])

        # cuDNN pads both sides by our low amount, and refuses dst if that leaves another number of windows.
        window = (*(low for low, _ in op.padding), *op.stride, *op.dilation)
        mode = _CONVOLUTION if op.flip else _CROSS_CORRELATION
        _call("SetConvolution2dDescriptor", self._window, *window, mode, _INT32)
        _call("SetConvolutionGroupCount", self._window, op.groups)
        _call("SetConvolutionMathType", self._window, _TENSOR_OP_MATH)

        self._sources, self._filters = workload.sets("src", src), workload.sets("weights", weights)
        self.results = [Memory.empty(dst, engine) for _ in self._sources]  # never ours, which they are compared with

    def peers(self) -> Iterator[Int8Peer]:
        reasons = []
        for algorithm in _FORWARD_ALGORITHMS:
            size, tensors = ctypes.c_size_t(), (self._x, self._w, self._window, self._y)
            try:
                _call("GetConvolutionForwardWorkspaceSize", self._handle, *tensors, algorithm, ctypes.byref(size))
            except Declined as refusal:
                reasons.append(refusal)
            else:
                yield Int8Peer(self, algorithm, Memory.empty(MemoryDesc((max(size.value, 1),), "u8"), self.engine))
        if len(reasons) == len(_FORWARD_ALGORITHMS):
            raise reasons[0]

    def forward(self, algorithm: int, workspace: Memory, index: int, stream: int) -> Memory:
        alpha, beta = map(ctypes.byref, self._blend)
        x, w, y = (_pointer(sets[index]) for sets in (self._sources, self._filters, self.results))
        method = (self._window, algorithm, _pointer(workspace), ctypes.c_size_t(workspace.desc.nbytes))
        _call("SetStream", self._handle, ctypes.c_void_p(stream))
        _call("ConvolutionForward", self._handle, alpha, self._x, x, self._w, w, *method, beta, self._y, y)
        return self.results[index]

    def _descriptor(self, kind: str) -> ctypes.c_void_p:
        descriptor = ctypes.c_void_p()
        _call(f"Create{kind}Descriptor", ctypes.byref(descriptor))
        weakref.finalize(self, _call, f"Destroy{kind}Descriptor", descriptor).atexit = False
        return descriptor


def _pointer(memory: Memory) -> ctypes.c_void_p:
    return ctypes.c_void_p(memory.buffer.data.ptr)


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cudnn{function}")(*arguments):
        raise Declined(f"cudnn{function} gave {_library().cudnnGetErrorString(status).decode()}")


@functools.cache
def _handle(device: int) -> ctypes.c_void_p:
    """For `device`, which is the current one."""
    handle = ctypes.c_void_p()
    _call("Create", ctypes.byref(handle))
    return handle


@functools.cache
def _library() -> ctypes.CDLL:
    """The copy that PyTorch's wheel brings, or else the system's."""
    wheels = importlib.util.find_spec("nvidia")
    folders = (wheels and wheels.submodule_search_locations) or ()
    names = [str(path) for folder in folders for path in Path(folder, "cudnn", "lib").glob("libcudnn.so.*")]
    for name in names or [ctypes.util.find_library("cudnn") or "libcudnn.so.9"]:
        with contextlib.suppress(OSError):
            library = ctypes.CDLL(name)
            library.cudnnGetErrorString.restype = ctypes.c_char_p
            return library
    raise Declined("libcudnn is not installed")
