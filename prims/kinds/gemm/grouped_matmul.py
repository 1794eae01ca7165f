"""Matrix multiplication in groups, whose sizes are on the device."""

import itertools
from collections.abc import Mapping

import numpy

from prims.errors import InvalidArguments
from prims.kinds.attr import Attr
from prims.kinds.gemm.matmul import k_major
from prims.kinds.indexing.indexed import index_tensor
from prims.kinds.operation import Argument, Product, forward_table, product_dtype, require_broadcasts, tensor
from prims.memory import DTypeLike, MemoryDesc, dtypes


class GroupedMatmul(Product):
    """One matmul for each of G groups, which `offsets` divide an axis of length `total` into. Those are their ends.

    src [total, K] and weights [G, K, N] give dst [total, N], whose rows after the last end are 0. src [M, total] and
    weights [total, N] give dst [G, M, N], as the gradient of the first form's weights needs. The bias is [G, N].
    """

    kind = "grouped_matmul"
    DTYPES = dtypes.IN_MATMULS
    _ANY_PRECISION = ("bias", "offsets")
    ARGUMENTS = forward_table(
        Argument("src"),
        Argument("weights"),
        Argument("offsets", quantizable=False),
        Argument("bias", optional=True, quantizable=False),
        Argument("dst", is_output=True),
    )

    src: MemoryDesc
    weights: MemoryDesc
    offsets: MemoryDesc
    bias: MemoryDesc | None
    dst: MemoryDesc

    def __init__(
        self,
        src: MemoryDesc,
        weights: MemoryDesc,
        offsets: MemoryDesc,
        bias: MemoryDesc | None = None,
        *,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
    ) -> None:
        _check_dims(tensor("src", src).dims, tensor("weights", weights).dims, index_tensor("offsets", offsets).dims)
        self._set(prop=self._prop(prop), src=src, weights=weights, offsets=offsets, bias=bias)
        groups, _, columns = dims = self.epilogue_dims
        if bias is not None:
            require_broadcasts("bias", tensor("bias", bias).dims, "the groups by dst", (groups, columns))
        dtype = product_dtype(src.dtype, weights.dtype)
        self._set_dst(dst, dst_dtype, MemoryDesc(dims if self.groups_k else dims[1:], dtype), dtype)

    @property
    def groups_k(self) -> bool:
        """Whether the groups divide K, and not the rows."""
        return self.weights.ndim == 2

    @property
    def groups(self) -> int:
        return self.offsets.dims[0]

    @property
    def total(self) -> int:
        """The length of the axis that the groups divide."""
        return self.src.dims[1 if self.groups_k else 0]

    @property
    def epilogue_dims(self) -> tuple[int, ...]:
        """(group, row, column). Where the groups divide the rows, each has only its own of them."""
        return self.groups, self.src.dims[0], self.weights.dims[-1]

    def by_group(self, attr: Attr) -> Attr:
        """`attr` for a dst that is seen with `epilogue_dims`."""
        changes = {}
        for field in ("scales", "zero_points"):
            if form := (forms := getattr(attr, field)).get("dst"):
                axes = [axis % self.dst.ndim - self.dst.ndim for axis in form.axes]
                changes[field] = {**forms, "dst": form.replace(axes=axes)}
        return attr.replace(**changes) if changes else attr

    def carried_axes(self, name: str) -> Mapping[int, int]:
        """The axes of the result are those of `epilogue_dims`."""
        return {0: 1} if name == "src" else {1: 2} if self.groups_k else {0: 0, 2: 2}

    def bias_view(self, bias: MemoryDesc) -> MemoryDesc:
        return bias.expand_rank(3).permute(1, 0, 2)

    @property
    def parameter_dims(self) -> tuple:
        return () if self.groups_k else self.weights.dims

    @property
    def sum_length(self) -> int:
        return self.src.dims[1]

    def is_exact(self, attr: Attr) -> bool:
        return False  # only the offsets can be s64

    def operation_count(self) -> int:
        return 2 * self.src.size * self.weights.dims[-1]

    def default_layout(self, name: str, known: Mapping[str, MemoryDesc]) -> MemoryDesc:
        """A group starts anywhere, so the axis that they divide is not the contiguous one."""
        desc = self.tensors()[name]
        is_transposed = name == ("src" if self.groups_k else "weights")
        return k_major(desc) if is_transposed else MemoryDesc(desc.dims, desc.dtype)

    def checked_ends(self, offsets: numpy.ndarray) -> list[int]:
        """The values of `offsets`. Raises `InvalidArguments` at the first that is out of order."""
        ends = [int(end) for end in offsets]
        for group, (begin, end) in enumerate(itertools.pairwise([0, *ends])):
            if not begin <= end <= self.total:
                raise InvalidArguments(
                    f"offsets[{group}] is {end}, but must be from {begin} to {self.total}: offsets are the groups' ends"
                )
        return ends

    def index_range(self, name: str) -> range | None:
        return range(self.total + 1) if name == "offsets" else None

    def draw_indices(self, name: str, rng: numpy.random.Generator, is_typical: bool) -> numpy.ndarray | None:
        """Typically each row falls in any group. Otherwise they are skewed, some are empty, and rows may be left."""
        if name != "offsets" or not self.groups:
            return None
        if is_typical:
            return rng.multinomial(self.total, numpy.full(self.groups, 1 / self.groups)).cumsum()
        shares = rng.exponential(size=self.groups + 1) ** 2 * (rng.random(self.groups + 1) < 0.75)
        shares[-1] *= rng.random() < 0.3
        shares[rng.integers(self.groups)] += 1
        return rng.multinomial(self.total, shares / shares.sum()).cumsum()[:-1]


def _check_dims(src: tuple[int, ...], weights: tuple[int, ...], offsets: tuple[int, ...]) -> None:
    if len(src) != 2 or len(weights) not in (2, 3):
        raise InvalidArguments(
            f"src has dims {src} and weights {weights}, but with offsets they are [total, K] and [G, K, N], "
            "or [M, total] and [total, N]"
        )
    if src[1] != weights[-2]:
        raise InvalidArguments(
            f"K differs: src {src} has {src[1]} columns, but weights {weights} has {weights[-2]} rows"
        )
    if len(offsets) != 1:
        raise InvalidArguments(f"offsets has dims {offsets}, but is a vector with the end of each group")
    if len(weights) == 3 and offsets[0] != weights[0]:
        hint = ": they are the groups' ends, with no leading 0" if offsets[0] == weights[0] + 1 else ""
        raise InvalidArguments(f"there are {offsets[0]} offsets, but weights {weights} has {weights[0]} groups{hint}")
