"""Any other problem, by the formula that the benchmark has for it, where that gives the result that prims defines."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import prims
from prims import require
from prims.harness.peers.torch import formulas
from prims.harness.peers.torch.formula import OLD, Formula, torch_dtype
from prims_vendor.product import FLOATS, require_strided
from prims_vendor.pytorch import limits, step

_FLAGS = ("mask", "src2", "_condition")  # which may have any type


def plan(op: Any, attr: prims.Attr, target: prims.Target) -> prims.Plan:
    """The CPU computes in f32 or f64 whatever the tensors' types, and so rounds once."""
    if op.prop == "backward_weights" and op.diff_bias is not None:
        return _with_diff_bias(op, attr, target)
    layouts = prims.resolve_layouts(op, attr)
    outputs = [row.name for row in op.table() if row.is_output]
    require(len(outputs) == 1, "a formula gives one output, not {}", " and ".join(outputs))
    require_strided(layouts)
    for name, desc in layouts.items():
        is_flag = name.endswith(_FLAGS) and desc.dtype.name in ("bool", "u8", "s8")
        require(
            is_flag or desc.dtype.name in FLOATS, "{} is {}: PyTorch neither rounds nor saturates", name, desc.dtype
        )
    limits.require_same_result(op, attr, layouts, target)

    real, result = limits.arithmetic(op), layouts[op.result].dtype
    require(op.real_dtype().bits < 64 or result.bits > 16, "PyTorch rounds f64 to {} by way of f32", result)
    floats = [name for name, desc in layouts.items() if desc.dtype.is_float] if target.engine == "cpu" else []
    widened = {name: real for name in floats if layouts[name].dtype != real}
    tensors = op.tensors()
    wide = op.with_tensors({name: tensors[name].with_dtype(real) for name in widened if name in tensors})

    has_relu = attr.post_ops[-1:] == (limits.RELU,)  # the copy into dst does it for nothing
    descs = {name: desc.with_dtype(widened.get(name, desc.dtype)) for name, desc in layouts.items()}
    found = formulas(wide, attr.replace(post_ops=attr.post_ops[:-1]) if has_relu else attr, descs)
    if op.kind == "sdpa":
        found = [formula for formula in found if formula.name == "cuDNN"]
        require(found, "cuDNN has no such attention")
    layouts = {name: desc.with_dtype(layouts[name].dtype) for name, desc in descs.items()}

    reads_old = op.blend[1] != 0 or any(isinstance(each, prims.post_ops.Sum) for each in attr.post_ops)
    sources = {name: name for name in layouts if name != op.result} | ({OLD: op.result} if reads_old else {})
    types = {name: torch_dtype(real) for name, source in sources.items() if source in widened}
    bound = functools.partial(_bound, found[0], op.result, sources, types, has_relu)
    given = tensors | attr.operands()
    resolved = {name: desc if given[name].is_any else given[name] for name, desc in layouts.items()}
    return prims.Plan([step.call(op.kind, layouts, target, bound)], resolved, name="formula")


def _with_diff_bias(op: Any, attr: prims.Attr, target: prims.Target) -> prims.Plan:
    """The formula's own plan, and then a reduction."""
    require(op.blend == (1, 0), "a reduction takes no alpha or beta for diff_bias")
    weights = plan(op.replace(bias=None, diff_bias=None), attr, target)
    descs = {**prims.resolve_layouts(op, attr), **weights.descs}
    axes = [axis for axis in range(op.dst.ndim) if axis != 1]
    total = prims.Reduction(descs["diff_dst"], "sum", axis=axes, keepdims=False, dst=descs["diff_bias"])
    require(total.real_dtype() == op.real_dtype(), "a reduction would not add in {}", op.real_dtype())
    places = {"src": prims.Arg("diff_dst"), "dst": prims.Arg("diff_bias")}
    return weights._replace(
        steps=[*weights.steps, prims.Nested(prims.PrimitiveDesc(total, target), places)], descs=descs
    )


def _bound(
    formula: Formula, result: str, sources: dict[str, str], types: dict[str, Any], has_relu: bool, t: dict[str, Any]
) -> Callable[[], None]:
    inputs, dst = {name: t[source] for name, source in sources.items()}, t[result]

    def compute() -> None:
        ready = formula.prepare(inputs | {name: inputs[name].to(dtype) for name, dtype in types.items()})
        values = formula.function(ready)
        values = (formula.finish(values, ready) if formula.finish else values).reshape(dst.shape)
        if has_relu and values.dtype == dst.dtype:
            torch.clamp_min(values, 0, out=dst)
        else:
            dst.copy_(values.relu() if has_relu else values)

    return compute
