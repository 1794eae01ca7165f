"""The types of "common/numbers/quantize.cuh"."""

import numpy

from prims.codegen import accessor
from prims.codegen.pieces import Piece, type_name
from prims.dispatch.plan import Struct
from prims.kinds.attr import Scale
from prims.kinds.quantizing import SEED, SEED_DESC, scale_range
from prims.memory import DType
from prims.memory.rounding import limits

_HEADERS = ("common/numbers/quantize.cuh",)
_ROUNDINGS = {"floor": "kFloor", "ceil": "kCeil"}


def scale_rule(form: Scale, element: DType) -> Piece:
    """The type that gives a dynamic scale of such elements."""
    bits = numpy.array([limits(element).highest, *scale_range(form)], numpy.float32).view(numpy.uint32)
    arguments = [type_name(form.dtype), _ROUNDINGS.get(str(form.dynamic), "kNearest"), *map(hex, bits)]
    return Piece(f"ScaleRule<{', '.join(arguments)}>", Struct(()), _HEADERS)


def chances(indices: Piece, rank: int) -> Piece:
    """The operand of an epilogue that stochastic rounding compares with."""
    value = Struct((accessor.single(SEED, SEED_DESC).value, indices.value))
    return Piece(f"Chances<{indices.type}>", value, _HEADERS, reads=(frozenset(range(rank)),))
