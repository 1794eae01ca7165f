// The loaders of a grouped GEMM, with the interface of "gemm/sm90/tma_loaders.cuh".
#pragma once

#include "gemm/sm90/tma_loaders.cuh"

namespace prims::hopper {

// The rows of a tile, in boxes of kBoxRows. On wgmma's N side it loads only the boxes that `used_n` needs.
template <int kExtent, bool kMulticast>
struct GroupRowsLoader {
    using Layout = KMajor<kExtent, false>;
    struct Cursor {
        int k, row, first, count;
    };

    TensorMap map;

    PRIMS_INLINE void prefetch() const { prefetch_map(map); }

    PRIMS_INLINE Cursor seek(int mn, const WorkTile& tile, u32 k_tile, u32 rank) const {
        return {int(k_tile) * kTileK, mn, kMulticast ? int(rank) * kBoxRows : 0, kSwapped ? used_n(tile) : kExtent};
    }

    template <Delivery kHow>
    PRIMS_INLINE void load(const Cursor& at, u32 shared, u32 barrier) const {
#pragma unroll 1
        for (int i = at.first; i < at.count; i += kMulticast ? 2 * kBoxRows : kBoxRows)
            tma_load<kDelivery<kHow, kMulticast>>(shared + i * kRowBytes, map, Coordinates<2>{at.k, at.row + i}, barrier);
    }
    PRIMS_INLINE void advance(Cursor& cursor) const { cursor.k += kTileK; }
};

// Row r of the GEMM is row `indices[r]` of a matrix. TMA cannot gather, so every producer thread copies 16 bytes of
// some rows with cp.async, into the swizzle that TMA would have made.
template <int kExtent>
struct GatheringLoader {
    using Layout = KMajor<kExtent, false>;
    static constexpr int kPieces = kRowBytes / 16, kRowsAtOnce = kProducerThreads / kPieces;
    static constexpr int kPasses = kExtent / kRowsAtOnce;
    static_assert(kSwapped && kExtent == kTileN);
    struct Cursor {
        Array<u32, kPasses> rows;  // their offsets and the next two count pieces of 16 bytes
        u32 k;
        int count;
    };

    const Array<u32, 4>* data;
    const int* indices;
    u32 pitch, length;

    PRIMS_INLINE void prefetch() const {}

    PRIMS_INLINE Cursor seek(int mn, const WorkTile& tile, u32 k_tile, u32) const {
        Cursor cursor = {{}, k_tile * kPieces + thread() % kPieces, used_n(tile)};
#pragma unroll
        for (int i = 0; i < kPasses; ++i) cursor.rows[i] = indices[minimum(mn + own_row(i), tile.end - 1)] * pitch;
        return cursor;
    }

    template <Delivery kHow>
    PRIMS_INLINE void load(const Cursor& at, u32 shared, u32 barrier) const {
        if constexpr (kHow == kToBlock) {
            const bool exists = at.k < length;
            const auto* column = reinterpret_cast<const u8*>(computed_here(i64(data + (exists ? at.k : 0))));
#pragma unroll
            for (int i = 0; i < kPasses; ++i) {
                const int row = own_row(i % (16 / kRowsAtOnce)), further = i / (16 / kRowsAtOnce) * 16;
                const u32 to = shared + row * kRowBytes + (thread() % kPieces ^ row % 8) * 16 + further * kRowBytes;
                if (further < at.count) copy_async(to, column + u64(at.rows[i]) * 16, exists);
            }
            Barrier{barrier}.arrive_after_copies();
        }
    }
    PRIMS_INLINE void advance(Cursor& cursor) const { cursor.k += kPieces; }

private:
    static PRIMS_INLINE u32 thread() { return threadIdx.x % kProducerThreads; }
    static PRIMS_INLINE int own_row(int pass) { return thread() / kPieces + pass * kRowsAtOnce; }
};

// An MN-major operand whose K is divided into groups. A k-tile must hold nothing of another group, so the map has K
// twice, with one stride: (mn, k from the group's start, that start). The last k-tile ends with the group, and what
// the first has before k = 0 arrives as zeros.
template <int kExtent, bool kMulticast>
struct GroupKLoader : MatrixLoader<kExtent, kMulticast, false, 1, 1> {
    using Cursor = typename MatrixLoader<kExtent, kMulticast, false, 1, 1>::Cursor;

    PRIMS_INLINE Cursor seek(int mn, const WorkTile& tile, u32, u32 rank) const {
        return {{mn, -((tile.begin - tile.end) & (kTileK - 1)), tile.begin}, rank};
    }
};

}  // namespace prims::hopper
