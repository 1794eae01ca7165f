"""Reading and editing an FX graph whose nodes carry fake tensors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from prims.torch._tensors import FLOATS
from prims.torch.backend.layouts import tensors_of

aten = torch.ops.aten


def insert(beside: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node right after `beside`, whose source line and checkpoint it shares."""
    with beside.graph.inserting_after(beside):
        node = beside.graph.call_function(target, args, kwargs)
    node.meta = {**beside.meta, "val": target(*map_arg(args, lambda each: each.meta["val"]), **kwargs)}
    return node


def parent_of(node: Node) -> Any:
    """What it is a view of, or None."""
    if node.target is operator.getitem:
        return node.args[0] if parent_of(node.args[0]) is not None else None  # type: ignore[arg-type]
    is_view = getattr(node.target, "is_view", False) or node.target in (aten._unsafe_view.default, aten.copy_.default)
    return node.args[0] if is_view and isinstance(node.args[0], Node) else None  # `_conj` may be given a number


def base_of(node: Node) -> Node:
    return before(node, lambda each: parent_of(each) is not None)


def set_result(node: Node, position: int, fake: torch.Tensor) -> None:
    node.meta["val"] = tuple([fake if i == position else each for i, each in enumerate(node.meta["val"])])
    for item in items_of(node, position):
        item.meta["val"] = fake


def arguments(node: Node) -> dict[str, Any]:
    """By their names in the schema, with the defaults."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    positional = dict(zip([each.name for each in schema], node.args, strict=False))
    return {each.name: each.default_value for each in schema} | positional | dict(node.kwargs)


def items_of(node: Node, *positions: int) -> list[Node]:
    return [user for user in node.users if user.target is operator.getitem and user.args[1] in positions]


def readers_of(node: Node, *positions: int) -> Sequence[Node]:
    """The nodes that read any of these results."""
    return list(dict.fromkeys(reader for item in items_of(node, *positions) for reader in item.users))


def statistics_dtype(node: Node) -> torch.dtype:
    return torch.promote_types(tensors_of(node)[0].dtype, torch.float32)


def retype(node: Node, position: int, dtype: torch.dtype) -> None:
    set_result(node, position, torch.empty_like(node.meta["val"][position], dtype=dtype))


def is_cast(node: Any) -> bool:
    if node.target != aten._to_copy.default:
        return False
    before, after = node.args[0].meta["val"], node.meta["val"]
    return before.device == after.device and before.dtype in FLOATS and after.dtype in FLOATS


def is_widening(node: Any) -> bool:
    return is_cast(node) and node.args[0].meta["val"].itemsize < node.meta["val"].itemsize


def before(node: Any, is_skipped: Callable[[Node], bool]) -> Any:
    while is_skipped(node):
        node = node.args[0]
    return node


def sole_user(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def chain_from(node: Node, is_link: Callable[[Node], bool]) -> list[Node]:
    """The node, and then each sole user for as long as it is a link."""
    chain = [node]
    while (user := sole_user(chain[-1])) is not None and is_link(user):
        chain.append(user)
    return chain
