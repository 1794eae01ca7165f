"""The gated feed-forward block of a transformer."""

import math
from collections.abc import Mapping

from prims.errors import InvalidArguments
from prims.kinds import post_ops
from prims.kinds.algorithms import choice, eltwise_name
from prims.kinds.gemm.matmul import k_major
from prims.kinds.operation import Argument, Operation, forward_table, product_dtype, real_dtype_for, tensor
from prims.memory import DType, DTypeLike, MemoryDesc, dtypes

ACTIVATIONS = ("swish", "gelu_erf", "gelu_tanh")


class GatedBlock(Operation):
    """What the gated MLP and the mixture of experts have in common."""

    DTYPES = dtypes.IN_MATMULS

    src: MemoryDesc
    weights_gate: MemoryDesc
    weights_up: MemoryDesc
    weights_down: MemoryDesc
    activation: str
    dst: MemoryDesc
    dst_dtype: DType | None

    def _set_block(
        self,
        prop: str,
        src: MemoryDesc,
        weights: Mapping[str, MemoryDesc],
        activation: str,
        dst: MemoryDesc | None,
        dst_dtype: DTypeLike,
    ) -> None:
        activation = choice("activation", eltwise_name(activation), ACTIVATIONS)
        self._set(prop=self._prop(prop), src=src, activation=activation, **weights)
        types = [self.intermediate_dtype, src.dtype, *[desc.dtype for desc in weights.values()]]
        self._set_dst(dst, dst_dtype, src.like(), product_dtype(*types))

    @property
    def factors(self) -> tuple[str, ...]:
        """The names of the arguments that are multiplied."""
        return "src", "weights_gate", "weights_up", "weights_down"

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The rows of src, batch dims included, then IC and OC."""
        return math.prod(self.src.dims[:-1]), self.src.dims[-1], self.weights_gate.dims[-1]

    @property
    def intermediate_dtype(self) -> DType:
        """The type of the gated product: that of weights_down or, where those are quantized, of src."""
        for dtype in (self.weights_down.dtype, self.src.dtype):
            if dtype.is_float and dtype.bits >= 16:
                return dtype
        return dtypes.bf16 if self.src.dtype.is_float else dtypes.f32

    @property
    def intermediate(self) -> MemoryDesc:
        """The gated product, as a row-major tensor [..., OC]."""
        return MemoryDesc((*self.src.dims[:-1], self.sizes[2]), self.intermediate_dtype)

    @property
    def gate(self) -> post_ops.Eltwise:
        """The activation, with its constants."""
        return post_ops.Eltwise(self.activation)

    @property
    def gate_dtype(self) -> DType:
        """The least precision of the gate and up sums, and of the activation."""
        return dtypes.f64 if self.intermediate_dtype == dtypes.f64 else dtypes.f32

    def real_dtype(self) -> DType:
        """That of the down product and its post-ops."""
        return real_dtype_for((self.intermediate_dtype, self.weights_down.dtype, self.dst.dtype))

    def default_layout(self, name: str, known: Mapping[str, MemoryDesc]) -> MemoryDesc:
        desc = self.tensors()[name]
        return k_major(desc) if name.startswith("weights") else MemoryDesc(desc.dims, desc.dtype)

    def operation_count(self) -> int:
        return 6 * math.prod(self.sizes)

    def _quantized_dtype(self, has_scales: bool) -> DType:
        return product_dtype(self.src.dtype if self.src.dtype.is_float else self.intermediate_dtype)


class GatedMlp(GatedBlock):
    """dst = (activation(src @ weights_gate) * (src @ weights_up)) @ weights_down.

    src and dst are [..., IC], the gate and up weights [IC, OC], and the down weights [OC, IC]. Weights may have
    leading dims of size 1. The gate and up sums are not rounded; their gated product is, once, to `intermediate_dtype`.
    """

    kind = "gated_mlp"
    ARGUMENTS = forward_table(
        Argument("src"),
        Argument("weights_gate"),
        Argument("weights_up"),
        Argument("weights_down"),
        Argument("dst", is_output=True),
    )

    def __init__(
        self,
        src: MemoryDesc,
        weights_gate: MemoryDesc,
        weights_up: MemoryDesc,
        weights_down: MemoryDesc,
        *,
        activation: str = "swish",
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
    ) -> None:
        weights = {"weights_gate": weights_gate, "weights_up": weights_up, "weights_down": weights_down}
        _check_dims(tensor("src", src).dims, {name: tensor(name, desc).dims for name, desc in weights.items()})
        self._set_block(prop, src, weights, activation, dst, dst_dtype)


def _check_dims(src: tuple[int, ...], weights: Mapping[str, tuple[int, ...]]) -> None:
    if len(src) < 2:
        raise InvalidArguments(f"src has dims {src}, but gated_mlp needs two or more: rows, then channels")
    for name, dims in weights.items():
        if not 2 <= len(dims) <= len(src) or set(dims[:-2]) - {1}:
            raise InvalidArguments(f"{name} has dims {dims}, but must be one matrix, of at most the rank of src {src}")
    check_matrices(src, weights)


def check_matrices(src: tuple[int, ...], weights: Mapping[str, tuple[int, ...]]) -> None:
    """The last two dims of each of the three weights."""
    channels, hidden = src[-1], weights["weights_gate"][-1]
    for name, dims in weights.items():
        needed = (hidden, channels) if name == "weights_down" else (channels, hidden)
        if dims[-2:] != needed:
            raise InvalidArguments(
                f"{name} has dims {dims}, but needs {needed}: src {src} has {channels} channels and weights_gate has "
                f"{hidden} columns. Weights are [inputs, outputs], so pass a Linear layer's as weight.T"
            )
