// Block scaling of fp8 along K, and the GEMM's other extras: the fallback flags and a gate's activation.
#pragma once

#include "common/run_if_flag.cuh"
#include "gemm/sm90/tile_scheduler.cuh"

namespace prims::hopper {

// An operand's scales: one for every kMnGroup rows or columns and every kKTileGroup k-tiles.
template <class T, int kMnGroup_, int kKTileGroup>
struct BlockScales {
    using Element = T;
    static constexpr int kMnGroup = kMnGroup_;

    const T* data;
    u32 mn_stride, k_tile_stride;
    int last_mn;

    PRIMS_INLINE u32 mn_offset(int mn) const { return u32(minimum(mn, last_mn)) / kMnGroup * mn_stride; }
    PRIMS_INLINE const T* at_k_tile(u32 k_tile) const { return data + k_tile / kKTileGroup * k_tile_stride; }
};

constexpr int kScaleRound = 4;  // k-tiles

// The scales that one thread needs of one side of a tile, `mn(i)` being the row or column of the i-th.
//
// A load takes longer than a k-tile. But four lanes, kLaneStride apart, need the same ones, so each loads those of one
// k-tile of the next round, and at every k-tile one of them hands its values to the others.
template <class Scales, int kCount, int kLaneStride>
class OperandScales {
public:
    template <class Mn>
    PRIMS_INLINE OperandScales(const Scales& scales, u32 first_k_tile, u32 k_tiles, Mn mn)
        : scales_(scales),
          k_tile_(first_k_tile + lane_id() / kLaneStride % kScaleRound),
          last_k_tile_(first_k_tile + k_tiles - 1) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) offsets_[i] = scales.mn_offset(mn(i));
        fetch();
    }

    PRIMS_INLINE void begin_round() {
#pragma unroll
        for (int i = 0; i < kCount; ++i) own_[i] = convert<f32>(arriving_[i]);
        k_tile_ += kScaleRound;
        fetch();
    }

    PRIMS_INLINE Array<f32, kCount> at_k_tile(u32 in_round) const {
        const int holder = (lane_id() & ~((kScaleRound - 1) * kLaneStride)) | in_round * kLaneStride;
        Array<f32, kCount> values;
#pragma unroll
        for (int i = 0; i < kCount; ++i) values[i] = shuffle(own_[i], holder);
        return values;
    }

private:
    PRIMS_INLINE void fetch() {
        const auto* row = scales_.at_k_tile(minimum(k_tile_, last_k_tile_));
#pragma unroll
        for (int i = 0; i < kCount; ++i) arriving_[i] = row[offsets_[i]];
    }

    const Scales& scales_;
    u32 k_tile_, last_k_tile_;
    Array<u32, kCount> offsets_;
    Array<f32, kCount> own_;
    Array<typename Scales::Element, kCount> arriving_;
};

template <int kCount, int kLaneStride>
struct OperandScales<Absent, kCount, kLaneStride> {
    template <class Mn> PRIMS_INLINE OperandScales(Absent, u32, u32, Mn) {}
    struct Ones {
        PRIMS_INLINE f32 operator[](int) const { return 1; }
    };
    PRIMS_INLINE void begin_round() {}
    PRIMS_INLINE Ones at_k_tile(u32) const { return {}; }
};

template <class Scales> constexpr int kMnGroup = Scales::kMnGroup;
template <> constexpr int kMnGroup<Absent> = kTileN;

// Both sides' scales. Where a group spans whole pieces of a tile, one value serves each piece.
template <class MScales, class NScales>
class KTileScales {
    static constexpr int kPerFragment = kMnGroup<MScales> % 16 ? 2 : 1;  // a warp's rows are 16 neighbours
    static constexpr int kSpan = gcd(kMnGroup<NScales>, kTileN);
    static constexpr bool kPerColumn = kSpan % 8 != 0;

public:
    PRIMS_INLINE KTileScales(const MScales& m_scales, const NScales& n_scales, WorkTile tile, Consumer self,
                             u32 first_k_tile, u32 k_tiles)
        : m_(m_scales, first_k_tile + (kSwapped ? before(tile, k_tiles) : 0), k_tiles,
             [=](int i) {
                 return (kSwapped ? tile.column : tile.row) + self.first_m() + i / kPerFragment * 64 + self.m() +
                        i % kPerFragment * 8;
             }),
          n_(n_scales, first_k_tile + (kSwapped ? 0 : before(tile, k_tiles)), k_tiles, [=](int i) {
              return (kSwapped ? tile.row : tile.column) + (kPerColumn ? i / 2 * 8 + self.n() + i % 2 : i * kSpan);
          }) {}

    PRIMS_INLINE void begin_round() { m_.begin_round(), n_.begin_round(); }

    // A function that gives the scale of accumulator `i` of a fragment.
    PRIMS_INLINE auto at_k_tile(u32 in_round) const {
        return [m = m_.at_k_tile(in_round), n = n_.at_k_tile(in_round)](int fragment, int i) {
            const int column = kPerColumn ? i / 4 * 2 + i % 2 : i / 4 * 8 / kSpan;
            return m[fragment * kPerFragment + i / 2 % kPerFragment] * n[column];
        };
    }

private:
    // The scales of a group's weights follow those of the groups before it, as if along one long K.
    static PRIMS_INLINE u32 before(const WorkTile& tile, u32 k_tiles) { return kGroupsRows ? tile.batch * k_tiles : 0; }

    OperandScales<MScales, kFragments * kPerFragment, 1> m_;
    OperandScales<NScales, kPerColumn ? kTileN / 4 : kTileN / kSpan, 4> n_;
};

template <class RowScales, class ColumnScales, class Flags, class Activation>
struct ExtrasOf {
    RowScales row_scales;
    ColumnScales column_scales;
    Flags fallback_flags;
    Activation activate;

    PRIMS_INLINE auto scales(WorkTile tile, Consumer self, u32 first_k_tile, u32 k_tiles) const {
        if constexpr (kSwapped)
            return KTileScales<ColumnScales, RowScales>(column_scales, row_scales, tile, self, first_k_tile, k_tiles);
        else
            return KTileScales<RowScales, ColumnScales>(row_scales, column_scales, tile, self, first_k_tile, k_tiles);
    }

    // By a whole warp.
    PRIMS_INLINE bool falls_back() const {
        if constexpr (kIsGiven<Flags>) return fallback_flags.any_in_warp();
        else return false;
    }
};

}  // namespace prims::hopper
