"""A 1 x 1 convolution and a depthwise one: in one kernel, or one after the other."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import prims
from prims import codegen
from prims.dispatch.impl import Declined

from ..common.hardware import VECTOR_BYTES
from ..common.instanced import Instanced
from ..common.integers import ceil_div, divisors, ints, round_up
from ..common.mma_atoms import atom_for
from .stages import relocated

_MIDDLE = "middle"
_HEADERS = ("arch/mma_atoms.cuh",)
_TYPES = ("f32", "f16", "bf16", "s8", "u8")
_THREADS, _MMA_SIZE = 256, 16
_MAX_ROW_BYTES = 512  # of src. With a longer K, the tiles that shared memory holds are mostly halo
# On an H100, the suite `pointwise_depthwise` gains by fusing up to so many inputs, from so much middle for each SM on.
_FEW_INPUTS, _CACHED_BYTES = 32, 2**17
_MAX_CHUNKS = 4  # that share one load of src
_MAX_TAPS = 49
_TILES = ((16, 16), (8, 16), (8, 8), (4, 8), (4, 4))
_CHANNELS = (64, 48, 32)
_SIZE_LIMIT = 2**30


class OneByOne(Instanced):
    """The middle is in the scratchpad."""

    name = "generic:pointwise_depthwise"
    kind = "pointwise_depthwise"
    attrs = ("post_ops", "scales", "zero_points", "deterministic", "dropout", "rounding")
    catch_all = True

    def instances(self, op: prims.PointwiseDepthwise, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        descs = prims.resolve_layouts(op, attr)
        layers = op.layers(attr.replace(max_scratchpad=None), descs)
        for name in ("", "unaligned"):
            steps = []
            for layer in layers:
                pd, names = prims.PrimitiveDesc(layer.op, target, layer.attr), layer.names.items()
                if name:
                    pd = pd.for_addresses({own: pd.desc(own).dtype.itemsize * (to != _MIDDLE) for own, to in names})
                places = {own: prims.Scratch() if to == _MIDDLE else prims.Arg(to) for own, to in names}
                steps.append(prims.Nested(pd, places))
            yield prims.Plan(steps, descs, max(1, layers[0].op.dst.nbytes), name)


class Nested(OneByOne):
    """The same steps under a name that is no slow path. A step on a catch-all still warns for itself."""

    name = "nested:pointwise_depthwise"
    catch_all = False

    def instances(self, op: prims.PointwiseDepthwise, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        prims.require(not _gains_by_fusing(op, attr, target), "one kernel saves the middle's trip through DRAM")
        yield from super().instances(op, attr, target)


class BlockShape(NamedTuple):
    resident: int  # blocks of an SM
    run: int  # channels of a thread, which holds the taps of each
    patch: tuple[int, int]


class Tiling(NamedTuple):
    """A block's share of dst, and the middle under it."""

    name: str
    channels: int  # of a chunk
    sizes: list[int]  # rows, columns and channels
    counts: list[int]  # along the channels, the columns and the rows
    middle_width: int
    pixels: int
    shared_bytes: int


class Fused(Instanced):
    name = "mma:pointwise_depthwise"
    kind = "pointwise_depthwise"
    needs = ("matrix_cores",)
    attrs = ("post_ops", "scales", "deterministic")

    def instances(self, op: prims.PointwiseDepthwise, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        descs = prims.resolve_layouts(op, attr)
        layers = op.layers(attr, descs)
        first, second = (codegen.Problem(layer.op, layer.attr) for layer in layers)
        _require_supported(op, descs, first, second)
        (images, inputs, *sizes), (_, channels, *outputs), filter = op.src.dims, op.dst.dims, layers[1].op.filter
        atom = atom_for(op.src.dtype, op.weights.dtype, inputs, attr, target)
        pitch = round_up(inputs * op.src.dtype.itemsize, 64 if atom.family == "xdl" else 32) + VECTOR_BYTES
        resident, run, patch = shape = _block_shape(op)

        vectors, names = codegen.Runs(1, VECTOR_BYTES // op.src.dtype.itemsize), {**layers[0].names, "dst": "dst"}
        pieces = {
            "Src": (first.input("src", runs=vectors), names),
            "Weights": (first.input("weights", runs=vectors), names),
            "Taps": (second.input("weights"), layers[1].names),
            "First": (first.epilogue(runs=codegen.Runs(1, 4, True)), names),  # its output is never written
            "Second": (second.epilogue(runs=codegen.Runs(1, run, True)), layers[1].names),
        }
        parameters: dict[str, codegen.Parameter] = {
            key: piece._replace(value=relocated(piece.value, own)) for key, (piece, own) in pieces.items()
        }
        spelling = atom.spelling(op.src.dtype, op.weights.dtype, _MMA_SIZE)
        constants: dict[str, codegen.Constant] = {"Atom": codegen.Piece(spelling, prims.Struct(()), _HEADERS)}
        constants |= {"Middle": op.middle_dtype, "kThreads": _THREADS, "kRun": run, "kBlocksPerSm": resident}
        for name, pair in (("kFilter", filter), ("kStride", op.stride), ("kPatch", patch)):
            constants |= {f"{name}H": pair[0], f"{name}W": pair[1]}
        # A misaligned pointer falls back to the two convolutions, which may take no more scratchpad than this has.
        reserved = OneByOne().init(op, attr, target).total_scratchpad_bytes
        reserved = reserved if attr.max_scratchpad is None else min(reserved, attr.max_scratchpad)
        for tiling in _tilings(op, shape, pitch, target):
            blocks = images * math.prod(tiling.counts)
            prims.require(max(blocks, channels, *sizes, *outputs) < _SIZE_LIMIT, "it has sizes beyond 30 bits")
            words = [inputs, channels, *sizes, *outputs, *[low for low, _ in op.padding], *tiling.sizes, tiling.pixels]
            inner = tiling.middle_width, pitch // VECTOR_BYTES - 1, tiling.sizes[1] // patch[1]
            launch = codegen.launch(
                "composite/pointwise_depthwise.cu",
                "pointwise_depthwise",
                blocks,
                _THREADS,
                parameters | {"sizes": ints([*words, pitch, *divisors(*tiling.counts, *inner)])},
                constants | {"kChannels": tiling.channels, "kSharesSrc": resident == 2},
                shared_bytes=tiling.shared_bytes,
                early_start=target.starts_early,
            )
            yield prims.Plan([launch], descs, reserved, tiling.name)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for dtype, taps, stride in (("f16", 3, 1), ("f16", 5, 2), ("s8", 3, 2), ("f16", 7, 1)):
            dims = (8, 32, 28, 28), (192, 32, 1, 1), (192, 1, taps, taps)
            tensors = [prims.MemoryDesc(each, dtype, "any") for each in dims]
            fields = {"stride": stride, "padding": "same", "middle_dtype": dtype, "dst_dtype": dtype}
            yield prims.PointwiseDepthwise(*tensors, **fields), prims.Attr()  # type: ignore[arg-type]


def _require_supported(
    op: prims.PointwiseDepthwise, descs: Mapping[str, prims.MemoryDesc], *problems: codegen.Problem
) -> None:
    for problem in problems:
        for name in ("src", "weights"):
            dtype = problem.descs[name].dtype
            prims.require(dtype.name in _TYPES, "a factor is {}, needs one of {}", dtype, ", ".join(_TYPES))
            prims.require(not problem.scales_on_load(name), "a scale varies along a sum")
    for name in ("src", "weights", "dst"):
        length = 4 if name == "dst" else VECTOR_BYTES // op.src.dtype.itemsize
        is_fit = descs[name].is_plain and codegen.holds_vectors(descs[name], codegen.Runs(1, length))
        prims.require(is_fit, "{} is {}, needs channels-last vectors of {}", name, descs[name], length)
    reach = sum(size * abs(stride) for size, stride in zip(op.src.dims[2:], descs["src"].strides[2:], strict=True))
    prims.require(reach < _SIZE_LIMIT, "an image of src needs 64-bit offsets")
    prims.require(op.dst.dtype.name != "f64", "dst is f64, but its sums are f32")
    row_bytes, filter = op.src.dims[1] * op.src.dtype.itemsize, op.depthwise_weights.dims[2:]
    prims.require(row_bytes <= _MAX_ROW_BYTES, "a pixel of src has {} bytes, more than {}", row_bytes, _MAX_ROW_BYTES)
    is_small = math.prod(filter) <= _MAX_TAPS and max(op.stride) <= 2
    prims.require(is_small, "it takes up to {} taps and a stride of 2, not {} and {}", _MAX_TAPS, filter, op.stride)


def _block_shape(op: prims.PointwiseDepthwise) -> BlockShape:
    """A stride wants the larger tiles of two blocks, and a larger filter their registers."""
    taps, is_dense = math.prod(op.depthwise_weights.dims[2:]), op.stride == (1, 1)
    if taps <= 9:
        return BlockShape(3 if is_dense else 2, 4, (2, 2))
    return BlockShape(2, 2 if taps <= 25 else 1, (4, 2) if is_dense else (2, 2))


def _tilings(op: prims.PointwiseDepthwise, shape: BlockShape, pitch: int, target: prims.Target) -> list[Tiling]:
    """First the largest tile that leaves room for an SM's blocks, and gives every SM one."""
    (images, channels, *outputs), filter = op.dst.dims, op.depthwise_weights.dims[2:]
    room = target.shared_bytes // shape.resident - 1024

    def tiling(chunk: int, most: tuple[int, int]) -> Tiling:
        counts = [ceil_div(size, limit) for size, limit in zip(outputs, most, strict=True)]
        sizes = [round_up(ceil_div(size, n), step) for size, n, step in zip(outputs, counts, shape.patch, strict=True)]
        height, width = ((size - 1) * step + taps for size, step, taps in zip(sizes, op.stride, filter, strict=True))
        pixels = round_up(height * width, _MMA_SIZE)
        chunks, waves = ceil_div(channels, chunk), images * math.prod(counts) // (shape.resident * target.sm_count)
        # Chunks share a block only while that leaves it room and registers, and the grid several waves.
        may_share = waves >= 2 and shape.resident == 2
        for own in (chunk * ceil_div(chunks, ceil_div(chunks, _MAX_CHUNKS)), chunk)[0 if may_share else 1 :]:
            nbytes = (4 * math.prod(filter) + pitch) * own + pixels * (pitch + chunk * op.middle_dtype.itemsize + 16)
            if nbytes <= room:
                break
        name = f"{most[0]}x{most[1]}x{chunk}"
        return Tiling(name, chunk, [*sizes, own], [ceil_div(channels, own), *counts[::-1]], width, pixels, nbytes)

    chunks = sorted(_CHANNELS, key=lambda chunk: round_up(channels, chunk))
    found = [tiling(chunk, most) for chunk in chunks for most in _TILES]
    found = [each for each in found if each.shared_bytes <= target.shared_bytes]
    prims.require(found, "no tile fits in {} bytes of shared memory", target.shared_bytes)
    fitting = [each for each in found if each.shared_bytes <= room] or found
    fitting = [each for each in fitting if each.channels == fitting[0].channels]
    best = next((each for each in fitting if images * math.prod(each.counts) >= target.sm_count), fitting[-1])
    return [best, *[each for each in found if each is not best]]


def _gains_by_fusing(op: prims.PointwiseDepthwise, attr: prims.Attr, target: prims.Target) -> bool:
    """The fused kernel is bound by its arithmetic, so it wins only where the middle would not stay in L2."""
    filter = op.depthwise_weights.dims[2:]
    middle_bytes = op.src.size // op.src.dims[1] * op.dst.dims[1] * op.middle_dtype.itemsize
    is_light = op.src.dims[1] <= _FEW_INPUTS and math.prod(filter) <= 9 * math.prod(op.stride)
    is_light = is_light and op.middle_dtype.bits >= 16
    if middle_bytes < _CACHED_BYTES * target.sm_count or not is_light or Fused().why_not_on(target):
        return False
    try:
        return set(attr.demands) <= set(Fused.attrs) and bool(Fused().init(op, attr, target))
    except Declined:
        return False
