"""Implicit GEMM convolution on Hopper, with TMA im2col: fprop, dgrad and wgrad in any layout."""

import functools
import itertools
from collections.abc import Iterator

import prims
from prims import codegen
from prims.dispatch.plan import Step

from ...compose.views import Outer
from ...gemm.sm90.launches import HopperImpl, Instantiate, instances
from ...gemm.sm90.mma_types import BF16X3, mma_config
from ...gemm.sm90.tiles import GemmTile
from ..deconv_nested import bias_gradient
from .simt import fallback_plan
from .sm90_fprop_dgrad import fprop_dgrad_gemms
from .sm90_wgrad import one_wave_tile, wgrad_gemms

_MIN_CHANNELS = 8  # of the operand that im2col reads; with fewer, nearly all of a stage would be padding
# In all, and on each value. Below them tf32 on mma.sync, which reads the operands in place, wins on an H100.
_MIN_BF16X3_OPERATIONS, _MIN_BF16X3_USES = 2**33, 1536
_MOST_ACCS = 192  # of a thread. They leave few registers for the addresses of a store without TMA
_MIN_BF16X6_CHANNELS = 16, 40  # on a group's narrower and wider side; below them a direct f32 kernel wins


class Convolution(HopperImpl):
    name = "hopper:conv"
    kind = "convolution"

    def instances(
        self, op: prims.Convolution, attr: prims.Attr, target: prims.Target, instantiate: Instantiate = instances
    ) -> Iterator[prims.Plan]:
        problem, is_wgrad = codegen.Problem(op, attr), op.prop == "backward_weights"
        first, second = (problem.descs[name].dtype for name in op.factors)
        mma = mma_config(first, second, attr, op.sum_length)
        for name in op.factors:
            prims.require(not problem.scales_on_load(name), "the scale of {} varies along K", name)
        channels = (op.dst if op.prop == "backward_data" else op.src).dims[1] // op.groups
        prims.require(channels >= _MIN_CHANNELS, "a group has {} channels, needs {}", channels, _MIN_CHANNELS)
        if is_wgrad and mma.itemsize == 4:  # tf32 cannot be transposed, and bf16x3 is only more exact
            mma, operations = BF16X3, op.operation_count()
            least = max(_MIN_BF16X3_OPERATIONS, _MIN_BF16X3_USES * (op.src.size + op.dst.size))
            prims.require(operations >= least, "{} operations do not pay for splitting tf32 into bf16", operations)
        few, many = sorted([op.src.dims[1] // op.groups, op.dst.dims[1] // op.groups])
        is_wide = few >= _MIN_BF16X6_CHANNELS[0] and many >= _MIN_BF16X6_CHANNELS[1]
        prims.require(is_wide or not mma.components, "groups of {} and {} channels do not pay for bf16x6", few, many)
        operands, gemms = (wgrad_gemms if is_wgrad else fprop_dgrad_gemms)(problem, mma, target)

        after: list[Step] = []
        if op.diff_bias is not None:
            stage = bias_gradient(Outer(op, attr), op)
            after.append(prims.Nested(prims.PrimitiveDesc(stage.op, target, stage.attr), stage.args))

        has_vectors = any(desc.size < problem.descs[op.result].size for desc in attr.operands().values())

        def suits(tile: GemmTile) -> bool:
            if is_wgrad:  # it loads its taps in strips of up to 64 columns
                return tile.columns % 64 == 0
            output, has_bias = gemms[0].output, "bias" in op.tensors() or has_vectors
            if tile.swapped and tile.acc_per_thread >= _MOST_ACCS and output.is_packable and not output.is_mappable:
                return tile.ping_pong and not (has_bias and output.is_transposed)
            return tile.takes_bias or not has_bias

        @functools.cache
        def fallback(is_aligned: bool) -> prims.Plan:
            """Infinities, NaN and extreme magnitudes have no bf16 components, and go to the CUDA cores."""
            if operands.flags is None:
                return prims.Plan([])
            return fallback_plan(op, attr, target, operands.flags, operands.scratchpad_bytes, is_aligned)

        ranked = instantiate(gemms, target, suits)
        if is_wgrad and (best := one_wave_tile(gemms[0], target)):
            first_instance = next(instances(gemms, target, lambda tile: tile == best))
            ranked = itertools.chain([first_instance], (each for each in ranked if each.name != best.name))
        for name, launches, scratchpad_bytes in ranked:
            other = fallback(not name.endswith("_unaligned"))
            steps = [*operands.steps, *launches, *other.steps, *after]
            yield prims.Plan(steps, problem.descs, max(scratchpad_bytes, other.scratchpad_bytes), name)

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        def layer(dtype: str, tag: str, prop: str = "forward_inference", stride: int = 1) -> prims.Convolution:
            batch = 16 if dtype == "f32" else 2  # enough to pay for bf16x6; few enough tiles for split-K
            src = prims.MemoryDesc((batch, 64, 24, 24), dtype, tag)
            weights = prims.MemoryDesc((64, 64, 3, 3), dtype, "any")
            return prims.Convolution(src, weights, prims.MemoryDesc((64,), "f32"), stride=stride, padding=1, prop=prop)

        yield layer("f16", "nhwc"), prims.Attr([prims.post_ops.Eltwise("relu")])
        yield layer("f16", "nhwc"), prims.Attr([prims.post_ops.Binary("add", layer("f16", "nhwc").dst)])
        yield layer("bf16", "nchw"), prims.Attr()
        yield layer("s8", "nChw4c"), prims.Attr()
        yield layer("f32", "nhwc"), prims.Attr()
        yield layer("bf16", "nhwc", "backward_data", stride=2), prims.Attr()
        yield layer("bf16", "nhwc", "backward_weights"), prims.Attr()
        yield layer("f32", "nchw", "backward_weights"), prims.Attr()
        src, weights = prims.MemoryDesc((16, 256, 24, 24), "f32", "nhwc"), prims.MemoryDesc((256, 256, 3, 3), "f32")
        yield prims.Convolution(src, weights, padding=1, prop="backward_weights"), prims.Attr(fpmath="tf32")
