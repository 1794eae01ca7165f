"""Peers for the types that PyTorch lacks: quantized, integer and mixed.

A product's peer is the layer that was never quantized: the same problem in 16 bits, converted ahead of time. For any
other kind that would double the peer's bytes, so there the conversions are part of the formula, and torch.compile fuses
them.
"""

from collections.abc import Callable, Iterator, Sequence
from math import log2
from typing import Any

import torch

from prims.dispatch.impl import require
from prims.harness.peers.torch.formula import (
    EAGER,
    FLOATS,
    OLD,
    Descs,
    Finish,
    Formula,
    Function,
    Prepare,
    Tensors,
    torch_dtype,
    with_post_ops,
)
from prims.kinds.attr import Attr, Quantization, Scale
from prims.kinds.operation import Operation, Product
from prims.kinds.post_ops import Sum
from prims.kinds.quantizing import scale_range
from prims.memory import DType, MemoryDesc, dtypes
from prims.memory.rounding import limits

Build = Callable[[Any, Attr, Descs], Sequence[Formula]]


def converted(build: Build, op: Any, attr: Attr, descs: Descs) -> list[Formula]:
    """The formulas that `build` gives for the problem in one floating-point type."""
    if isinstance(op, Product) or op.kind in ("moe", "rnn"):
        return list(_ahead_of_time(build, op, attr, descs))
    return list(_in_the_formula(build, op, attr, descs))


def _ahead_of_time(build: Build, op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    factors = getattr(op, "factors", ("src_layer",))
    first, result = descs[factors[0]].dtype, descs[op.result].dtype
    dtype = first if first in FLOATS else dtypes.bf16
    is_native = all(descs[name].dtype == dtype for name in (*factors, op.result))
    remark, saturates = "" if is_native else f" in {dtype}", first.is_integer or result.is_integer
    load, quantize, narrow = _loader(op, attr, descs), quantizer(op, attr), torch_dtype(dtype)
    last: dict[int, Tensors] = {}  # the formulas share the converted tensors

    def convert(t: Tensors) -> Tensors:
        if id(t) not in last:
            last[id(t)] = {**t, **load(t, narrow)}
        return last[id(t)]

    def wrapped(formula: Formula) -> Formula:
        def prepare(t: Tensors, then: Prepare = formula.prepare) -> Tensors:
            return then(convert(t))

        def finish(values: Any, t: Tensors) -> Any:
            return quantize(values.to(torch.promote_types(narrow, torch.float32)), t)

        formula = formula._replace(finish=finish, remark=remark, is_coarse=formula.is_coarse or saturates)
        return formula._replace(prepare=prepare)

    return map(wrapped, _in_one_type(build, op, attr, descs, dtype))


def _in_the_formula(build: Build, op: Operation, attr: Attr, descs: Descs) -> Iterator[Formula]:
    dtype = dtypes.f64 if any(desc.dtype.bits == 64 for desc in descs.values()) else dtypes.f32
    has_late_scale = op.has_late_scale(attr)
    early = attr.replace(scales={name: form for name, form in attr.scales.items() if name != "src"})
    load = _loader(op, early if has_late_scale else attr, descs)
    late_scale = spread("src", descs["src"], attr.scales["src"]) if has_late_scale else None
    quantize, wide = quantizer(op, attr), torch_dtype(dtype)

    def wrapped(formula: Formula) -> Formula:
        require(formula.worth_compiling, "none converts the types of a call that cannot be compiled")
        compute = formula.function
        scaled = compute if late_scale is None else lambda t: compute(t) * late_scale(t)
        fused = with_post_ops(Formula(EAGER, scaled), attr)
        finished = fused.function

        def prepare(t: Tensors) -> Tensors:
            return {**formula.prepare({**t, **load(t, wide)}), **t}

        return fused._replace(function=lambda t: quantize(finished({**t, **load(t, wide)}), t), prepare=prepare)

    found = _in_one_type(build, op, attr.replace(post_ops=()), descs, dtype)
    return map(wrapped, found[:1])


def _in_one_type(build: Build, op: Operation, attr: Attr, descs: Descs, dtype: DType) -> Sequence[Formula]:
    """`descs` gets the layouts that those formulas choose, in its own types. Inputs of 4 bits become bytes."""
    names = [name for name in (*op.tensors(), *attr.operands()) if _holds_values(op, name)]
    stated = {name: desc.with_dtype(dtype) for name, desc in (op.tensors() | attr.operands()).items() if name in names}
    steps = [
        step.replace(dtype=None) if isinstance(step, Sum) else step for step in attr.with_operands(stated).post_ops
    ]
    chosen = descs | {name: descs[name].with_dtype(dtype) for name in names}
    found = build(_restated(op, stated, dtype), attr.replace(post_ops=steps, scales={}, zero_points={}), chosen)
    for name, desc in descs.items():
        byte = dtypes.f8_e4m3 if desc.dtype.is_float else dtypes.s8
        descs[name] = chosen[name].with_dtype(byte if desc.dtype.bits == 4 and name != op.result else desc.dtype)
    return found


def _holds_values(op: Operation, name: str) -> bool:
    return name != "workspace" and op.index_range(name) is None


def _restated(op: Operation, descs: Descs, dtype: DType) -> Operation:
    """A backward descriptor also holds tensors of the forward problem that are not among its arguments."""
    fields = {name: getattr(op, name) for name in op.FIELDS if _holds_values(op, name)}
    others = {name: desc.with_dtype(dtype) for name, desc in fields.items() if isinstance(desc, MemoryDesc)}
    if "srcs" in fields:
        others["srcs"] = [descs[f"src{index}"] for index in range(len(fields["srcs"]))]  # type: ignore[assignment]
    return op.replace(**others, **({"dst_dtype": None} if "dst_dtype" in fields else {}))


def _loader(op: Operation, attr: Attr, descs: Descs) -> Callable[[Tensors, torch.dtype], Tensors]:
    """What gives the inputs' real values, (stored - zero point) * scale, in a type and with their own strides."""
    names = [name for name in (*op.tensors(), *attr.operands(), OLD) if _holds_values(op, name)]
    zero_points = {name: spread(name, descs[name], form) for name, form in attr.zero_points.items()}
    scales = {name: spread(name, descs[name], form) for name, form in attr.scales.items()}

    def real(name: str, t: Tensors, dtype: torch.dtype) -> Any:
        if name not in scales and name not in zero_points:
            return t[name].to(dtype)
        values = t[name].to(torch.promote_types(dtype, torch.float32), copy=True)
        if name in zero_points:
            values -= zero_points[name](t)
        if name in scales:
            values *= scales[name](t)
        return values.to(dtype)

    return lambda t, dtype: {name: real(name, t, dtype) for name in names if name in t}


def quantizer(op: Operation, attr: Attr) -> Finish:
    """What gives the result's stored values: real / scale + zero point, for an integer rounded and saturated."""
    name, desc = op.result, op.tensors()[op.result]
    form = attr.scales.get(name)
    scale = spread(name, desc, form) if form and not form.dynamic else None
    zero_point = spread(name, desc, attr.zero_points[name]) if name in attr.zero_points else None
    bounds = tuple(map(float, limits(desc.dtype)[:2])) if desc.dtype.is_integer or desc.dtype.bits == 8 else None
    rounds = desc.dtype.is_integer

    def quantize(values: Any, t: Tensors) -> Any:
        values = _dynamically_scaled(values, desc, form) if form and form.dynamic else values
        values = values if scale is None else values / scale(t)
        values = values if zero_point is None else values + zero_point(t)
        values = values.round() if rounds else values
        return values if bounds is None else values.clamp(*bounds)

    return quantize


def _dynamically_scaled(values: Any, desc: MemoryDesc, form: Scale) -> Any:
    """Each group over its own scale. The scales are not stored, which spares the peer a little."""
    counts, largest = form.values_by_axis("dst", desc).dims, limits(desc.dtype).highest
    groups = values.reshape([n for size, count in zip(desc.dims, counts, strict=True) for n in (count, size // count)])
    amax = groups.abs().amax(list(range(1, 2 * desc.ndim, 2)), keepdim=True)
    if form.dynamic == "amax":
        scales = (amax / largest).clamp(*scale_range(form)).to(torch_dtype(form.dtype)).float()
    else:
        exponents = (
            (amax / largest).log2().ceil() if form.dynamic == "ceil" else amax.log2().floor() - int(log2(largest))
        )
        scales = exponents.exp2().clamp(*scale_range(form))
    return (groups / scales).reshape(desc.dims)


def spread(name: str, tensor: MemoryDesc, form: Quantization) -> Function:
    """What gives a tensor's scales or zero points in f32, shaped to broadcast against it."""
    groups, key = form.varying_axes(name, tensor), name + form.SUFFIX
    shape = [size // groups.get(axis, size) for axis, size in enumerate(tensor.dims)]
    repeats = [(axis, size) for axis, size in groups.items() if size > 1]

    def values(t: Tensors) -> Any:
        found = t[key].float().reshape(shape)
        for axis, size in repeats:
            found = found.repeat_interleave(size, axis)
        return found

    return values
