"""Deep-learning primitives for CUDA and ROCm: describe an operation, see which kernel takes it, and run it."""

import importlib
import pkgutil
import re
from typing import TYPE_CHECKING, Any

# In a checkout's root this folder hides the installed package, which is the one that holds impls and kernels.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "0.1.0"

from prims import ops
from prims.dispatch.cache import primitive_cache
from prims.dispatch.impl import Impl, require
from prims.dispatch.plan import Arg, Call, Launch, Nested, Number, Plan, Repeat, Scratch, Struct, TensorMap
from prims.dispatch.primitive import Primitive
from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.dispatch.registry import register, unregister
from prims.errors import (
    CompileError,
    EngineError,
    Error,
    InvalidArguments,
    PerformanceWarning,
    PluginWarning,
    SelfTestWarning,
    TuningWarning,
    Unimplemented,
)
from prims.kinds import post_ops
from prims.kinds.attr import Attr, Scale, ZeroPoint
from prims.kinds.catalog import kind_class as _kind_class
from prims.kinds.operation import Argument, Operation
from prims.kinds.signature import resolve_layouts
from prims.memory import DType, Memory, MemoryDesc, as_memory
from prims.runtime.engine import Engine
from prims.runtime.target import Target

if TYPE_CHECKING:
    from prims.graph import Graph
    from prims.graph.jit import jit
    from prims.graph.tensors import constant
    from prims.harness.graph_profile import profile
    from prims.io import Checkpoint, QuantizedWeights, load, save
    from prims.kinds.conv.convolution import Convolution
    from prims.kinds.conv.deconvolution import Deconvolution
    from prims.kinds.conv.filter import Filter
    from prims.kinds.conv.pointwise_depthwise import PointwiseDepthwise
    from prims.kinds.elementwise.binary import Binary
    from prims.kinds.elementwise.concat import Concat
    from prims.kinds.elementwise.eltwise import Eltwise
    from prims.kinds.elementwise.prelu import Prelu
    from prims.kinds.elementwise.reorder import Reorder
    from prims.kinds.elementwise.shuffle import Shuffle
    from prims.kinds.elementwise.sum import Sum
    from prims.kinds.elementwise.zero_pad import ZeroPad
    from prims.kinds.gemm.gated_mlp import GatedMlp
    from prims.kinds.gemm.gemm import Gemm
    from prims.kinds.gemm.grouped_matmul import GroupedMatmul
    from prims.kinds.gemm.inner_product import InnerProduct
    from prims.kinds.gemm.matmul import Matmul
    from prims.kinds.gemm.moe import Moe
    from prims.kinds.gemm.sparse_matmul import SparseMatmul
    from prims.kinds.indexing.gather import Gather
    from prims.kinds.indexing.pad import Pad
    from prims.kinds.indexing.rope import Rope
    from prims.kinds.indexing.scatter import Scatter
    from prims.kinds.logits.cross_entropy import CrossEntropy
    from prims.kinds.logits.sample import Sample
    from prims.kinds.logits.top_k import TopK
    from prims.kinds.reduce.batch_normalization import BatchNormalization
    from prims.kinds.reduce.group_normalization import GroupNormalization
    from prims.kinds.reduce.layer_normalization import LayerNormalization
    from prims.kinds.reduce.reduction import Reduction
    from prims.kinds.reduce.softmax import Softmax
    from prims.kinds.rnn import Rnn
    from prims.kinds.sdpa import Sdpa
    from prims.kinds.stencil.lrn import Lrn
    from prims.kinds.stencil.pooling import Pooling
    from prims.kinds.stencil.resampling import Resampling
    from prims.ops.sparse import SparseMatrix
    from prims.tuning import precompile, tune

__all__ = [
    "Arg",
    "Argument",
    "Attr",
    "BatchNormalization",
    "Binary",
    "Call",
    "Checkpoint",
    "CompileError",
    "Concat",
    "Convolution",
    "CrossEntropy",
    "DType",
    "Deconvolution",
    "Eltwise",
    "Engine",
    "EngineError",
    "Error",
    "Filter",
    "GatedMlp",
    "Gather",
    "Gemm",
    "Graph",
    "GroupNormalization",
    "GroupedMatmul",
    "Impl",
    "InnerProduct",
    "InvalidArguments",
    "Launch",
    "LayerNormalization",
    "Lrn",
    "Matmul",
    "Memory",
    "MemoryDesc",
    "Moe",
    "Nested",
    "Number",
    "Operation",
    "Pad",
    "PerformanceWarning",
    "Plan",
    "PluginWarning",
    "PointwiseDepthwise",
    "Pooling",
    "Prelu",
    "Primitive",
    "PrimitiveDesc",
    "QuantizedWeights",
    "Reduction",
    "Reorder",
    "Repeat",
    "Resampling",
    "Rnn",
    "Rope",
    "Sample",
    "Scale",
    "Scatter",
    "Scratch",
    "Sdpa",
    "SelfTestWarning",
    "Shuffle",
    "Softmax",
    "SparseMatmul",
    "SparseMatrix",
    "Struct",
    "Sum",
    "Target",
    "TensorMap",
    "TopK",
    "TuningWarning",
    "Unimplemented",
    "ZeroPad",
    "ZeroPoint",
    "as_memory",
    "constant",
    "jit",
    "load",
    "ops",
    "post_ops",
    "precompile",
    "primitive_cache",
    "profile",
    "register",
    "require",
    "resolve_layouts",
    "save",
    "tune",
    "unregister",
]


_HOMES = {
    "Checkpoint": "io",
    "Graph": "graph",
    "QuantizedWeights": "io",
    "SparseMatrix": "ops.sparse",
    "constant": "graph.tensors",
    "jit": "graph.jit",
    "load": "io",
    "precompile": "tuning",
    "profile": "harness.graph_profile",
    "save": "io",
    "tune": "tuning",
}


def __getattr__(name: str) -> Any:
    """The kinds, and whatever else running a primitive can do without, come on first use, for a quick import."""
    if name in _HOMES:
        return globals().setdefault(name, getattr(importlib.import_module(f"prims.{_HOMES[name]}"), name))
    if name in ("codegen", "graph", "ndimage", "signal", "testing", "torch"):
        return importlib.import_module(f"prims.{name}")
    if name in __all__:
        return globals().setdefault(name, _kind_class(re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()))
    raise AttributeError(f"module 'prims' has no attribute {name!r}")


def __dir__() -> list[str]:
    """The public names. `torch` is left out, since tools read every name listed, and PyTorch is optional."""
    return [*__all__, "__version__", "codegen", "graph", "ndimage", "signal", "testing"]
