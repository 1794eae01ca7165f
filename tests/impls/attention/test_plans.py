"""Which attention kernel takes a problem, and what its plan needs. None of this runs a kernel."""

import itertools

import pytest

import prims
from prims.dispatch.program import kernel_source
from prims.impls.attention import mma
from prims.impls.attention import sm90 as hopper
from prims.runtime.compilers import compile_kernel
from prims.runtime.target import TARGETS

D = prims.MemoryDesc
H100 = prims.Target.named("sm_90a")
ARCHS = [arch for arch in TARGETS if arch != "cpu"]


def describe(target, queries, keys, size=128, dtype="bf16", attr=None, impl=None, **fields):
    op = prims.Sdpa(D((2, 8, queries, size), dtype), *[D((2, 2, keys, size), dtype)] * 2, **fields)
    return prims.PrimitiveDesc(op, prims.Target.named(target), attr, impl=impl)


@pytest.mark.sampled(31)
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("prop", ["forward_training", "backward"])
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_heads_of_any_size_have_a_tuned_kernel(arch, prop, dtype):
    for size in (8, 80, 160, 256, 320, 512, 576, 2000):
        pd = describe(arch, 1000, 1000, size, dtype, prop=prop)
        is_hopper = arch == "sm_90a" and dtype == "bf16" and size <= 576
        assert pd.impl_name == ("hopper:sdpa" if is_hopper else "mma:sdpa")
        for each in pd.alternatives():
            assert max(launch.shared_bytes for launch in each.plan.launches()) <= pd.target.shared_bytes


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "gfx942"])
@pytest.mark.parametrize("mask", [None, "bool"])
def test_a_growing_key_length_needs_no_other_kernel(arch, mask):
    pds = [
        describe(arch, 1, keys, mask=mask and D((keys,), mask), causal="bottom_right")
        for keys in (1, 2, 7, 64, 129, 1000, 4097, 100_000)
    ]
    assert len({kernel_source(launch) for pd in pds for launch in pd.plan.launches()}) == 1
    assert {len(pd.plan.steps) for pd in pds} == {1, 2}


@pytest.mark.parametrize("prop", ["forward_training", "backward"])
def test_memory_grows_no_faster_than_the_length(prop):
    for length in (2**10, 2**17):
        for pd in describe("sm_90a", length, length, prop=prop).alternatives():
            assert pd.scratchpad_bytes <= 8 * pd.op.queries.nbytes, pd.instance_name


def test_without_scratchpad_the_keys_are_not_split():
    for impl in ("hopper:*", "mma:*"):
        assert describe("sm_90a", 1, 8192, impl=impl).scratchpad_bytes > 0
        assert describe("sm_90a", 1, 8192, impl=impl, attr=prims.Attr(max_scratchpad=1000)).scratchpad_bytes == 0


def test_refusals_say_why():
    assert "needs f16 or bf16" in describe("sm_90a", 64, 64, dtype="f32").explain()
    assert "needs contiguous heads, 16 bytes apart" in describe("sm_90a", 64, 64, 20).explain()
    assert "64 rows of heads of 2000 and 2000 do not fit" in describe("sm_90a", 64, 64, 2000).explain()


@pytest.mark.parametrize(("heads", "tiles"), [(1, 1), (5, 7), (128, 32), (768, 2), (97, 13), (3, 400), (1000, 1)])
def test_the_scheduler_deals_every_tile_once_and_evenly(heads, tiles):
    """It follows `TileScheduler::next`. A tile costs what it would under a causal mask."""
    (*_, last_heads, _, _, paired_heads, paired_turns, turns), blocks = hopper.common.tile_scheduler(heads, tiles, H100)
    dealt, loads = [], [0] * blocks
    for block, turn in itertools.product(range(blocks), range(turns)):
        if turn < paired_turns:
            head, slot = divmod((turn // 2 * blocks + block) * 2 + turn % 2, tiles)
            rank, exists = tiles - 1 - slot // 2 if slot % 2 else slot // 2, head < paired_heads
        else:
            round = turn - paired_turns
            rank, head = divmod(round * blocks + (blocks - 1 - block if round % 2 else block), last_heads)
            head, exists = head + paired_heads, rank < tiles
        if exists:
            dealt.append((head, rank))
            loads[block] += tiles - rank
    assert sorted(dealt) == list(itertools.product(range(heads), range(tiles)))
    assert max(loads) <= sum(loads) / blocks + tiles


@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=() if arch in ("sm_90a", "gfx942") else pytest.mark.exhaustive) for arch in ARCHS]
)
def test_the_examples_compile_without_spills(arch, exhaustive):
    target = prims.Target.named(arch)
    if arch in ("sm_70", "sm_72"):
        pytest.skip("CUDA 13's NVRTC starts at sm_75")
    for impl in [impl for impl in (hopper.Sdpa(), mma.Sdpa()) if not impl.why_not_on(target)]:
        pds = [prims.PrimitiveDesc(op, target, attr, impl=impl.name) for op, attr in impl.examples(target)]
        for pd in [each for first in pds for each in first.alternatives()] if exhaustive else pds[:1]:
            for launch in pd.plan.launches():
                binary = compile_kernel(kernel_source(launch), target)
                assert binary.resources(launch.entry).stack_bytes == 0, f"{pd.instance_name}: {pd.case_line()}"
                assert "instructions are serialized" not in binary.log, pd.instance_name
