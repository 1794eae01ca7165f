"""Dynamic scales, stochastic rounding and precomputed reductions: where they apply, and their arithmetic in NumPy.

"common/numbers/quantize.cuh" is its twin.
"""

from collections.abc import Mapping

import numpy
from numpy.typing import ArrayLike, NDArray

from prims.errors import InvalidArguments
from prims.kinds.attr import Attr, Scale
from prims.kinds.dropout import draws
from prims.kinds.operation import Operation
from prims.kinds.post_ops import Sum
from prims.memory import DType, MemoryDesc, dtypes
from prims.memory.rounding import limits, nearest

SEED, REDUCTIONS = "rounding_seed", "src_reductions"
SEED_DESC = MemoryDesc((), "s32")

_DYNAMIC_KINDS = ("inner_product", "layer_normalization", "matmul", "reorder")
_STOCHASTIC_KINDS = ("binary", "convolution", "deconvolution", "eltwise", "gemm", "inner_product", "matmul", "reorder")
_ROUNDING_STREAM = 1  # the last word of Philox's counter, where dropout has 0


def arguments(op: Operation, attr: Attr) -> dict[str, MemoryDesc]:
    """The inputs that these attributes add. Raises `InvalidArguments` where they do not fit `op`."""
    found = {}
    for name in [name for name, form in attr.scales.items() if form.dynamic]:
        _check_dynamic(op, attr, name)
    if attr.rounding == "stochastic":
        dtype = op.tensors()[op.result].dtype
        if op.kind not in _STOCHASTIC_KINDS:
            raise InvalidArguments(f"{op.kind} has no stochastic rounding; these have: {', '.join(_STOCHASTIC_KINDS)}")
        if dtype.bits > 16 or dtype in (dtypes.boolean, dtypes.e8m0):
            raise InvalidArguments(f"stochastic rounding is for numbers of up to 16 bits, but {op.result} is {dtype}")
        found[SEED] = SEED_DESC
    if group := attr.precomputed_reductions:
        if op.kind != "matmul" or not (src := op.tensors()["src"]).dtype.is_integer:
            raise InvalidArguments("precomputed_reductions are for a matmul whose src holds integers")
        if src.dims[-1] % group:
            raise InvalidArguments(f"precomputed_reductions: the group size {group} does not divide {src.dims[-1]}, K")
        found[REDUCTIONS] = MemoryDesc((*src.dims[:-1], src.dims[-1] // group), dtypes.s32)
    return found


def scale_range(form: Scale) -> tuple[float, float]:
    """The least and the greatest scale that a dynamic rule gives. The least has a reciprocal in f32."""
    _, highest, _, least = limits(form.dtype)
    return max(least, 2.0**-127), min(highest, 2.0**127)


def dynamic_scales(amax: ArrayLike, form: Scale, element: DType) -> NDArray[numpy.float64]:
    """The scales of groups with these largest magnitudes."""
    amax, largest = numpy.asarray(amax, numpy.float64), limits(element).highest
    if form.dynamic in ("floor", "ceil"):
        (fraction, exponent), (own_fraction, own_exponent) = numpy.frexp(amax), numpy.frexp(largest)
        exponent = exponent - own_exponent + ((form.dynamic == "ceil") & (fraction > own_fraction))
        scales = numpy.where(amax == 0, 0, numpy.ldexp(1.0, exponent))
    else:
        scales = nearest(amax / largest, dtypes.f32)
    return numpy.where(numpy.isfinite(amax), nearest(numpy.clip(scales, *scale_range(form)), form.dtype), numpy.nan)


def group_maxima(values: NDArray, groups: Mapping[int, int]) -> NDArray:
    """The maximum of each group, with an axis for each of `groups`. NaN wins, and an empty group gives 0."""
    split = [(n // groups[axis], groups[axis]) if axis in groups else (1, n) for axis, n in enumerate(values.shape)]
    maxima = values.reshape(sum(split, ())).max(tuple(range(1, 2 * values.ndim, 2)), initial=0)
    return numpy.reshape(maxima, [split[axis][0] for axis in groups])


def round_stochastically(values: ArrayLike, dtype: DType, indices: ArrayLike, seed: int) -> NDArray[numpy.float64]:
    """Each value as one of its two neighbours in `dtype`, given its row-major logical index. It does not saturate."""
    x, (_, _, digits, least) = numpy.asarray(values, numpy.float64), limits(dtype)
    spacing = numpy.maximum(numpy.ldexp(1.0, numpy.frexp(x)[1] - digits), least) if dtype.is_float else 1.0
    fraction, whole = numpy.modf(abs(x) / spacing)
    chance = (draws(indices, seed, 0, _ROUNDING_STREAM) >> 8) * 2.0**-24
    return numpy.copysign((whole + (chance < fraction)) * spacing, x)


def _check_dynamic(op: Operation, attr: Attr, name: str) -> None:
    if op.kind not in _DYNAMIC_KINDS or not op.is_forward:
        raise InvalidArguments(f"only these compute scales, in their forward pass: {', '.join(_DYNAMIC_KINDS)}")
    if name != op.result:
        raise InvalidArguments(f"{name} is an input, so its scale cannot be dynamic: quantize it with a reorder first")
    dtype = op.tensors()[name].dtype
    if dtype.bits > 8 or dtype in (dtypes.boolean, dtypes.e8m0):
        raise InvalidArguments(f"a dynamic scale is for numbers of 4 or 8 bits, but {name} is {dtype}: give its type")
    if name in attr.zero_points:
        raise InvalidArguments(f"{name} has a dynamic scale, which is symmetric, so it cannot have a zero point")
    if any(isinstance(post_op, Sum) for post_op in attr.post_ops):
        raise InvalidArguments(f"a Sum post-op cannot read {name}, whose old values had other scales: use a Binary")
