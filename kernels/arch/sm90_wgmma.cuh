// wgmma: D (64 x N, in registers) += A (64 x K) * B (K x N), where K values take 32 bytes. B is in shared memory, and A
// there or in registers.
//
// Thread t holds rows 16 * (t / 32) + t % 32 / 4 and eight below that. Its accumulators 4j to 4j + 3 are columns
// 8j + 2 * (t % 4) and the next, first of the upper row and then of the lower.
//
// Generated: PRIMS_WGMMA_TYPES, the instruction's suffix, such as "k16.f32.bf16.bf16".
#pragma once

#include "common/tensor.cuh"

namespace prims::hopper {

// An operand in shared memory. `leading` and `stride` (LBO and SBO) are the byte distances between its swizzle atoms.
PRIMS_INLINE u64 matrix_descriptor(u32 address, u32 leading, u32 stride, int swizzle_bytes) {
    const u32 mode = swizzle_bytes == 128 ? 1 : swizzle_bytes == 64 ? 2 : 3;
    return u64(stride >> 4 | mode << 30) << 32 | ((address & 0x3ffff) >> 4 | leading >> 4 << 16);
}

}  // namespace prims::hopper

#if PRIMS_EMULATOR
#include "emulator/sm90_wgmma.cuh"
#else

namespace prims::hopper {

PRIMS_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
PRIMS_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the latest kPending committed groups.
template <int kPending>
PRIMS_INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory"); }

// The compiler does not know that wgmma writes late. This keeps it from moving a read of `d` above a wait.
template <int kUsed = 0, class Acc, int kCount>
PRIMS_INLINE void fence_registers(Array<Acc, kCount>& d) {
#pragma unroll
    for (int i = 0; i < (kUsed ? kUsed : kCount); ++i) {
        if constexpr (is_same<Acc, f32>)
            asm volatile("" : "+f"(d.items[i])::"memory");
        else
            asm volatile("" : "+r"(d.items[i])::"memory");
    }
}

// Inline PTX has no arrays, so each width has its own list of registers. `c` is their constraint.
#define PRIMS_EIGHT(c, i) \
    c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define PRIMS_OPERANDS_16(c) PRIMS_EIGHT(c, 0)
#define PRIMS_OPERANDS_32(c) PRIMS_OPERANDS_16(c), PRIMS_EIGHT(c, 8)
#define PRIMS_OPERANDS_48(c) PRIMS_OPERANDS_32(c), PRIMS_EIGHT(c, 16)
#define PRIMS_OPERANDS_64(c) PRIMS_OPERANDS_48(c), PRIMS_EIGHT(c, 24)
#define PRIMS_OPERANDS_80(c) PRIMS_OPERANDS_64(c), PRIMS_EIGHT(c, 32)
#define PRIMS_OPERANDS_96(c) PRIMS_OPERANDS_80(c), PRIMS_EIGHT(c, 40)
#define PRIMS_OPERANDS_112(c) PRIMS_OPERANDS_96(c), PRIMS_EIGHT(c, 48)
#define PRIMS_OPERANDS_128(c) PRIMS_OPERANDS_112(c), PRIMS_EIGHT(c, 56)
#define PRIMS_OPERANDS_144(c) PRIMS_OPERANDS_128(c), PRIMS_EIGHT(c, 64)
#define PRIMS_OPERANDS_160(c) PRIMS_OPERANDS_144(c), PRIMS_EIGHT(c, 72)
#define PRIMS_OPERANDS_176(c) PRIMS_OPERANDS_160(c), PRIMS_EIGHT(c, 80)
#define PRIMS_OPERANDS_192(c) PRIMS_OPERANDS_176(c), PRIMS_EIGHT(c, 88)
#define PRIMS_OPERANDS_208(c) PRIMS_OPERANDS_192(c), PRIMS_EIGHT(c, 96)
#define PRIMS_OPERANDS_224(c) PRIMS_OPERANDS_208(c), PRIMS_EIGHT(c, 104)
#define PRIMS_OPERANDS_240(c) PRIMS_OPERANDS_224(c), PRIMS_EIGHT(c, 112)
#define PRIMS_OPERANDS_256(c) PRIMS_OPERANDS_240(c), PRIMS_EIGHT(c, 120)

#define PRIMS_REGISTERS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PRIMS_REGISTERS_32 PRIMS_REGISTERS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PRIMS_REGISTERS_48 PRIMS_REGISTERS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define PRIMS_REGISTERS_64 PRIMS_REGISTERS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define PRIMS_REGISTERS_80 PRIMS_REGISTERS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define PRIMS_REGISTERS_96 PRIMS_REGISTERS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define PRIMS_REGISTERS_112 PRIMS_REGISTERS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define PRIMS_REGISTERS_128 PRIMS_REGISTERS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define PRIMS_REGISTERS_144 PRIMS_REGISTERS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define PRIMS_REGISTERS_160 PRIMS_REGISTERS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define PRIMS_REGISTERS_176 PRIMS_REGISTERS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define PRIMS_REGISTERS_192 PRIMS_REGISTERS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define PRIMS_REGISTERS_208 PRIMS_REGISTERS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define PRIMS_REGISTERS_224 PRIMS_REGISTERS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define PRIMS_REGISTERS_240 PRIMS_REGISTERS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define PRIMS_REGISTERS_256 PRIMS_REGISTERS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

// Each width, with the seven operands that follow its accumulators.
#define PRIMS_EACH_WIDTH(X)                                        \
    X(16, "%8", "%9", "%10", "%11", "%12", "%13", "%14")           \
    X(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")         \
    X(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30")         \
    X(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")         \
    X(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46")         \
    X(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54")         \
    X(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62")        \
    X(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")        \
    X(144, "%72", "%73", "%74", "%75", "%76", "%77", "%78")        \
    X(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86")        \
    X(176, "%88", "%89", "%90", "%91", "%92", "%93", "%94")        \
    X(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102")     \
    X(208, "%104", "%105", "%106", "%107", "%108", "%109", "%110") \
    X(224, "%112", "%113", "%114", "%115", "%116", "%117", "%118") \
    X(240, "%120", "%121", "%122", "%123", "%124", "%125", "%126") \
    X(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")

#define PRIMS_WGMMA(n, c, matrices, adds, modifiers)                                                          \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" #n           \
                 PRIMS_WGMMA_TYPES " {" PRIMS_REGISTERS_##n "}, " matrices ", p" modifiers "; }"              \
                 : PRIMS_OPERANDS_##n(c)                                                                      \
                 : "l"(a), "l"(b), "r"(u32(accumulate)), "n"(int(kTransposeA)), "n"(int(kTransposeB)))
#define PRIMS_WGMMA_FROM_SHARED(n, a, b, adds, major_a, major_b, ...)                                                \
    if constexpr (N == n && is_same<Acc, s32>) PRIMS_WGMMA(n, "+r", a ", " b, adds, "");                             \
    else if constexpr (N == n && kBytes == 2) PRIMS_WGMMA(n, "+f", a ", " b, adds, ", 1, 1, " major_a ", " major_b); \
    else if constexpr (N == n) PRIMS_WGMMA(n, "+f", a ", " b, adds, ", 1, 1");

// Without `accumulate` it overwrites D, so nothing has to be zeroed. A transposed operand is MN-major.
// D is the first N / 2 of `acc`.
template <int kBytes, int N, bool kTransposeA, bool kTransposeB, class Acc, int kCount>
PRIMS_INLINE void wgmma(Array<Acc, kCount>& acc, u64 a, u64 b, bool accumulate) {
    static_assert(N % 16 == 0 && N <= 256 && N / 2 <= kCount);
    static_assert(kBytes == 2 || !(kTransposeA || kTransposeB), "only 16-bit operands can be transposed");
    auto& d = acc.items;
    PRIMS_EACH_WIDTH(PRIMS_WGMMA_FROM_SHARED)
}

#define PRIMS_WGMMA_RS(n, c, matrices, adds, modifiers)                                                       \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" #n           \
                 PRIMS_WGMMA_TYPES " {" PRIMS_REGISTERS_##n "}, " matrices ", p" modifiers "; }"              \
                 : PRIMS_OPERANDS_##n(c)                                                                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(u32(accumulate)), "n"(int(kTransposeB)))
#define PRIMS_WGMMA_FROM_REGISTERS(n, a0, a1, a2, a3, b, adds, major)                               \
    if constexpr (N == n && is_same<Acc, s32>)                                                      \
        PRIMS_WGMMA_RS(n, "+r", "{" a0 ", " a1 ", " a2 ", " a3 "}, " b, adds, "");                  \
    else if constexpr (N == n && kBytes == 2)                                                       \
        PRIMS_WGMMA_RS(n, "+f", "{" a0 ", " a1 ", " a2 ", " a3 "}, " b, adds, ", 1, 1, " major);    \
    else if constexpr (N == n)                                                                      \
        PRIMS_WGMMA_RS(n, "+f", "{" a0 ", " a1 ", " a2 ", " a3 "}, " b, adds, ", 1, 1");

// `wgmma` with A in registers, in the layout of 16 columns of packed accumulators: thread t has word t % 4 of each
// 16-byte half of K, first for its upper row and then for its lower.
template <int N, bool kTransposeB, int kBytes = 2, class Acc, int kCount>
PRIMS_INLINE void wgmma_from_registers(Array<Acc, kCount>& acc, const Array<u32, 4>& a, u64 b, bool accumulate) {
    auto& d = acc.items;
    PRIMS_EACH_WIDTH(PRIMS_WGMMA_FROM_REGISTERS)
}

}  // namespace prims::hopper

#endif
