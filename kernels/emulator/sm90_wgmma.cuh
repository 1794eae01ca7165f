// The instructions of "arch/sm90_wgmma.cuh", as calls to the emulator's runtime.
#pragma once

#include "emulator/sm90_abi.h"

namespace prims::emulator {

// The type in one field of an instruction's suffix, such as "k16.f32.bf16.bf16". An unknown one does not compile.
constexpr MmaType mma_type(const char* suffix, int field) {
    constexpr const char* kNames[] = {"f16", "bf16", "tf32", "e4m3", "e5m2", "s8", "u8"};
    while (field > 0) field -= *suffix++ == '.';
    int type = 0;
    while (__builtin_strncmp(suffix, kNames[type], __builtin_strlen(kNames[type]))) ++type;
    return MmaType(type);
}

}  // namespace prims::emulator

namespace prims::hopper {

static_assert(PRIMS_SM == 90, "the target lacks wgmma");

using emulator::Site;

constexpr auto kWgmmaTypeA = emulator::mma_type(PRIMS_WGMMA_TYPES, 2);
constexpr auto kWgmmaTypeB = emulator::mma_type(PRIMS_WGMMA_TYPES, 3);

inline void wgmma_fence(Site site = Site::here()) { prims_emulator_exchange(nullptr, 0, emulator::kWholeWarp, site); }
inline void wgmma_commit() { emulator::prims_emulator_wgmma_commit(); }
template <int kPending> void wgmma_wait(Site site = Site::here()) { prims_emulator_wgmma_wait(kPending, site); }

// The runtime has the accumulators' address, so the compiler already knows that a wait may write them.
template <int kUsed = 0, class Acc, int kCount> void fence_registers(Array<Acc, kCount>&) {}

template <int kBytes, int N, bool kTransposeA, bool kTransposeB, class Acc, int kCount>
PRIMS_EMULATOR_UNCHECKED void wgmma(Array<Acc, kCount>& acc, u64 a, u64 b, bool accumulate, Site site = Site::here()) {
    static_assert(N % 16 == 0 && N <= 256 && N / 2 <= kCount);
    static_assert(kBytes == 2 || !(kTransposeA || kTransposeB), "only 16-bit operands can be transposed");
    prims_emulator_wgmma({a, b, kWgmmaTypeA, kWgmmaTypeB, N, false, kTransposeA, kTransposeB, accumulate}, &acc,
                         nullptr, site);
}

template <int N, bool kTransposeB, int kBytes = 2, class Acc, int kCount>
PRIMS_EMULATOR_UNCHECKED void wgmma_from_registers(Array<Acc, kCount>& acc, const Array<u32, 4>& a, u64 b,
                                                   bool accumulate, Site site = Site::here()) {
    static_assert(N % 16 == 0 && N <= 256);
    prims_emulator_wgmma({0, b, kWgmmaTypeA, kWgmmaTypeB, N, true, false, kTransposeB, accumulate}, &acc, a.items,
                         site);
}

}  // namespace prims::hopper
