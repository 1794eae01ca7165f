"""Scaled dot-product attention."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from prims.errors import InvalidArguments
from prims.kinds.algorithms import choice
from prims.kinds.frozen import flag, integer, plain, real
from prims.kinds.indexing.indexed import index_tensor
from prims.kinds.operation import (
    Argument,
    Operation,
    first_float_dtype,
    product_dtype,
    real_dtype_for,
    require_broadcasts,
    tensor,
)
from prims.kinds.sequences import INDICES, Band, drawn_indices, typical_lengths
from prims.memory import DType, DTypeLike, MemoryDesc, dtypes
from prims.memory.derived import derived

CORNERS = ("top_left", "bottom_right")
FACTORS = ("queries", "keys", "values")

PER_HEAD = ("sinks", "alibi_slopes")

_MAX_ROWS = 2**30  # of a tensor that indices address, so that kernels can add two positions in 32 bits
_INPUTS = (
    *map(Argument, FACTORS),
    *[Argument(name, optional=True, quantizable=False) for name in ("mask", *PER_HEAD, *INDICES)],
)
_WORKSPACE = Argument("workspace", quantizable=False)


class Sizes(NamedTuple):
    batch: int
    kv_heads: int
    group: int  # query heads for each key/value head
    queries: int  # the most that a sequence has
    keys: int  # likewise
    head_size: int
    value_size: int


class Sdpa(Operation):
    """dst = softmax(scale * queries @ keys.T + mask) @ values, for each batch and head.

    queries are [B, H, Sq, D], keys [B, Hkv, Skv, D], values [B, Hkv, Skv, Dv] and dst [B, H, Sq, Dv]. Query head h
    uses key/value head h // (H / Hkv). The mask broadcasts to [B, H, Sq, Skv]: a float one is added, and a boolean one
    keeps the scores where it is true. `causal` names the corner of the score matrix that the diagonal passes through,
    and hides the keys beyond it. A query whose scores are all -inf, as when it sees no key, gives zeros. Without
    `inf_as_zero` it gives NaN, as softmax does; that is for the forward pass alone.

    With `cu_seqlens_q`, B + 1 offsets, queries and dst are packed as [total, H, D], and the workspace is [H, total].
    `cu_seqlens_k` does the same for keys and values. With `page_table` [B, pages of a sequence] those are [pages, Hkv,
    page size, D]. `seqlens_k` [B] says how many keys each sequence uses. Sq and Skv are then a sequence's own, and at
    most `max_seqlen_q` and `max_seqlen_k`. Whatever belongs to no sequence is not read, and its results are zeros.

    Query i stands at key i + Skv - Sq, or under "top_left" at key i. `window_size` (left, right) hides the keys that
    are further from there, with -1 for no bound. `alibi_slopes`, [H] or [B, H], subtracts a multiple of the distance.
    Before those and the mask, `softcap` c turns a scaled score s into c * tanh(s / c). `sinks` [H] are one more score
    for each query, which has no value.

    The workspace [B, H, Sq] has the LSE, the logarithm of each softmax's denominator. The backward pass reads it and
    dst, except that it recomputes the softmax of a row whose LSE is `COARSE_LSE` or more in magnitude.
    """

    kind = "sdpa"
    COARSE_LSE = 128  # from this magnitude on, the last place of an f32 LSE is over 1e-5 of every probability
    DTYPES = dtypes.IN_PRODUCTS
    _ANY_PRECISION = ("mask", "workspace", *PER_HEAD, "diff_sinks", *INDICES)
    ARGUMENTS = {  # noqa: RUF012 (the base class declares it a ClassVar)
        "forward_inference": (*_INPUTS, Argument("dst", is_output=True)),
        "forward_training": (*_INPUTS, Argument("dst", is_output=True), _WORKSPACE._replace(is_output=True)),
        "backward": (
            Argument("diff_dst"),
            *_INPUTS,
            Argument("dst"),
            _WORKSPACE,
            *[Argument(f"diff_{name}", is_output=True) for name in FACTORS],
            Argument("diff_sinks", is_output=True, optional=True, quantizable=False),
        ),
    }

    queries: MemoryDesc
    keys: MemoryDesc
    values: MemoryDesc
    mask: MemoryDesc | None
    scale: float
    causal: str | None
    inf_as_zero: bool
    dst: MemoryDesc
    dst_dtype: DType | None
    workspace: MemoryDesc | None
    diff_dst: MemoryDesc | None
    diff_queries: MemoryDesc | None
    diff_keys: MemoryDesc | None
    diff_values: MemoryDesc | None
    cu_seqlens_q: MemoryDesc | None
    cu_seqlens_k: MemoryDesc | None
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    seqlens_k: MemoryDesc | None
    page_table: MemoryDesc | None
    window_size: tuple[int, int] | None
    softcap: float | None
    sinks: MemoryDesc | None
    alibi_slopes: MemoryDesc | None
    diff_sinks: MemoryDesc | None

    def __init__(
        self,
        queries: MemoryDesc,
        keys: MemoryDesc,
        values: MemoryDesc,
        mask: MemoryDesc | None = None,
        *,
        scale: float | None = None,
        causal: str | None = None,
        inf_as_zero: bool = True,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
        workspace: MemoryDesc | None = None,
        diff_dst: MemoryDesc | None = None,
        diff_queries: MemoryDesc | None = None,
        diff_keys: MemoryDesc | None = None,
        diff_values: MemoryDesc | None = None,
        cu_seqlens_q: MemoryDesc | None = None,
        cu_seqlens_k: MemoryDesc | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_k: int | None = None,
        seqlens_k: MemoryDesc | None = None,
        page_table: MemoryDesc | None = None,
        window_size: tuple[int, int] | None = None,
        softcap: float | None = None,
        sinks: MemoryDesc | None = None,
        alibi_slopes: MemoryDesc | None = None,
        diff_sinks: MemoryDesc | None = None,
    ) -> None:
        factors = {name: tensor(name, desc) for name, desc in zip(FACTORS, (queries, keys, values), strict=True)}
        self._set(prop=self._prop(prop), mask=mask, causal=_corner(causal), **factors)
        for name, desc in zip(INDICES, (cu_seqlens_q, cu_seqlens_k, seqlens_k, page_table), strict=True):
            self._set(**{name: None if desc is None else index_tensor(name, desc)})
        for name, bound in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
            self._set(**{name: None if bound is None else integer(name, bound, 0)})
        self._set(window_size=_window(window_size), softcap=_softcap(softcap), sinks=sinks, alibi_slopes=alibi_slopes)
        _check_storage(self)
        _check_dims(self)
        _check_per_head(self)
        self._set(scale=1 / math.sqrt(queries.dims[-1] or 1) if scale is None else real("scale", scale))
        self._set(inf_as_zero=flag("inf_as_zero", inf_as_zero))
        if not (self.inf_as_zero or self.is_forward):
            raise InvalidArguments("the backward pass needs inf_as_zero")
        if not math.isfinite(self.scale):
            raise InvalidArguments(f"scale must be finite, not {self.scale}")
        if mask is not None:
            require_broadcasts("mask", tensor("mask", mask).dims, "the score matrix", self.score_dims)
            if mask.dtype.is_integer:
                raise InvalidArguments(f"mask is {mask.dtype}, but must be bool (true keeps) or a float type (added)")

        dtype = product_dtype(queries.dtype, values.dtype)
        inferred = _like(queries, (*queries.dims[:-1], values.dims[-1]), dtype if dtype.is_float else dtypes.f32)
        self._set_dst(dst, dst_dtype, inferred, inferred.dtype)
        dst = self.dst

        # Quantized keys and values have gradients of dst's type.
        models = {"diff_dst": dst.like()} | {
            f"diff_{name}": _like(desc, desc.dims, desc.dtype if _is_wide_float(desc.dtype) else inferred.dtype)
            for name, desc in factors.items()
        }
        real_dtype = real_dtype_for([dst.dtype, queries.dtype, keys.dtype, values.dtype])
        models["workspace"] = MemoryDesc(queries.dims[1::-1] if cu_seqlens_q else queries.dims[:3], real_dtype)
        for name, given in zip(models, (diff_dst, diff_queries, diff_keys, diff_values, workspace), strict=True):
            self._set_optional(name, given, models[name])
        if diff_sinks is not None and sinks is None:
            raise InvalidArguments("diff_sinks is given, but there are no sinks")
        self._set_optional("diff_sinks", diff_sinks, sinks and MemoryDesc(sinks.dims, sinks.dtype))
        if workspace is not None and (workspace.dtype not in (dtypes.f32, dtypes.f64) or workspace.blocks):
            raise InvalidArguments(f"workspace is {workspace}, but must be f32 or f64, without blocks")

    def _quantized_dtype(self, has_scales: bool) -> DType:
        return first_float_dtype(self.queries.dtype, self.values.dtype)

    @derived
    def sizes(self) -> Sizes:
        batch = self.cu_seqlens_q.dims[0] - 1 if self.cu_seqlens_q else self.queries.dims[0]
        queries = self.queries.dims[0 if self.cu_seqlens_q else 2] if self.max_seqlen_q is None else self.max_seqlen_q
        keys = self.keys.dims[0 if self.cu_seqlens_k else 2] * (self.page_table.dims[1] if self.page_table else 1)
        if self.max_seqlen_k is not None:
            keys = self.max_seqlen_k if self.cu_seqlens_k else min(keys, self.max_seqlen_k)
        heads, kv_heads = self.queries.dims[1], self.keys.dims[1]
        return Sizes(
            batch, kv_heads, heads // max(kv_heads, 1), queries, keys, self.keys.dims[-1], self.values.dims[-1]
        )

    @property
    def is_ragged(self) -> bool:
        """Whether only the device knows where the sequences lie."""
        return bool(self.cu_seqlens_q or self.cu_seqlens_k or self.seqlens_k or self.page_table)

    @property
    def is_latent(self) -> bool:
        """Whether the values are laid out as the keys' first columns, which in MLA they are."""
        keys, values = self.keys, self.values
        is_view = keys.is_plain and values.is_plain and keys.strides == values.strides and keys.dtype == values.dtype
        return is_view and values.dims[-1] < keys.dims[-1]

    @property
    def factors(self) -> tuple[str, ...]:
        """The names of the arguments that are multiplied."""
        return FACTORS

    @property
    def score_dims(self) -> tuple[int, ...]:
        """[B, H, Sq, Skv]. Dropout numbers the probabilities in this order."""
        batch, kv_heads, group, queries, keys, *_ = self.sizes
        return batch, kv_heads * group, queries, keys

    @property
    def reach(self) -> tuple[int | None, int | None]:
        """How many keys a query sees to the left and to the right of where it stands. None is no bound."""
        left, right = (None if side < 0 else side for side in self.window_size or (-1, -1))
        return left, 0 if self.causal else right

    def band(self, queries: int, keys: int) -> Band:
        """Of a sequence with these lengths."""
        (left, right), centre = self.reach, 0 if self.causal == "top_left" else keys - queries
        lower = -queries if left is None else max(centre - left, -queries)
        return Band(lower, centre, keys if right is None else min(centre + right, keys) if right else centre)

    @property
    def diagonal(self) -> int:
        """Query q sees the keys up to q + diagonal, in a sequence of the greatest lengths."""
        return self.band(self.sizes.queries, self.sizes.keys).upper

    @property
    def adds_mask(self) -> bool:
        return self.mask is not None and self.mask.dtype.is_float

    @derived
    def factor_dtype(self) -> DType:
        """The type that probabilities, their gradients and dequantized inputs may be rounded to before a product."""
        is_half = self.queries.dtype in (dtypes.f16, dtypes.bf16) and self.real_dtype() == dtypes.f32
        return self.queries.dtype if is_half else self.real_dtype()

    def default_layout(self, name: str, known: Mapping[str, MemoryDesc]) -> MemoryDesc:
        desc = self.tensors()[name]
        model = known.get({"dst": "queries"}.get(name, name.removeprefix("diff_")))
        return (
            MemoryDesc(desc.dims, desc.dtype)
            if model is None or model.ndim != desc.ndim
            else _like(model, desc.dims, desc.dtype)
        )

    def index_range(self, name: str) -> range | None:
        if name not in INDICES:
            return None
        return range(self.keys.dims[0] if name == "page_table" else max(self.sizes[3:5]) * self.sizes.batch + 1)

    def draw_indices(self, name: str, rng: numpy.random.Generator, is_typical: bool) -> NDArray | None:
        """They must agree with each other, so they follow from the descriptor alone."""
        return drawn_indices(self, is_typical)[name] if name in INDICES else None

    def operation_count(self) -> int:
        """By the area of the score matrix that `causal` and the window leave, at `typical_lengths`."""
        batch, kv_heads, group, queries, keys, head_size, value_size = self.sizes
        if self.is_ragged:
            lengths = zip(*[counts.tolist() for counts in typical_lengths(self)], strict=True)
            doubled_area = sum(self._doubled_area(*each) for each in lengths)
        else:
            doubled_area = batch * self._doubled_area(queries, keys)
        depth = head_size + value_size if self.is_forward else 3 * head_size + 2 * value_size
        return kv_heads * group * doubled_area * depth

    def _doubled_area(self, queries: int, keys: int) -> int:
        def above(diagonal: int) -> int:
            """A triangle, less its parts below the last query and left of the first key."""
            whole, below, left = (max(end - diagonal, 0) ** 2 for end in (keys, keys - queries, 0))
            return whole - below - left + max(-queries - diagonal, 0) ** 2

        band = self.band(queries, keys)
        return (2 * queries * keys if self.reach[0] is None else above(band.lower - 1)) - above(band.upper)


def _check_storage(op: Sdpa) -> None:
    """Checks that the indices and bounds that are given go together."""
    if op.page_table and op.cu_seqlens_k:
        raise InvalidArguments("keys are either paged or packed: with page_table, give their lengths as seqlens_k")
    if op.page_table and not op.is_forward:
        raise InvalidArguments("a paged cache has no backward pass: pack the keys and values, with cu_seqlens_k")
    if op.max_seqlen_q is not None and not op.cu_seqlens_q:
        raise InvalidArguments("max_seqlen_q is given, but no cu_seqlens_q")
    if op.max_seqlen_k is not None and not (op.cu_seqlens_k or op.seqlens_k):
        raise InvalidArguments("max_seqlen_k is given, but neither cu_seqlens_k nor seqlens_k")
    for name, offsets in zip(FACTORS, ("cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_k"), strict=True):
        dims, is_packed = getattr(op, name).dims, getattr(op, offsets) is not None
        if is_packed and len(dims) != 3:
            raise InvalidArguments(f"{name} has dims {dims}, but with {offsets} needs three: rows, heads and head size")
        if not is_packed and len(dims) != 4:
            axes = "pages, heads, page size" if op.page_table and name != "queries" else "batch, heads, length"
            raise InvalidArguments(f"{name} has dims {dims}, but needs four: {axes} and head size")


def _check_dims(op: Sdpa) -> None:
    queries, keys, values = op.queries.dims, op.keys.dims, op.values.dims
    if op.cu_seqlens_q and (op.cu_seqlens_q.ndim != 1 or not op.cu_seqlens_q.size):
        raise InvalidArguments(f"cu_seqlens_q has dims {op.cu_seqlens_q.dims}, but needs B + 1 offsets in one dim")
    batch, table = op.cu_seqlens_q.dims[0] - 1 if op.cu_seqlens_q else queries[0], op.page_table
    for name, length in (("cu_seqlens_k", batch + 1), ("seqlens_k", batch)):
        if (desc := getattr(op, name)) and desc.dims != (length,):
            raise InvalidArguments(f"{name} has dims {desc.dims}, but {batch} sequences need ({length},)")
    if table and (table.ndim != 2 or table.dims[0] != batch):
        raise InvalidArguments(f"page_table has dims {table.dims}, but needs a row for each of {batch} sequences")
    if not (table or op.cu_seqlens_k) and keys[0] != batch:
        origin = f"cu_seqlens_q, {batch}" if op.cu_seqlens_q else f"queries {queries}"
        raise InvalidArguments(f"keys has dims {keys}, but needs the batch size of {origin}")
    if keys[-1] != queries[-1]:
        hint = ". Keys are [B, Hkv, Skv, D], not transposed" if keys[-2] == queries[-1] else ""
        raise InvalidArguments(f"keys has dims {keys}, but needs the head size of queries {queries}{hint}")
    if values[:-1] != keys[:-1]:
        raise InvalidArguments(f"values has dims {values}, but needs the batch size, heads and length of keys {keys}")
    if queries[1] % keys[1] if keys[1] else queries[1]:
        hint = ". Pages are [pages, Hkv, page size, D]: pass a transposed view" if table else ""
        heads = f"{keys[1]} heads do not divide the {queries[1]} heads of queries {queries}"
        raise InvalidArguments(f"keys has dims {keys}, whose {heads}{hint}")
    if op.is_ragged and (most := max(queries[0], keys[0], op.sizes.queries, op.sizes.keys)) >= _MAX_ROWS:
        raise InvalidArguments(f"offsets, lengths and page tables address fewer than 2**30 rows, not {most}")


def _check_per_head(op: Sdpa) -> None:
    batch, heads, *_ = op.score_dims
    shapes: list[tuple[int, ...]] = [(heads,), (batch, heads)]
    for name, allowed in zip(PER_HEAD, (shapes[:1], shapes), strict=True):
        if (desc := getattr(op, name)) is None:
            continue
        if tensor(name, desc).dims not in allowed:
            raise InvalidArguments(f"{name} has dims {desc.dims}, but needs {' or '.join(map(str, allowed))}")
        if not desc.dtype.is_float:
            raise InvalidArguments(f"{name} is {desc.dtype}, but must have a float type")


def _window(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    if not isinstance(size := plain(size), list | tuple) or len(size) != 2:
        raise InvalidArguments(
            f"window_size must be (left, right), not {size!r}. A sliding window of W keys is (W - 1, 0)"
        )
    left, right = (min(integer("window_size", side, -1), 2**62) for side in size)
    return None if left == right == -1 else (left, right)


def _softcap(cap: Any) -> float | None:
    if cap is None or (cap := real("softcap", cap)) == 0:
        return None
    if not 2.0**-60 <= cap <= 2.0**60:
        raise InvalidArguments(f"softcap must be 0, for none, or lie between 2**-60 and 2**60, not {cap}")
    return cap


def _corner(causal: object) -> str | None:
    if causal is True:
        raise InvalidArguments(
            "causal must name a corner: 'top_left' (PyTorch's is_causal=True), or 'bottom_right', where the queries "
            "are the last positions of the keys' sequence"
        )
    return None if causal is None or causal is False else choice("causal corner", causal, CORNERS)


def _like(model: MemoryDesc, dims: tuple[int, ...], dtype: DType) -> MemoryDesc:
    """A gapless tensor in `model`'s axis order. Where a stride of 0 leaves that open, it is row-major."""
    is_broadcast = model.is_plain and model.may_overlap_itself
    return MemoryDesc(dims, dtype) if is_broadcast else model.like(dims, dtype)


def _is_wide_float(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits >= 16
