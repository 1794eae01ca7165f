"""The cost models' frame, and occupancy."""

import math
from typing import NamedTuple

import numpy
import pytest

from prims import Target
from prims.dispatch import cost_model
from prims.impls.common import cost, hardware


class Costs(NamedTuple):
    launch: float
    sizes: tuple[float, ...]


class Candidate(NamedTuple):
    name: str
    launches: float


def test_waves_round_up():
    assert [cost.waves(blocks, 132) for blocks in (0, 1, 132, 133)] == [0, 1, 1, 2]
    assert cost.waves(numpy.array([132.0, 133.0]), numpy.array([66.0, 66.0])).tolist() == [2, 3]


def test_overlapping_limits_cost_between_the_longest_and_their_sum():
    assert cost.overlapped(3, 4, order=1) == 7
    assert cost.overlapped(3, 4, order=2) == 5
    assert cost.overlapped(3, 4, order=50) == pytest.approx(4)


def test_rank_is_stable_and_drops_what_does_not_fit(monkeypatch):
    monkeypatch.setattr(cost_model, "read_table", {"costs.yaml": {"row": {"launch": 2.0, "sizes": [1, 2]}}}.get)
    model = cost.CostModel("costs.yaml", Costs)
    candidates = [Candidate("z", 2), Candidate("huge", math.inf), Candidate("a", 2), Candidate("best", 1)]
    ranked = model.rank(candidates, lambda candidate, costs: candidate.launches * costs.launch, "row")
    assert [candidate.name for candidate in ranked] == ["best", "z", "a"]
    assert model.constants("row") == Costs(2.0, (1, 2))


@pytest.mark.parametrize(
    ("arch", "block", "expected"),
    [
        ("sm_90a", {"shared_bytes": 113 << 10}, 2),
        ("sm_90a", {"shared_bytes": (113 << 10) + 1}, 1),
        ("sm_90a", {"shared_bytes": 228 << 10}, 0),
        ("sm_90a", {"warps": 8, "registers": 128}, 2),
        ("sm_90a", {"warps": 8, "registers": 129}, 1),
        ("sm_80", {"warps": 1, "registers": 168}, 12),
        ("gfx942", {"shared_bytes": 32 << 10}, 2),
        ("gfx942", {"warps": 4, "registers": 128}, 4),
    ],
)
def test_occupancy(arch, block, expected):
    assert hardware.blocks_per_sm(Target.named(arch), **block) == expected


@pytest.mark.parametrize("arch", ["sm_90a", "gfx942"])
def test_shared_bytes_per_block_is_the_inverse_of_occupancy(arch):
    target = Target.named(arch)
    for blocks in (1, 2, 3):
        most = hardware.shared_bytes_per_block(target, blocks)
        assert [hardware.blocks_per_sm(target, shared_bytes=most + more) for more in (0, 1)] == [blocks, blocks - 1]


def test_a_cluster_needs_an_sm_for_each_block():
    assert [hardware.max_active_clusters(size, 132) for size in (1, 2, 4, 8)] == [132, 66, 30, 15]
    assert [hardware.max_active_clusters(size, 2) for size in (1, 2, 4, 8)] == [2, 1, 0, 0]
