"""Weights that are stored as blocks of 32 inputs: gpt-oss's MXFP4, and the types of GGUF that have a single scale."""

import numpy

from prims.io import linear
from prims.io.quantized.stored import Layer, StoredWeights, array_of
from prims.io.quantized.weights import QuantizedWeights, from_rows
from prims.io.reordering import join_nibbles
from prims.memory import Memory, MemoryDesc, dtypes

_GROUP = 32
# A block is its scale, then its values. The others, such as Q4_K, add an offset that is no whole zero point.
_GGUF_TYPES = {"Q8_0": (dtypes.f16, dtypes.s8), "Q4_0": (dtypes.f16, dtypes.s4), "MXFP4": (dtypes.e8m0, dtypes.f4_e2m1)}


def find_mxfp4(layer: Layer) -> StoredWeights | None:
    entry, stem = layer.entry, layer.entry.name.removesuffix("blocks")
    is_blocks = stem.endswith(("_", ".")) and entry.element == "uint8" and len(entry.shape) > 2
    if not (is_blocks and entry.name != stem and entry.shape[-1] == _GROUP // 2):
        return None
    scales = layer.part(layer.leaf.removesuffix("blocks") + "scales")
    fits = scales.shape == entry.shape[:-1] and scales.element in ("uint8", dtypes.e8m0.long_name)
    layer.require(fits, f"its scales {scales} do not fit its blocks {entry}")
    *batch, columns, count = scales.shape

    def read() -> QuantizedWeights:
        values = from_rows(array_of(entry).reshape(*batch, columns, -1), dtypes.f4_e2m1)
        exponents = numpy.ascontiguousarray(array_of(scales).mT)
        return QuantizedWeights(values, Memory(MemoryDesc(exponents.shape, dtypes.e8m0), exponents))

    dims = (*batch, count * _GROUP, columns)
    return StoredWeights(stem[:-1], "gpt-oss", dims, dtypes.f4_e2m1, _GROUP, (entry, scales), read)


def find_gguf(layer: Layer) -> StoredWeights | None:
    entry, encoded = layer.entry, layer.entry.encoded
    if encoded is None or encoded.name not in _GGUF_TYPES or not linear.is_linear(entry):
        return None
    (scale_type, dtype), (*batch, columns, k) = _GGUF_TYPES[encoded.name], entry.shape

    def read() -> QuantizedWeights:
        blocks = encoded.fetch().reshape(*batch, columns, k // _GROUP, -1)
        scales = numpy.ascontiguousarray(blocks[..., : scale_type.itemsize].swapaxes(-2, -3))
        values = blocks[..., scale_type.itemsize :]
        if dtype.bits == 4:  # the low halves of a block's bytes come first. Q4_0 adds 8 to each
            values = join_nibbles(numpy.concatenate([values & 15, values >> 4], -1))
            values ^= 0x88 if dtype.is_integer else 0
        rows = from_rows(values.reshape(*batch, columns, -1), dtype)
        return QuantizedWeights(rows, Memory(MemoryDesc(scales.shape[:-1], scale_type), scales))

    return StoredWeights(entry.name, encoded.name, (*batch, k, columns), dtype, _GROUP, (entry,), read)
