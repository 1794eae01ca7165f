"""MMA atoms: which of mma.sync, MFMA and WMMA a target has for a pair of types."""

from typing import NamedTuple

import prims
from prims.memory import DType, dtypes

_INSTRUCTIONS = {"sync": "mma.sync", "xdl": "MFMA", "wmma": "WMMA"}
_LARGEST = {"s8": 128, "u8": 255}


class Atom(NamedTuple):
    """A struct of "arch/mma_atoms.cuh", apart from its operands' order and its size, which belong to the instance."""

    family: str  # "sync", "xdl" or "wmma"
    promotes: bool = False  # the instruction accumulates in too few bits, so the CUDA cores promote to f32
    is_f64: bool = False
    is_staged: bool = False  # mma.sync with no cp.async, so that tiles pass through registers

    @property
    def tile_family(self) -> str:
        """Its tiles and costs. Accumulators of 64 bits need their own, and so do registers that hold a k-tile."""
        return self.family + ("_f64" if self.is_f64 else "_staged" if self.is_staged else "")

    def spelling(self, a: DType, b: DType, size: int) -> str:
        if self.family == "sync":
            return f"mma::MmaSync<{a}, {b}>"
        return f"mma::Mfma<{a}, {b}, {size}>" if self.family == "xdl" else f"mma::Wmma<{a}, {b}>"


def require_s32_holds(a: DType, b: DType, k: int) -> None:
    most = (2**31 - 1) // (_LARGEST[a.name] * _LARGEST[b.name])
    prims.require(k <= most, "{} products of {} x {} could overflow s32, which holds {}", k, a, b, most)


def require_atom(a: DType, b: DType, target: prims.Target) -> None:
    sets, instruction = target.features.mma_types, _INSTRUCTIONS[target.features.matrix_cores]
    if not any(a.name in names and b.name in names for names in sets):
        known = ", ".join("/".join(names) for names in sets)
        prims.require(False, "{} has no {} for {} x {}, only for {}", target.arch, instruction, a, b, known)


def atom_for(a: DType, b: DType, k: int, attr: prims.Attr, target: prims.Target) -> Atom:
    """The atom that accumulates `k` products of these types as exactly as `attr` demands, or declines."""
    family, sets = target.features.matrix_cores, target.features.mma_types
    if a == b == dtypes.f32 and ("tf32",) in sets:
        prims.require(attr.fpmath != "strict", "mma.sync would round f32 to tf32, which fpmath='strict' forbids")
        return Atom(family)
    require_atom(a, b, target)
    if a.is_integer:
        require_s32_holds(a, b, k)
    promotes = family == "sync" and a.bits == 8 and a.is_float and attr.accumulation not in ("relaxed", "any")
    return Atom(family, promotes, a == dtypes.f64, family == "sync" and not target.features.async_copies)
