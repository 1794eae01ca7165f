// A warp's share of a projection's stage: kWarpK of K for a tile's columns, in *spans* that have one scale each.
//
// Weights take mma.sync's 16-row side. K-major ones lie in swizzle atoms of 8 columns by 128 bytes. Packed ones are a
// strip with 16 bytes for each k, which ldmatrix transposes.
//
// Generated: what "linear/sm90_tokens.cuh" needs; kHasZeros.
#pragma once

#include "arch/mma_instructions.cuh"
#include "gemm/weight_only/dequantize.cuh"
#include "linear/sm90_tokens.cuh"

constexpr int kWarpBytes = 2048, kOwn = kIsPacked ? kPairs : 2;  // the columns of a lane
constexpr int kTileN = 8 * kOwn, kWarpK = 8 * kWarpBytes / kTileN / kBits<Weight>;

// Two tokens of each of a lane's columns.
using Sums = Array<Array<f32, 4>, kOwn / 2>;

PRIMS_INLINE u32 own_column(int j) {
    return kIsPacked ? threadIdx.x % kLanes / 4 * kOwn + j : threadIdx.x % kLanes / 4 + 8 * j;
}

template <class W, bool kIsNarrow = (kBits<W> < 16)>
struct Widened : mma::Dequantizer<W, Token, kHasZeros> {};
template <class W>
struct Widened<W, false> {
    static PRIMS_INLINE u32 pair(u32 word, int, s32) { return word; }
};

constexpr u32 kSignBit = is_same<Weight, s4> ? 8 : 0;  // flipping it adds as much

// Pair j of a word. As subnormals, the odd pairs count sixteen times, and the zero point is left to the caller.
PRIMS_INLINE u32 pair_of(u32 word, int j, s32 zero) {
    const u32 units = mma::twice(1 << j % 2 * 4);
    if constexpr (kIsSubnormal) return mma::mask_and_flip(word >> j / 2 * 8, 15 * units, kSignBit * units);
    else return Widened<Weight>::pair(word, j, zero);
}

struct WarpShare {
    Array<Array<u32, 4>, kWarpBytes / 512> words;
    Array<Array<u32, 4>, kWarpK / 32> tokens;  // the lane's four pairs of each 32

    // A lane's place among the tokens of its warp.
    static PRIMS_INLINE u32 token_offset(u32 rows, u32 pitch) {
        const u32 lane = threadIdx.x % kLanes;
        if constexpr (kIsInOrder) return minimum(lane % 8, rows - 1) * pitch + lane / 8 * 16;
        else return minimum(lane / 4, rows - 1) * pitch + lane % 4 * 4 * kPairs;
    }

    // And in a stage.
    static PRIMS_INLINE u32 weight_offset() {
        const u32 lane = threadIdx.x % kLanes, swizzled = lane % 16 * 128 + (lane / 16 ^ lane % 8) * 16;
        return threadIdx.x / kLanes * kWarpBytes + (kIsPacked ? 16 * lane : swizzled);
    }

    // K-major, each ldmatrix gives two pieces of 16 bytes of both columns. Packed, it gives 32 of K.
    PRIMS_INLINE void load(u32 weights, u32 first_token) {
#pragma unroll
        for (int i = 0; i < kWarpBytes / 512; ++i)
            words[i] = hopper::load_matrices<kIsPacked>(kIsPacked ? weights + 512 * i : weights ^ 32 * i);
        // A load of 16 bytes takes a cycle for every 8 lanes that share in it, so those without a row keep their zeros.
        if (!kIsInOrder && threadIdx.x % kLanes / 4 >= kRows) return;
#pragma unroll
        for (int i = 0; i < kWarpK / 32; ++i) tokens[i] = tokens_at(first_token + 64 * i);
    }

    // The products of the span from `first` on, before their scales. `totals` are the sums of the lane's two tokens.
    PRIMS_INLINE Sums multiply(int first, const Array<s32, kOwn>& zeros, const f32* totals) const {
        Sums sums = {};
        Array<f32, 4> of_odd_pairs = {};
#pragma unroll
        for (int i = 0; i < 2 * kOwn * kIsSubnormal; ++i)
            if (i % 2 < kRows)
                sums[i / 4][i % 4] = -f32(zeros[i / 2] + s32(kSignBit)) * weight_of(i / 2) * totals[i % 2];
#pragma unroll
        for (int k = first; k < first + kSpan; k += 32) {
            const Array<u32, 4> x = tokens[k / 32];
#pragma unroll
            for (int i = 0; i < kOwn; ++i) {
                const int step = i % 2, quad = i / 2;  // a step is 16 of K
                mma::Bits<4> a;
#pragma unroll
                for (int r = 0; r < 4; ++r) {
                    const int j = 2 * quad + r % 2, pair = k / 8 + 2 * step + r / 2, piece = pair / kPairs;
                    const u32 word = kIsPacked ? words[k / 32][pair % 4] : words[piece / 2][piece % 2 * 2 + j];
                    a[r] = pair_of(word, kIsPacked ? j : staged_pair(pair % kPairs), zeros[j]);
                }
                auto& acc = kIsSubnormal && !kIsPacked && step ? of_odd_pairs : sums[quad];
                mma::mma_sync<Token, Token>(acc, a, {{x[2 * step], x[2 * step + 1]}});
            }
        }
#pragma unroll
        for (int i = 0; i < 2 * kOwn * kIsSubnormal; ++i)
            sums[i / 4][i % 4] = kIsPacked ? sums[i / 4][i % 4] / weight_of(i / 2) : sums[0][i] + of_odd_pairs[i] / 16;
        return sums;
    }

private:
    static PRIMS_INLINE f32 weight_of(int j) { return kIsPacked && j % 2 ? 16 : 1; }

    static PRIMS_INLINE Array<u32, 4> tokens_at(u32 address) {
        if constexpr (kIsInOrder) return hopper::load_matrices<false>(address);
        Array<u32, 4> x;
#pragma unroll
        for (int i = 0; i < 4; i += kPairs) {
            const auto of_piece = hopper::load_shared<u32, kPairs>(address + 16 * i);
#pragma unroll
            for (int j = 0; j < kPairs; ++j) x[i + j] = of_piece[j];
        }
        return x;
    }
};
