"""Seeded random problems of each kind, small enough for the emulator.

Half are plain, as a specialised implementation needs them: one type, one dense layout, and few attributes or none.
The rest mix types, blocks, gaps, odd strides and every attribute.
"""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from numpy.typing import ArrayLike

from prims.errors import InvalidArguments, unknown
from prims.kinds import post_ops, quantizing
from prims.kinds.algorithms import BINARY, ELTWISE, USE_DST
from prims.kinds.attr import NO_ATTR, SCALE_RULES, Attr, Quantization, Scale, ZeroPoint
from prims.kinds.catalog import kind_class
from prims.kinds.operation import Operation
from prims.memory import DType, DTypeLike, MemoryDesc, as_dtype, dtypes
from prims.memory.tags import Block, Tag, channels_last

Q = TypeVar("Q", bound=Quantization)

BEYOND_GRID = 65537  # a size for the hard cases: a grid's y and z stop at 65535

COMMON_TYPES = (dtypes.f32,) * 3 + (dtypes.f16, dtypes.bf16) * 2 + (dtypes.f64, dtypes.s8, dtypes.f8_e4m3)
_ODD_SIZES = (1, 2, 3, 5, 7, 8, 13, 17, 31, 33, 64, 65, 127, 130, 257, 515, 1025, 4099)
_ROUND_SIZES = (8, 16, 24, 32, 40, 64, 72, 128, 136, 256, 264, 512, 1024)

# The post-ops that are drawn. Those left out are no activations, and the hard cases of eltwise have them as post-ops.
NO_ACTIVATIONS = ("cos", "erf", "floor", "rsqrt", "sin")
_ACTIVATIONS = [alg for alg in ELTWISE if not alg.endswith(USE_DST) and alg not in NO_ACTIVATIONS]


class Problem(NamedTuple):
    op: Operation
    attr: Attr = NO_ATTR
    inputs: Mapping[str, ArrayLike] | None = None  # None for random data


class Dice(random.Random):
    """The choices for one problem."""

    def start(
        self, types: Sequence[DType] | None, is_plain: bool | None, valid: Sequence[DType] = dtypes.GENERAL
    ) -> None:
        self.is_plain = self.chance(0.5) if is_plain is None else is_plain
        self._types = types or (COMMON_TYPES if self.is_plain else (*valid, *COMMON_TYPES))
        self._dtype, self._is_channels_last = self.choice(self._types), self.chance(0.5)
        self._is_round = self.is_plain and self.chance(0.6)

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def size(self, most: int) -> int:
        """A size for an axis along which kernels vectorize or tile."""
        return self.choice([n for n in (_ROUND_SIZES if self._is_round else _ODD_SIZES) if n <= most] or [1])

    def dims(self, least_rank: int = 1, most: int = 20_000) -> list[int]:
        dims: list[int] = []
        for _ in range(self.randint(least_rank, 5)):
            dims.append(self.size(most // math.prod(dims)))
        self.shuffle(dims)
        return dims

    def broadcast(self, dims: Sequence[int]) -> list[int]:
        """Dims that broadcast to `dims`."""
        if self.chance(0.4):
            return list(dims)
        return [self.choice([size, 1]) for size in dims[self.choice([0, self.randint(0, len(dims))]) :]]

    def dtype(self) -> DType:
        return self._dtype if self.is_plain or self.chance(0.5) else self.choice(self._types)

    def tensor(self, dims: Sequence[int], is_output: bool = False, dtype: DType | None = None) -> MemoryDesc:
        dtype, rank = dtype or self.dtype(), len(dims)
        if self.is_plain or not dims or self.chance(0.3):
            return MemoryDesc(dims, dtype, channels_last(rank) if self._is_channels_last and rank > 2 else None)
        order = tuple(self.sample(range(rank), rank))
        if self.chance(0.35):
            blocks = [Block(self.randrange(rank), self.choice([2, 3, 4, 8, 16])) for _ in range(self.randint(1, 2))]
            return MemoryDesc(dims, dtype, Tag(order, tuple(blocks)))
        if self.chance(0.5):
            return MemoryDesc(dims, dtype, Tag(order))
        whole = MemoryDesc([size + self.randint(0, 2) for size in dims], dtype, Tag(order))
        strides = [stride * self.choice([1, 1, 1, 1, -1, 1 if is_output else 0]) for stride in whole.strides]
        back = sum((1 - size) * stride for size, stride in zip(dims, strides, strict=True) if stride < 0)
        return MemoryDesc(dims, dtype, strides=strides, offset=back + self.randint(0, 3))

    def output(self, op: Operation) -> Operation:
        """`op` with outputs of its own choice, unless the problem is plain."""
        kept = ("workspace", *op.FIXED_TYPES)
        names = [] if self.is_plain else [row.name for row in op.table() if row.is_output and row.name not in kept]
        return op.with_tensors({name: self.tensor(op.tensors()[name].dims, True) for name in names})

    def eltwise(self, algs: Sequence[str]) -> tuple[str, float | None, float | None]:
        alg = self.choice(algs)
        if self.chance(0.6):
            return (alg, -1.0, 1.5) if alg.startswith("clip") else (alg, None, None)
        return alg, self.choice([0.1, 0.5, 1.25]), self.choice([1.5, 2.0, 3.0])

    def attr(self, op: Operation) -> Attr:
        if self.chance(0.6 if self.is_plain else 0.25):
            return NO_ATTR
        chain = [self._post_op(op.tensors()[op.result]) for _ in range(self.randint(0, 3))]
        tensors = {row.name: op.tensors()[row.name] for row in op.table() if row.quantizable} | Attr(chain).operands()
        scales, zero_points = {}, {}
        for name, desc in tensors.items():
            if self.chance(0.5 if desc.dtype.bits <= 8 else 0.1):
                scales[name] = self._form(Scale, desc, ("f32", "f32", "f16", "bf16"))
            if desc.dtype.is_integer and not self.is_plain and self.chance(0.4):
                zero_points[name] = self._form(ZeroPoint, desc, ("s32", desc.dtype.name.replace("s64", "s16")))
        attr = Attr(chain, scales, zero_points)
        return attr if self.is_plain else self._narrowing(op, attr)

    def _narrowing(self, op: Operation, attr: Attr) -> Attr:
        """Now and then a dynamic scale or stochastic rounding, where the problem can have it."""
        changes: list[dict[str, Any]] = [{"rounding": "stochastic"}]
        if form := attr.scales.get(op.result):
            rule = SCALE_RULES[op.tensors()[op.result].size % len(SCALE_RULES)]
            form = form.replace(dynamic=rule, dtype=form.dtype if rule == "amax" else "e8m0")
            changes.append({"scales": {**attr.scales, op.result: form}})
        for change, probability in zip(changes, (0.1, 0.6), strict=False):
            with contextlib.suppress(InvalidArguments):
                quantizing.arguments(op, changed := attr.replace(**change))
                attr = changed if self.chance(probability) else attr
        return attr

    def _post_op(self, result: MemoryDesc) -> post_ops.PostOp:
        what = self.choice(["eltwise", "eltwise", "binary", "binary", "sum", "prelu"])
        if what == "eltwise":
            return post_ops.Eltwise(*self.eltwise(_ACTIVATIONS + ["relu"] * 8))
        if what == "sum":
            return post_ops.Sum(self.choice([1, 1, 0.5, -2, 0]), self.choice([0, 3]) * result.dtype.is_integer)
        operand = self.tensor(self.broadcast(result.dims))
        if what == "prelu":
            return post_ops.Prelu(operand)
        alg = self.choice(BINARY + ("add", "mul") * 4)
        condition = self.tensor(self.broadcast(result.dims), dtype=dtypes.s8) if alg == "select" else None
        return post_ops.Binary(alg, operand, condition=condition)

    def _form(self, cls: type[Q], desc: MemoryDesc, types: Sequence[str]) -> Q:
        axes = self.sample(range(desc.ndim), min(desc.ndim, self.choice([0, 1] if self.is_plain else [0, 1, 1, 2])))
        if self.is_plain:
            return cls(axes)
        groups = [self.choice([n for n in (1, 1, 2, 4, 5, 8, 32) if desc.dims[axis] % n == 0]) for axis in axes]
        return cls(axes, groups, self.choice(types))


def problems(
    kind: str,
    count: int | None = None,
    *,
    seed: int = 0,
    dtypes: Sequence[DTypeLike] | None = None,
    plain: bool | None = None,
    attributes: bool = True,
) -> Iterator[Problem]:
    """`count` problems of a kind, in all of its passes, or by default an endless stream. A seed gives the same ones
    on every machine. `dtypes` limits the types drawn, and `plain` chooses between the two sorts of problem."""
    if kind not in _generators:
        raise unknown("kind with a problem generator", kind, _generators)
    dice, types = Dice(f"{kind} {seed}"), [as_dtype(dtype) for dtype in dtypes or ()]

    def one(_: int) -> Problem:
        dice.start(types, plain, kind_class(kind).DTYPES)
        op = _generators[kind](dice)
        if kind in (
            "composite",
            "fused",
            "rope_qkv",
            "zero_pad",
        ):  # they draw their own outputs, and take no attributes
            return Problem(op)
        op = dice.output(op)
        return Problem(op, dice.attr(op) if attributes and kind != "filter" else NO_ATTR)

    return map(one, itertools.count() if count is None else range(count))


Generator = Callable[[Dice], Operation]
G = TypeVar("G", bound=Generator)
_generators: dict[str, Generator] = {}


def register_generator(kind: str) -> Callable[[G], G]:
    """A decorator for the function that draws an operation of `kind`. Outputs and attributes are drawn for it."""

    def register(generator: G) -> G:
        _generators[kind] = generator
        return generator

    return register
