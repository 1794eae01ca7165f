"""Zero-copy views: one operation's arguments, attributes and temporaries, seen as those of another."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

import prims
from prims import post_ops
from prims.dispatch.impl import Declined
from prims.kinds.attr import MAX_POST_OPS, Quantization

Q = TypeVar("Q", bound=Quantization)


class View(NamedTuple):
    """An argument under other axes. Each merges some of the argument's, outermost first, or none for a size of 1."""

    name: str
    axes: Sequence[Sequence[int]]
    groups: int = 1  # if more, the argument's axis 0 counts as two: this many groups, and the index within one

    @staticmethod
    def permuted(name: str, order: Sequence[int]) -> "View":
        return View(name, [[axis] for axis in order])

    def of(self, desc: prims.MemoryDesc) -> prims.MemoryDesc:
        """Declines if that would need a copy."""
        desc = self._split(desc)
        dims = [math.prod(desc.dims[axis] for axis in merged) for merged in self.axes]
        try:
            return desc.permute(self._order).reshape(dims)
        except prims.InvalidArguments:
            raise Declined(f"{self.name} is {desc}, which has no view that merges its axes as {self.axes}") from None

    def of_operand(self, desc: prims.MemoryDesc, result: prims.MemoryDesc) -> prims.MemoryDesc:
        """The same view of a tensor that broadcasts to the argument, which is `result`."""
        dims, whole = self._split(desc).dims, self._split(result).dims
        for merged in self.axes:
            is_shared = {dims[axis] == 1 for axis in merged if whole[axis] > 1}
            prims.require(len(is_shared) < 2, "{} {} broadcasts along only some of {}", self.name, desc.dims, merged)
        return self.of(desc)

    def of_form(self, form: Q, desc: prims.MemoryDesc) -> Q:
        """The form under which the same array of scales or zero points fits the view."""
        varying = form.varying_axes(self.name, desc)
        if self.groups > 1:
            prims.require(varying.get(0, 1) == 1, "{}{} has blocks along the groups", self.name, form.SUFFIX)
            varying = ({0: 1} if 0 in varying else {}) | {axis + 1: size for axis, size in varying.items()}
            desc = self._split(desc)
        axes = [next(new for new, merged in enumerate(self.axes) if axis in merged) for axis in varying]
        is_intact = axes == sorted(axes) and not any(self._merges(new, desc) for new in axes)
        prims.require(is_intact, "{}{} varies along axes {}, which would move", self.name, form.SUFFIX, form.axes)
        return form.replace(axes=axes, groups=varying.values())

    def is_reversible(self, desc: prims.MemoryDesc) -> bool:
        """Whether every layout of the view is one of the argument."""
        return self.groups == 1 and not any(self._merges(new, desc) for new in range(len(self.axes)))

    def reversed(self, seen: prims.MemoryDesc, desc: prims.MemoryDesc) -> prims.MemoryDesc:
        """The layout of the argument whose view is `seen`."""
        order = self._order
        return seen.reshape([desc.dims[axis] for axis in order]).permute([*map(order.index, range(desc.ndim))])

    @property
    def _order(self) -> list[int]:
        return [axis for merged in self.axes for axis in merged]

    def _split(self, desc: prims.MemoryDesc) -> prims.MemoryDesc:
        if self.groups == 1:
            return desc
        groups = min(self.groups, desc.dims[0])  # an operand may broadcast along the axis
        try:
            return desc.reshape(groups, desc.dims[0] // groups, *desc.dims[1:])
        except prims.InvalidArguments:
            raise Declined(f"{self.name} is {desc}, whose blocks straddle its {groups} groups") from None

    def _merges(self, new: int, desc: prims.MemoryDesc) -> bool:
        return sum(desc.dims[axis] != 1 for axis in self.axes[new]) > 1


@dataclass(frozen=True)
class TensorView:
    """A tensor whose first element is at `place`, in an argument or in the scratchpad."""

    place: prims.Arg | prims.Scratch
    desc: prims.MemoryDesc

    @property
    def dims(self) -> tuple[int, ...]:
        return self.desc.dims

    def __getitem__(self, index: Any) -> Self:
        """As in NumPy, with integers, slices of step 1, and None for a new axis."""
        axes, kept, offset = list(zip(self.dims, self.desc.strides, strict=True)), [], 0
        for item in index if isinstance(index, tuple) else (index,):
            size, stride = (1, 0) if item is None else axes.pop(0)
            if item is None or item == slice(None):  # a whole axis, whose size may stay symbolic
                kept.append((size, stride))
                continue
            span = range(size)[item]
            offset += stride * (span if isinstance(span, int) else span.start)
            kept += [] if isinstance(span, int) else [(len(span), stride)]
        place = self.place._replace(offset=self.place.offset + offset * self.desc.dtype.itemsize)
        return replace(self, place=place).restrided(kept + axes)

    def restrided(self, axes: Sequence[tuple[int, int]]) -> Self:
        """With these sizes and strides."""
        dims, strides = zip(*axes, strict=True)
        return replace(self, desc=prims.MemoryDesc(dims, self.desc.dtype, strides=strides))

    def reshape(self, *dims: int) -> Self:
        return replace(self, desc=self.desc.reshape(dims))

    def permute(self, *axes: int) -> Self:
        return replace(self, desc=self.desc.permute(axes))

    def seen_as(self, view: View) -> Self:
        return replace(self, desc=view.of(self.desc))


class Stage(NamedTuple):
    """A problem to nest, and the place of each of its arguments."""

    op: prims.Operation
    attr: prims.Attr
    args: Mapping[str, prims.Arg | prims.Scratch]
    undecided: Mapping[str, View]  # the arguments whose layout its implementation chooses


class Outer:
    """A problem that others compute. `descs` has the kind's default layout for each `any`."""

    def __init__(self, op: prims.Operation, attr: prims.Attr) -> None:
        self.op, self.attr, self.descs = op, attr, prims.resolve_layouts(op, attr)

    def whole(self, name: str, extra_axes: int = 0) -> View:
        """An argument as it is, or with more axes of size 1 behind its own."""
        return View(name, [[axis] for axis in range(self.descs[name].ndim)] + [[]] * extra_axes)

    def stage(
        self,
        describe: Callable[..., prims.Operation],
        places: Mapping[str, View | TensorView],
        first: Sequence[post_ops.PostOp] = (),
        operands: Mapping[str, TensorView] | None = None,
    ) -> Stage:
        """The problem `describe(**descs)` on these arguments, with their scales and zero points.

        Its post-ops are `first`, which may read `operands`. The stage that writes the result takes the outer
        problem's alpha, beta and post-ops too.
        """
        views = {name: place for name, place in places.items() if isinstance(place, View)}
        undecided = {name: view for name, view in views.items() if self._leaves_open(name, view)}
        descs = {name: place.desc for name, place in places.items() if isinstance(place, TensorView)}
        descs |= {name: view.of(self.descs[view.name]) for name, view in views.items()}
        descs |= {name: descs[name].with_format("any") for name in undecided}

        chain, seen = list(first), {name: (view, self.descs[view.name]) for name, view in views.items()}
        for view in views.values():
            if view.name == self.op.result:
                chain += self.blend() + [self._post_op(post_op, view, seen) for post_op in self.attr.post_ops]
        prims.require(len(chain) <= MAX_POST_OPS, "alpha and beta would make {} post-ops", len(chain))

        temporaries = {**places, **(operands or {})}.items()
        args: dict[str, prims.Arg | prims.Scratch] = {name: prims.Arg(view.name) for name, (view, _) in seen.items()}
        args |= {name: place.place for name, place in temporaries if isinstance(place, TensorView)}
        forms: dict[str, dict[str, Quantization]] = {"scales": {}, "zero_points": {}}
        for field, found in forms.items():
            for name, (view, desc) in seen.items():
                if form := getattr(self.attr, field).get(view.name):
                    extra = desc.ndim - self.descs[view.name].ndim  # an operand has gained the result's rank
                    form = form.replace(axes=[axis + extra if axis >= 0 else axis for axis in form.axes])
                    found[name], args[name + form.SUFFIX] = view.of_form(form, desc), prims.Arg(view.name + form.SUFFIX)
        attr = self.attr.replace(post_ops=chain, precomputed_reductions=None, **forms)
        return Stage(describe(**descs), attr, args, undecided)

    def _leaves_open(self, name: str, view: View) -> bool:
        """Forward weights given as `any` are packed ahead of time, in whatever layout the nested kernel likes best."""
        asked = self.op.tensors()[view.name]
        return asked.is_any and name == "weights" and self.op.is_forward and view.is_reversible(asked)

    def blend(self) -> list[post_ops.PostOp]:
        """Alpha and beta as post-ops."""
        alpha, beta = self.op.blend
        scaling: list[post_ops.PostOp] = [post_ops.Eltwise("linear", alpha, -0.0)] if alpha != 1 else []
        return scaling + ([post_ops.Sum(beta)] if beta != 0 else [])

    def _post_op(
        self, post_op: post_ops.PostOp, result: View, seen: dict[str, tuple[View, prims.MemoryDesc]]
    ) -> post_ops.PostOp:
        """`post_op` on views of its operands, which join `seen` under names that no nested kind has."""
        if not isinstance(post_op, post_ops.Binary | post_ops.Prelu):
            return post_op
        whole, name = self.descs[result.name], f"operand{len(seen)}"

        def operand(suffix: str) -> prims.MemoryDesc:
            view = result._replace(name=f"{post_op.name}{suffix}")
            desc = self.descs[view.name].expand_rank(whole.ndim)
            seen[name + suffix] = view, desc
            return view.of_operand(desc, whole)

        if isinstance(post_op, post_ops.Binary) and post_op.condition is not None:
            return post_op.replace(desc=operand(""), name=name, condition=operand("_condition"))
        return post_op.replace(desc=operand(""), name=name)
