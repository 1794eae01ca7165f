"""Direct convolution of depthwise and small groups, which would leave the tiles of an implicit GEMM mostly empty."""

import itertools
from collections.abc import Iterator

import prims
from prims import codegen
from prims.dispatch.plan import Value
from prims.kinds.window import BORDERS

from ...common.instanced import Instanced
from ...common.integers import ints
from ..size_class import size_class
from ..wgrad_split_k import SPARE_BYTES, WgradReduction
from .candidates import best_tiling
from .geometry import DirectProblem, DirectShape
from .tiles import Tiling

_INSTANCES = 3
_MAX_GRID_AXIS = 65535
_MAX_TEAM = 32  # which leaves a block eight neighbouring outputs: one sector of each partial
_MAX_CHANNELS = 32  # of a group, in both tensors
_THIN = 4  # channels in one tensor, beside which the other may have any number


class Direct(Instanced):
    kind = "convolution"
    attrs = ("post_ops", "scales", "zero_points", "deterministic", "complex", "padding_mode", "16-bit integers")

    def require_groups(self, op: prims.Convolution, inputs: int, outputs: int) -> None:
        """Declines unless it is meant for groups with this many channels in src and in dst."""
        raise NotImplementedError

    def instances(self, op: prims.Convolution, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        self.require_groups(op, op.src.dims[1] // op.groups, op.dst.dims[1] // op.groups)
        for aligned, count, suffix in ((True, _INSTANCES, ""), (False, 1, "_unaligned")):
            conv = DirectProblem(op, attr, target, aligned)
            sizes = size_class(op, target, has_row_vectors=conv.shape.is_channels_first)
            shape = conv.shape.within(sizes)
            for place in range(count):
                if tiling := best_tiling(shape.model(sizes), target, place):
                    yield direct_plan(conv, shape, tiling, target)._replace(name=tiling.name + suffix)
                prims.require(tiling or place, "the weights of one channel do not fit in shared memory")


class Depthwise(Direct):
    name = "generic:depthwise"

    def require_groups(self, op: prims.Convolution, inputs: int, outputs: int) -> None:
        prims.require(op.groups > 1, "it has a single group")
        prims.require(min(inputs, outputs) == 1, "a group has {} channels in src and {} in dst", inputs, outputs)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        src, weights = prims.MemoryDesc((8, 64, 28, 28), "f16", "nchw"), prims.MemoryDesc((64, 1, 3, 3), "f16")
        for prop in ("forward_inference", "backward_weights"):
            yield prims.Convolution(src, weights, padding=1, groups=64, prop=prop), prims.Attr()
        for dtype in ("f32", "f64"):  # polyphase steps
            src, weights = prims.MemoryDesc((4, 16, 2000), dtype), prims.MemoryDesc((16, 1, 251), dtype)
            yield prims.Convolution(src, weights, groups=16), prims.Attr()
        src, weights = prims.MemoryDesc((32, 64, 64, 63), "f16"), prims.MemoryDesc((64, 1, 31, 31), "f16")
        yield prims.Convolution(src, weights, padding=15, groups=64), prims.Attr()


class Grouped(Direct):
    name = "generic:conv_direct"

    def require_groups(self, op: prims.Convolution, inputs: int, outputs: int) -> None:
        is_small = max(inputs, outputs) <= _MAX_CHANNELS or min(inputs, outputs) <= _THIN
        prims.require(is_small, "a group has {} channels in src and {} in dst", inputs, outputs)
        prims.require(op.groups == 1 or min(inputs, outputs) > 1, "it is depthwise")

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        src, weights = prims.MemoryDesc((8, 64, 28, 28), "f32", "nhwc"), prims.MemoryDesc((64, 4, 3, 3), "f32", "any")
        yield prims.Convolution(src, weights, padding=1, groups=16), prims.Attr()
        for prop, dtype in itertools.product(("forward_inference", "backward_weights"), ("f32", "c64", "c128")):
            src, weights = prims.MemoryDesc((8, 3, 256, 256), dtype), prims.MemoryDesc((8, 3, 7, 7), dtype)
            yield prims.Convolution(src, weights, padding=3, padding_mode="reflect", prop=prop), prims.Attr()


def direct_plan(conv: DirectProblem, shape: DirectShape, tiling: Tiling, target: prims.Target) -> prims.Plan:
    op, problem, axes = conv.op, conv.problem, tiling.axes(shape)
    tiles, channels, outer = shape.tile_count(axes), shape.channels, axes[3 - shape.rank]
    counts = [s.inputs for s in conv.axes] + [s.outputs for s in conv.axes] + [axis.tiles for axis in axes]
    sizes = ints([*counts, tiles, channels, outer.even_length])

    loaded, stored = tiling.loaded_channels(shape), tiling.stored_channels(shape)
    input_vectors = _vectors(conv.input, loaded // tiling.input_planes(shape), tiling.input_columns)
    output_vectors = _vectors(conv.output, stored, tiling.output_columns)
    filter = ", ".join(f"{n:d}" for n in (op.spatial_rank, op.has_group_axis, op.dst.dims[1] // op.groups, *op.filter))
    constants: dict[str, codegen.Constant] = {
        "Acc": conv.acc,
        "kAxes": op.spatial_rank,
        "WeightsIndex": codegen.Piece(f"Filter<{filter}>", prims.Struct(()), ("conv/direct/filter.cuh",)),
        "kReversesTaps": op.flip != (op.prop == "backward_data"),
        **{f"Config{name}": axis.piece() for name, axis in zip("ZYX", axes, strict=True)},
        "kGroupInputs": shape.group_inputs,
        "kGroupOutputs": shape.group_outputs,
        "kInputs": tiling.inputs,
        "kOutputs": tiling.outputs,
        "kThreads": tiling.threads,
        "kBlocksPerSm": tiling.blocks_per_sm if target.vendor == "nvidia" else 1,  # AMD's compiler needs more registers
        "kChannelLanes": tiling.channel_lanes,
        "kChannelsFirst": shape.is_channels_first,
        "kInputPitch": _pitch(conv.input),
        "kOutputPitch": _pitch(conv.output),
        "kInputColumns": tiling.input_columns,
        "kInputPlanes": tiling.input_planes(shape),
        "kOutputColumns": tiling.output_columns,
        "kOutputChannels": stored,
        "kBorder": BORDERS.index(op.border),
        "kPrefetchRows": tiling.prefetch_rows,
    }
    image = constants["Input"] = problem.input(conv.input_name, runs=input_vectors)

    channel_blocks, tile_blocks, steps = tiling.grid(shape)
    prims.require(steps <= _MAX_GRID_AXIS, "its filter takes {} steps", steps)
    fitting = max(1, tiling.blocks_per_sm * target.sm_count // (channel_blocks * steps))
    tile_blocks = min(tile_blocks, fitting if tiling.is_persistent else _MAX_GRID_AXIS)

    def launch(source: str, entry: str, splits: int, *args: Value) -> prims.Launch:
        grid, shared_bytes = (channel_blocks, splits, steps), tiling.weights_bytes(shape)
        launch = prims.Launch(source, entry, grid, tiling.threads, [image.value, *args, sizes], shared_bytes)
        return launch._replace(early_start=target.starts_early)

    if not conv.is_wgrad:
        weights, epilogue = problem.input("weights"), problem.epilogue(runs=output_vectors._replace(fixes_vectors=True))
        constants |= {"Weights": weights, "Epilogue": epilogue}
        constants |= {"kIsFprop": op.is_forward, "kWeightsPitch": tiling.weights_pitch}
        source = codegen.source("conv/direct/fprop_dgrad.cu", constants)
        main = launch(source, "direct_fprop_dgrad", tile_blocks, weights.value, epilogue.value)
        return prims.Plan([*conv.zero_point.steps, main], problem.descs, conv.zero_point.scratchpad_bytes)

    reduction = WgradReduction(problem, op.weights.size + channels * (op.diff_bias is not None), vector=1)
    splits = min(tile_blocks, max(1, SPARE_BYTES // reduction.partial_bytes))
    diff_dst = constants["DiffDst"] = problem.input("diff_dst", runs=output_vectors)
    source = codegen.source("conv/direct/wgrad.cu", constants | reduction.declarations())
    first = launch(source, "direct_wgrad", splits, diff_dst.value, prims.Scratch())
    second = reduction.launch(source, splits, _MAX_TEAM, ints([channels]), target)
    return prims.Plan([first, second], problem.descs, splits * reduction.partial_bytes)


def _vectors(desc: prims.MemoryDesc, channels: int, columns: int) -> codegen.Runs:
    return codegen.Runs(1, channels) if columns == 1 else codegen.Runs(desc.ndim - 1, columns)


def _pitch(desc: prims.MemoryDesc) -> int:
    return desc.strides[-1] if desc.dims[-1] > 1 else 0
