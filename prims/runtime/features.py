"""What each architecture can do, as data. This is the only place where an architecture's name decides anything."""

import functools
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

KIB = 1024

TypeSets = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Features:
    """`Target.features`. An implementation names those that it cannot do without in `Impl.needs`."""

    matrix_cores: str = ""  # the family of their instruction: "sync" (mma.sync), "xdl" (MFMA) or "wmma"
    mma_types: TypeSets = ()  # both operands come from one set. "tf32" is f32 data that `fpmath` allows to be rounded
    mma_sync: bool = False  # with ldmatrix
    mfma: bool = False
    async_copies: bool = False  # cp.async
    clusters: bool = False  # and with them mbarriers and TMA
    wgmma: bool = False  # the `hopper` kernels are written for such a GPU
    pdl: bool = False  # programmatic dependent launch, where it has been seen to work and to pay
    cooperative_launch: bool = False
    proven: bool = False  # the kernels have run on this hardware, so they need no self-test
    registers_per_sm: int = 64 * KIB  # on CDNA, VGPRs and AGPRs together; on RDNA, half a workgroup processor's
    reserved_shared_bytes: int = 0  # the driver's, for each block. `Target.shared_bytes` has one block's taken off
    interleaved_columns: bool = False  # a lane's accumulators are every other column, so it has no two neighbours
    converts_fp8: bool = False  # ptxas turns an fp8 mma.sync into conversions and f16 ones
    extra_registers: int = 0  # that its code takes, in a kernel whose accumulators fill a thread
    first_rocm: int = 0  # the major release that brought it; an older hiprtc crashes on it


_F16, _BF16, _INT8, _FP8 = ("f16",), ("bf16",), ("s8", "u8"), ("f8_e4m3", "f8_e5m2")
# f64 is listed only where the matrix cores have units for it. Elsewhere, it runs on the few f64 CUDA cores.
_F64 = ("f64",)

_VOLTA = Features(cooperative_launch=True)  # its m8n8k4 has no ldmatrix, and another layout: no atom is written for it
_TURING = replace(_VOLTA, matrix_cores="sync", mma_types=(_F16, _INT8), mma_sync=True)
_AMPERE = replace(_TURING, mma_types=(_F16, _BF16, ("tf32",), _INT8), async_copies=True, reserved_shared_bytes=KIB)
_ADA = replace(_AMPERE, mma_types=(*_AMPERE.mma_types, _FP8))
_HOPPER = replace(_ADA, mma_types=(*_ADA.mma_types, _F64), clusters=True, converts_fp8=True)

# MFMA has no u8, so each such operand doubles the instructions.
_CDNA1 = Features("xdl", (("f32",), _F16, _BF16, _INT8), mfma=True, registers_per_sm=128 * KIB)
_RDNA3 = Features("wmma", (_F16, _BF16, _INT8), registers_per_sm=96 * KIB, interleaved_columns=True)
# gfx942 has only the FNUZ encodings, but OCP E4M3 is recoded on its way in.
_FNUZ = ("f8_e4m3", "f8_e4m3fnuz", "f8_e5m2fnuz")

_BY_PATTERN = {  # the first that matches applies
    "sm_75": _TURING,
    "sm_[1-7]?": _VOLTA,
    "sm_80": replace(_AMPERE, mma_types=(*_AMPERE.mma_types, _F64)),
    "sm_8[678]": _AMPERE,
    "sm_89": _ADA,
    "sm_90a": replace(_HOPPER, wgmma=True, pdl=True, proven=True),
    "sm_90": _HOPPER,
    "sm_100*": replace(_HOPPER, extra_registers=16),
    "sm_1[01]?*": replace(_HOPPER, mma_types=_ADA.mma_types, extra_registers=16),
    "sm_1??*": replace(_ADA, clusters=True),
    "gfx908": _CDNA1,
    "gfx90a": replace(_CDNA1, mma_types=(*_CDNA1.mma_types, _F64)),
    "gfx942": replace(_CDNA1, mma_types=(*_CDNA1.mma_types, _FNUZ, _F64)),
    "gfx950": replace(_CDNA1, mma_types=(*_CDNA1.mma_types, _FP8, _F64), first_rocm=7),
    "gfx110[01]": _RDNA3,
    "gfx1151": _RDNA3,
    "gfx11??": replace(_RDNA3, registers_per_sm=64 * KIB),
    "gfx120?": replace(_RDNA3, mma_types=(*_RDNA3.mma_types, _FP8), interleaved_columns=False),
    "*": Features(),
}


@functools.cache
def features_of(arch: str) -> Features:
    return next(features for pattern, features in _BY_PATTERN.items() if fnmatchcase(arch, pattern))


def capability(arch: str) -> int:
    """An NVIDIA architecture's compute capability: 90 for sm_90a."""
    return int(arch.removeprefix("sm_").rstrip("af"))
