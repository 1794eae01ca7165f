"""What a fusion makes of a decode step's product with the RMS norm before it, or the gate beside it."""

from collections.abc import Mapping
from typing import Any, Self

from prims.errors import InvalidArguments
from prims.kinds.algorithms import choice
from prims.kinds.attr import Attr
from prims.kinds.frozen import flag, real
from prims.kinds.gemm.gated_mlp import ACTIVATIONS
from prims.kinds.gemm.matmul import MatrixProduct, k_major
from prims.kinds.operation import Argument, forward_table, given_or, tensor
from prims.kinds.post_ops import Eltwise
from prims.memory import DTypeLike, MemoryDesc, dtypes


class Projection(MatrixProduct):
    """dst = activation(x @ weights_gate) * (x @ weights) + bias, for matrices of weights. The gate is optional.

    x is src, or with `eps` its RMS norm times `norm_scale`, rounded to the type of src. `is_settled` promises that
    no kernel which may still be running writes the weights, so that they can be read before the wait of PDL.
    `upcoming` is a later product's weights, of which a kernel may bring some into L2. The result does not depend on it.
    """

    kind = "projection"
    DTYPES = dtypes.IN_MATMULS
    ARGUMENTS = forward_table(
        Argument("src"),
        Argument("weights"),
        Argument("weights_gate", optional=True),
        Argument("norm_scale", optional=True, quantizable=False),
        Argument("bias", optional=True, quantizable=False),
        Argument("upcoming", optional=True, quantizable=False),
        Argument("dst", is_output=True),
    )

    src: MemoryDesc
    weights: MemoryDesc
    weights_gate: MemoryDesc | None
    norm_scale: MemoryDesc | None
    bias: MemoryDesc | None
    upcoming: MemoryDesc | None
    eps: float | None
    activation: str
    is_settled: bool
    dst: MemoryDesc

    def __init__(
        self,
        src: MemoryDesc,
        weights: MemoryDesc,
        bias: MemoryDesc | None = None,
        *,
        weights_gate: MemoryDesc | None = None,
        norm_scale: MemoryDesc | None = None,
        upcoming: MemoryDesc | None = None,
        eps: float | None = None,
        activation: str = "swish",
        is_settled: bool = False,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
    ) -> None:
        if tensor("weights", weights).ndim != 2 or (norm_scale and eps is None):
            raise InvalidArguments("a projection needs a matrix of weights, and eps if it has a norm_scale")
        self._set(prop=self._prop(prop), src=tensor("src", src), weights=weights)
        self._set(is_settled=flag("is_settled", is_settled), upcoming=upcoming and tensor("upcoming", upcoming))
        self._set(weights_gate=weights_gate and given_or("weights_gate", weights_gate, weights))
        self._set(norm_scale=norm_scale and given_or("norm_scale", norm_scale, MemoryDesc(src.dims[-1:], src.dtype)))
        self._set(
            eps=None if eps is None else real("eps", eps), activation=choice("activation", activation, ACTIVATIONS)
        )
        self._infer({"src": src.dims, "weights": weights.dims}, bias, dst, dst_dtype)

    @property
    def matrices(self) -> tuple[str, ...]:
        return ("weights", "weights_gate") if self.weights_gate else ("weights",)

    @property
    def factors(self) -> Any:
        return "src", *self.matrices

    @property
    def gate(self) -> Eltwise:
        """The activation, with its constants."""
        return Eltwise(self.activation)

    @property
    def parameter_dims(self) -> tuple:
        return self.weights.dims

    @property
    def sum_length(self) -> int:
        return self.src.dims[-1]

    def with_tensors(self, descs: Mapping[str, MemoryDesc]) -> Self:
        """Weights in another layout are a copy, which the kernel before may be writing."""
        pairs = [(getattr(self, name), descs[name]) for name in self.matrices if name in descs]
        is_moved = any(not (a.is_any or b.is_any) and (a.strides, a.blocks) != (b.strides, b.blocks) for a, b in pairs)
        return super().with_tensors(descs).replace(is_settled=self.is_settled and not is_moved)

    def scales_on_load(self, name: str, attr: Attr) -> bool:
        """No scale commutes with the activation, and none on src with the norm."""
        return name in attr.scales if self.weights_gate or name == "src" else super().scales_on_load(name, attr)

    def default_layout(self, name: str, known: Mapping[str, MemoryDesc]) -> MemoryDesc:
        desc = self.tensors()[name]
        return k_major(desc) if name in (*self.matrices, "upcoming") else MemoryDesc(desc.dims, desc.dtype)

    def operation_count(self) -> int:
        return len(self.matrices) * super().operation_count()
