"""The derivatives of a layer that is linear in src and in its weights.

Each of its three passes is differentiated by the other two, so there are derivatives of every order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prims.torch._operator import Operator

LAYERS: dict[Operator, Callable[..., tuple]] = {}  # the gradients of each forward operator


class LayerCall(NamedTuple):
    """A call of a layer's function, as its operator sees it."""

    forward: Operator
    constants: tuple
    rows: tuple[torch.Size, torch.Size, torch.Size] | None  # src and dst as matrices, and the shape of the result


class PrimsLayer(torch.autograd.Function):  # type: ignore[misc]
    """A layer with its reshapes and autocast's casts of its parameters, as one autograd node and not as seven.

    The bias is read in its own type, and the parameters' gradients are written in theirs.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, bias: Tensor | None, call: LayerCall) -> Tensor:
        (operator, ctx.constants, rows), ctx.call = call, call
        cast = weights if weights.dtype is x.dtype else weights.to(x.dtype)
        ctx.save_for_backward(x, weights, cast)
        dst = operator.routine.run(x.view(rows[0]) if rows else x, cast, bias, *ctx.constants)
        return dst.resize_(rows[2]) if rows else dst  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, diff_dst: Tensor) -> tuple:
        (x, weights, cast), (operator, _, rows) = ctx.saved_tensors, ctx.call
        cast = weights.to(x.dtype) if torch.is_grad_enabled() else cast
        if not rows:
            return *LAYERS[operator](ctx, diff_dst, x, weights, cast), None
        diff_src, *others = LAYERS[operator](ctx, diff_dst.reshape(rows[1]), x.reshape(rows[0]), weights, cast)
        return None if diff_src is None else diff_src.view_as(x), *others, None


def set_gradients(forward: Operator, backward_data: Operator, backward_weights: Operator) -> None:
    """Ties together three operators that end in the same constants:

    forward(src, weights, bias, ...) -> dst
    backward_data(diff_dst, weights, src, ...) -> diff_src, where src gives only the dims and the layout
    backward_weights(src, diff_dst, weights, has_bias, ...) -> (diff_weights, diff_bias), and likewise the weights
    """

    def save(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.constants = inputs[3:]

    def of_forward(ctx: Any, diff_dst: Tensor) -> tuple:
        src, weights = ctx.saved_tensors
        return gradients(ctx, diff_dst, src, weights, weights)

    def gradients(ctx: Any, diff_dst: Tensor, src: Tensor, weights: Tensor, cast: Tensor) -> tuple:
        for_src, for_weights, for_bias = ctx.needs_input_grad[:3]
        diff_src = backward_data(diff_dst, cast, src, *ctx.constants) if for_src else None
        if not for_weights:
            return diff_src, None, diff_dst.sum((0, *range(2, diff_dst.ndim))) if for_bias else None
        diff_weights, diff_bias = backward_weights(src, diff_dst, weights, for_bias, *ctx.constants)
        return diff_src, diff_weights, diff_bias if for_bias else None

    def of_backward_data(ctx: Any, outer: Tensor) -> tuple:
        (diff_dst, weights), (for_diff_dst, for_weights) = ctx.saved_tensors, ctx.needs_input_grad[:2]
        return (
            forward(outer, weights, None, *ctx.constants) if for_diff_dst else None,
            backward_weights(outer, diff_dst, weights, False, *ctx.constants)[0] if for_weights else None,
        )

    def of_backward_weights(ctx: Any, outer_weights: Tensor, outer_bias: Tensor) -> tuple:
        (src, diff_dst), (for_src, for_diff_dst) = ctx.saved_tensors, ctx.needs_input_grad[:2]
        has_bias, *constants = ctx.constants
        return (
            backward_data(diff_dst, outer_weights, src, *constants) if for_src else None,
            forward(src, outer_weights, outer_bias if has_bias else None, *constants) if for_diff_dst else None,
        )

    forward.set_gradient(save, of_forward)
    LAYERS[forward] = gradients
    backward_data.set_gradient(save, of_backward_data)
    backward_weights.set_gradient(save, of_backward_weights)


def weight_outputs(diff_weights: Tensor, diff_bias: Tensor, has_bias: bool) -> dict[str, Any]:
    """The keywords that make a `backward_weights` function of `prims.ops` write these two."""
    return {"bias": has_bias, "out": {"diff_weights": diff_weights} | ({"diff_bias": diff_bias} if has_bias else {})}
