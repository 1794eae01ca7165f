"""Matmul, gemm, inner product and the gated MLP, which PyTorch hands to cuBLAS."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from prims.dispatch.impl import require
from prims.harness.peers.torch.formula import (
    EAGER,
    OLD,
    Descs,
    Formula,
    Function,
    Prepare,
    Tensors,
    activation,
    require_one_float_type,
    torch_dtype,
    with_post_ops,
)
from prims.harness.peers.torch.quantization import quantizer, spread
from prims.kinds import post_ops
from prims.kinds.attr import Attr
from prims.memory import dtypes


def matmul(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    _use_default_layouts(op, descs, *op.factors)
    if op.src.dtype.is_integer:
        yield _int8_matmul(op, attr)
        return
    if op.src.dtype.bits == 8:
        yield with_post_ops(_scaled_matmul(op, attr, descs), attr)
        return
    require(not attr.scales, "none takes scales with wide operands")
    require_one_float_type(op)
    is_column_major = op.dst.ndim == 2 and descs["dst"].axis_order == (1, 0)
    _, n, k = op.mnk
    if (
        op.weights.size == k * n
        and not is_column_major
        and (op.bias is None or op.bias.dims[-1:] == (op.bias.size,) == (n,))
    ):
        yield from _linear(attr, op.bias is not None, lambda t: t["src"], functools.partial(_as_linear_layer, k, n))
        return

    def multiply(t: Tensors) -> Any:
        if "bias" in t and t["src"].ndim == t["weights"].ndim == 2 and not is_column_major:
            return torch.addmm(t["bias"], t["src"], t["weights"])
        result = (t["weights"].T @ t["src"].T).T if is_column_major else t["src"] @ t["weights"]
        return result + t["bias"] if "bias" in t else result

    yield with_post_ops(Formula("cuBLAS", multiply, worth_compiling=False), attr)


def _as_linear_layer(k: int, n: int, t: Tensors) -> Tensors:
    """One matrix, so that PyTorch folds src's batch into M, and a vector, which cuBLASLt adds in its epilogue."""
    return {**t, "weights": t["weights"].reshape(k, n).T, **({"bias": t["bias"].reshape(n)} if "bias" in t else {})}


def _linear(attr: Attr, has_bias: bool, rows: Function, prepare: Prepare) -> Iterator[Formula]:
    """`prepare` leaves the weights as [N, K], and `rows` gives src as [..., K]."""

    def linear(t: Tensors) -> Any:
        return functional.linear(rows(t), t["weights"], t.get("bias"))

    def linear_relu(t: Tensors) -> Any:
        return torch._addmm_activation(t["bias"], rows(t).flatten(0, -2), t["weights"].T)

    def add_in_place(t: Tensors) -> Any:
        return t[OLD].view(-1, len(t["weights"])).addmm_(rows(t).flatten(0, -2), t["weights"].T, beta=beta)

    def with_own_dst(t: Tensors) -> Tensors:
        return {**prepare(t), OLD: t[OLD].clone(memory_format=torch.contiguous_format)}

    yield with_post_ops(Formula("cuBLAS", linear, worth_compiling=False, prepare=prepare), attr)
    match attr.post_ops:
        case (post_ops.Eltwise(alg="relu", alpha=0),) if has_bias:
            yield Formula("cuBLASLt fused", linear_relu, worth_compiling=False, prepare=prepare)
        case (post_ops.Sum(scale=beta, zero_point=0),) if beta and not has_bias:
            yield Formula("cuBLAS fused", add_in_place, worth_compiling=False, prepare=with_own_dst)


def _int8_matmul(op: Any, attr: Attr) -> Formula:
    _, n, k = op.mnk
    is_plain = op.src.dtype == op.weights.dtype == dtypes.s8 and op.weights.size == k * n
    require(is_plain, "torch._int_mm takes s8 factors and no batch of weights")
    require(not any(op.scales_on_load(name, attr) for name in op.factors), "torch._int_mm takes no scales along K")
    require(op.dst.size > 16 * n and n % 8 == k % 8 == 0, "torch._int_mm needs M > 16, and N and K multiples of 8")
    dims = op.dst.dims

    def multiply(t: Tensors) -> Any:
        return torch._int_mm(t["src"].reshape(-1, k), t["weights"].reshape(k, n)).view(dims)

    if op.dst.dtype == dtypes.s32 and op.bias is None and not (attr.scales or attr.post_ops):
        return Formula("cuBLASLt", multiply, worth_compiling=False)
    require(attr.scales.keys() <= {*op.factors, "dst"}, "none takes scales on the operands of post-ops")
    scales = [spread(name, op.tensors()[name], attr.scales[name]) for name in op.factors if name in attr.scales]

    def scaled(t: Tensors) -> Any:
        result = multiply(t).float()
        for scale in scales:
            result = result * scale(t)
        return result + t["bias"] if "bias" in t else result

    fused, quantize = with_post_ops(Formula(EAGER, scaled), attr).function, quantizer(op, attr)
    return Formula(EAGER, lambda t: quantize(fused(t), t))


def _scaled_matmul(op: Any, attr: Attr, descs: Descs) -> Formula:
    require(op.weights.dtype.is_float and op.weights.dtype.bits == 8, "torch._scaled_mm takes two fp8 factors")
    require(op.dst.ndim == 2, "only 2-D fp8 GEMMs with scales have one")
    forms = {name: scale.groups_by_axis(name, descs[name]) for name, scale in attr.scales.items()}
    in_blocks = forms == {"src": {0: 1, 1: 128}, "weights": {0: 128, 1: 128}}
    require(
        in_blocks or forms in ({"src": {0: 1}, "weights": {1: 1}}, {"src": {}, "weights": {}}),
        "torch._scaled_mm needs a scale for each operand, for each row and column, or for 1x128 and 128x128 blocks",
    )
    m, _, k = op.mnk
    require(not in_blocks or (m % 4, k % 512) == (0, 0), "cuBLASLt's block scales need M % 4 == 0 and K % 512 == 0")

    def arrange_scales(t: Tensors) -> Tensors:
        """cuBLASLt reads both tables of block scales column by column."""
        rows, columns = t["src_scale"], t["weights_scale"]
        if in_blocks:
            return {**t, "src_scale": rows.T.contiguous().T, "weights_scale": columns.T.contiguous().T}
        return {**t, "src_scale": rows.view(-1, 1), "weights_scale": columns.view(1, -1)}

    def multiply(t: Tensors) -> Any:
        return torch._scaled_mm(
            t["src"],
            t["weights"],
            t["src_scale"],
            t["weights_scale"],
            bias=t.get("bias"),
            out_dtype=torch_dtype(op.dst.dtype),
            use_fast_accum=attr.accumulation in ("relaxed", "any") and not in_blocks,
        )

    return Formula("torch._scaled_mm", multiply, worth_compiling=False, prepare=arrange_scales)


def gemm(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    require_one_float_type(op)
    require(op.dst.ndim == 2, "torch.addmm takes no batch")
    require(op.beta == 0 or (op.bias is None and not attr.post_ops), "torch.addmm adds a bias or dst, and no more")
    _use_default_layouts(op, descs, *op.factors)
    alpha, beta, transa, transb, has_bias = op.alpha, op.beta, op.transa, op.transb, op.bias is not None
    dims, strides = descs["dst"].dims, descs["dst"].strides

    def multiply(t: Tensors) -> Any:
        a, b = t["a"].T if transa else t["a"], t["b"].T if transb else t["b"]
        if has_bias:
            return torch.addmm(t["bias"], a, b, alpha=alpha, beta=alpha)
        return (t["dst"] if beta != 0 else a.new_empty_strided(dims, strides)).addmm_(a, b, alpha=alpha, beta=beta)

    def with_old_dst(t: Tensors) -> Tensors:
        return {**t, "dst": t[OLD].clone()} if beta != 0 else t

    yield with_post_ops(Formula("cuBLAS", multiply, worth_compiling=False, prepare=with_old_dst), attr)


def inner_product(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    """Features are flattened in the order in which the weights, or their gradient, store them."""
    require_one_float_type(op)
    name = "diff_weights" if op.prop == "backward_weights" else "weights"
    if op.tensors()[name].is_any and op.src.ndim == 2:
        _use_default_layouts(op, descs, name)
    order = [0, *[axis for axis in descs[name].axis_order if axis]]
    sizes, back = [op.src.dims[axis] for axis in order[1:]], [order.index(axis) for axis in range(len(order))]

    def flat(tensor: Any) -> Any:
        return tensor.permute(order).flatten(1)

    if op.is_forward:
        has_bias = op.bias is not None
        yield from _linear(attr, has_bias, lambda t: flat(t["src"]), lambda t: {**t, "weights": flat(t["weights"])})
        return

    def backward_data(t: Tensors) -> Any:
        return (t["diff_dst"] @ flat(t["weights"])).unflatten(1, sizes).permute(back)

    def backward_weights(t: Tensors) -> Any:
        if op.diff_bias is not None:
            t["diff_dst"].sum(0)  # timed, though only the result is compared
        return (t["diff_dst"].T @ flat(t["src"])).unflatten(1, sizes).permute(back)

    require(op.diff_bias is None or not attr.post_ops, "a compiler would drop diff_bias from a fused formula")
    function = backward_data if op.prop == "backward_data" else backward_weights
    yield with_post_ops(Formula("cuBLAS", function, worth_compiling=False), attr)


def gated_mlp(op: Any, attr: Attr, descs: Descs) -> Iterator[Formula]:
    """Weights given as `any` have the layout of a Linear layer's, whose transpose they are."""
    require_one_float_type(op)
    _use_default_layouts(op, descs, *op.factors)
    gate = activation(op.gate)

    def mlp(t: Tensors) -> Any:
        return (gate(t["src"] @ t["weights_gate"]) * (t["src"] @ t["weights_up"])) @ t["weights_down"]

    yield with_post_ops(Formula(EAGER, mlp), attr)


def _use_default_layouts(op: Any, descs: Descs, *names: str) -> None:
    descs |= {name: op.default_layout(name, {}) for name in names if op.tensors()[name].is_any}
