// The portability layer over CUDA, HIP and the emulator: barriers, warp shuffles, atomics, prefetches and PDL.
//
// The compiler defines exactly one of PRIMS_CUDA, PRIMS_ROCM and PRIMS_EMULATOR as 1 and the other two as 0. It also
// describes the target, emulated or real: PRIMS_LANES (32 or 64), PRIMS_SM (80, or 0 on AMD) and PRIMS_GFX (0x942, or 0
// on NVIDIA). The emulator speaks CUDA's dialect, so it takes the CUDA branch wherever that holds no PTX.
#pragma once

#if PRIMS_CUDA + PRIMS_ROCM + PRIMS_EMULATOR != 1
#error "compile this file through prims, which defines the platform and the target"
#endif

#define PRIMS_INLINE __device__ __forceinline__

#if PRIMS_CUDA
#define PRIMS_GRID_CONSTANT const __grid_constant__  // indexing a plain parameter would copy it to local memory
#else
#define PRIMS_GRID_CONSTANT const
#endif

namespace prims {

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;
using u16 = unsigned short;
using u8 = unsigned char;

constexpr int kLanes = PRIMS_LANES;  // the warp size

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

namespace detail {
template <bool kFirst, class A, class B> struct Select { using type = A; };
template <class A, class B> struct Select<false, A, B> { using type = B; };
}  // namespace detail

template <bool kFirst, class A, class B> using conditional = typename detail::Select<kFirst, A, B>::type;

template <class To, class From>
PRIMS_INLINE To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From), "bit_cast needs types of one size");
#if PRIMS_CUDA
    union { From from; To to; } both = {from};  // NVRTC has __builtin_bit_cast only from C++20 on
    return both.to;
#else
    return __builtin_bit_cast(To, from);
#endif
}

// For integers; the operands may differ in width. Floats have math::min and math::max, which propagate NaN.
template <class A, class B> PRIMS_INLINE constexpr auto ceil_div(A a, B b) { return (a + b - 1) / b; }
template <class A, class B> PRIMS_INLINE constexpr auto minimum(A a, B b) { return b < a ? b : a; }
template <class A, class B> PRIMS_INLINE constexpr auto maximum(A a, B b) { return a < b ? b : a; }

// For constant expressions.
PRIMS_INLINE constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }

PRIMS_INLINE int lane_id() {
#if PRIMS_CUDA
    int lane;
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
#elif PRIMS_ROCM
    const u32 below_32 = __builtin_amdgcn_mbcnt_lo(~0u, 0);
    return kLanes == 32 ? below_32 : __builtin_amdgcn_mbcnt_hi(~0u, below_32);
#else
    return emulator::lane();
#endif
}

// Every thread of the block that has not returned must make the same call.
#if PRIMS_EMULATOR
inline void sync_block(emulator::Site site = emulator::Site::here()) { __syncthreads(site); }
#else
PRIMS_INLINE void sync_block() { __syncthreads(); }
#endif

// Orders the memory accesses of one warp. Every lane that has not returned must call it.
PRIMS_INLINE void sync_warp() {
#if PRIMS_ROCM
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
#else
    __syncwarp();
#endif
}

// Orders this thread's global accesses as other blocks see them.
PRIMS_INLINE void fence_device() {
#if PRIMS_ROCM
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
#else
    __threadfence();
#endif
}

// L1 prefetch of the cache line that holds `address`. It is only a hint.
PRIMS_INLINE void prefetch(const void* address) {
#if PRIMS_CUDA
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
#endif
}

// L2 prefetch. L2 is coherent, so unlike `prefetch` this may come before `wait_for_previous_kernel`.
PRIMS_INLINE void prefetch_to_l2(const void* address) {
#if PRIMS_CUDA
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Programmatic dependent launch (PDL; `Launch.early_start`, sm_90 and later): a kernel may overlap its predecessor in
// the stream, and must leave global memory alone until it has waited. Without PDL these do nothing.
PRIMS_INLINE void let_next_kernel_start() {
#if PRIMS_CUDA && PRIMS_SM >= 90
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
PRIMS_INLINE void wait_for_previous_kernel() {
#if PRIMS_CUDA && PRIMS_SM >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For a memory-bound kernel. It waits first: otherwise a chain of short kernels becomes resident all at once, and each
// gets whichever few SMs have room.
PRIMS_INLINE void pdl_prologue() {
    wait_for_previous_kernel();
    let_next_kernel_start();
}

// Left alone, NVIDIA's compiler moves such a value past a wait, or computes it again under each condition that uses it.
PRIMS_INLINE i64 computed_here(i64 value) {
#if PRIMS_CUDA
    asm volatile("" : "+l"(value));
#endif
    return value;
}

namespace detail {

// Shuffles move 32 bits at a time.
template <class T, class Move>
PRIMS_INLINE T move_words(T value, Move move) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8 || sizeof(T) == 16, "a shuffle moves 4, 8 or 16 bytes");
    if constexpr (sizeof(T) == 4) {
        return bit_cast<T>(u32(move(bit_cast<u32>(value))));
    } else if constexpr (sizeof(T) == 16) {
        struct Halves { u64 low, high; };
        const Halves halves = bit_cast<Halves>(value);
        return bit_cast<T>(Halves{move_words(halves.low, move), move_words(halves.high, move)});
    } else {
        const u64 bits = bit_cast<u64>(value);
        const u32 low = move(u32(bits)), high = move(u32(bits >> 32));
        return bit_cast<T>(u64(high) << 32 | low);
    }
}

}  // namespace detail

// The `value` that `lane` holds. Every lane that has not returned must call it.
template <class T>
PRIMS_INLINE T shuffle(T value, int lane) {
#if PRIMS_ROCM
    return detail::move_words(value, [=](u32 word) { return __builtin_amdgcn_ds_bpermute(lane * 4, word); });
#else
    return detail::move_words(value, [=](u32 word) { return __shfl_sync(~0u, word, lane); });
#endif
}

// The `value` that lane `lane_id() ^ mask` holds.
template <class T>
PRIMS_INLINE T shuffle_xor(T value, int mask) {
#if PRIMS_ROCM
    return shuffle(value, lane_id() ^ mask);
#else
    return detail::move_words(value, [=](u32 word) { return __shfl_xor_sync(~0u, word, mask); });
#endif
}

// A bit for each lane of a whole warp, set where `vote` is true.
PRIMS_INLINE u64 ballot(bool vote) {
#if PRIMS_ROCM && PRIMS_LANES == 64
    return __builtin_amdgcn_ballot_w64(vote);
#elif PRIMS_ROCM
    return __builtin_amdgcn_ballot_w32(vote);
#else
    return __ballot_sync(conditional<kLanes == 32, u32, u64>(~0ull), vote);
#endif
}

// Relaxed, at device scope; returns the old value. For float, double, and 32- and 64-bit integers.
// NVIDIA's float atomics on global memory flush subnormals.
template <class T>
PRIMS_INLINE T atomic_add(T* address, conditional<true, T, void> value) {
#if PRIMS_ROCM
    return __hip_atomic_fetch_add(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#else
    using Native = conditional<is_same<T, i64>, u64, T>;
    return T(atomicAdd(reinterpret_cast<Native*>(address), Native(value)));
#endif
}

// Writes the low four bits of `value` to one half of a byte, whose other half another thread may be writing.
PRIMS_INLINE void store_nibble(u8* byte, bool high, u8 value) {
#if PRIMS_EMULATOR
    // The emulator has byte atomics, and the containing word may reach past the bounds that it checks.
    atomicAnd(byte, high ? 0x0f : 0xf0);
    atomicOr(byte, (value & 0xf) << (high ? 4 : 0));
#else
    // Atomics need a whole word. Allocations are word-aligned, and the other 28 bits keep their values.
    const int offset = reinterpret_cast<u64>(byte) & 3;
    u32* word = reinterpret_cast<u32*>(byte - offset);
    const int shift = offset * 8 + (high ? 4 : 0);
#if PRIMS_ROCM
    __hip_atomic_fetch_and(word, ~(0xfu << shift), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
    __hip_atomic_fetch_or(word, (value & 0xfu) << shift, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#else
    atomicAnd(word, ~(0xfu << shift));
    atomicOr(word, (value & 0xfu) << shift);
#endif
#endif
}

// The launch's `shared_bytes`, aligned to 16 bytes at least.
template <class T = u8>
PRIMS_INLINE T* dynamic_shared() {
    extern __shared__ __attribute__((aligned(16))) u8 prims_dynamic_shared[];
    return reinterpret_cast<T*>(prims_dynamic_shared);
}

}  // namespace prims
