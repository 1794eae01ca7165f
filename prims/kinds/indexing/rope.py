"""Rotary position embeddings."""

from prims.errors import InvalidArguments
from prims.kinds.frozen import flag
from prims.kinds.indexing.indexed import index_tensor
from prims.kinds.operation import Argument, Operation, forward_table, require_broadcasts, tensor
from prims.kinds.unary import Unary
from prims.memory import DTypeLike, MemoryDesc

TABLES = (
    Argument("cos", quantizable=False),
    Argument("sin", quantizable=False),
    Argument("positions", optional=True, quantizable=False),
)


class Rotating(Operation):
    """The tables of a rotation, for tensors of [..., tokens, heads, head size]."""

    _ANY_PRECISION = ("positions", "slots")

    cos: MemoryDesc
    sin: MemoryDesc
    positions: MemoryDesc | None
    interleaved: bool

    def pair_count(self, size: int) -> int:
        """The pairs that rotate in a head of this size. A table as wide as the head has each angle twice."""
        return size // 2 if self.cos.dims[-1] == size else self.cos.dims[-1]

    def index_range(self, name: str) -> range | None:
        return range(self.cos.dims[0]) if name == "positions" else None

    def _set_tables(
        self, src: MemoryDesc, cos: MemoryDesc, sin: MemoryDesc, positions: MemoryDesc | None, interleaved: bool
    ) -> None:
        if src.ndim < 3:
            raise InvalidArguments(f"src has dims {src.dims}, but needs [..., tokens, heads, head size]")
        if tensor("cos", cos).dims != tensor("sin", sin).dims or not cos.ndim:
            raise InvalidArguments(f"cos has dims {cos.dims} and sin {sin.dims}, but they need the same, and an axis")
        tokens, size, width = src.dims[:-2], src.dims[-1], cos.dims[-1]
        if not (2 * width <= size or (width == size and size % 2 == 0)):
            raise InvalidArguments(
                f"cos has {width} columns, but needs one for each pair that rotates: up to half of the head size, "
                f"{size}, or else one for each element of an even head"
            )
        try:
            if positions is None:
                require_broadcasts("cos without its last axis", cos.dims[:-1], "src", tokens)
            else:
                require_broadcasts("positions", index_tensor("positions", positions).dims, "src", tokens)
        except InvalidArguments as error:
            raise InvalidArguments(f"{error}. src is [..., tokens, heads, head size], here {src.dims}") from None
        if positions is not None and (cos.ndim != 2 or (positions.size and not cos.dims[0])):
            raise InvalidArguments(f"with positions, cos needs a row for each position, but has dims {cos.dims}")
        self._set(cos=cos, sin=sin, positions=positions, interleaved=flag("interleaved", interleaved))


class Rope(Rotating, Unary):
    """Rotates pairs (a, b) of each head of src, [..., tokens, heads, D], to (a cos - b sin, b cos + a sin).

    `cos` and `sin` have a column for each of the R / 2 pairs, and elements from R on stay as they are. Element i pairs
    with i + R / 2, or if `interleaved` neighbours do. The tables' other axes broadcast to [..., tokens]; or `positions`
    does, and chooses their rows. The backward pass gives the gradient of src.
    """

    kind = "rope"
    ARGUMENTS = forward_table(Argument("src", may_alias="dst"), *TABLES, Argument("dst", is_output=True)) | {
        "backward_data": (Argument("diff_dst", may_alias="diff_src"), *TABLES, Argument("diff_src", is_output=True))
    }

    def __init__(
        self,
        src: MemoryDesc,
        cos: MemoryDesc,
        sin: MemoryDesc,
        *,
        positions: MemoryDesc | None = None,
        interleaved: bool = False,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
        diff_src: MemoryDesc | None = None,
        diff_dst: MemoryDesc | None = None,
    ) -> None:
        self._set_tables(tensor("src", src), cos, sin, positions, interleaved)
        self._set_tensors(prop, src, dst, dst_dtype, diff_src, diff_dst)

    def operation_count(self) -> int:
        return 3 * self.src.size
