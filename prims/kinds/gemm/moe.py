"""A mixture of experts: each token passes through the few gated MLPs that its router chose."""

from collections.abc import Mapping

import numpy

from prims.errors import InvalidArguments
from prims.kinds.gemm import gated_mlp
from prims.kinds.gemm.gated_mlp import GatedBlock, check_matrices
from prims.kinds.indexing.indexed import index_tensor
from prims.kinds.operation import Argument, forward_table, tensor
from prims.memory import DTypeLike, MemoryDesc

ACTIVATIONS = gated_mlp.ACTIVATIONS


class Moe(GatedBlock):
    """dst[t] = the sum over j of expert_weights[t, j] * (the gated MLP of expert_ids[t, j], applied to src[t]).

    src and dst are [..., IC], and expert_ids and expert_weights [..., k]. The gate and up weights of E experts are
    [E, IC, OC], and the down weights [E, OC, IC]. The gated product is rounded to `intermediate_dtype`, and an expert's
    result may be too. The sum runs in a fixed order.
    """

    kind = "moe"
    ARGUMENTS = forward_table(
        Argument("src"),
        Argument("weights_gate"),
        Argument("weights_up"),
        Argument("weights_down"),
        Argument("expert_ids", quantizable=False),
        Argument("expert_weights", quantizable=False),
        Argument("dst", is_output=True),
    )

    expert_ids: MemoryDesc
    expert_weights: MemoryDesc

    def __init__(
        self,
        src: MemoryDesc,
        weights_gate: MemoryDesc,
        weights_up: MemoryDesc,
        weights_down: MemoryDesc,
        expert_ids: MemoryDesc,
        expert_weights: MemoryDesc,
        *,
        activation: str = "swish",
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
    ) -> None:
        weights = {"weights_gate": weights_gate, "weights_up": weights_up, "weights_down": weights_down}
        dims = {name: tensor(name, desc).dims for name, desc in weights.items()}
        _check_dims(tensor("src", src).dims, dims, index_tensor("expert_ids", expert_ids).dims)
        if tensor("expert_weights", expert_weights).dims != expert_ids.dims or not expert_weights.dtype.is_float:
            raise InvalidArguments(f"expert_weights is {expert_weights}, but needs a float for each of {expert_ids}")
        self._set(expert_ids=expert_ids, expert_weights=expert_weights)
        self._set_block(prop, src, weights, activation, dst, dst_dtype)

    @property
    def experts(self) -> int:
        return self.weights_gate.dims[0]

    @property
    def top_k(self) -> int:
        """The experts that each token goes to."""
        return self.expert_ids.dims[-1]

    def operation_count(self) -> int:
        return self.top_k * super().operation_count()

    def index_range(self, name: str) -> range | None:
        return range(self.experts) if name == "expert_ids" else None

    def draw_indices(self, name: str, rng: numpy.random.Generator, is_typical: bool) -> numpy.ndarray | None:
        """Typically a token's experts are any k different ones. Otherwise some are popular, and they may repeat."""
        if name != "expert_ids" or not self.expert_ids.size:
            return None
        if is_typical and self.top_k <= self.experts:
            return rng.random((*self.src.dims[:-1], self.experts)).argsort(-1)[..., : self.top_k]
        shares = rng.exponential(size=self.experts) ** 2
        return rng.choice(self.experts, self.expert_ids.dims, p=shares / shares.sum())


def _check_dims(src: tuple[int, ...], weights: Mapping[str, tuple[int, ...]], ids: tuple[int, ...]) -> None:
    if len(src) < 2:
        raise InvalidArguments(f"src has dims {src}, but moe needs two or more: tokens, then channels")
    for name, dims in weights.items():
        if len(dims) != 3 or dims[0] != weights["weights_gate"][0]:
            raise InvalidArguments(
                f"{name} has dims {dims}, but needs three: the same experts, then inputs and outputs"
            )
    check_matrices(src, weights)
    if len(ids) != len(src) or ids[:-1] != src[:-1]:
        raise InvalidArguments(f"expert_ids has dims {ids}, but needs a row of ids for each token of src {src}")
    if 0 not in ids and not weights["weights_gate"][0]:
        raise InvalidArguments("no expert id is in range: the weights have no experts")
