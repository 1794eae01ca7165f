"""GPTQ and AWQ, which both store a layer as `qweight`, `qzeros` and `scales`.

GPTQ fills each word of `qweight` along K, and stores zero points less one. AWQ fills it along N, in a shuffled order.
"""

import numpy
from numpy.typing import NDArray

from prims.io.quantized import bits
from prims.io.quantized.stored import Layer, StoredWeights, array_of
from prims.io.quantized.weights import QuantizedWeights
from prims.memory import Memory, MemoryDesc, dtypes


def find(layer: Layer) -> StoredWeights | None:
    if layer.leaf != "qweight":
        return None
    method, settings = layer.settings.get("quant_method"), layer.settings
    version = str(settings.get("version") or "gemm" if method == "awq" or "w_bit" in settings else "gemm").lower()
    kind = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    layer.require(version.endswith("gemm"), f"it has AWQ's layout {version}, and prims reads gemm")
    layer.require(kind in ("gptq", "gptq_v2", "gemm"), f"it has the format {kind}, and prims reads gptq and gptq_v2")
    words, zeros, scales = layer.entry, layer.part("qzeros"), layer.part("scales")
    is_whole = {len(each.shape) for each in (words, zeros, scales)} == {2} and 0 not in (*words.shape, *scales.shape)
    is_whole = is_whole and words.element == zeros.element == "int32" and zeros.shape[0] == scales.shape[0]
    layer.require(is_whole, f"qweight {words}, qzeros {zeros} and scales {scales} do not fit each other")
    return _gptq(layer, is_v2=kind == "gptq_v2") if words.shape[1] == scales.shape[1] else _awq(layer)


def _gptq(layer: Layer, is_v2: bool) -> StoredWeights:
    words, zeros, scales, index = layer.entry, layer.part("qzeros"), layer.part("scales"), layer.optional("g_idx")
    count, columns = scales.shape
    width = 32 * zeros.shape[1] // columns
    layer.require(width in (2, 3, 4, 8), f"qzeros {zeros} and scales {scales} mean {width} bits, not 2, 3, 4 or 8")
    k = 32 * words.shape[0] // width
    layer.require(index is None or index.shape == (k,), f"g_idx is {index}, but qweight has {k} inputs")
    layer.require(index or not layer.settings.get("desc_act") or count == 1, "it has desc_act, but no g_idx")
    group = layer.block_size(k, count, layer.settings.get("group_size"))

    def read() -> QuantizedWeights:
        groups = array_of(index) if index else numpy.arange(k) // group
        zero_points = bits.unpack(array_of(zeros), width, columns).astype(numpy.int16) + (not is_v2)
        rows = numpy.ascontiguousarray(array_of(words).T)
        return bits.integer_weights(layer, rows, width, groups, array_of(scales), zero_points)

    return layer.weights("gptq", (k, columns), f"u{max(4, width)}", group, (zeros, scales, index), read)


def _awq(layer: Layer) -> StoredWeights:
    words, zeros, scales = layer.entry, layer.part("qzeros"), layer.part("scales")
    (count, columns), k = scales.shape, words.shape[0]
    is_whole = 8 * words.shape[1] == 8 * zeros.shape[1] == columns and k % count == 0
    layer.require(is_whole, f"qweight {words}, qzeros {zeros} and scales {scales} fit neither GPTQ nor 4-bit AWQ")

    def read() -> QuantizedWeights:
        values = Memory(MemoryDesc((k, columns), dtypes.u4), _unshuffled(array_of(words)))
        zero_points = bits.unpack(_unshuffled(array_of(zeros)), 4, columns)
        return QuantizedWeights(values, Memory.of(array_of(scales)), Memory.of(zero_points))

    return layer.weights("awq", (k, columns), "u4", k // count, (zeros, scales), read)


def _unshuffled(words: NDArray) -> NDArray[numpy.uint32]:
    """The nibbles hold columns 0, 2, 4, 6, 1, 3, 5, 7. Exchanging the middle bytes, then nibbles, interleaves them."""
    words = words.view(numpy.uint32)
    for shift, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):
        differing = (words ^ words >> shift) & mask
        words = words ^ differing ^ differing << shift
    return words
