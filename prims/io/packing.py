"""`--pack-for`: giving weights the layout that `any` resolves to on a target."""

from collections.abc import Collection, Sequence

from prims.dispatch.primitive_desc import PrimitiveDesc
from prims.errors import InvalidArguments
from prims.io import linear
from prims.io.entry import Entry
from prims.io.quantized.stored import swapped
from prims.io.quantized.weights import with_forms
from prims.io.reordering import reordered
from prims.kinds.attr import NO_ATTR, Attr
from prims.kinds.conv.convolution import Convolution
from prims.kinds.gemm.grouped_matmul import GroupedMatmul
from prims.kinds.gemm.matmul import Matmul
from prims.memory import DType, MemoryDesc, dtypes
from prims.runtime.target import Target


def packed(
    entries: Sequence[Entry], names: Collection[str], is_named: bool, k_first: Collection[str], target: Target
) -> list[Entry]:
    """Those of `names` that are a layer's weights are packed. With `is_named` they all must be, by any name."""
    descs = {entry.name: desc for entry in entries if (desc := entry.desc)}
    matrices = linear.names(entries)
    is_f16 = any(desc.dtype == dtypes.f16 for desc in descs.values())
    activations = dtypes.f16 if is_f16 else dtypes.bf16  # beside weights of 8 bits and fewer

    def layout(entry: Entry) -> MemoryDesc | None:
        if entry.name not in names:
            return None
        desc, record = descs.get(entry.name), entry.quantization
        if desc is None or not 2 <= desc.ndim <= 5 or desc.dtype not in (*dtypes.IN_PRODUCTS, dtypes.f4_e2m1):
            if is_named:
                raise InvalidArguments(f"tensor {entry.name!r} ({entry}) is no weights of a matmul or a convolution")
            return None
        if record or entry.name in matrices or (is_named and desc.ndim == 2):
            turned = (lambda it: it) if entry.name in k_first and not record else swapped
            weights, attr = turned(desc), NO_ATTR
            if record:
                zeros = turned(descs[record.parts["zero_points"]]) if "zero_points" in record.parts else None
                attr = with_forms(attr, "weights", weights.dims, turned(descs[record.parts["scales"]]), zeros)
            src = activations if record or desc.dtype.bits < 8 else desc.dtype
            return turned(_for_matmul(weights, src, attr, target)).like()
        is_filter = desc.ndim > 2 and (is_named or linear.is_filter(entry))
        return _for_convolution(desc, target) if is_filter else None

    layouts = [layout(entry) for entry in entries]
    if not any(layouts):
        raise InvalidArguments(
            "there is no tensor to pack: none is named as a layer's weights (use --select), and those that another "
            "library has quantized are read as they are"
        )
    return [entry if new is None else reordered(entry, new) for entry, new in zip(entries, layouts, strict=True)]


def _for_matmul(weights: MemoryDesc, activations: DType, attr: Attr, target: Target) -> MemoryDesc:
    """A stack of matrices is one of experts."""
    src, free = MemoryDesc((1, weights.dims[-2]), activations), weights.with_format("any")
    op = Matmul(src, free) if weights.ndim == 2 else GroupedMatmul(src, free, MemoryDesc(weights.dims[:1], dtypes.s32))
    return PrimitiveDesc(op, target, attr).desc("weights")


def _for_convolution(weights: MemoryDesc, target: Target) -> MemoryDesc:
    src = MemoryDesc((1, *weights.dims[1:]), weights.dtype, "any")
    return PrimitiveDesc(Convolution(src, weights.with_format("any")), target).desc("weights")
