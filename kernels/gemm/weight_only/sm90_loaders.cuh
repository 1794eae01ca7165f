// TMA loaders of the weight-only GEMM on wgmma: narrow weights with their scales and zero points, and the tokens.
//
// A stage holds kStageK of K. Its M side is the weights, then a row of scales and one of zero points for each group.
// Its N side is the tokens, a span of the swizzle at a time, then a row of their own scales for each group.
//
// Generated: Token, Weight, Scale, Zero; kLayout; kStageK; and the sizes along K of the groups, kScaleGroup, kZeroGroup
// and kTokenGroup, each 0 where no such array is streamed. A group is a divisor or a multiple of kStageK.
// kZeroIsExact says that the tokens' type holds every weight less any zero point.
#pragma once

#include "gemm/sm90/tma_loaders.cuh"
#include "gemm/weight_only/dequantize.cuh"
#include "gemm/weight_only/weight_layout.cuh"

namespace prims::hopper {

// In a map of the weights or of their values. In a grouped matmul, whose groups are batches, it has a third axis.
template <bool kIsBatched = kGroupsRows>
PRIMS_INLINE auto in_batch(int x, int y, int batch) {
    if constexpr (kIsBatched) return Coordinates<3>{x, y, batch};
    else return Coordinates<2>{x, y};
}

struct StageCursor {
    int mn, batch;
    u32 k, rank;
};

// Scales or zero points: a matrix of groups by columns, or by tokens.
template <class T, int kExtent, int kGroup, bool kIsBatched = kGroupsRows>
struct GroupValues {
    static constexpr int kRows = kGroup ? ceil_div(kStageK, kGroup) : 0, kPitch = kExtent * kBits<T> / 8;
    static constexpr int kBytes = ceil_div(kRows * kPitch, 128) * 128;  // a copy's destination is aligned to that

    conditional<(kGroup > 0), TensorMap, Absent> map;  // of bytes or wider words, whichever T is

    PRIMS_INLINE void prefetch() const {
        if constexpr (kGroup > 0) prefetch_map(map);
    }

    template <Delivery kHow>
    PRIMS_INLINE void load(const StageCursor& at, u32 shared, u32 barrier) const {
        if constexpr (kGroup > 0) {
            const auto corner = in_batch<kIsBatched>(kBits<T> == 4 ? at.mn / 2 : at.mn, at.k / kGroup, at.batch);
            tma_load<kHow>(shared, map, corner, barrier);
        }
    }

    // The value of one column at `k` of the stage.
    static PRIMS_INLINE T read(u32 shared, int k, u32 column) {
        const u32 bit = column * kBits<T>;
        const u32 word = load_shared<u32, 1>(shared + k / kGroup * kPitch + bit / 32 * 4)[0] >> bit % 32;
        return bit_cast<T>(typename Words<T>::Word(word));
    }
};

// What the two loaders share.
struct StageLoader {
    using Cursor = StageCursor;

    PRIMS_INLINE Cursor seek(int mn, const WorkTile& tile, u32 k_tile, u32 rank) const {
        return {mn, tile.batch, k_tile * kStageK, rank};
    }
    PRIMS_INLINE void advance(Cursor& cursor) const { cursor.k += kStageK; }
};

struct TokenLoader : StageLoader {
    using Layout = KMajor<kTileN, kMulticastN>;
    using Scales = GroupValues<f32, kTileN, kTokenGroup, false>;
    static constexpr int kSpans = kStageK / kTileK, kSpanBytes = kTileN * kRowBytes, kScalesAt = kSpans * kSpanBytes;
    static_assert(kScalesAt + Scales::kBytes <= kStageBytesN);

    TensorMap map;
    Scales scales;

    PRIMS_INLINE void prefetch() const { prefetch_map(map), scales.prefetch(); }

    template <Delivery kHow>
    PRIMS_INLINE void load(const Cursor& at, u32 shared, u32 barrier) const {
#pragma unroll
        for (int span = 0; span < kSpans; ++span) {
            const Coordinates<2> corner = {int(at.k) + span * kTileK, at.mn};
            Layout::load<kHow>(shared + span * kSpanBytes, map, corner, at.rank, barrier);
        }
        scales.load<kHow>(at, shared + kScalesAt, barrier);
    }

    static PRIMS_INLINE u64 descriptor(u32 shared, int k) {
        return Layout::descriptor(shared, 0, k % kTileK) + k / kTileK * kSpanBytes / 16;
    }

    // Word `word` of the 32 bytes from `k` on, of one token.
    static PRIMS_INLINE u32 read(u32 shared, u32 token, int k, u32 word) {
        const u32 byte = (k % kTileK * kInputBytes + 4 * word) ^ token % 8 * 16;
        return load_shared<u32, 1>(shared + k / kTileK * kSpanBytes + token * kRowBytes + byte)[0];
    }
};

// Packed weights arrive in boxes of [strip][kBoxK][16 bytes]. The plain layouts keep their rows, which are swizzled.
struct WeightLoader : StageLoader {
    using Layout = WeightLoader;
    using Scales = GroupValues<Scale, kTileM, kScaleGroup>;
    using Zeros = GroupValues<Zero, kTileM, kZeroGroup>;
    static constexpr int kWidth = kBits<Weight>, kStrip = 128 / kWidth;
    static constexpr int kBoxK = 64, kBoxBytes = kTileM * kBoxK * kWidth / 8;
    static constexpr int kPitch = (kLayout == mma::kKMajor ? kStageK : kTileM) * kWidth / 8;
    static constexpr int kScalesAt = kStageK / kBoxK * kBoxBytes, kZerosAt = kScalesAt + Scales::kBytes;
    static_assert(kZerosAt + Zeros::kBytes <= kStageBytesM && kPitch <= 128 && kSwapped && !kMulticastM);
    static_assert(kInterleave == (kLayout == mma::kKMajor ? 1 : kStrip / 8));

    TensorMap map;
    Scales scales;
    Zeros zeros;

    PRIMS_INLINE void prefetch() const { prefetch_map(map), scales.prefetch(), zeros.prefetch(); }

    template <Delivery kHow>
    PRIMS_INLINE void load(const Cursor& at, u32 shared, u32 barrier) const {
        const int k = at.k;
        if constexpr (kLayout == mma::kPacked) {  // its map is of words, since a side of a box is at most 256
#pragma unroll
            for (int box = 0; box < kStageK / kBoxK; ++box) {
                const auto corner = in_batch((k + box * kBoxK) * 4, at.mn / kStrip, at.batch);
                tma_load<kHow>(shared + box * kBoxBytes, map, corner, barrier);
            }
        } else if constexpr (kLayout == mma::kNMajor) {
            tma_load<kHow>(shared, map, in_batch(at.mn / (8 / kWidth), k, at.batch), barrier);
        } else {
            tma_load<kHow>(shared, map, in_batch(k / (8 / kWidth), at.mn, at.batch), barrier);
        }
        scales.load<kHow>(at, shared + kScalesAt, barrier);
        zeros.load<kHow>(at, shared + kZerosAt, barrier);
    }

    // The mantissa of f16 has room for a byte's high nibble where it lies, which spares a shift.
    static constexpr bool kKeepsNibbles =
        kWidth == 4 && !is_same<Weight, f4_e2m1> && is_same<Token, f16> && kZeroIsExact;

    // 4-bit floats are one shift nearer to their fields in the high byte of a half. A multiplication takes them
    // there, since shifts and masks share one pipe, which is the busier.
    static constexpr bool kInHighBytes = is_same<Weight, f4_e2m1>;

    // Where a weight of `read_pairs` lies in its half.
    static PRIMS_INLINE constexpr int first_bit(int row, int half) {
        return kLayout == mma::kKMajor ? 4 * half * kKeepsNibbles : 8 * kInHighBytes + row * kWidth;
    }

    // A thread's weights for 32 of K, in the order of wgmma's registers and two to a word, one in each half. `column`
    // is the thread's first in the tile.
    static PRIMS_INLINE Array<u32, 8> read_pairs(u32 shared, int k, u32 column, u32 lane) {
        Array<u32, 8> codes;
        if constexpr (kLayout != mma::kKMajor) {
            const auto words = read_transposed(shared, k, column, lane);
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const u32 first = kWidth == 4 ? column % 4 * 4 : 0;
                codes[i] = kInHighBytes ? words[i / 2] * (256 >> first) : words[i / 2] >> first;
            }
        } else if constexpr (kWidth == 4) {  // lane t of a quad needs the weights 2t and 2t + 1 of every eight
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                const auto words = load_shared<u32, 4>(k_major(shared, k, column, row));
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const u32 high = kKeepsNibbles ? words[i] : words[i] >> 4;
                    codes[2 * i + row] = __byte_perm(words[i], high, 0x400 + lane % 4 * 0x101);
                }
            }
        } else {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const u32 own = k_major(shared + lane / 2 % 2 * 4, k + i / 4 * 16, column, i % 2) + i / 2 % 2 * 8;
                codes[i] = __byte_perm(load_shared<u32, 1>(own)[0], 0, 0x100 + lane % 2 * 0x202);
            }
        }
        return codes;
    }

    // The same for the 8-bit wgmma, where lane t needs 4t to 4t + 3 of every 16: a weight in each byte's low nibble.
    static PRIMS_INLINE Array<u32, 4> read_quads(u32 shared, int k, u32 column, u32 lane) {
        Array<u32, 4> codes;
        if constexpr (kLayout != mma::kKMajor) {
            const u32 row = lane / 16 * 16 + lane / 2 % 4 * 4 + lane / 8 % 2 * 2 + lane % 2;
            const u32 own_bytes = 0x6420 + column / 2 % 2 * 0x1111;
            const auto words = read_transposed(shared, k, column, row);
#pragma unroll
            for (int i = 0; i < 4; ++i) codes[i] = __byte_perm(words[i & 2], words[i | 1], own_bytes) >> i % 2 * 4;
        } else {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const u32 own = k_major(shared + lane / 2 % 2 * 4, k, column, i % 2) + i / 2 * 8;
                const u32 word = load_shared<u32, 1>(own)[0];
                codes[i] = __byte_perm(word, word >> 4, 0x5140 + lane % 2 * 0x2222);
            }
        }
        return codes;
    }

private:
    // A transposing ldmatrix, to which this lane names `k + row`, gives it 16 bits of two k in each word. Of 4-bit
    // weights those are four columns, so two warps read each strip and take a half each.
    static PRIMS_INLINE Array<u32, 4> read_transposed(u32 shared, int k, u32 column, u32 row) {
        const u32 strip = column / kStrip;
        if constexpr (kLayout == mma::kNMajor)
            return load_matrices<true>(shared + swizzled(row * kPitch + strip * 16) + k * kPitch);
        else
            return load_matrices<true>(shared + (strip * kBoxK + row) * 16 + k / kBoxK * kBoxBytes + k % kBoxK * 16);
    }

    // The address of the 16 bytes that begin at `k`, in one of the thread's rows. A lane's offset within them goes
    // in `shared`, where it is added once: after the exclusive or, it would be added for every load.
    static PRIMS_INLINE u32 k_major(u32 shared, int k, u32 column, int row) {
        return ((shared + swizzled(column * kPitch)) ^ k * kWidth / 8) + row * kSecondRow * kPitch;
    }

    static PRIMS_INLINE u32 swizzled(u32 offset) { return offset ^ (offset >> 7 & (kPitch / 16 - 1)) << 4; }
};

}  // namespace prims::hopper
