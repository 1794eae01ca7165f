"""`Operator`: one definition that serves as a plain call, as an autograd node and as a `torch.library` operator.

PyTorch's dispatcher costs more than a small kernel takes, so a call goes through it only if something is watching: a
compiler, a tracer, a dispatch mode or a tensor subclass.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from prims.errors import Unimplemented
from prims.torch._routine import Function, Routine
from prims.torch._tensors import attributes

PLAIN = (torch.Tensor, torch.nn.Parameter)
OPERATORS: dict[Any, "Operator"] = {}  # by their overloads in `torch.ops.prims`

_calls = contextvars.ContextVar[list | None]("calls", default=None)


class Operator:
    """`torch.ops.prims.NAME`, which runs a routine.

    The annotations of the routine's `allocate` are the schema. Tracing runs that function alone, so the layouts that a
    compiler expects are those that it gets.
    """

    def __init__(self, name: str, routine: Routine) -> None:
        self.name, self._run, self._tensor_count = name, routine.run, routine.tensor_count
        self.routine = self.inference = routine
        self._infer: Function = routine.run
        schema = torch.library.infer_schema(routine.allocate, mutates_args=())
        self._definition = torch.library.custom_op(f"prims::{name}", self._dispatched, mutates_args=(), schema=schema)
        self._definition.register_fake(routine.allocate)
        self.registered = getattr(torch.ops.prims, name).default
        OPERATORS[self.registered] = self
        self.set_gradient(lambda ctx, inputs, output: None, self._refuse_gradient)

    def set_gradient(self, save: Function, backward: Function) -> None:
        """`save(ctx, inputs, output)` keeps what `backward(ctx, *diff_outputs)` needs.

        The latter returns a gradient, or None, for each tensor argument.
        """

        def forward(ctx: Any, *args: Any) -> Any:
            output = self._run(*args)
            save(ctx, args, output)
            return output

        def forward_by_shortcut(ctx: Any, *args: Any) -> Any:
            shortcut, addresses = args[-1]
            output = shortcut.run((None, *args[: self._tensor_count]), addresses)
            save(ctx, args[:-1], output)
            return output

        def padded_backward(ctx: Any, *diff_outputs: Any) -> tuple:
            gradients = backward(ctx, *diff_outputs)
            return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))

        # With a separate setup_context, `apply` would inspect the signature of `forward` in every call.
        methods = {"forward": forward, "backward": padded_backward, "jvp": self._refuse_tangent}
        name = "Prims" + self.name.title().replace("_", "")
        self._node: Any = type(name, (torch.autograd.Function,), {k: staticmethod(f) for k, f in methods.items()})
        # For plain tensors outside any transform, `Function.apply` itself has nothing to do but to call this.
        self._apply = super(torch.autograd.Function, self._node).apply  # type: ignore[misc]
        by_shortcut: Any = type(name, (self._node,), {"forward": staticmethod(forward_by_shortcut)})
        self.apply_shortcut = super(torch.autograd.Function, by_shortcut).apply  # type: ignore[misc]
        self._definition.register_autograd(padded_backward, setup_context=save)

    def set_inference(self, routine: Routine) -> None:
        """A routine for plain calls that gives only the first outputs, since only a backward pass reads the others."""
        self.inference = routine
        self._infer = routine.run if routine.output_count > 1 else lambda *args: (routine.run(*args),)

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.registered(*args)
        if forward_ad._current_level >= 0:  # either other path would drop a tangent without a word
            return self._node.apply(*args)
        requires_grad = False
        for tensor in args[: self._tensor_count]:
            if tensor is not None:
                if type(tensor) not in PLAIN or tensor.is_meta or not torch._C._has_storage(tensor):
                    return self.registered(*args)
                requires_grad |= tensor.requires_grad
        if is_watched():
            return self.registered(*args)
        output = self._apply(*args) if requires_grad and torch.is_grad_enabled() else self._infer(*args)
        if (calls := _calls.get()) is not None:
            calls.append((self, args, output))
        return output

    def _dispatched(self, *args: Any) -> Any:
        """The dispatcher turns tuples into lists, which cannot be part of a key."""
        return self._run(*[tuple(arg) if type(arg) is list else arg for arg in args])

    def _refuse_gradient(self, ctx: Any, *diff_outputs: Any) -> tuple:
        raise Unimplemented(f"prims::{self.name} has no gradient: for a second derivative, use PyTorch's own function")

    def _refuse_tangent(self, ctx: Any, *tangents: Any) -> tuple:
        raise Unimplemented(f"prims::{self.name} has no forward-mode derivative: use PyTorch's own function")


def operator(
    name: str, allocate: Function, outputs: Sequence[str], switches: Function = attributes
) -> Callable[[Function], Operator]:
    """Decorates the `compute` of an operator's routine."""
    return lambda compute: Operator(name, Routine(allocate, compute, outputs, switches))


@contextlib.contextmanager
def recording() -> Iterator[list[tuple[Operator, tuple, Any]]]:
    """Lists the plain calls in its block: each operator, with its arguments and its output."""
    token = _calls.set(calls := list[Any]())
    try:
        yield calls
    finally:
        _calls.reset(token)


def is_watched() -> bool:
    return _mode_count() or _is_transformed() or _is_tracing() or forward_ad._current_level >= 0


_mode_count, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_is_transformed = torch._C._are_functorch_transforms_active
