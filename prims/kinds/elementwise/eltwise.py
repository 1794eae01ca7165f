"""Elementwise functions of one tensor."""

from collections.abc import Sequence

from prims.errors import InvalidArguments
from prims.kinds.algorithms import REAL_VALUED, USE_DST, eltwise_constants, is_integer_valued
from prims.kinds.operation import Argument, tensor
from prims.kinds.unary import FORWARD_ARGUMENTS, Unary, backward_arguments
from prims.memory import DTypeLike, MemoryDesc


class Eltwise(Unary):
    """dst = alg(src), with the constants alpha and beta where the algorithm has them.

    The backward pass reads src, or dst if the algorithm's name ends in "_use_dst_for_bwd".
    """

    kind = "eltwise"
    ARGUMENTS = FORWARD_ARGUMENTS | {"backward_data": backward_arguments("src")}

    alg: str
    alpha: float
    beta: float

    def __init__(
        self,
        src: MemoryDesc,
        alg: str,
        alpha: float | None = None,
        beta: float | None = None,
        *,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
        diff_src: MemoryDesc | None = None,
        diff_dst: MemoryDesc | None = None,
    ) -> None:
        alg, alpha, beta = eltwise_constants(alg, alpha, beta)
        self._set(alg=alg, alpha=alpha, beta=beta)
        if alg in REAL_VALUED and dst is None and dst_dtype is None and tensor("src", src).dtype.is_complex:
            dst_dtype = src.dtype.component
        self._set_tensors(prop, src, dst, dst_dtype, diff_src, diff_dst)
        if alg == "round" and not self.is_forward:
            raise InvalidArguments(f"alg 'round' has no gradient, but prop is {self.prop!r}")

    @property
    def takes_complex(self) -> bool:
        return self.is_forward

    @property
    def saved(self) -> str:
        """The name of the forward tensor that the backward pass reads."""
        return "dst" if self.alg.endswith(USE_DST) else "src"

    @property
    def is_integer_valued(self) -> bool:
        return is_integer_valued(self.alg, self.alpha, self.beta)

    def table(self) -> Sequence[Argument]:
        return super().table() if self.is_forward else backward_arguments(self.saved)
