// The functions of "arch/sm90_ptx.cuh", as calls to the emulator's runtime.
#pragma once

#include "emulator/ldmatrix.cuh"
#include "emulator/sm90_abi.h"

namespace prims::hopper {

static_assert(PRIMS_SM >= 90, "the target lacks Hopper's instructions");

using emulator::Site;

inline bool elect_one() { return lane_id() == __builtin_ctzll(emulator::ballot(emulator::kWholeWarp, true)); }

template <int kCount> void grow_registers(Site site = Site::here()) {
    prims_emulator_set_registers(kCount, true, site);
}
template <int kCount> void shrink_registers(Site site = Site::here()) {
    prims_emulator_set_registers(kCount, false, site);
}

inline void named_sync(int id, int threads, Site site = Site::here()) {
    prims_emulator_named_barrier(id, threads, true, site);
}
inline void named_arrive(int id, int threads, Site site = Site::here()) {
    prims_emulator_named_barrier(id, threads, false, site);
}

inline void arrive_at_cluster(Site site = Site::here()) { prims_emulator_cluster_arrive(site); }
inline void wait_for_cluster(Site site = Site::here()) { prims_emulator_cluster_wait(site); }
inline void sync_cluster_relaxed(Site site = Site::here()) { arrive_at_cluster(site), wait_for_cluster(site); }
inline void sync_cluster(Site site = Site::here()) {
    emulator::prims_emulator_cluster_fence();
    sync_cluster_relaxed(site);
}

inline u32 map_to_rank(u32 address, u32 rank, Site site = Site::here()) {
    return prims_emulator_map_to_rank(address, rank, site);
}

template <class T, int N, bool kAnyBlock = false>
PRIMS_EMULATOR_UNCHECKED Array<T, N> load_shared(u32 address) {
    static_assert(sizeof(T) == 4);
    Array<T, N> values;
    emulator::prims_emulator_load_shared(&values, address, 4 * N, N % 4 ? 4 : 16, kAnyBlock);
    return values;
}

template <class T>
PRIMS_EMULATOR_UNCHECKED void store_shared(u32 address, T x) {
    static_assert(sizeof(T) == 4 || is_same<T, Array<u32, 4>>);
    emulator::prims_emulator_store_shared(address, &x, sizeof x);
}
template <class T>
PRIMS_EMULATOR_UNCHECKED void store_shared(u32 address, T x, T y) {
    const T both[] = {x, y};
    emulator::prims_emulator_store_shared(address, both, 8);
}

inline void store_global(void* to, const Array<u32, 4>& x) { *static_cast<uint4*>(to) = {x[0], x[1], x[2], x[3]}; }

// Lane 4g + t holds elements 2t and 2t + 1 of row g of each matrix, or with kTranspose of its column g.
template <bool kTranspose>
PRIMS_EMULATOR_UNCHECKED void store_matrices(u32 address, const Array<u32, 4>& m, Site site = Site::here()) {
    using Halves = u16[4][2];
    const auto* lanes = reinterpret_cast<const Halves*>(emulator::exchange(m, emulator::kWholeWarp, site));
    const int matrix = emulator::lane() / 8, r = emulator::lane() % 8;
    u16 row[8];
    for (int c = 0; c < 8; ++c) {
        row[c] = kTranspose ? lanes[4 * c + r / 2][matrix][r % 2] : lanes[4 * r + c / 2][matrix][c % 2];
    }
    emulator::prims_emulator_store_shared(address, row, sizeof row);
}

template <bool kTranspose>
Array<u32, 4> load_matrices(u32 address, Site site = Site::here()) {
    return emulator::distribute_rows<kTranspose>(bit_cast<Array<u16, 8>>(load_shared<u32, 4>(address)), site);
}

struct Barrier {
    u32 address;

    void init(u32 arrivals, Site site = Site::here()) const { prims_emulator_mbarrier_init(address, arrivals, site); }
    void arrive(Site site = Site::here()) const { arrive_expecting(0, site); }
    void arrive_remote(u32 rank, Site site = Site::here()) const {
        prims_emulator_mbarrier_arrive(map_to_rank(address, rank, site), 0, true, site);
    }
    void arrive_expecting(u32 bytes, Site site = Site::here()) const {
        prims_emulator_mbarrier_arrive(address, bytes, false, site);
    }
    void arrive_after_copies(Site site = Site::here()) const { arrive(site); }
    void wait(u32 parity, Site site = Site::here()) const { prims_emulator_mbarrier_wait(address, parity, site); }
    bool ends_within(u32, u32) const { return false; }
};

// It lands at once. The race detector still sees a reader that has not waited for its mbarrier.
inline void copy_async(u32 shared, const void* from, bool exists) {
    store_shared(shared, exists ? load_vector<Array<u32, 4>>(from) : Array<u32, 4>{});
}
inline void wait_for_copies() {}

template <class T>
void store_async(u32 address, Barrier barrier, u32 rank, const T& value, Site site = Site::here()) {
    static_assert(sizeof(T) == 16);
    const u32 remote_barrier = map_to_rank(barrier.address, rank, site);
    prims_emulator_store_async(map_to_rank(address, rank, site), &value, remote_barrier, site);
}

inline void fence_barrier_init() { emulator::prims_emulator_cluster_fence(); }

inline void prefetch_bulk(const void* from, u32 bytes, Site site = Site::here()) {
    if ((reinterpret_cast<u64>(from) | bytes) % 16) emulator::fail("makes a misaligned bulk prefetch", site);
}

inline void prefetch_map(const TensorMap&) {}
inline void fence_async_proxy() { emulator::prims_emulator_proxy_fence(); }
inline void tma_store_commit() { emulator::prims_emulator_tma_commit(); }
template <int kPending> void tma_store_wait() { emulator::prims_emulator_tma_wait(kPending); }

template <int kRank>
PRIMS_EMULATOR_UNCHECKED emulator::TmaBox tma_box(const TensorMap& map, const Coordinates<kRank>& at,
                                                  const Coordinates<3>* tap = nullptr) {
    emulator::TmaBox box = {&map, kRank, tap != nullptr};
    for (int i = 0; i < kRank; ++i) box.corner[i] = at.items[i];
    for (int i = 0; tap && i < 3; ++i) box.offsets[i] = u16(tap->items[i]);
    return box;
}

inline void deliver(Delivery how, u32 shared, const emulator::TmaBox& box, u32 barrier, Site site) {
    if (how == kToCache) prims_emulator_tma_prefetch(box, site);
    else prims_emulator_tma_load(shared, box, barrier, how == kToPair ? 0b11 : 0, site);
}

template <Delivery kHow, int kRank>
void tma_load(u32 shared, const TensorMap& map, const Coordinates<kRank>& at, u32 barrier, Site site = Site::here()) {
    deliver(kHow, shared, tma_box(map, at), barrier, site);
}

template <Delivery kHow, int kRank>
void tma_load_im2col(u32 shared, const TensorMap& map, const Coordinates<kRank>& at, const Coordinates<3>& tap,
                     u32 barrier, Site site = Site::here()) {
    deliver(kHow, shared, tma_box(map, at, &tap), barrier, site);
}

template <int kRank>
void tma_store(const TensorMap& map, const Coordinates<kRank>& at, u32 shared, Site site = Site::here()) {
    prims_emulator_tma_store(shared, tma_box(map, at), site);
}

}  // namespace prims::hopper
