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
from prims.dispatch.plan import Arg, Call, Launch, Nested, Number, Plan, Scratch, Struct, TensorMap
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
from prims.kinds.operation import Argument, Operation
from prims.kinds.signature import resolve_layouts
from prims.memory import DType, Memory, MemoryDesc, as_memory
from prims.runtime.engine import Engine
from prims.runtime.target import Target

if TYPE_CHECKING:
    from prims.io import load, save
    from prims.kinds.batch_normalization import BatchNormalization
    from prims.kinds.binary import Binary
    from prims.kinds.concat import Concat
    from prims.kinds.convolution import Convolution
    from prims.kinds.deconvolution import Deconvolution
    from prims.kinds.eltwise import Eltwise
    from prims.kinds.gated_mlp import GatedMlp
    from prims.kinds.gemm import Gemm
    from prims.kinds.group_normalization import GroupNormalization
    from prims.kinds.inner_product import InnerProduct
    from prims.kinds.layer_normalization import LayerNormalization
    from prims.kinds.lrn import Lrn
    from prims.kinds.matmul import Matmul
    from prims.kinds.pooling import Pooling
    from prims.kinds.prelu import Prelu
    from prims.kinds.reduction import Reduction
    from prims.kinds.reorder import Reorder
    from prims.kinds.resampling import Resampling
    from prims.kinds.rnn import Rnn
    from prims.kinds.sdpa import Sdpa
    from prims.kinds.shuffle import Shuffle
    from prims.kinds.softmax import Softmax
    from prims.kinds.sum import Sum
    from prims.kinds.zero_pad import ZeroPad
    from prims.tuning import precompile, tune

__all__ = [
    "Arg",
    "Argument",
    "Attr",
    "BatchNormalization",
    "Binary",
    "Call",
    "CompileError",
    "Concat",
    "Convolution",
    "DType",
    "Deconvolution",
    "Eltwise",
    "Engine",
    "EngineError",
    "Error",
    "GatedMlp",
    "Gemm",
    "GroupNormalization",
    "Impl",
    "InnerProduct",
    "InvalidArguments",
    "Launch",
    "LayerNormalization",
    "Lrn",
    "Matmul",
    "Memory",
    "MemoryDesc",
    "Nested",
    "Number",
    "Operation",
    "PerformanceWarning",
    "Plan",
    "PluginWarning",
    "Pooling",
    "Prelu",
    "Primitive",
    "PrimitiveDesc",
    "Reduction",
    "Reorder",
    "Resampling",
    "Rnn",
    "Scale",
    "Scratch",
    "Sdpa",
    "SelfTestWarning",
    "Shuffle",
    "Softmax",
    "Struct",
    "Sum",
    "Target",
    "TensorMap",
    "TuningWarning",
    "Unimplemented",
    "ZeroPad",
    "ZeroPoint",
    "as_memory",
    "load",
    "ops",
    "post_ops",
    "precompile",
    "primitive_cache",
    "register",
    "require",
    "resolve_layouts",
    "save",
    "tune",
    "unregister",
]


def __getattr__(name: str) -> Any:
    """The kinds, and whatever else running a primitive can do without, come on first use, for a quick import."""
    if name in ("precompile", "tune"):
        return getattr(importlib.import_module("prims.tuning"), name)
    if name in ("load", "save"):
        return getattr(importlib.import_module("prims.io"), name)
    if name in ("codegen", "testing", "torch"):
        return importlib.import_module(f"prims.{name}")
    if name in __all__:
        module = re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()
        return globals().setdefault(name, getattr(importlib.import_module(f"prims.kinds.{module}"), name))
    raise AttributeError(f"module 'prims' has no attribute {name!r}")


def __dir__() -> list[str]:
    """The public names. `torch` is left out, since tools read every name listed, and PyTorch is optional."""
    return [*__all__, "__version__", "codegen", "testing"]
