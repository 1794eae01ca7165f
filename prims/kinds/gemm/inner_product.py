"""The fully connected layer, with its two backward passes."""

import math
from collections.abc import Mapping

from prims.errors import InvalidArguments
from prims.kinds.layer import Layer
from prims.kinds.operation import tensor
from prims.memory import DTypeLike, MemoryDesc
from prims.memory.tags import Tag, channels_last


class InnerProduct(Layer):
    """dst[n, oc] = bias[oc] + the sum over ic and positions p of src[n, ic, p] * weights[oc, ic, p].

    There are up to three spatial dims. Elements pair up by their logical index, whatever the two layouts.
    A backward descriptor states the forward problem; a gradient has its tensor's layout unless it is given.
    """

    kind = "inner_product"

    def __init__(
        self,
        src: MemoryDesc,
        weights: MemoryDesc,
        bias: MemoryDesc | None = None,
        *,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
        diff_src: MemoryDesc | None = None,
        diff_weights: MemoryDesc | None = None,
        diff_bias: MemoryDesc | None = None,
        diff_dst: MemoryDesc | None = None,
    ) -> None:
        self._set(prop=self._prop(prop), src=tensor("src", src), weights=tensor("weights", weights))
        if not 2 <= src.ndim <= 5:
            raise InvalidArguments(f"src has dims {src.dims}, but an inner product needs N, C and up to 3 spatial dims")
        if weights.dims[1:] != src.dims[1:]:
            raise InvalidArguments(
                f"src {src.dims} has the features {src.dims[1:]}, but weights {weights.dims} takes "
                f"{weights.dims[1:]}. Weights are [OC, IC, ...], as in a Linear layer"
            )
        if 0 in src.dims[2:]:
            raise InvalidArguments(f"src {src.dims} has an empty spatial dim")
        dims, order = (src.dims[0], weights.dims[0]), tuple([axis for axis in src.axis_order if axis < 2])
        layout = src.like(dims) if src.ndim == 2 else MemoryDesc(dims, src.dtype, "any" if src.is_any else Tag(order))
        self._set_bias_and_dst(bias, layout, dst, dst_dtype)
        self._set_gradients(diff_dst=diff_dst, diff_src=diff_src, diff_weights=diff_weights, diff_bias=diff_bias)

    @property
    def sum_length(self) -> int:
        if self.is_forward:
            return math.prod(self.src.dims[1:])
        return self.dst.dims[1 if self.prop == "backward_data" else 0]

    def default_layout(self, name: str, known: Mapping[str, MemoryDesc]) -> MemoryDesc:
        """src and weights store their features innermost and in one order, so that the problem is one matmul."""
        desc = self.tensors()[name]
        if desc.ndim <= 2:
            return MemoryDesc(desc.dims, desc.dtype)
        other = next((model for model in known.values() if model.ndim == desc.ndim and model.is_plain), None)
        order = channels_last(desc.ndim).order if other is None else other.axis_order
        return desc.with_format(Tag((0, *[axis for axis in order if axis])))

    def carried_axes(self, name: str) -> Mapping[int, int]:
        if self.prop == "backward_weights":
            return {1: 1 if name == "src" else 0}
        return {0: 0} if name != "weights" else {0: 1} if self.is_forward else {1: 1}

    def operation_count(self) -> int:
        return 2 * self.src.dims[0] * self.weights.size
