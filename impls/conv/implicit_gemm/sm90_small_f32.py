"""Small f32 fprop and dgrad in one launch: bf16x6 emulation in registers, with cluster split-K."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import prims
from prims import codegen
from prims.memory import dtypes

from ...common.cost import CostModel, waves
from ...common.hardware import max_active_clusters
from ...common.integers import ceil_div, divisors, ints
from ...gemm.sm90.launches import HopperImpl
from ...gemm.sm90.store import require_plain_epilogue
from ...gemm.sm90.tma_operand import INDEX_LIMIT, axes_of
from ..geometry import ConvGeometry, StridePhase, tap_count
from .sm90_fprop_dgrad import output_pixel_fields
from .sm90_im2col import weights_axes

_TILE, _TILE_K = 64, 32  # as in the kernel
_WARPGROUP_BYTES, _INBOX_BYTES = 42 << 10, 21 << 10  # of shared memory
_MAX_OPERATIONS = 2**29  # beyond them, splitting each value once, in a kernel of its own, pays
_MAX_OUTPUTS = 2048  # for each SM
_OVER_HALF = 116 << 10  # of an SM's shared memory; otherwise PDL puts two blocks on some SMs
_MIN_CHANNELS = 8  # with fewer, most of a tile would be padding


class Costs(NamedTuple):
    """The table explains them."""

    k_tile: float
    stall: float
    block: float
    warpgroup: float
    epilogue: float


MODEL = CostModel("conv/implicit_gemm/sm90_small_f32_costs.yaml", Costs)


class Instance(NamedTuple):
    warpgroups: int  # in a block
    splits: int  # blocks in a cluster

    @property
    def name(self) -> str:
        return f"warps{4 * self.warpgroups}_split{self.splits}"


INSTANCES = [Instance(warpgroups, splits) for warpgroups in (2, 3) for splits in range(1, 9)]


class SmallConvolution(HopperImpl):
    name = "hopper:conv_small"
    kind = "convolution"

    def instances(self, op: prims.Convolution, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        prims.require(op.prop != "backward_weights", "needs fprop or dgrad")
        problem, types = codegen.Problem(op, attr), [op.tensors()[name].dtype for name in op.factors]
        prims.require(types == [dtypes.f32] * 2, "the operands are {} and {}, needs f32", *types)
        prims.require(attr.fpmath == "strict", "fpmath={!r} allows the tensor cores", attr.fpmath)
        operations = op.operation_count()
        prims.require(operations <= _MAX_OPERATIONS, "{} operations are not few", operations)
        channels = min(op.src.dims[1], op.dst.dims[1]) // op.groups
        prims.require(channels >= _MIN_CHANNELS, "a group has {} channels, needs {}", channels, _MIN_CHANNELS)
        require_plain_epilogue(problem)
        for name in op.factors:
            desc = problem.descs[name]
            prims.require(not problem.scales_on_load(name), "the scale of {} varies along K", name)
            prims.require(not desc.blocks, "{} is blocked: {}", name, desc)
            prims.require(desc.reach[1] - desc.reach[0] < INDEX_LIMIT, "{} needs 64-bit offsets", name)
        prims.require(problem.descs[op.result].size < INDEX_LIMIT, "{} needs 64-bit indices", op.result)

        geometry = ConvGeometry.of(op)
        outputs = op.src.dims[0] * geometry.positions * _computed_phases(geometry) * problem.descs[op.result].dims[1]
        prims.require(outputs <= _MAX_OUTPUTS * target.sm_count, "its {} outputs fill the GPU without split-K", outputs)
        ranked = MODEL.on(target).rank(INSTANCES, functools.partial(_estimate_us, op, geometry, target))
        for instance in ranked:
            yield prims.Plan([_launch(problem, geometry, instance, target)], problem.descs, name=instance.name)
        launch = _launch(problem, geometry, ranked[0], target, is_aligned=False)
        yield prims.Plan([launch], problem.descs, name=f"{ranked[0].name}_unaligned")

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        src, weights = prims.MemoryDesc((1, 64, 14, 14), "f32"), prims.MemoryDesc((64, 64, 3, 3), "f32", "any")
        yield prims.Convolution(src, weights, padding=1), prims.Attr()


def _computed_phases(geometry: ConvGeometry) -> int:
    """Those that get blocks. They also write the rest, which meet no tap."""
    return max(1, sum(map(bool, map(tap_count, geometry.phases))))


def _tiles(op: prims.Convolution, geometry: ConvGeometry) -> tuple[int, int, int]:
    """Along the positions, the channels and the groups."""
    channels = op.tensors()[op.result].dims[1] // op.groups
    return ceil_div(op.src.dims[0] * geometry.positions, _TILE), ceil_div(channels, _TILE), op.groups


def _k_tiles(op: prims.Convolution, phase: Sequence[StridePhase]) -> int:
    return ceil_div(op.sum_length // math.prod(op.filter), _TILE_K) * tap_count(phase)


def _estimate_us(
    op: prims.Convolution, geometry: ConvGeometry, target: prims.Target, instance: Instance, costs: Costs
) -> float:
    """A block has its SM to itself, and the stride phases with the most taps go first."""
    warpgroups, splits = instance
    tiles, clusters = math.prod(_tiles(op, geometry)), max_active_clusters(splits, target.sm_count)
    if not clusters:
        return math.inf
    k_tile = costs.k_tile + costs.stall / warpgroups
    fixed = costs.block + warpgroups * costs.warpgroup + costs.epilogue / splits
    phases = geometry.phases[: _computed_phases(geometry)]
    times = [ceil_div(_k_tiles(op, phase), splits) * k_tile + fixed for phase in phases]
    return max(waves(tiles, clusters) * times[0], sum(times) * tiles / clusters)


def _launch(
    problem: codegen.Problem, geometry: ConvGeometry, instance: Instance, target: prims.Target, is_aligned: bool = True
) -> prims.Launch:
    op = problem.op
    assert isinstance(op, prims.Convolution)
    name, result = op.factors[0], problem.descs[op.result]
    *pixels, (channels, channel_stride), images = axes_of(problem.descs[name])
    taps, k, n, groups = weights_axes(op, problem.descs["weights"])
    k_channels = channels // op.groups
    first_weights = [
        sum([axis.first_tap * stride for axis, (_, stride) in zip(phase, taps, strict=True)])
        for phase in geometry.phases
    ]

    def operand(name: str, strides: list[int], starts: Sequence[int] = ()) -> tuple[prims.Struct, bool]:
        has_vectors = is_aligned and strides[0] == 1 and math.gcd(k_channels, *strides[1:], *starts) % 4 == 0
        return prims.Struct((prims.Arg(name, 16 if has_vectors else 4), ints(strides))), has_vectors

    image_axes = [(op.groups, k_channels * channel_stride), images, *pixels]
    image, image_vectors = operand(name, [channel_stride, *[stride * (size > 1) for size, stride in image_axes]])
    weights_strides = [k[1], *[stride * (size > 1) for size, stride in (groups, n)]]
    weights_strides += [
        axis.tap_step * step * (size > 1) for axis, (size, step) in zip(geometry.axes, taps, strict=True)
    ]
    weights, filter_vectors = operand("weights", weights_strides, first_weights)

    tiles = _tiles(op, geometry)
    fields = [op.src.dims[0] * geometry.positions, k_channels, instance.splits]
    fields += divisors(ceil_div(_TILE, instance.splits), ceil_div(k_channels, _TILE_K), *tiles)
    fields += [word for axis in geometry.axes for word in (axis.size, axis.start, axis.stride, axis.gap)]
    for phase, first_weight in zip(geometry.phases, first_weights, strict=True):
        fields += divisors(*[axis.taps for axis in phase])
        fields += [*[axis.first_offset for axis in phase], first_weight, _k_tiles(op, phase)]

    parameters: dict[str, codegen.Parameter] = {
        "image": image,
        "filter": weights,
        "geometry": ints(fields),
        "pixels": ints(output_pixel_fields(geometry, n[0])),
        "Epilogue": problem.epilogue(),
    }
    shared_bytes = max(_OVER_HALF, instance.warpgroups * _WARPGROUP_BYTES + _INBOX_BYTES)
    constants = {
        "kSpatialRank": op.spatial_rank,
        "kPhases": len(geometry.phases),
        "kHasHoles": geometry.has_holes,
        "kComputedPhases": _computed_phases(geometry),
        "kWarpgroups": instance.warpgroups,
        "kSharedBytes": shared_bytes,
        "kImageVectors": image_vectors,
        "kFilterVectors": filter_vectors,
        "kChannelsFirst": result.axis_order[-1] > 1,
    }
    return codegen.launch(
        "conv/implicit_gemm/sm90_small_f32.cu",
        "conv_small",
        math.prod(tiles) * _computed_phases(geometry) * instance.splits,
        128 * instance.warpgroups,
        parameters,
        constants,
        shared_bytes=shared_bytes,
        cluster=instance.splits,
        early_start=target.starts_early,
    )
