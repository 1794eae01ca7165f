"""The matrix products: matmul, gemm, the gated MLP, the mixture of experts and inner product."""

from collections.abc import Sequence
from typing import Any

from prims.kinds.gemm.gated_mlp import GatedMlp
from prims.kinds.gemm.gemm import Gemm
from prims.kinds.gemm.grouped_matmul import GroupedMatmul
from prims.kinds.gemm.inner_product import InnerProduct
from prims.kinds.gemm.matmul import Matmul
from prims.kinds.gemm.moe import Moe
from prims.memory import DTypeLike
from prims.memory.desc import integers
from prims.ops._call import call, forward
from prims.ops._layers import backward_data, backward_weights, weight_gradients
from prims.ops.sparse import is_sparse, sparse_matmul

_matmul = forward(Matmul)
_grouped_matmul = forward(GroupedMatmul)
_moe = forward(Moe, "activation")
_gemm = forward(Gemm, "alpha", "beta", "transa", "transb")
_gated_mlp = forward(GatedMlp, "activation")
_inner_product = forward(InnerProduct)


def matmul(
    src: Any,
    weights: Any,
    bias: Any = None,
    *,
    offsets: Any = None,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """src @ weights + bias. Both factors have two or more dims; batch dims and the bias broadcast.

    With `offsets` it is `grouped_matmul`, and with a sparse factor `sparse_matmul`.
    """
    if offsets is not None:
        return grouped_matmul(src, weights, offsets, bias, out=out, dtype=dtype, **options)
    if is_sparse(src) or is_sparse(weights):
        return sparse_matmul(src, weights, bias, out=out, dtype=dtype, **options)
    return call(_matmul, (dtype,), {"src": src, "weights": weights, "bias": bias, "dst": out}, **options)


def grouped_matmul(
    src: Any, weights: Any, offsets: Any, bias: Any = None, *, out: Any = None, dtype: DTypeLike = None, **options: Any
) -> Any:
    """A matmul for each of the G groups whose ends are `offsets`, plus that group's row of the bias.

    [total, K] @ [G, K, N] gives [total, N], and [M, total] @ [total, N] gives [G, M, N].
    """
    arrays = {"src": src, "weights": weights, "offsets": offsets, "bias": bias, "dst": out}
    return call(_grouped_matmul, (dtype,), arrays, **options)


def gemm(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    transa: bool | str = False,
    transb: bool | str = False,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """out = alpha * (op(a) @ op(b) + bias) + beta * out. The leading dimensions are the arrays' strides."""
    return call(_gemm, (dtype, alpha, beta, transa, transb), {"a": a, "b": b, "bias": bias, "dst": out}, **options)


def gated_mlp(
    src: Any,
    weights_gate: Any,
    weights_up: Any,
    weights_down: Any,
    *,
    activation: str = "swish",
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """(activation(src @ weights_gate) * (src @ weights_up)) @ weights_down, with swish, gelu_erf or gelu_tanh."""
    weights = {"weights_gate": weights_gate, "weights_up": weights_up, "weights_down": weights_down}
    return call(_gated_mlp, (dtype, activation), {"src": src, **weights, "dst": out}, **options)


def moe(
    src: Any,
    weights_gate: Any,
    weights_up: Any,
    weights_down: Any,
    expert_ids: Any,
    expert_weights: Any,
    *,
    activation: str = "swish",
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """For each token of src [..., IC], the `gated_mlp` of its experts [..., k], summed with `expert_weights`.

    The gate and up weights are [E, IC, OC], and the down weights [E, OC, IC].
    """
    weights = {"weights_gate": weights_gate, "weights_up": weights_up, "weights_down": weights_down}
    routing = {"expert_ids": expert_ids, "expert_weights": expert_weights}
    return call(_moe, (dtype, activation), {"src": src, **weights, **routing, "dst": out}, **options)


def inner_product(
    src: Any, weights: Any, bias: Any = None, *, out: Any = None, dtype: DTypeLike = None, **options: Any
) -> Any:
    """The fully connected layer: src [N, IC, ...] and weights [OC, IC, ...] give [N, OC]."""
    return call(_inner_product, (dtype,), {"src": src, "weights": weights, "bias": bias, "dst": out}, **options)


def inner_product_backward_data(
    diff_dst: Any,
    weights: Any,
    src_shape: Sequence[int] | None = None,
    *,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """The gradient of `inner_product` with respect to src, whose shape follows from the other two."""
    shape = None if src_shape is None else integers("src_shape", src_shape)
    arrays = {"diff_dst": diff_dst, "weights": weights, "diff_src": out}
    return call(backward_data, (dtype, InnerProduct, shape), arrays, **options)


def inner_product_backward_weights(
    src: Any,
    diff_dst: Any,
    weights_shape: Sequence[int] | None = None,
    *,
    bias: bool = False,
    out: Any = None,
    dtype: DTypeLike = None,
    **options: Any,
) -> Any:
    """The gradient of `inner_product` with respect to the weights, or with `bias=True` (diff_weights, diff_bias)."""
    shape = None if weights_shape is None else integers("weights_shape", weights_shape)
    arrays = {"src": src, "diff_dst": diff_dst} | weight_gradients(out, bias)
    return call(backward_weights, (dtype, InnerProduct, shape, bias), arrays, **options)
