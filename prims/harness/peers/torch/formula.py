"""`Formula`, and the parts that the formulas of several kinds share."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from prims.dispatch.impl import require
from prims.kinds import post_ops
from prims.kinds.algorithms import USE_DST
from prims.kinds.attr import Attr
from prims.memory import DType, MemoryDesc, dtypes

Tensors = Mapping[str, Any]
Function = Callable[[Tensors], Any]
Prepare = Callable[[Tensors], Tensors]
Finish = Callable[[Any, Tensors], Any]
Descs = dict[str, MemoryDesc]

EAGER = "PyTorch eager"
FLOATS = frozenset({dtypes.f64, dtypes.f32, dtypes.f16, dtypes.bf16})  # those that PyTorch computes in
OLD = "old result"  # among the tensors, where a Sum post-op or beta reads it

_COMPARISONS = ("ge", "gt", "le", "lt", "eq", "ne")
_Unary = Callable[[Any], Any]


class Formula(NamedTuple):
    """`function` gives the result's values from the arguments, all in logical order."""

    name: str
    function: Function
    worth_compiling: bool = True  # False for a single call into a vendor's library
    prepare: Prepare = dict  # what a user would do to the arguments ahead of time
    finish: Finish | None = None  # if set, the result is timed as it comes, and this makes it comparable with ours
    remark: str = ""  # follows the name, also that of the compiled form
    is_coarse: bool = False  # saturation or a step can make much of its rounding errors, in a few elements
    is_random: bool = False  # it draws other random numbers than we do, so the results cannot be compared


def with_post_ops(formula: Formula, attr: Attr) -> Formula:
    if not attr.post_ops:
        return formula
    first, steps = formula.function, [_step(post_op) for post_op in attr.post_ops]

    def fused(t: Tensors) -> Any:
        result = first(t)
        for step in steps:
            result = step(result, t)
        return result

    is_coarse = any(getattr(post_op, "alg", "") in ("exp", "round", *_COMPARISONS) for post_op in attr.post_ops)
    return formula._replace(name=EAGER, function=fused, worth_compiling=True, is_coarse=is_coarse)


def _step(post_op: post_ops.PostOp) -> Callable[[Any, Tensors], Any]:
    if isinstance(post_op, post_ops.Eltwise):
        function = activation(post_op)
        return lambda x, t: function(x)
    if isinstance(post_op, post_ops.Sum):
        scale, zero_point = post_op.scale, post_op.zero_point
        if not scale:
            return lambda x, t: x
        return lambda x, t: torch.add(x, t[OLD] - zero_point if zero_point else t[OLD], alpha=scale)
    name = str(post_op.name)
    if isinstance(post_op, post_ops.Prelu):
        return lambda x, t: torch.ops.aten._prelu_kernel(x, t[name].to(x.dtype))
    if post_op.alg == "select":
        return lambda x, t: torch.where(t[f"{name}_condition"] != 0, x, t[name])
    binary = operator(post_op.alg)
    if post_op.alg in _COMPARISONS:
        return lambda x, t: binary(x, t[name]).to(x.dtype)
    return lambda x, t: binary(x, t[name])


def activation(op: Any) -> _Unary:
    """One of PyTorch's own kernels, wherever it has one for these constants."""
    alg, alpha, beta = op.alg.removesuffix(USE_DST), op.alpha, op.beta
    default = post_ops.Eltwise(alg)
    if alg in _WITH_DEFAULTS and (alpha, beta) == (default.alpha, default.beta):
        return _WITH_DEFAULTS[alg]
    functions: dict[str, _Unary] = {
        "clip": lambda x: x.clamp(alpha, beta),
        "clip_v2": lambda x: x.clamp(alpha, beta),
        "elu": lambda x: functional.elu(x, alpha),
        "hardsigmoid": lambda x: (alpha * x + beta).clamp(0, 1),
        "hardswish": lambda x: x * (alpha * x + beta).clamp(0, 1),
        "linear": lambda x: alpha * x + beta if beta else alpha * x,
        "pow": lambda x: x**beta if alpha == 1 else alpha * x**beta,
        "relu": lambda x: functional.leaky_relu(x, alpha),
        "soft_relu": lambda x: functional.softplus(x, alpha),
        "swish": lambda x: x * torch.sigmoid(alpha * x),
    }
    require(alg in functions, "none is written for {}", alg)
    return functions[alg]


_WITH_DEFAULTS: dict[str, _Unary] = {
    **{name: getattr(torch, name) for name in ("abs", "exp", "log", "relu", "round", "sqrt", "square", "tanh")},
    **{name: getattr(functional, name) for name in ("hardsigmoid", "hardswish", "mish")},
    **{name: getattr(torch, name) for name in ("cos", "erf", "floor", "rsqrt", "sin")},
    "gelu_erf": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "logistic": torch.sigmoid,
    "swish": functional.silu,
}


def operator(alg: str) -> Callable[[Any, Any], Any]:
    return getattr(torch, {"max": "maximum", "min": "minimum"}.get(alg, alg))


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.long_name)


def require_one_float_type(op: Any, but: str = "workspace") -> None:
    types = {desc.dtype for name, desc in op.tensors().items() if name != but}
    require(
        len(types) == 1 and types <= FLOATS.union(dtypes.COMPLEX),
        "PyTorch has no {} in {}",
        op.kind,
        " and ".join(sorted(map(str, types))),
    )
