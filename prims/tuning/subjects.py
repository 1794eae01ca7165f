"""The implementations that rank their instances by a cost model, and seeded layers to time each of them on."""

import random
from collections.abc import Callable, Iterator

from prims.dispatch import registry
from prims.kinds.attr import Attr, Scale
from prims.kinds.conv.convolution import Convolution
from prims.kinds.conv.filter import Filter
from prims.kinds.gemm.grouped_matmul import GroupedMatmul
from prims.kinds.gemm.matmul import Matmul
from prims.kinds.operation import Operation
from prims.kinds.rnn import Rnn
from prims.kinds.sdpa import Sdpa
from prims.memory import MemoryDesc
from prims.runtime.target import Target

Problem = tuple[Operation, Attr]

_PASSES = ("forward_inference", "backward_data", "backward_weights")


def size(dice: random.Random, least: int, most: int, multiple: int = 1) -> int:
    """Uniform in its logarithm."""
    return max(1, round(least * (most / least) ** dice.random() / multiple)) * multiple


def matmul(dice: random.Random, src: str, weights: str = "", rows: int = 8192, most: int = 8192) -> Problem:
    m, n, k = size(dice, 4, rows), size(dice, 128, most, 128), size(dice, 256, most, 128)
    op = Matmul(MemoryDesc((m, k), src), MemoryDesc((k, n), weights or src, "any"), dst_dtype=src)
    return op, Attr(scales={"weights": Scale((0, 1), (128, 1), src)} if weights else {})


def grouped_matmul(dice: random.Random) -> Problem:
    groups, n, k = size(dice, 4, 32), size(dice, 512, 4096, 128), size(dice, 512, 4096, 128)
    src, weights = MemoryDesc((size(dice, 4, 16384), k), "bf16"), MemoryDesc((groups, k, n), "bf16", "any")
    return GroupedMatmul(src, weights, MemoryDesc((groups,), "s32")), Attr()


def convolution(dice: random.Random, dtype: str, group_channels: int = 0, batch: int = 128) -> Problem:
    """A layer of a residual network, whose channels grow as its images shrink."""
    side = dice.choice((7, 14, 28, 56))
    inputs, outputs = (size(dice, 1792 // side, 7168 // side, 32) for _ in range(2))
    outputs, taps = (inputs, dice.choice((3, 3, 5))) if group_channels else (outputs, dice.choice((1, 3, 3)))
    images = size(dice, 1, batch)
    if group_channels:  # these kernels estimate a size class's model, whose batch is a power of two
        images = 1 << images.bit_length() - 1
    src = MemoryDesc((images, inputs, side, side), dtype, "nhwc")
    weights = MemoryDesc((outputs, group_channels or inputs, taps, taps), dtype, "any")
    groups, stride, prop = inputs // weights.dims[1], dice.choice((1, 1, 2)), dice.choice(_PASSES)
    return Convolution(src, weights, stride=stride, padding=taps // 2, groups=groups, prop=prop), Attr()


def filter(dice: random.Random) -> Problem:
    """On a power of two of elements, since that is the size whose time its model estimates."""
    rank, dtype = dice.randint(1, 3), dice.choice(("f32", "f32", "f64", "c64"))
    side, taps = 1 << dice.randint(18, 24) // rank, size(dice, 3, (255, 31, 11)[rank - 1])
    return Filter(MemoryDesc((side,) * rank, dtype), MemoryDesc((taps,) * rank, dtype), padding="same"), Attr()


def lstm(dice: random.Random) -> Problem:
    units, dtype = size(dice, 64, 1024, 16), dice.choice(("bf16", "f32"))
    src = MemoryDesc((size(dice, 8, 256), size(dice, 1, 256), units), dtype)
    weights = MemoryDesc((1, 1, units, 4, units), dtype, "any")
    return Rnn(src, weights, weights, cell="vanilla_lstm"), Attr()


def attention(dice: random.Random) -> Problem:
    dims = size(dice, 2, 16), size(dice, 8, 32), size(dice, 128, 4096), dice.choice((64, 128))
    tensor = MemoryDesc(dims, "bf16")
    return Sdpa(tensor, tensor, tensor, causal=dice.choice((None, "top_left"))), Attr()


# For each implementation: the table that ranks its instances, and what draws a problem. The most used come first.
SUBJECTS: dict[str, tuple[str, Callable[[random.Random], Problem]]] = {
    "hopper:matmul": ("gemm/sm90/costs.yaml", lambda dice: matmul(dice, "f16")),
    "hopper:conv": ("gemm/sm90/costs.yaml", lambda dice: convolution(dice, "f16")),
    "mma:matmul": ("gemm/mma/costs.yaml", lambda dice: matmul(dice, "f16")),
    "mma:conv": ("gemm/mma/costs.yaml", lambda dice: convolution(dice, "f16")),
    "hopper:conv_small": ("conv/implicit_gemm/sm90_small_f32_costs.yaml", lambda d: convolution(d, "f32", batch=8)),
    "hopper:grouped_matmul": ("gemm/grouped/sm90_costs.yaml", grouped_matmul),
    "hopper:rnn": ("rnn/costs.yaml", lstm),
    "hopper:sdpa": ("attention/sm90_costs.yaml", attention),
    "mma:narrow_conv": ("conv/halo/costs.yaml", lambda dice: convolution(dice, "f16", dice.choice((4, 8, 16)))),
    "mma:quantized": ("gemm/weight_only/costs.yaml", lambda dice: matmul(dice, "bf16", "s4", rows=128, most=16384)),
    "generic:matmul_tiled": ("gemm/simt_costs.yaml", lambda dice: matmul(dice, "f32", rows=2048, most=4096)),
    "generic:conv_tiled": ("gemm/simt_costs.yaml", lambda dice: convolution(dice, "f32", batch=32)),
    "generic:depthwise": ("conv/direct/costs.yaml", lambda dice: convolution(dice, "f16", 1)),
    "generic:filter_tiled": ("conv/filter/costs.yaml", filter),
    "generic:conv_direct": ("conv/direct/costs.yaml", lambda dice: convolution(dice, "f32", dice.choice((2, 4, 8)))),
}


def draws(impl: str, seed: int) -> Iterator[Problem]:
    """An endless stream. The implementation declines some."""
    dice = random.Random(seed)
    while True:
        yield SUBJECTS[impl][1](dice)


def is_offered(impl: str, target: Target) -> bool:
    op, _ = next(draws(impl, 0))
    found = registry.find(op.kind, op.prop, impl)
    return found is not None and found.why_not_on(target) is None
