"""`explain`: what the back end makes of a model."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.graph.schedule import schedule_of
from prims.runtime.engine import Engine
from prims.runtime.target import Target
from prims.torch.backend.compiled import Compiled
from prims.torch.backend.compiler import Compiler
from prims.torch.backend.partition import Program


def explain(
    model: Callable[..., Any],
    /,
    *args: Any,
    options: Mapping[str, Any] | None = None,
    target: Target | str | None = None,
    **kwargs: Any,
) -> str:
    """What runs on prims under `torch.compile(model, backend="prims", options=...)`, what stays on PyTorch, and why.

    It runs the model once, and its backward pass if a result needs a gradient. Buffers, gradients and the random
    generators are left as they were. With a `target`, the steps are those that it would run.
    """
    where = Target.named(target) if isinstance(target, str) else target
    passes = trace_passes(model, args, kwargs, options or {})
    sections = [_section(f"graph {number}, {name}", each, where) for number, (name, each) in enumerate(passes, 1)]
    return "\n\n".join(sections) or "Dynamo found no graph: all of it runs on PyTorch"


def trace_passes(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]
) -> list[tuple[str, Program]]:
    """Each program that one step runs, with the name of its pass."""
    programs: dict[int, tuple[str, Program]] = {}

    class Recorded(Compiled):
        def program(self, args: Sequence[Any]) -> Program:
            found = super().program(args)
            programs[id(found)] = "backward" if self.graph.is_backward else "forward", found
            return found

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        return Compiler(options, Recorded).compile(module, inputs)

    model = getattr(model, "_orig_mod", model)
    limits = dict.fromkeys(("cache_size_limit", "accumulated_cache_size_limit"), 2**31)  # each call is a back end
    with _restored(model), torch._dynamo.config.patch(limits):
        results = tree_leaves(torch.compile(model, backend=backend)(*args, **kwargs))
        if results := [each for each in results if isinstance(each, Tensor) and each.grad_fn]:
            torch.autograd.grad(results, _leaves(results), [*map(torch.ones_like, results)], allow_unused=True)
    return list(programs.values())


@contextlib.contextmanager
def _restored(model: Any) -> Iterator[None]:
    buffers = [(each, each.clone()) for each in model.buffers()] if isinstance(model, torch.nn.Module) else []
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        for buffer, values in buffers:
            buffer.detach().copy_(values)


def _leaves(results: Sequence[Tensor]) -> list[Tensor]:
    """The tensors whose gradients `backward` would accumulate."""
    nodes: dict[Any, None] = {}
    stack: list[Any] = [each.grad_fn for each in results]
    while stack:
        if (node := stack.pop()) is not None and node not in nodes:
            nodes[node] = None
            stack += [following for following, _ in node.next_functions]
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _section(title: str, program: Program, target: Target | Engine | None) -> str:
    count = len(program.segments)
    lines = [f"{title}: {program.lowered} operators on prims, {len(program.left)} on PyTorch, {count} replays"]
    for left, times in collections.Counter(program.left).items():
        place = "inside a replay" if left.is_replayed else "outside the replays"
        lines.append(f"  on PyTorch, {place}: {times} x {left.target}, since {left.reason}")
    for number, segment in enumerate(program.segments, 1):
        schedule = schedule_of(PrimitiveDesc(segment.graph, target or segment.engine))
        lines.append(f"replay {number}: {schedule.explain()}")
    return "\n".join(lines)
