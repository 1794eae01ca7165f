// PTX for Hopper's mbarriers, TMA, clusters and setmaxnreg, one thin function each. Shared memory is addressed by u32.
#pragma once

#include "common/tensor.cuh"

namespace prims::hopper {

constexpr int kGroupThreads = 128;  // a warpgroup

// Broadcasting from lane 0 tells the compiler that the value can live in a uniform register.
PRIMS_INLINE int warp_index() { return shuffle(int(threadIdx.x / 32), 0); }

struct alignas(64) TensorMap { u8 bytes[128]; };

template <int kRank> using Coordinates = Array<int, kRank>;  // innermost axis first

enum Delivery {
    kToCache,  // a prefetch to L2
    kToBlock,  // to `shared`, counting its bytes on `barrier`
    kToPair,   // multicast: likewise, in both blocks of the cluster
    kOnce,     // as kToBlock, for data that nothing reads again: L2 evicts it first
};

}  // namespace prims::hopper

#if PRIMS_EMULATOR
#include "emulator/sm90_instructions.cuh"
#else

namespace prims::hopper {

// Threads and registers

// True in one lane of a converged warp, the same one each time.
PRIMS_INLINE bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

template <int kCount> PRIMS_INLINE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount> PRIMS_INLINE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

PRIMS_INLINE void named_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
PRIMS_INLINE void named_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Clusters

// barrier.cluster, split or whole, for every thread of the cluster that has not exited. It orders no memory access.
PRIMS_INLINE void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
PRIMS_INLINE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
PRIMS_INLINE void sync_cluster_relaxed() { arrive_at_cluster(), wait_for_cluster(); }

// Also lets the others read what this thread wrote to its block's shared memory. The barrier's own release would
// cover global memory too, at the price of a device-wide fence.
PRIMS_INLINE void sync_cluster() {
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    sync_cluster_relaxed();
}

// Distributed shared memory: the same address in another block of the cluster.
PRIMS_INLINE u32 map_to_rank(u32 address, u32 rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

// N 32-bit values from this block's shared memory, or with kAnyBlock from an address of `map_to_rank`.
#define PRIMS_LOAD_SHARED(space)                                                                    \
    if constexpr (N % 4) asm volatile("ld." space ".b32 %0, [%1];" : "=r"(x[i]) : "r"(address + 4 * i)); \
    else asm volatile("ld." space ".v4.b32 {%0, %1, %2, %3}, [%4];"                                  \
                      : "=r"(x[i]), "=r"(x[i + 1]), "=r"(x[i + 2]), "=r"(x[i + 3]) : "r"(address + 4 * i))
template <class T, int N, bool kAnyBlock = false>
PRIMS_INLINE Array<T, N> load_shared(u32 address) {
    Array<u32, N> x;
#pragma unroll
    for (int i = 0; i < N; i += N % 4 ? 1 : 4) {
        if constexpr (kAnyBlock) { PRIMS_LOAD_SHARED("shared::cluster"); } else { PRIMS_LOAD_SHARED("shared"); }
    }
    return bit_cast<Array<T, N>>(x);
}

template <class T>
PRIMS_INLINE void store_shared(u32 address, T x) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(bit_cast<u32>(x)));
}
template <class T>
PRIMS_INLINE void store_shared(u32 address, T x, T y) {
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(bit_cast<u32>(x)), "r"(bit_cast<u32>(y)));
}
PRIMS_INLINE void store_shared(u32 address, const Array<u32, 4>& x) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]));
}

// In one piece, which the compiler does not promise of a struct whose address it has had to work out.
PRIMS_INLINE void store_global(void* to, const Array<u32, 4>& x) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]));
}

// stmatrix and ldmatrix: four 8x8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTranspose>
PRIMS_INLINE void store_matrices(u32 address, const Array<u32, 4>& m) {
    if constexpr (kTranspose)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(address), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]));
    else
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(address), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]));
}

template <bool kTranspose>
PRIMS_INLINE Array<u32, 4> load_matrices(u32 address) {
    Array<u32, 4> m;
    if constexpr (kTranspose)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address));
    return m;
}

// An mbarrier. A phase ends when all its arrivals have come and its transaction count, in bytes, is back to zero.
struct Barrier {
    u32 address;

    PRIMS_INLINE void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }
    PRIMS_INLINE void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }
    PRIMS_INLINE void arrive_remote(u32 rank) const {
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(map_to_rank(address, rank)) : "memory");
    }
    PRIMS_INLINE void arrive_expecting(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }
    // Arrives once all of this thread's `copy_async` so far have landed.
    PRIMS_INLINE void arrive_after_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
    }
    // Returns once the phase of this parity has ended. A new barrier counts as having ended a phase of parity 1.
    PRIMS_INLINE void wait(u32 parity) const {
        asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                     ::"r"(address), "r"(parity) : "memory");
    }
    // Waits for at most so many clock cycles. It is for timing, and orders no accesses.
    PRIMS_INLINE bool ends_within(u32 parity, u32 cycles) const {
        for (const u32 start = clock();; __nanosleep(20)) {
            u32 ended;
            asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0,1,0,p; }"
                         : "=r"(ended) : "r"(address), "r"(parity) : "memory");
            if (ended || u32(clock()) - start >= cycles) return ended;
        }
    }
};

// cp.async of 16 bytes, for an mbarrier to wait on. Unless `exists`, it writes zeros and reads nothing.
PRIMS_INLINE void copy_async(u32 shared, const void* from, bool exists) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 ::"r"(shared), "l"(from), "r"(exists ? 16 : 0) : "memory");
}
PRIMS_INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// st.async: writes 16 bytes to a block of a cluster of several, and counts them on that block's mbarrier.
template <class T>
PRIMS_INLINE void store_async(u32 address, Barrier barrier, u32 rank, const T& value) {
    const auto words = bit_cast<Array<u32, 4>>(value);
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
                 ::"r"(map_to_rank(address, rank)), "r"(map_to_rank(barrier.address, rank)),
                   "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

PRIMS_INLINE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// TMA

// Brings whole, aligned 16 bytes into L2.
PRIMS_INLINE void prefetch_bulk(const void* from, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

PRIMS_INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Makes this thread's writes to shared memory visible to TMA and to wgmma.
PRIMS_INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

PRIMS_INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's latest kPending groups of stores have read their shared memory.
template <int kPending>
PRIMS_INLINE void tma_store_wait() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// The instructions differ by rank only in their lists of coordinates and offsets, so they share one list of operands.
#define PRIMS_TMA(text)                                                                                             \
    asm volatile(text ::"r"(shared), "l"(&map), "r"(barrier), "h"(u16(3)), "r"(at[0]), "r"(at[1]),                  \
                 "r"(at[2 % kRank]), "r"(at[3 % kRank]), "r"(at[4 % kRank]), "h"(u16(tap[0])), "h"(u16(tap[1])),    \
                 "h"(u16(tap[2])) : "memory")
#define PRIMS_TMA_LOAD(rank, mode, box, offsets)                                                                    \
    if constexpr (kHow == kToCache)                                                                                 \
        PRIMS_TMA("cp.async.bulk.prefetch.tensor." rank ".L2.global" mode " " box offsets ";");                     \
    else if constexpr (kHow == kToBlock)                                                                            \
        PRIMS_TMA("cp.async.bulk.tensor." rank ".shared::cluster.global" mode                                       \
                  ".mbarrier::complete_tx::bytes [%0], " box ", [%2]" offsets ";");                                 \
    else if constexpr (kHow == kOnce)                                                                               \
        PRIMS_TMA("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; cp.async.bulk.tensor."   \
                  rank ".shared::cluster.global" mode ".mbarrier::complete_tx::bytes.L2::cache_hint [%0], " box     \
                  ", [%2]" offsets ", policy; }");                                                                  \
    else                                                                                                            \
        PRIMS_TMA("cp.async.bulk.tensor." rank ".shared::cluster.global" mode                                       \
                  ".mbarrier::complete_tx::bytes.multicast::cluster [%0], " box ", [%2]" offsets ", %3;")
#define PRIMS_BOX_2 "[%1, {%4, %5}]"
#define PRIMS_BOX_3 "[%1, {%4, %5, %6}]"
#define PRIMS_BOX_4 "[%1, {%4, %5, %6, %7}]"
#define PRIMS_BOX_5 "[%1, {%4, %5, %6, %7, %8}]"

// Loads the box whose first element is `at`. Whatever lies outside the tensor arrives as zeros.
template <Delivery kHow, int kRank>
PRIMS_INLINE void tma_load(u32 shared, const TensorMap& map, const Coordinates<kRank>& at, u32 barrier) {
    const Coordinates<3> tap = {};
    if constexpr (kRank == 2) { PRIMS_TMA_LOAD("2d", "", PRIMS_BOX_2, ""); }
    if constexpr (kRank == 3) { PRIMS_TMA_LOAD("3d", "", PRIMS_BOX_3, ""); }
    if constexpr (kRank == 4) { PRIMS_TMA_LOAD("4d", "", PRIMS_BOX_4, ""); }
    if constexpr (kRank == 5) { PRIMS_TMA_LOAD("5d", "", PRIMS_BOX_5, ""); }
}

// Loads one filter tap's input for consecutive output pixels. `at` is the corner of the first pixel's window, and
// `tap` the offset inside every window. TMA wraps at the ends of rows and images, and pads with zeros.
template <Delivery kHow, int kRank>
PRIMS_INLINE void tma_load_im2col(u32 shared, const TensorMap& map, const Coordinates<kRank>& at,
                                  const Coordinates<3>& tap, u32 barrier) {
    if constexpr (kRank == 3) { PRIMS_TMA_LOAD("3d", ".im2col", PRIMS_BOX_3, ", {%9}"); }
    if constexpr (kRank == 4) { PRIMS_TMA_LOAD("4d", ".im2col", PRIMS_BOX_4, ", {%9, %10}"); }
    if constexpr (kRank == 5) { PRIMS_TMA_LOAD("5d", ".im2col", PRIMS_BOX_5, ", {%9, %10, %11}"); }
}

// Stores a box, less whatever lies outside the tensor. A row is clipped only to whole 16 bytes.
template <int kRank>
PRIMS_INLINE void tma_store(const TensorMap& map, const Coordinates<kRank>& at, u32 shared) {
    const Coordinates<3> tap = {};
    const u32 barrier = 0;
    if constexpr (kRank == 2) PRIMS_TMA("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group " PRIMS_BOX_2 ", [%0];");
    if constexpr (kRank == 3) PRIMS_TMA("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group " PRIMS_BOX_3 ", [%0];");
    if constexpr (kRank == 4) PRIMS_TMA("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group " PRIMS_BOX_4 ", [%0];");
    if constexpr (kRank == 5) PRIMS_TMA("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group " PRIMS_BOX_5 ", [%0];");
}

}  // namespace prims::hopper

#endif
