"""A squeeze-and-excitation block in one launch, with a cluster for each channels-last image."""

import math
from collections.abc import Iterator

import prims
from prims import codegen, post_ops
from prims.kinds.composite import Composite, Stage
from prims.memory import dtypes
from prims.memory.tags import channels_last

from ..common.hardware import VECTOR_BYTES, max_active_clusters
from ..common.integers import ceil_div, ints, power_of_two, widest_dividing
from ..fused import expression
from .stages import as_fused, relocated, stage_by_stage

_THREADS, _CHANNELS = 1024, 8  # a thread's channels are kChannels
_MAX_WEIGHTS = 2**24
_HEADERS = ("composite/squeeze_excite.cuh",)

# For the estimate, on an H100: bytes in a microsecond into one SM and from memory, and the launches that it saves.
_SM_BYTES, _DRAM_BYTES, _SAVED_US = 5e4, 2.6e6, 8.0


class SqueezeExcite(prims.Impl):
    name = "hopper:squeeze_excite"
    kind = "composite"
    needs = ("clusters",)
    attrs = ("deterministic",)

    def init(self, op: Composite, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        results = [names[stage.op.result] for stage, names in zip(op.stages, op.names, strict=True)]
        is_chain = len(op.stages) == 4 and [[*each.links.values()] for each in op.stages[1:]] == [
            [r] for r in results[:3]
        ]
        prims.require(is_chain and set(op.hidden) == set(results[:3]), "it is no chain of four with hidden results")
        image = _averaged(op.stages[0])
        (count, channels, *_), pixels = image.dims, math.prod(image.dims[2:])
        is_narrow = image.dtype.bits == 16 and image.dtype.is_float and image.matches(channels_last(image.ndim))
        prims.require(is_narrow and pixels < 2**24, "the images are {}, needs 16 bits and channels last", image)
        prims.require(channels % _CHANNELS == 0 and channels <= _THREADS * _CHANNELS, "it has {} channels", channels)

        blocks = next((size for size in (8, 4, 2) if count <= max_active_clusters(size, target.sm_count)), 1)
        parameters: dict[str, codegen.Parameter] = {
            "image": prims.Struct((prims.Arg(op.names[0]["src"], VECTOR_BYTES), ints([pixels, channels, blocks])))
        }
        constants: dict[str, codegen.Constant] = {"T": image.dtype, "kThreads": _THREADS}
        sizes = [channels]
        for index, name in ((1, "First"), (2, "Second")):
            names = op.names[index] | {"dst": op.result}  # whose pointer is never followed
            layer, own, outputs = _layer(op.stages[index], name, image.dtype, (count, sizes[-1]), blocks)
            parameters[name.lower()], constants, sizes = relocated(layer, names), constants | own, [*sizes, outputs]
        parameters["Expression"] = _gating(op.stages[3], op.names[3], image)

        moved, weights = 3 * image.nbytes, 4 * channels * sizes[1]
        fused_us = ceil_div(count * blocks, target.sm_count) * (moved // count + weights) / blocks / _SM_BYTES
        prims.require(fused_us < moved / _DRAM_BYTES + _SAVED_US, "a cluster for each image would take too long")
        shared_bytes = 4 * (_THREADS * _CHANNELS + 3 * channels + 2 * sizes[1])
        prims.require(shared_bytes <= target.shared_bytes, "it needs {} bytes of shared memory", shared_bytes)
        file, entry = "composite/squeeze_excite.cu", "squeeze_excite_kernel"
        options = {"shared_bytes": shared_bytes, "cluster": blocks, "early_start": target.starts_early}
        launch = codegen.launch(file, entry, count * blocks, _THREADS, parameters, constants, **options)
        return prims.Plan([launch], op.tensors(), stage_by_stage(op, target).total_scratchpad_bytes)  # if misaligned

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        image, means, hidden = (
            prims.MemoryDesc(dims, "bf16", "nhwc") for dims in ((3, 144, 9, 7), (3, 144, 1, 1), (3, 6, 1, 1))
        )
        stages = [Stage(prims.Reduction(image, "mean", (2, 3), keepdims=True))]
        for index, (src, dst, alg) in enumerate([(means, hidden, "swish"), (hidden, means, "logistic")]):
            weights, bias = src.like((dst.dims[1], *src.dims[1:])), prims.MemoryDesc(dst.dims[1:2], "bf16")
            layer = prims.Convolution(src, weights, bias)
            stages.append(Stage(layer, prims.Attr([post_ops.Eltwise(alg)]), {"src": f"dst_{index}"}))
        stages.append(Stage(prims.Binary(image, means, "mul"), links={"src1": "dst_2"}))
        yield Composite(stages, ["dst_0", "dst_1", "dst_2"]), prims.Attr()


def _averaged(stage: Stage) -> prims.MemoryDesc:
    """The images, if the stage is the mean of each of their channels."""
    op = stage.op
    if isinstance(op, prims.Pooling):
        is_whole = op.kernel == op.src.dims[2:] and not any(map(any, op.padding))
        is_mean = op.is_forward and op.alg.startswith("avg") and is_whole
    else:
        is_mean = isinstance(op, prims.Reduction) and op.alg == "mean" and op.axis == tuple(range(2, op.src.ndim))
    prims.require(is_mean and not stage.attr.demands, "its first stage is not just the mean of each image's channels")
    _require_rows(stage.parameters["dst"].desc, stage.parameters["src"].desc.dims[:2])
    return stage.parameters["src"].desc


def _layer(
    stage: Stage, name: str, dtype: prims.DType, dims: tuple[int, int], blocks: int
) -> tuple[prims.Struct, dict[str, codegen.Constant], int]:
    """The `Layer` on inputs of these dims, its constants, and its outputs."""
    op, descs = stage.op, {role: each.desc for role, each in stage.parameters.items()}
    is_dense = op.kind in ("convolution", "inner_product", "matmul") and op.is_forward and getattr(op, "groups", 1) == 1
    prims.require(is_dense and stage.links.keys() == {"src"}, "its {} is no dense layer", op.kind)
    is_plain = set(stage.attr.demands) <= {"post_ops", "deterministic"} and not stage.parameters["dst"].accumulates
    prims.require(is_plain and op.real_dtype() == dtypes.f32, "a layer is quantized, or accumulates")
    prims.require(not any(map(any, getattr(op, "padding", ()))), "a convolution has padding")
    inputs, outputs = dims[1], descs["dst"].dims[1]
    weights = descs["weights"].permute() if op.kind == "matmul" else descs["weights"]
    for desc, wanted in ((descs["src"], dims), (weights, (outputs, inputs)), (descs["dst"], (dims[0], outputs))):
        _require_rows(desc, wanted)
    prims.require(weights.dtype == dtype and weights.size <= _MAX_WEIGHTS, "a layer's weights are {}", weights)

    run, epilogue = widest_dividing(_CHANNELS, inputs), codegen.Problem(op, stage.attr).epilogue()
    team = min(32, power_of_two(inputs // run), max(1, _THREADS // power_of_two(ceil_div(outputs, blocks))))
    team = max(team, min(4, power_of_two(inputs // run)))  # or a lane would use a part of each sector
    value = prims.Struct((prims.Arg("weights", run * dtype.itemsize), epilogue.value, ints([inputs, outputs, team])))
    return value, {f"{name}Epilogue": epilogue, f"k{name}Run": run, f"k{name}Rank": descs["dst"].ndim}, outputs


def _gating(stage: Stage, names: dict[str, str], image: prims.MemoryDesc) -> codegen.Piece:
    fused, roles = as_fused(stage)
    prims.require(not fused.axes and fused.dims == image.dims, "its last stage is not elementwise on the images")
    prims.require(fused.real_dtype() == dtypes.f32, "its last stage is not in f32")

    def piece(name: str, desc: prims.MemoryDesc) -> codegen.Piece:
        if roles[name] in stage.links:
            _require_rows(desc.expand_rank(image.ndim), image.dims[:2])
            return codegen.Piece("squeeze_excite::Gate", prims.Struct(()), _HEADERS)
        is_alike = desc == image.with_dtype(desc.dtype) and desc.dtype.bits >= 16
        prims.require(is_alike, "{} is not stored as the images are", desc)
        place = prims.Struct([prims.Arg(names[roles[name]], VECTOR_BYTES)])
        return codegen.Piece(f"squeeze_excite::Whole<{codegen.type_name(desc.dtype)}>", place, _HEADERS)

    pieces = [piece(name, desc) for name, desc in fused.tensors().items()]
    loads, stores = dict(enumerate(pieces[: len(fused.srcs)])), pieces[len(fused.srcs) :]
    return expression.resident(fused, loads, [*zip(fused.results, stores, strict=True)])


def _require_rows(desc: prims.MemoryDesc, dims: tuple[int, ...]) -> None:
    """A row-major matrix of floats, but for more axes of size 1."""
    is_matrix = (
        desc.dims[:2] == dims
        and desc.size == math.prod(dims)
        and desc.matches(channels_last(desc.ndim) if desc.ndim > 2 else "ab")
    )
    prims.require(
        is_matrix and desc.dtype.is_float and desc.dtype.bits >= 16, "{} is no {} matrix of floats", desc, dims
    )
