"""compressed-tensors, and the formats that share its names: ModelOpt's NVFP4, and fp8 with `weight_scale_inv`.

Values are [..., N, K], as `weight` or `weight_packed`, and scales are [..., N / rows of a block, K / its columns].
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy
from numpy.typing import NDArray

from prims.io.entry import Entry
from prims.io.quantized import bits
from prims.io.quantized.stored import Layer, StoredWeights, array_of
from prims.io.quantized.weights import QuantizedWeights, from_rows
from prims.memory import Memory, MemoryDesc, dtypes

_SCHEME = "compressed-tensors"
_BLOCK = 128  # of fp8 weights whose settings do not say


def find(layer: Layer) -> StoredWeights | None:
    entry, is_packed = layer.entry, layer.leaf == "weight_packed"
    if is_packed:
        scales = layer.part("weight_scale")
    elif layer.leaf == "weight" and entry.element.startswith(("int8", "uint8", "float8")):
        if (found := layer.optional("weight_scale") or layer.optional("weight_scale_inv")) is None:
            return None
        scales = found
    else:
        return None
    if len(entry.shape) not in (2, 3) or not entry.nbytes or not scales.nbytes:
        return None  # a convolution's, which stay as they are stored
    if entry.element == "int32":
        return _packed_integers(layer, scales)
    is_f4 = entry.element == "uint8" and (is_packed or layer.optional("weight_scale_2") is not None)
    if is_f4:
        fits = entry.shape[-1] == math.prod(scales.shape[-1:]) * (16 if scales.element == "uint8" else 8)
        layer.require(fits, f"its values {entry} and scales {scales} are neither MXFP4 nor NVFP4")
    return None if entry.element == "uint8" and not is_f4 else _direct(layer, scales, is_f4)


def _direct(layer: Layer, scales: Entry, is_f4: bool) -> StoredWeights:
    """Values whose bytes are ours already."""
    entry, dtype = layer.entry, dtypes.f4_e2m1 if is_f4 else dtypes.as_dtype(layer.entry.element)
    *batch, columns, length = entry.shape
    dims = (*batch, 8 * length // dtype.bits, columns)
    zeros, divisor, factor = (layer.optional(f"weight_{role}") for role in ("zero_point", "global_scale", "scale_2"))
    layer.require(not layer.optional("weight_g_idx"), "it has a weight_g_idx, which prims reads only for packed values")
    shape, block = _blocks(layer, scales, dims)
    for each in filter(None, (divisor, factor)):
        layer.require(math.prod(each.shape) in (1, math.prod(batch)), f"its global scale {each} is not one value")
    layer.require(not zeros or math.prod(zeros.shape) == math.prod(shape), f"zero points {zeros} do not fit {scales}")

    def read() -> QuantizedWeights:
        factors, zero_points, global_scale = _per_block(array_of(scales).reshape(shape), dims, block), None, None
        if zeros and (values := array_of(zeros)).any():
            layer.require(dtype.is_integer, "its values are floats, but have zero points")
            zero_points = Memory.of(_per_block(values.reshape(shape), dims, block))
        if single := divisor or factor:
            value = array_of(single).astype(numpy.float32)
            value = numpy.reciprocal(value) if divisor else value
            if value.size == 1:
                global_scale = Memory.of(numpy.array(value.item(), numpy.float32))
            else:  # one for each expert
                factors = factors.astype(numpy.float32) * value.reshape(-1, 1, 1)
        desc = MemoryDesc(factors.shape, dtypes.e8m0 if factors.dtype == numpy.uint8 else factors.dtype)
        return QuantizedWeights(from_rows(array_of(entry), dtype), Memory(desc, factors), zero_points, global_scale)

    scheme = "modelopt" if factor else "fp8" if scales.name.endswith("_inv") else _SCHEME
    return layer.weights(scheme, dims, dtype, block[1], (scales, zeros, divisor, factor), read)


def _packed_integers(layer: Layer, scales: Entry) -> StoredWeights:
    """Each is stored with 2 ** (bits - 1) added, and so is a zero point, which is packed along N."""
    entry, sizes = layer.entry, layer.part("weight_shape")
    zeros, index = layer.optional("weight_zero_point"), layer.optional("weight_g_idx")
    *batch, columns, length = entry.shape
    layer.require(sizes.shape == (len(entry.shape),), f"weight_shape is {sizes}, but the values are {entry}")
    k, stated = int(array_of(sizes)[-1]), [each.get("num_bits", 0) for each in _weight_settings(layer)]
    widths = [width for width in (*stated, 4, 8, 2, 3, 5, 6, 7, 1) if width in range(1, 9)]
    widths = [width for width in widths if -(-k * width // 32) == length]
    layer.require(widths, f"weight_shape has {k} inputs, which do not fit the values {entry}")
    width, dims = widths[0], (*batch, k, columns)
    shape, block = _blocks(layer, scales, dims)
    layer.require(index is None or index.shape == (k,), f"weight_g_idx is {index}, but it has {k} inputs")
    if zeros:
        packed = (*shape[:-2], -(-shape[-2] * width // 32), shape[-1]) if zeros.element == "int32" else shape
        layer.require(math.prod(zeros.shape) == math.prod(packed), f"zero points {zeros} do not fit {scales}")

    def read() -> QuantizedWeights:
        groups = array_of(index) if index else None
        if groups is None or (groups == -1).all():  # which marks one that was never set
            groups = numpy.arange(k) // block[1]
        zero_points = numpy.full(shape, 1 << width - 1, numpy.int16)
        if zeros and zeros.element == "int32":
            zero_points[...] = bits.unpack(array_of(zeros).reshape(packed).mT, width, shape[-2]).mT
        elif zeros:
            zero_points += array_of(zeros).reshape(shape)
        tables = (_per_block(each, dims, (block[0], k)) for each in (array_of(scales).reshape(shape), zero_points))
        return bits.integer_weights(layer, array_of(entry), width, groups, *tables)

    return layer.weights(_SCHEME, dims, "u4" if width <= 4 else "u8", block[1], (scales, sizes, zeros, index), read)


def _weight_settings(layer: Layer) -> Iterator[dict[str, Any]]:
    groups = layer.settings.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(group.get("weights"), dict):
            yield group["weights"]


def _blocks(layer: Layer, scales: Entry, dims: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, int]]:
    """The shape of the scales at the rank of the weights, and how many outputs and inputs share one."""
    *batch, k, columns = dims
    shape = scales.shape
    if len(shape) < len(dims):
        shape = (1,) * len(dims) if math.prod(shape) == 1 else (*shape, *[1] * (len(dims) - len(shape)))
    is_float = scales.element.startswith(("float", "bfloat", "uint8"))
    fits = is_float and len(shape) == len(dims) and shape[:-2] in (tuple(batch), (1,) * len(batch))
    layer.require(fits, f"its scales {scales} do not fit its values {layer.entry}")
    stated = [each.get("block_structure") or (1, each.get("group_size")) for each in _weight_settings(layer)]
    stated.append(layer.settings.get("weight_block_size"))
    pairs = [pair for pair in stated if isinstance(pair, list | tuple) and len(pair) == 2]
    pairs += [(_BLOCK, _BLOCK)] * (scales.name.endswith("_inv") and not pairs)
    rows = layer.block_size(columns, shape[-2], *(pair[0] for pair in pairs))
    return shape, (rows, layer.block_size(k, shape[-1], *(pair[1] for pair in pairs)))


def _per_block(values: NDArray, dims: tuple[int, ...], block: tuple[int, int]) -> NDArray:
    """Transposed, to go with [..., K, N]. Where the last block is short, all are cut to a size that divides."""
    for axis, size, whole in zip((-2, -1), block, dims[:-3:-1], strict=True):
        if whole % size:
            values = values.take(numpy.arange(0, whole, math.gcd(whole, size)) // size, axis)
    return numpy.ascontiguousarray(values.mT)
