"""What an implementation may know about the hardware."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from prims.errors import unknown
from prims.runtime.features import KIB, Features, features_of


class Fitted(NamedTuple):
    """A cost model's constants, refitted to one GPU."""

    table: str
    row: str
    constants: tuple[tuple[str, float | tuple[float, ...]], ...]

    @property
    def name(self) -> str:
        return f"{self.table} {self.row}".strip()


@dataclass(frozen=True)
class Target:
    """A device as plain data, so that dispatch works for a GPU that is not there."""

    vendor: str  # "nvidia", "amd" or "cpu"
    arch: str  # what the compiler is asked for: "sm_90a", "gfx942"
    lanes: int  # threads in a warp (a wavefront, on AMD)
    sm_count: int  # SMs, or compute units on AMD
    shared_bytes: int  # the most shared memory (LDS) that one block can have
    engine: str = "gpu"  # the kind of engine that runs it: "gpu", "emulator" or "cpu"
    runs_on: str = ""  # a later NVIDIA architecture, for which the PTX of `arch` is assembled
    costs: frozenset[Fitted] = field(default=frozenset(), repr=False)  # dispatch adds those of the tuning table

    @staticmethod
    def named(name: str) -> "Target":
        """The usual card of an architecture, such as an H100 for `sm_90a`."""
        key = str(name).lower()
        target = TARGETS.get("sm_90a" if key == "sm_90" else key)
        if target is None:
            raise unknown("target", name, TARGETS)
        return target

    @property
    def features(self) -> Features:
        """What its architecture can do. Implementations ask this, and never test `arch`."""
        return features_of(self.arch)

    @property
    def hardware(self) -> "Target":
        """Without `costs`, as its engine has it."""
        return replace(self, costs=frozenset()) if self.costs else self

    @property
    def starts_early(self) -> bool:
        """Whether to use programmatic dependent launch: `Launch.early_start`, with `wait_for_previous_kernel`."""
        return self.features.pdl

    @property
    def cooperative_blocks(self) -> int:
        """How many blocks with an SM each a `Launch.cooperative` may have. The emulator runs 8 together at most."""
        if not self.features.cooperative_launch:
            return 0
        return min(self.sm_count, 8) if self.engine == "emulator" else self.sm_count

    def __str__(self) -> str:
        if self.runs_on:
            return f"{self.arch} on {self.runs_on}"
        return f"emulator:{self.arch}" if self.engine == "emulator" else self.arch


TARGETS = {
    target.arch: target
    for target in (
        Target("nvidia", "sm_70", 32, 80, 96 * KIB),  # V100
        Target("nvidia", "sm_72", 32, 8, 96 * KIB),  # Jetson AGX Xavier
        Target("nvidia", "sm_75", 32, 40, 64 * KIB),  # T4
        Target("nvidia", "sm_80", 32, 108, 163 * KIB),  # A100
        Target("nvidia", "sm_86", 32, 82, 99 * KIB),  # RTX 3090
        Target("nvidia", "sm_87", 32, 16, 163 * KIB),  # Jetson AGX Orin
        Target("nvidia", "sm_89", 32, 128, 99 * KIB),  # RTX 4090
        Target("nvidia", "sm_90a", 32, 132, 227 * KIB),  # H100 SXM
        Target("nvidia", "sm_100", 32, 148, 227 * KIB),  # B200
        Target("nvidia", "sm_103", 32, 148, 227 * KIB),  # B300
        Target("nvidia", "sm_110", 32, 20, 227 * KIB),  # Jetson AGX Thor
        Target("nvidia", "sm_120", 32, 170, 99 * KIB),  # RTX 5090
        Target("nvidia", "sm_121", 32, 48, 99 * KIB),  # GB10
        Target("amd", "gfx908", 64, 120, 64 * KIB),  # MI100
        Target("amd", "gfx90a", 64, 104, 64 * KIB),  # MI210
        Target("amd", "gfx942", 64, 304, 64 * KIB),  # MI300X
        Target("amd", "gfx950", 64, 256, 160 * KIB),  # MI355X
        Target("amd", "gfx1030", 32, 80, 64 * KIB),  # RX 6900 XT
        Target("amd", "gfx1100", 32, 96, 64 * KIB),  # RX 7900 XTX
        Target("amd", "gfx1101", 32, 60, 64 * KIB),  # RX 7800 XT
        Target("amd", "gfx1151", 32, 40, 64 * KIB),  # Radeon 8060S
        Target("amd", "gfx1200", 32, 32, 64 * KIB),  # RX 9060 XT
        Target("amd", "gfx1201", 32, 64, 64 * KIB),  # RX 9070 XT
        Target("cpu", "cpu", 1, 1, 0, engine="cpu"),
    )
}
