// mma.sync, ldmatrix, cp.async, MFMA and WMMA, a small function each. Operands are raw registers, in hardware order.
#pragma once

#include "common/tensor.cuh"

// For a kernel that has the constants kThreads and kBlocksPerSm. Only NVIDIA's compiler is held to the second.
#if PRIMS_CUDA
#define PRIMS_MMA_BOUNDS __launch_bounds__(kThreads, kBlocksPerSm)
#else
#define PRIMS_MMA_BOUNDS __launch_bounds__(kThreads)
#endif

namespace prims::mma {

// Bits<N> is N registers, and one access where it is loaded or stored. On AMD these are real vectors, which stay in
// consecutive registers across a loop; arrays would be taken apart and copied.
#if PRIMS_ROCM
template <class T, int N> using Registers = T __attribute__((ext_vector_type(N)));
template <int N> using Bits = Registers<u32, N>;
#else
template <class T, int N> using Registers = Array<T, N>;
template <int N> struct alignas(N < 4 ? 4 * N : 16) Bits {
    u32 items[N];
    PRIMS_INLINE u32& operator[](int i) { return items[i]; }
    PRIMS_INLINE u32 operator[](int i) const { return items[i]; }
};
#endif

template <int kBytes> using Raw = conditional<kBytes == 1, u8, conditional<kBytes == 2, u16, Bits<(kBytes + 3) / 4>>>;

// A block's barrier that orders only shared memory. On RDNA, the ordinary one also waits for every load in flight.
#if PRIMS_ROCM && PRIMS_GFX >> 8 == 0x12
PRIMS_INLINE void sync_shared() {
    asm volatile("s_wait_dscnt 0\n s_barrier_signal -1\n s_barrier_wait -1" ::: "memory");
}
#elif PRIMS_ROCM
PRIMS_INLINE void sync_shared() { asm volatile("s_waitcnt lgkmcnt(0)\n s_barrier" ::: "memory"); }
#elif PRIMS_EMULATOR
inline void sync_shared(emulator::Site site = emulator::Site::here()) { sync_block(site); }
#else
PRIMS_INLINE void sync_shared() { sync_block(); }
#endif

// Keeps loads, stores and matrix instructions on their side of this point. Left alone, AMD's compiler moves each load
// next to its use, which undoes the pipeline.
PRIMS_INLINE void keep_order() {
#if PRIMS_ROCM
    constexpr int kVectorArithmetic = 0x2, kScalarArithmetic = 0x4;
    asm volatile("" ::: "memory");
    __builtin_amdgcn_sched_barrier(kVectorArithmetic | kScalarArithmetic);
#endif
}

// The low halves of two words, or their high halves, as one word.
PRIMS_INLINE u32 join_halves(u32 first, u32 second, bool high) {
#if PRIMS_CUDA
    return __byte_perm(first, second, high ? 0x7632 : 0x5410);
#else
    return high ? first >> 16 | (second & 0xffff0000) : (first & 0xffff) | second << 16;
#endif
}

template <class T> constexpr bool kIsInteger = is_same<T, s8> || is_same<T, u8>;
template <class T> constexpr bool kIsE4m3 = is_same<T, f8_e4m3> || is_same<T, f8_e4m3fnuz>;
template <class T> using SumOf = conditional<kIsInteger<T>, s32, conditional<is_same<T, f64>, f64, f32>>;

constexpr bool kIsRdna3 = PRIMS_GFX >> 8 == 0x11, kIsEarlyCdna = PRIMS_GFX == 0x908 || PRIMS_GFX == 0x90a;
constexpr bool kHasAsyncCopies = PRIMS_SM >= 80;

// The registers of a lane that one instruction takes for each operand.
template <class T>
constexpr int kMfmaWords = is_same<T, f32>                                           ? 1
                           : PRIMS_GFX == 0x950 && (sizeof(T) == 2 || kIsInteger<T>) ? 4
                           : kIsEarlyCdna && kIsInteger<T>                           ? 1
                           : PRIMS_GFX == 0x908 && is_same<T, bf16>                  ? 1
                                                                                     : 2;
template <class T> constexpr int kWmmaWords = sizeof(T) * (kIsRdna3 ? 4 : 2);

#if PRIMS_SM < 80
// Without cp.async, a copy passes through registers, and the thread waits for it.
struct AsyncCopies {
    template <int kBytes>
    PRIMS_INLINE void start(u8* to, const void* from, bool exists) {
        store_vector(to, exists ? load_vector<Raw<kBytes>>(from) : Raw<kBytes>{});
    }
    PRIMS_INLINE void end_group() {}
    template <int> PRIMS_INLINE void wait() {}
};
#endif

}  // namespace prims::mma

#if PRIMS_EMULATOR
#include "emulator/matrix.cuh"
#else
namespace prims::mma {

#if PRIMS_CUDA

// d (16 x 8) += a (16 x 16 bytes) * b (16 bytes x 8): the first words of `mma_sync`'s operands, in half its time.
template <class A, class B>
PRIMS_INLINE void mma_sync_half(Array<SumOf<A>, 4>& d, const Bits<2>& a, u32 b) {
#define PRIMS_MMA(Type, types)                                                                                       \
    if constexpr (is_same<A, Type>)                                                                                  \
        asm("mma.sync.aligned.m16n8k8.row.col.f32." types ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(b));
    PRIMS_MMA(f16, "f16.f16")
    PRIMS_MMA(bf16, "bf16.bf16")
#undef PRIMS_MMA
#define PRIMS_MMA(TypeA, TypeB)                                                                           \
    if constexpr (is_same<A, TypeA> && is_same<B, TypeB>)                                                 \
        asm("mma.sync.aligned.m8n8k16.row.col.s32." #TypeA "." #TypeB ".s32 {%0, %1}, {%4}, {%6}, {%0, %1};" \
            "mma.sync.aligned.m8n8k16.row.col.s32." #TypeA "." #TypeB ".s32 {%2, %3}, {%5}, {%6}, {%2, %3};" \
            : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(b));
    PRIMS_MMA(s8, s8)
    PRIMS_MMA(s8, u8)
    PRIMS_MMA(u8, s8)
    PRIMS_MMA(u8, u8)
#undef PRIMS_MMA
}

// d (16 x 8) += a (16 x 32 bytes) * b (32 bytes x 8). f32 operands count as tf32.
template <class A, class B>
PRIMS_INLINE void mma_sync(Array<SumOf<A>, 4>& d, const Bits<4>& a, const Bits<2>& b) {
#if PRIMS_SM < 80
    static_assert(is_same<A, f16> || kIsInteger<A>, "the target lacks this mma.sync");
    mma_sync_half<A, B>(d, {{a[0], a[1]}}, b[0]);
    mma_sync_half<A, B>(d, {{a[2], a[3]}}, b[1]);
#else
#define PRIMS_MMA(TypeA, TypeB, name, sum)                                                                   \
    if constexpr (is_same<A, TypeA> && is_same<B, TypeB>)                                                    \
        asm("mma.sync.aligned." name " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"      \
            : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                                                     \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    PRIMS_MMA(f32, f32, "m16n8k8.row.col.f32.tf32.tf32.f32", "+f")
    PRIMS_MMA(f16, f16, "m16n8k16.row.col.f32.f16.f16.f32", "+f")
    PRIMS_MMA(bf16, bf16, "m16n8k16.row.col.f32.bf16.bf16.f32", "+f")
    PRIMS_MMA(s8, s8, "m16n8k32.row.col.s32.s8.s8.s32", "+r")
    PRIMS_MMA(s8, u8, "m16n8k32.row.col.s32.s8.u8.s32", "+r")
    PRIMS_MMA(u8, s8, "m16n8k32.row.col.s32.u8.s8.s32", "+r")
    PRIMS_MMA(u8, u8, "m16n8k32.row.col.s32.u8.u8.s32", "+r")
    PRIMS_MMA(f8_e4m3, f8_e4m3, "m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f")
    PRIMS_MMA(f8_e4m3, f8_e5m2, "m16n8k32.row.col.f32.e4m3.e5m2.f32", "+f")
    PRIMS_MMA(f8_e5m2, f8_e4m3, "m16n8k32.row.col.f32.e5m2.e4m3.f32", "+f")
    PRIMS_MMA(f8_e5m2, f8_e5m2, "m16n8k32.row.col.f32.e5m2.e5m2.f32", "+f")
#undef PRIMS_MMA
    if constexpr (is_same<A, f64>) {
        const auto rows = bit_cast<Array<f64, 2>>(a);
        const f64 column = bit_cast<f64>(b);
#if PRIMS_SM >= 90
        asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
            : "d"(rows[0]), "d"(rows[1]), "d"(column));
#else
#pragma unroll
        for (int i = 0; i < 2; ++i)
            asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                : "+d"(d[2 * i]), "+d"(d[2 * i + 1])
                : "d"(rows[i]), "d"(column));
#endif
    }
#endif
}

PRIMS_INLINE u32 round_to_tf32(u32 bits) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(bit_cast<f32>(bits)));
    return bits;
}

// Four 8 x 8 matrices of 16-bit values. Lane 8 * i + r names row r of matrix i, in shared memory.
template <bool kTransposed>
PRIMS_INLINE Bits<4> ldmatrix(const u8* row) {
    Bits<4> m;
#define PRIMS_LDMATRIX(modifier)                                                               \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                              \
                 : "r"(u32(__cvta_generic_to_shared(row))))
    if constexpr (kTransposed) PRIMS_LDMATRIX(".trans");
    else PRIMS_LDMATRIX("");
#undef PRIMS_LDMATRIX
    return m;
}

PRIMS_INLINE void store_global_if(bool condition, void* to, const Bits<4>& words) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
                 :: "r"(u32(condition)), "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

#if PRIMS_SM >= 80
// One thread's copies from global to shared memory, which complete in the order of their groups.
struct AsyncCopies {
    // Unless `exists`, it writes zeros and reads nothing. Unless `is_wanted`, it does nothing, with no branch.
    template <int kBytes>
    PRIMS_INLINE void start(u8* to, const void* from, bool exists, bool is_wanted = true) {
#define PRIMS_COPY(cache)                                                                                     \
    asm volatile("{ .reg .pred absent, wanted; setp.eq.u32 absent, %3, 0; setp.ne.u32 wanted, %4, 0;"         \
                 "  @wanted cp.async." cache ".shared.global.L2::128B [%0], [%1], %2, absent; }"              \
                 :: "r"(u32(__cvta_generic_to_shared(to))), "l"(from), "n"(kBytes), "r"(u32(exists)),      \
                    "r"(u32(is_wanted)))
        if constexpr (kBytes == 16) PRIMS_COPY("cg");  // only this size can go past L1
        else PRIMS_COPY("ca");
#undef PRIMS_COPY
    }

    PRIMS_INLINE void end_group() { asm volatile("cp.async.commit_group;"); }

    template <int kUnfinishedGroups>
    PRIMS_INLINE void wait() { asm volatile("cp.async.wait_group %0;" :: "n"(kUnfinishedGroups) : "memory"); }
};
#endif

#else

// d (kSize x kSize) += a * b. The target decides whether 8-bit floats are read as FNUZ or as OCP.
template <int kSize, class A, class B>
PRIMS_INLINE void mfma(Registers<SumOf<A>, kSize * kSize / 64>& d, Bits<kMfmaWords<A>> a, Bits<kMfmaWords<A>> b) {
#define PRIMS_MFMA(condition, narrow, wide, ...)                                                                    \
    if constexpr (condition) {                                                                                      \
        const auto x = bit_cast<__VA_ARGS__>(a), y = bit_cast<__VA_ARGS__>(b);                                      \
        if constexpr (kSize == 16) d = __builtin_amdgcn_mfma_##narrow(x, y, d, 0, 0, 0);                            \
        else d = __builtin_amdgcn_mfma_##wide(x, y, d, 0, 0, 0);                                                    \
    } else
    PRIMS_MFMA((is_same<A, f32>), f32_16x16x4f32, f32_32x32x2f32, f32)
    if constexpr (is_same<A, f64> && kSize == 16)
        d = __builtin_amdgcn_mfma_f64_16x16x4f64(bit_cast<f64>(a), bit_cast<f64>(b), d, 0, 0, 0);
    else
#if PRIMS_GFX == 0x950
    PRIMS_MFMA((is_same<A, f16>), f32_16x16x32_f16, f32_32x32x16_f16, Registers<_Float16, 8>)
    PRIMS_MFMA((is_same<A, bf16>), f32_16x16x32_bf16, f32_32x32x16_bf16, Registers<__bf16, 8>)
    PRIMS_MFMA((is_same<A, s8>), i32_16x16x64_i8, i32_32x32x32_i8, Registers<int, 4>)
#else
    PRIMS_MFMA((is_same<A, f16>), f32_16x16x16f16, f32_32x32x8f16, Registers<_Float16, 4>)
    PRIMS_MFMA((is_same<A, bf16> && PRIMS_GFX == 0x908), f32_16x16x8bf16, f32_32x32x4bf16, Registers<short, 2>)
    PRIMS_MFMA((is_same<A, bf16>), f32_16x16x16bf16_1k, f32_32x32x8bf16_1k, Registers<short, 4>)
    PRIMS_MFMA((is_same<A, s8> && kIsEarlyCdna), i32_16x16x16i8, i32_32x32x8i8, int)
    PRIMS_MFMA((is_same<A, s8>), i32_16x16x32_i8, i32_32x32x16_i8, long)
#endif
    PRIMS_MFMA(kIsE4m3<A> && kIsE4m3<B>, f32_16x16x32_fp8_fp8, f32_32x32x16_fp8_fp8, long)
    PRIMS_MFMA(kIsE4m3<A>, f32_16x16x32_fp8_bf8, f32_32x32x16_fp8_bf8, long)
    PRIMS_MFMA(kIsE4m3<B>, f32_16x16x32_bf8_fp8, f32_32x32x16_bf8_fp8, long)
    PRIMS_MFMA(sizeof(A) == 1, f32_16x16x32_bf8_bf8, f32_32x32x16_bf8_bf8, long)
    static_assert(sizeof(A) == 0, "MFMA has no form for this type");
#undef PRIMS_MFMA
}

// d (16 x 16) += a (16 x 16) * b (16 x 16).
template <class A, class B>
PRIMS_INLINE void wmma(Registers<SumOf<A>, 8>& d, Bits<kWmmaWords<A>> a, Bits<kWmmaWords<A>> b) {
#if PRIMS_GFX >> 8 == 0x12
#define PRIMS_WMMA(name) __builtin_amdgcn_wmma_##name##_w32_gfx12
#else
#define PRIMS_WMMA(name) __builtin_amdgcn_wmma_##name##_w32
#endif
    using Lane = conditional<is_same<A, f16>, _Float16, conditional<is_same<A, bf16>, short, int>>;
    using Operand = Registers<Lane, sizeof(a) / sizeof(Lane)>;
    const Operand x = bit_cast<Operand>(a), y = bit_cast<Operand>(b);
    if constexpr (is_same<A, f16>) d = PRIMS_WMMA(f32_16x16x16_f16)(x, y, d);
    else if constexpr (is_same<A, bf16>) d = PRIMS_WMMA(f32_16x16x16_bf16)(x, y, d);
    else if constexpr (kIsInteger<A>) d = PRIMS_WMMA(i32_16x16x16_iu8)(is_same<A, s8>, x, is_same<B, s8>, y, d, false);
#if PRIMS_GFX >> 8 == 0x12
    else if constexpr (kIsE4m3<A> && kIsE4m3<B>) d = PRIMS_WMMA(f32_16x16x16_fp8_fp8)(x, y, d);
    else if constexpr (kIsE4m3<A>) d = PRIMS_WMMA(f32_16x16x16_fp8_bf8)(x, y, d);
    else if constexpr (kIsE4m3<B>) d = PRIMS_WMMA(f32_16x16x16_bf8_fp8)(x, y, d);
    else if constexpr (sizeof(A) == 1) d = PRIMS_WMMA(f32_16x16x16_bf8_bf8)(x, y, d);
#endif
    else static_assert(sizeof(A) == 0, "WMMA has no form for this type");
#undef PRIMS_WMMA
}

#endif

}  // namespace prims::mma
#endif
