"""The GEMM that other programs' lines describe, as the fields of a matmul."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from prims.errors import InvalidArguments
from prims.harness.readers.benchdnn.driver import tensor


class Matrix(NamedTuple):
    """How an operand is stored. A stride of None is the dense one."""

    dtype: str
    is_column_major: bool = False
    leading: int | None = None
    batch_stride: int | None = None


def matmul(
    m: int, n: int, k: int, matrices: Sequence[Matrix], batch: int = 1, alpha: float = 1, beta: float = 0
) -> dict[str, Any]:
    """dst [m, n] = alpha * src [m, k] @ weights [k, n] + beta * dst. The caller may add to its `attr`."""
    shapes = {"src": (m, k), "weights": (k, n), "dst": (m, n)}
    tensors = {name: _stored(name, shapes[name], each, batch) for name, each in zip(shapes, matrices, strict=True)}
    post_ops: list[dict[str, Any]] = [{"eltwise": {"alg": "linear", "alpha": alpha}}] if alpha != 1 else []
    post_ops += [{"sum": {"scale": beta}}] if beta else []
    return {"kind": "matmul", **tensors, "attr": {"post_ops": post_ops}}


def packed(operand: str) -> str:
    """The operand as one that was reordered ahead of time, to the layout that the kernel wants."""
    return f"{operand.rpartition(':')[0]}:any"


def _stored(name: str, dims: tuple[int, int], matrix: Matrix, batch: int) -> str:
    lines, length = dims[::-1] if matrix.is_column_major else dims
    if (leading := length if matrix.leading is None else matrix.leading) < length:
        line = "column" if matrix.is_column_major else "row"
        raise InvalidArguments(f"the leading dimension of {name} is {leading}, but a {line} has {length} elements")
    strides = (1, leading) if matrix.is_column_major else (leading, 1)
    if batch == 1:
        return tensor(dims, matrix.dtype, strides=strides)
    step = lines * leading if matrix.batch_stride is None else matrix.batch_stride
    return tensor((batch, *dims), matrix.dtype, strides=(step, *strides))
