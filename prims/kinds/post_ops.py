"""Operations fused after a primitive's own, in the order listed. Available as `prims.post_ops`."""

from prims.errors import InvalidArguments
from prims.kinds.algorithms import BINARY, choice, eltwise_constants
from prims.kinds.frozen import Frozen, integer, real
from prims.kinds.operation import tensor
from prims.memory import DType, DTypeLike, MemoryDesc, as_dtype

__all__ = ["Binary", "Eltwise", "PostOp", "Prelu", "Sum"]


class Eltwise(Frozen):
    """x = f(x)."""

    alg: str
    alpha: float
    beta: float

    def __init__(self, alg: str, alpha: float | None = None, beta: float | None = None) -> None:
        alg, alpha, beta = eltwise_constants(alg, alpha, beta)
        self._set(alg=alg, alpha=alpha, beta=beta)


class Sum(Frozen):
    """x += scale * (the destination's old value - zero_point). With a scale of 0 the destination is not read.

    `dtype` reinterprets the old value's bits.
    """

    scale: float
    zero_point: int
    dtype: DType | None

    def __init__(self, scale: float = 1.0, zero_point: int = 0, dtype: DTypeLike = None) -> None:
        dtype = None if dtype is None else as_dtype(dtype)
        self._set(scale=real("scale", scale), zero_point=integer("zero_point", zero_point), dtype=dtype)


class Binary(Frozen):
    """x = x `alg` operand, where the operand broadcasts to the destination and is passed to `execute` as `name`.

    The default name is `post_op0`, `post_op1`..., by position. "select" keeps x where `condition` is not zero and
    takes the operand elsewhere; that tensor is passed as `{name}_condition`.
    """

    alg: str
    desc: MemoryDesc
    name: str | None
    condition: MemoryDesc | None

    def __init__(
        self, alg: str, desc: MemoryDesc, name: str | None = None, *, condition: MemoryDesc | None = None
    ) -> None:
        alg = choice("binary algorithm", alg, BINARY)
        if (alg == "select") != (condition is not None):
            raise InvalidArguments(f"select, and only select, takes a condition: alg is {alg}, condition {condition}")
        condition = None if condition is None else tensor("condition", condition)
        self._set(alg=alg, desc=tensor("desc", desc), name=_operand_name(name), condition=condition)


class Prelu(Frozen):
    """x = x if x > 0 else slope * x, where the slopes broadcast to the destination and are passed as `name`."""

    desc: MemoryDesc
    name: str | None

    def __init__(self, desc: MemoryDesc, name: str | None = None) -> None:
        self._set(desc=tensor("desc", desc), name=_operand_name(name))


PostOp = Eltwise | Sum | Binary | Prelu


def _operand_name(name: object) -> str | None:
    if name is None or (isinstance(name, str) and name.isidentifier()):
        return name
    raise InvalidArguments(f"a post-op's name is a keyword of execute, so it must be an identifier, not {name!r}")
