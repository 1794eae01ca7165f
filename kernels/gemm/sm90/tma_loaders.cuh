// TMA loaders: how each operand gets into the pipeline. They are all that differs between matmul and convolution.
//
// A loader fills kExtent rows of A or columns of B by one k-tile at each stage:
//
//     Layout                              how that lies in shared memory
//     prefetch()                          fetches its tensor maps
//     seek(mn, tile, k_tile, rank)        a cursor
//     load<kHow>(cursor, shared, barrier) issues the copies
//     advance(cursor)                     moves it on by one stage
//     select(cursor, component)           turns it to a component of bf16x6
//
// With kMulticast, the two blocks of a cluster need the same tile of it, and each loads half for both.
#pragma once

#include "gemm/sm90/tile_scheduler.cuh"
#include "arch/sm90_wgmma.cuh"

namespace prims::hopper {

template <Delivery kHow, bool kMulticast>
constexpr Delivery kDelivery = kHow == kToBlock && kMulticast ? kToPair : kHow;

// Each row of A or column of B is kTileK adjacent values.
template <int kExtent, bool kMulticast>
struct KMajor {
    static constexpr bool kTransposed = false, kIsGathered = false;

    static PRIMS_INLINE u64 descriptor(u32 tile, int mn, int k) {
        return matrix_descriptor(tile, 16, 8 * kRowBytes, 128) + (mn * kRowBytes + k * kInputBytes) / 16;
    }
    static PRIMS_INLINE int first_mn(u32 rank) { return kMulticast ? rank * (kExtent / 2) : 0; }

    // This block's share of the tile at (k, mn, ...).
    template <Delivery kHow, int kRank>
    static PRIMS_INLINE void load(u32 tile, const TensorMap& map, Coordinates<kRank> at, u32 rank, u32 barrier) {
        at[1] += first_mn(rank);
        tma_load<kDelivery<kHow, kMulticast>>(tile + first_mn(rank) * kRowBytes, map, at, barrier);
    }
};

// Strips of kWidth along M or N; a strip is kTileK rows of kWidth values, and as wide as its swizzle.
//
// wgmma transposes only 16-bit operands. One of tf32 must be A, which the consumers gather into registers.
template <int kExtent, bool kMulticast, int kWidth = gcd(kExtent, kTileK)>
struct MnMajor {
    static constexpr bool kTransposed = true, kIsGathered = kInputBytes == 4;
    static constexpr int kPitch = kWidth * kInputBytes, kStripBytes = kTileK * kPitch;

    static PRIMS_INLINE u64 descriptor(u32 tile, int mn, int k) {
        return matrix_descriptor(tile, kStripBytes, 8 * kPitch, kPitch) + (mn * kRowBytes + k * kPitch) / 16;
    }

    // A thread's share of the 64 x 8 values from (mn, k) on.
    static PRIMS_INLINE Array<u32, 4> gather(u32 tile, int mn, int k) {
        static_assert(kPitch == kRowBytes);
        const u32 thread = threadIdx.x % kGroupThreads;
        Array<u32, 4> values;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 own_mn = thread / 32 * 16 + thread % 32 / 4 + i % 2 * 8, own_k = thread % 4 + i / 2 * 4;
            const u32 offset = own_mn / kWidth * kStripBytes + own_k * kPitch + (own_mn % kWidth * 4 ^ own_k * 16);
            values[i] = load_shared<u32, 1>(tile + offset + mn * kRowBytes + k * kPitch)[0];
        }
        return values;
    }

    // Visits the strips that this block loads.
    template <class Visit>
    static PRIMS_INLINE void for_each_strip(u32 rank, Visit visit) {
#pragma unroll
        for (int strip = 0; strip < kExtent / kWidth; strip += kMulticast ? 2 : 1)
            if (const int own = strip + (kMulticast ? rank : 0); own < kExtent / kWidth) visit(own);
    }

    // This block's share of the tile at (mn, k, ...).
    template <Delivery kHow, int kRank>
    static PRIMS_INLINE void load(u32 tile, const TensorMap& map, const Coordinates<kRank>& at, u32 rank, u32 barrier) {
        for_each_strip(rank, [&](int strip) {
            auto corner = at;
            corner[0] += strip * kWidth;
            tma_load<kDelivery<kHow, kMulticast>>(tile + strip * kStripBytes, map, corner, barrier);
        });
    }
};

// A batch of matrices, K-major or MN-major.
template <int kExtent, bool kMulticast, bool kKMajor, int kBatchRank, u32 kBatchMask>
struct MatrixLoader {
    using Layout = conditional<kKMajor, KMajor<kExtent, kMulticast>, MnMajor<kExtent, kMulticast>>;
    struct Cursor {
        Coordinates<2 + kBatchRank> at;
        u32 rank;
    };

    TensorMap map;
    Batch<kBatchRank> batches;

    PRIMS_INLINE void prefetch() const { prefetch_map(map); }
    static PRIMS_INLINE void select(Cursor& cursor, int component) { cursor.at[1 + kBatchRank] = component; }

    PRIMS_INLINE Cursor seek(int mn, const WorkTile& tile, u32 k_tile, u32 rank) const {
        const int k = k_tile * kUsedK;
        return {batches.template locate<kBatchMask>(kKMajor ? k : mn, kKMajor ? mn : k, tile.batch), rank};
    }

    template <Delivery kHow>
    PRIMS_INLINE void load(const Cursor& cursor, u32 shared, u32 barrier) const {
        Layout::template load<kHow>(shared, map, cursor.at, cursor.rank, barrier);
    }
    PRIMS_INLINE void advance(Cursor& cursor) const { cursor.at[kKMajor ? 0 : 1] += kUsedK; }
    static PRIMS_INLINE void move_along_mn(Cursor& cursor, int distance) { cursor.at[kKMajor ? 1 : 0] += distance; }
};

// One matrix for all batches, packed ahead of time as (k, mn, k-tile): whatever its size, each copy is a single
// aligned stretch of memory.
template <int kExtent, bool kMulticast>
struct PackedLoader {
    using Layout = KMajor<kExtent, kMulticast>;
    struct Cursor {
        Coordinates<3> at;
        u32 rank;
    };

    TensorMap map;

    PRIMS_INLINE void prefetch() const { prefetch_map(map); }

    PRIMS_INLINE Cursor seek(int mn, const WorkTile&, u32 k_tile, u32 rank) const {
        return {{0, mn, int(k_tile)}, rank};
    }

    template <Delivery kHow>
    PRIMS_INLINE void load(const Cursor& cursor, u32 shared, u32 barrier) const {
        Layout::template load<kHow>(shared, map, cursor.at, cursor.rank, barrier);
    }
    PRIMS_INLINE void advance(Cursor& cursor) const { ++cursor.at[2]; }
};

// An f32 operand as its bf16x6 components. Each k-tile loads kCount of them, which are the hexadecimal digits of
// kComponents, from the lowest.
template <class Loader, u32 kComponents, int kCount>
struct ComponentLoader : Loader {
    struct Cursor {
        typename Loader::Cursor k_tile;
        u32 term;
    };

    PRIMS_INLINE Cursor seek(int mn, const WorkTile& tile, u32 k_tile, u32 rank) const {
        return {Loader::seek(mn, tile, k_tile, rank), 0};
    }

    template <Delivery kHow>
    PRIMS_INLINE void load(const Cursor& cursor, u32 shared, u32 barrier) const {
        auto component = cursor.k_tile;
        Loader::select(component, kComponents >> 4 * cursor.term & 15);
        Loader::template load<kHow>(component, shared, barrier);
    }
    PRIMS_INLINE void advance(Cursor& cursor) const {
        if (++cursor.term == kCount) cursor.term = 0, Loader::advance(cursor.k_tile);
    }
    PRIMS_INLINE Cursor shifted(const Cursor& at, int taps) const {
        return {Loader::shifted(at.k_tile, taps), at.term};
    }
};

// The same columns of two matrices, one in each half of the tile; or of each warpgroup's part of it, along M.
template <class Half, int kExtent>
struct GatedLoader {
    static constexpr int kParts = kSwapped ? kGroupsPerTile : 1, kHalf = kExtent / kParts / 2;
    using Layout = typename Half::Layout;  // a descriptor does not depend on the extent, given one width of strip
    using Cursor = typename Half::Cursor;

    Half gate, up;

    PRIMS_INLINE void prefetch() const { gate.prefetch(), up.prefetch(); }
    PRIMS_INLINE Cursor seek(int mn, const WorkTile& tile, u32 k_tile, u32 rank) const {
        return gate.seek(mn, tile, k_tile, rank);
    }

    template <Delivery kHow>
    PRIMS_INLINE void load(Cursor cursor, u32 shared, u32 barrier) const {
#pragma unroll
        for (int part = 0; part < kParts; ++part, Half::move_along_mn(cursor, kHalf)) {
            gate.template load<kHow>(cursor, shared + 2 * part * kHalf * kRowBytes, barrier);
            up.template load<kHow>(cursor, shared + (2 * part + 1) * kHalf * kRowBytes, barrier);
        }
    }
    PRIMS_INLINE void advance(Cursor& cursor) const { gate.advance(cursor); }
};

}  // namespace prims::hopper
