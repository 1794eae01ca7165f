"""Drawing a token from each row of logits. "logits/sample.cu" is the twin of the functions here."""

import math
from collections.abc import Mapping

import numpy
from numpy.typing import NDArray

from prims.errors import InvalidArguments
from prims.kinds.dropout import philox
from prims.kinds.indexing.indexed import index_tensor
from prims.kinds.operation import Argument, Operation, forward_table, given_or, require_broadcasts, tensor
from prims.memory import DType, DTypeLike, MemoryDesc, dtypes

_EXACT = -(2**53), 2**53  # a number reaches a kernel as an f64
_LIMITS = {"seed": _EXACT, "offset": _EXACT, "temperature": (0, math.inf), "top_k": (-1, _EXACT[1])}
_LIMITS |= {"top_p": (0, 1), "min_p": (0, 1)}
_WORD = 0xFFFFFFFF

SETTINGS = tuple(_LIMITS)
INTEGERS = ("seed", "offset", "top_k")
DEFAULTS = {"offset": 0, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


class Sample(Operation):
    """dst = an index along the last axis of `logits`, drawn from softmax(logits / temperature).

    The filters apply in the order `top_k`, `top_p`, `min_p`, and each keeps all that tie with the last that it needs.
    A temperature of 0 takes the first largest logit. Every setting broadcasts to the dims of dst.
    """

    kind = "sample"
    FIXED_TYPES = ("dst",)
    _ANY_PRECISION = (*SETTINGS, "dst")
    ARGUMENTS = forward_table(
        Argument("logits", quantizable=False),
        *[Argument(name, optional=name != "seed", quantizable=False, limits=_LIMITS[name]) for name in SETTINGS],
        Argument("dst", is_output=True, quantizable=False),
    )

    logits: MemoryDesc
    seed: MemoryDesc
    offset: MemoryDesc | None
    temperature: MemoryDesc | None
    top_k: MemoryDesc | None
    top_p: MemoryDesc | None
    min_p: MemoryDesc | None
    dst: MemoryDesc
    dst_dtype: DType

    def __init__(
        self,
        logits: MemoryDesc,
        *,
        seed: MemoryDesc,
        offset: MemoryDesc | None = None,
        temperature: MemoryDesc | None = None,
        top_k: MemoryDesc | None = None,
        top_p: MemoryDesc | None = None,
        min_p: MemoryDesc | None = None,
        prop: str = "forward_inference",
        dst: MemoryDesc | None = None,
        dst_dtype: DTypeLike = None,
    ) -> None:
        if not tensor("logits", logits).ndim or not 0 < logits.dims[-1] < 2**31:
            raise InvalidArguments(f"logits has dims {logits.dims}, but needs a last axis of 1 to 2**31 - 1 tokens")
        dst = index_tensor("dst", given_or("dst", dst, MemoryDesc(logits.dims[:-1], dtypes.s64), dst_dtype))
        settings = dict(zip(SETTINGS, (tensor("seed", seed), offset, temperature, top_k, top_p, min_p), strict=True))
        for name, desc in settings.items():
            if desc is not None and name not in INTEGERS and not tensor(name, desc).dtype.is_float:
                raise InvalidArguments(f"{name} must be of a float type, not {desc.dtype}")
            if desc is not None:
                require_broadcasts(
                    name, (index_tensor if name in INTEGERS else tensor)(name, desc).dims, "dst", dst.dims
                )
        self._set(prop=self._prop(prop), logits=logits, dst=dst, dst_dtype=dst.dtype, **settings)

    @property
    def row_length(self) -> int:
        return self.logits.dims[-1]

    @property
    def numbering(self) -> list[int]:
        """The strides of a row's number among the rows that share its seed."""
        own = self.seed.expand_rank(self.dst.ndim).dims
        shared = [size if seeds == 1 else 1 for size, seeds in zip(self.dst.dims, own, strict=True)]
        return [math.prod(shared[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shared)]

    def typical_size(self, name: str) -> float:
        return 4.0 if name == "logits" else 1.0

    def typical_value(self, name: str) -> float | None:
        return {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.05}.get(name)


class Draw:
    """The arithmetic on float64 logits, with a last axis of size 1 on all that a row has one of."""

    def __init__(self, op: Sample, arrays: Mapping[str, NDArray]) -> None:
        self.x = arrays["logits"]
        self.settings = {
            name: numpy.broadcast_to(arrays.get(name, DEFAULTS.get(name, 0)), op.dst.dims)[..., None]
            for name in SETTINGS
        }
        largest, temperature = self.x.max(-1, keepdims=True), self.settings["temperature"]
        self.is_greedy = ~((temperature > 0) & numpy.isfinite(largest))
        self.exponents = numpy.where(self.is_greedy, 0, (self.x - largest) / temperature.clip(2.0**-100, 2.0**100))
        self.weights = numpy.exp(self.exponents)

        number = numpy.tensordot(op.numbering, numpy.indices(op.dst.dims), 1).astype(numpy.int64)[..., None]
        seed, offset = (self.settings[name].astype(numpy.int64) for name in ("seed", "offset"))
        counter = [number & _WORD, number >> 32, offset & _WORD, (offset >> 32) & _WORD]
        words = philox(counter, (seed.astype(numpy.uint64) & _WORD, seed.astype(numpy.uint64) >> 32))
        self.uniform = (words[1] * 2.0**21 + (words[0] >> 11)) * 2.0**-53

    def kept(self, slack: float | NDArray = 0.0, exponent_slack: float | NDArray = 0.0) -> NDArray[numpy.bool_]:
        """What the filters leave. A slack is added to top_p, and one is taken from the logarithm of min_p."""
        top_k, top_p, min_p = (self.settings[name] for name in ("top_k", "top_p", "min_p"))
        x, length = numpy.where(self.is_greedy, 0, self.x), self.x.shape[-1]
        order = numpy.argsort(-x, -1)
        descending, weights = (numpy.take_along_axis(each, order, -1) for each in (x, self.weights))
        last = numpy.where(top_k > 0, top_k.clip(1, length), length).astype(numpy.int64) - 1
        sums = (weights * (descending >= numpy.take_along_axis(descending, last, -1))).cumsum(-1)
        needed = (sums < (top_p + slack) * sums[..., -1:]).sum(-1, keepdims=True)
        last = numpy.where(top_p < 1, numpy.minimum(last, needed), last)
        least = numpy.where(min_p > 0, numpy.minimum(numpy.log(min_p) - exponent_slack, 0), -numpy.inf)
        return (x >= numpy.take_along_axis(descending, last, -1)) & (self.exponents >= least)

    def tokens(self, kept: NDArray[numpy.bool_], shift: float | NDArray = 0.0) -> NDArray[numpy.int64]:
        """The first whose running sum of weights passes the row's uniform number, plus `shift`."""
        sums = (self.weights * kept).cumsum(-1)
        drawn = (sums > (self.uniform + shift).clip(0, 1 - 2.0**-52) * sums[..., -1:]).argmax(-1)
        return numpy.where(self.is_greedy[..., 0], self.x.argmax(-1), drawn)
