// Loaders: how each factor of a product gets into the ring. They are all that differs between matmul and convolution.
//
// A loader fills kExtent lines (rows or columns of the result) by kTileK of the sum at each step:
//
//     Layout                              how that lies in shared memory
//     prefetch()                          fetches its tensor maps
//     seek(line, batch, step, rank)       a cursor
//     load<kHow>(cursor, shared, barrier) issues the copies, and moves the cursor on by one step
//
// With kShared, the two blocks of a cluster need the same lines, and each loads half of them for both.
#pragma once

#include "hopper/tiling.cuh"
#include "hopper/wgmma.cuh"

namespace prims::hopper {

// Each line is kTileK adjacent values.
template <int kExtent, bool kShared>
struct KMajor {
    static constexpr bool kTransposed = false;
    static constexpr int kLinesPerBlock = kShared ? kExtent / 2 : kExtent;

    static PRIMS_INLINE u64 descriptor(u32 tile, int line, int k) {
        return matrix_descriptor(tile, 16, 8 * kRowBytes, 128) + (line * kRowBytes + k * kInputBytes) / 16;
    }
    static PRIMS_INLINE int first_line(u32 rank) { return kShared ? rank * kLinesPerBlock : 0; }
};

// Strips of kWidth adjacent lines; a strip is kTileK rows of kWidth values, and as wide as its swizzle.
template <int kExtent>
struct LineMajor {
    static constexpr bool kTransposed = true;
    static constexpr int kWidth = kExtent % 64 == 0 ? 64 : kExtent % 32 == 0 ? 32 : 16;
    static constexpr int kPitch = kWidth * kInputBytes, kStripBytes = kTileK * kPitch;

    static PRIMS_INLINE u64 descriptor(u32 tile, int line, int k) {
        return matrix_descriptor(tile, kStripBytes, 8 * kPitch, kPitch) + (line * kRowBytes + k * kPitch) / 16;
    }
};

template <Delivery kHow, bool kShared> constexpr Delivery kDelivery = kHow == kToBlock && kShared ? kToPair : kHow;

// A batch of matrices, with either the sum's axis or the lines innermost.
template <int kExtent, bool kShared, bool kKMajor, int kBatchRank, u32 kBatchMask>
struct MatrixLoader {
    using Layout = conditional<kKMajor, KMajor<kExtent, kShared>, LineMajor<kExtent>>;
    struct Cursor {
        Coordinates<2 + kBatchRank> at;
        u32 rank;
    };

    TensorMap map;
    Batch<kBatchRank> batches;

    PRIMS_INLINE void prefetch() const { prefetch_map(map); }

    PRIMS_INLINE Cursor seek(int line, u32 batch, u32 step, u32 rank) const {
        if constexpr (kKMajor)
            return {batches.template locate<kBatchMask>(step * kTileK, line + Layout::first_line(rank), batch), rank};
        else
            return {batches.template locate<kBatchMask>(line, step * kTileK, batch), rank};
    }

    template <Delivery kHow>
    PRIMS_INLINE void load(Cursor& cursor, u32 shared, u32 barrier) const {
        constexpr Delivery kTo = kDelivery<kHow, kShared>;
        if constexpr (kKMajor) {
            load_box<kTo>(shared + Layout::first_line(cursor.rank) * kRowBytes, map, cursor.at, barrier);
        } else {
#pragma unroll
            for (int strip = 0; strip < kExtent / Layout::kWidth; ++strip) {
                auto at = cursor.at;
                at[0] += strip * Layout::kWidth;
                if (!kShared || strip % 2 == cursor.rank)
                    load_box<kTo>(shared + strip * Layout::kStripBytes, map, at, barrier);
            }
        }
        cursor.at[kKMajor ? 0 : 1] += kTileK;
    }
};

// One matrix for all batches, packed ahead of time as (kTileK, line, step): whatever its size, each copy is a single
// aligned stretch of memory.
template <int kExtent, bool kShared>
struct PackedLoader {
    using Layout = KMajor<kExtent, kShared>;
    struct Cursor {
        Coordinates<3> at;
        u32 rank;
    };

    TensorMap map;

    PRIMS_INLINE void prefetch() const { prefetch_map(map); }

    PRIMS_INLINE Cursor seek(int line, u32, u32 step, u32 rank) const {
        return {{0, line + Layout::first_line(rank), int(step)}, rank};
    }

    template <Delivery kHow>
    PRIMS_INLINE void load(Cursor& cursor, u32 shared, u32 barrier) const {
        const u32 to = shared + Layout::first_line(cursor.rank) * kRowBytes;
        load_box<kDelivery<kHow, kShared>>(to, map, cursor.at, barrier);
        ++cursor.at[2];
    }
};

// An f32 matrix that has been cut into planes of bf16, which are the outermost batch axis. Each step of the sum is
// then kTerms products of one plane of each factor; hexadecimal digit t of kPlanes is this factor's in term t.
template <class Matrix, u32 kPlanes>
struct PlaneLoader : Matrix {
    struct Cursor : Matrix::Cursor {
        u32 term;
    };

    PRIMS_INLINE Cursor seek(int line, u32 batch, u32 step, u32 rank) const {
        return {Matrix::seek(line, batch, step, rank), 0};
    }

    template <Delivery kHow>
    PRIMS_INLINE void load(Cursor& cursor, u32 shared, u32 barrier) const {
        typename Matrix::Cursor next = cursor;
        next.at[sizeof(next.at) / sizeof(int) - 1] = kPlanes >> 4 * cursor.term & 15;
        Matrix::template load<kHow>(next, shared, barrier);
        if (++cursor.term == kTerms) cursor = {next, 0};
    }
};

// The same lines of two matrices, one in each half of the tile.
template <class Half, int kExtent>
struct GatedLoader {
    using Layout = typename Half::Layout;  // a descriptor does not depend on the extent, given one width of strip
    using Cursor = typename Half::Cursor;

    Half gate, up;

    PRIMS_INLINE void prefetch() const { gate.prefetch(), up.prefetch(); }
    PRIMS_INLINE Cursor seek(int line, u32 batch, u32 step, u32 rank) const {
        return gate.seek(line, batch, step, rank);
    }

    template <Delivery kHow>
    PRIMS_INLINE void load(Cursor& cursor, u32 shared, u32 barrier) const {
        Cursor same = cursor;
        gate.template load<kHow>(same, shared, barrier);
        up.template load<kHow>(cursor, shared + kExtent / 2 * kRowBytes, barrier);
    }
};

// A convolution's sum runs over the filter's taps, and within each tap over a group's input channels.

// The weights: (input channel, output channel, tap, group).
template <int kExtent, bool kShared>
struct FilterLoader {
    using Layout = KMajor<kExtent, kShared>;
    struct Cursor {
        Coordinates<4> at;
        u32 rank;
    };

    TensorMap map;
    u32 steps_per_tap;
    int first_tap, tap_step;  // a flipped filter runs backwards

    PRIMS_INLINE void prefetch() const { prefetch_map(map); }

    PRIMS_INLINE Cursor seek(int channel, u32 group, u32 step, u32 rank) const {
        const int k = step % steps_per_tap * kTileK, tap = first_tap + step / steps_per_tap * tap_step;
        return {{k, channel + Layout::first_line(rank), tap, int(group)}, rank};
    }

    template <Delivery kHow>
    PRIMS_INLINE void load(Cursor& cursor, u32 shared, u32 barrier) const {
        auto& at = cursor.at;
        load_box<kDelivery<kHow, kShared>>(shared + Layout::first_line(cursor.rank) * kRowBytes, map, at, barrier);
        if ((at[0] += kTileK) == steps_per_tap * kTileK) at[0] = 0, at[2] += tap_step;
    }
};

// The image, as the matrix of every output pixel's window: (channel, W, H, D, image). Spatial axes are listed W first.
template <int kExtent, bool kShared, int kSpatialRank>
struct WindowLoader {
    using Layout = KMajor<kExtent, kShared>;
    struct Cursor {
        Coordinates<2 + kSpatialRank> corner;
        Coordinates<3> tap;  // dilated
        int first_channel;
        u32 rank;
    };
    struct Axis {
        u32 outputs, taps;
        int stride, dilation, padding;
    };

    TensorMap map;
    u32 steps_per_tap, group_channels;
    Array<Axis, kSpatialRank> axes;

    PRIMS_INLINE void prefetch() const { prefetch_map(map); }

    PRIMS_INLINE Cursor seek(int line, u32 group, u32 step, u32 rank) const {
        Cursor cursor = {{}, {}, int(group * group_channels), rank};
        u32 pixel = line + Layout::first_line(rank), tap = step / steps_per_tap;
        cursor.corner[0] = cursor.first_channel + step % steps_per_tap * kTileK;
#pragma unroll
        for (int i = 0; i < kSpatialRank; ++i) {
            cursor.corner[1 + i] = pixel % axes[i].outputs * axes[i].stride - axes[i].padding;
            cursor.tap[i] = tap % axes[i].taps * axes[i].dilation;
            pixel /= axes[i].outputs, tap /= axes[i].taps;
        }
        cursor.corner[1 + kSpatialRank] = pixel;
        return cursor;
    }

    template <Delivery kHow>
    PRIMS_INLINE void load(Cursor& cursor, u32 shared, u32 barrier) const {
        const u32 to = shared + Layout::first_line(cursor.rank) * kRowBytes;
        load_pixels<kDelivery<kHow, kShared>>(to, map, cursor.corner, cursor.tap, barrier);
        if ((cursor.corner[0] += kTileK) < cursor.first_channel + steps_per_tap * kTileK) return;
        cursor.corner[0] = cursor.first_channel;
#pragma unroll
        for (int i = 0; i < kSpatialRank; ++i) {
            if ((cursor.tap[i] += axes[i].dilation) < axes[i].taps * axes[i].dilation) return;
            cursor.tap[i] = 0;
        }
    }
};

}  // namespace prims::hopper
