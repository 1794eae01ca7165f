// One warp of "gemm/weight_only/matmul.cu": it reads a stage, dequantizes the weights, and multiplies on mma.sync.
#pragma once

#include "arch/mma_atoms.cuh"
#include "gemm/weight_only/dequantize.cuh"
#include "gemm/weight_only/loaders.cuh"
#include "gemm/weight_only/weight_layout.cuh"

using namespace prims::mma;

constexpr bool kHasSingleZero = kIsGiven<SingleZero>, kHasZero = kZeroGroup > 0 || kHasSingleZero;
using Dequantize = Dequantizer<Weight, Token, kHasZero>;

// A strip is the columns whose weights fill 16 bytes, and lane 4 * g + t has kOwn of them, from kOwn * g on. A step is
// 32 of k: one ldmatrix for a strip, and one for an octet of tokens.
constexpr int kOwn = Dequantize::kPairs, kStrip = 8 * kOwn, kStep = 32;
constexpr int kThreads = kWarpsN * kWarpsK * kLanes, kSlice = kTileK / kWarpsK;
constexpr int kStrips = kTileN / kWarpsN / kStrip, kOctets = kTileM / 8, kSteps = kSpan / kStep;
static_assert(kStrips * kStrip * kWarpsN == kTileN && kSlice % kSpan == 0 && kSpan % kStep == 0);

constexpr bool kZeroMayExceed =
    kHasZero && (detail::kLowest<Zero> < Dequantize::kLowestZero || detail::kHighest<Zero> > Dequantize::kHighestZero);

// With kScalesWeights, a *unit* of K has one scale, and a lane converts one unit's in each turn.
using Scales = BlockScales<Weight, Token, Scale>;
constexpr int kUnit = kScaleGroup == 16 ? 16 : kStep, kUnits = kSpan / kUnit, kTurns = ceil_div(kUnits, 4);
constexpr int kLeftover = kScalesWeights ? Scales::kLeftover : 0;
constexpr bool kHalvesByLane = kLayout == kKMajor && kOwn == 4;
using SpanScales = Array<Array<u32, kOwn / 2>, kTurns>;

struct Stage {
    u8 weights[WeightPanel::kBytes], tokens[TokenPanel::kBytes];
    u8 values[maximum(ScalePanel::kBytes + ZeroPanel::kBytes, 128)];
};
constexpr int kAccPitch = kTileN + 4;
static_assert(kStages * sizeof(Stage) <= kSharedBytes && kWarpsK * kTileM * kAccPitch * sizeof(f32) <= kSharedBytes);

using Quad = Array<f32, 4>;  // two tokens of one column, then of the next
using StripAccumulators = Quad[kOwn / 2][kOctets];

// The bytes that `count` elements take.
template <class T> PRIMS_INLINE constexpr s32 bytes_of(u32 count) {
    return kBits<T> == 4 ? count / 2 : count * sizeof(T);
}

// A warp's share of the tile, and its accumulators. Its k and its strips count from the start of that share.
class Warp {
public:
    PRIMS_INLINE explicit Warp(s32 single_zero) : single_zero_(single_zero) {}

    // `meanwhile` runs once there is arithmetic to hide it behind.
    template <class Meanwhile>
    PRIMS_INLINE void multiply(const Stage& stage, u32 tile, Meanwhile meanwhile) {
#pragma unroll
        for (int k = 0; k < kSlice; k += kSpan) {
            const Tokens tokens = read_tokens(stage, k);
            if constexpr (kScalesWeights) {
                multiply_block_format(stage, tile, k, tokens, meanwhile);
                continue;
            }
            bool exceeds = false;
#pragma unroll
            for (int strip = 0; strip < kStrips; ++strip) {
                Array<s32, kOwn> zeros = read_zeros(stage, tile, strip, k);
#pragma unroll
                for (int j = 0; j < kOwn; ++j) {
                    exceeds |= representable(zeros[j]) != zeros[j];
                    zeros[j] = representable(zeros[j]);
                }
                const auto centred = [&](u32 word, int pair, int, int, int j) {
                    return Dequantize::pair(word, pair, zeros[j]);
                };
                if constexpr (kScaleGroup > 0) {
                    StripAccumulators unscaled = {};
                    multiply_strip(unscaled, stage, strip, k, tokens, centred);
                    const auto scales = read_scales(stage, tile, strip, k);
                    for_each_acc(strip, [&](f32& sum, int j, int octet, int slot) {
                        sum += scales[j] * unscaled[j / 2][octet][slot];
                    });
                } else {
                    multiply_strip(acc_[strip], stage, strip, k, tokens, centred);
                }
                if (k == 0 && strip == 0) meanwhile();
            }
            if (kZeroMayExceed && __any_sync(~0u, exceeds)) subtract_excess(stage, tile, k, tokens);
        }
    }

    // Writes the accumulators as [slice][token][column].
    PRIMS_INLINE void store(f32* shared) const {
        f32* mine = shared + (slice_ * kTileM + lane_ % 4 * 2) * kAccPitch + column_ + lane_ / 4 * kOwn;
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
            for (int i = 0; i < 2 * kOctets; ++i) {
                Array<f32, kOwn> vec;
#pragma unroll
                for (int j = 0; j < kOwn; ++j) vec[j] = acc_[strip][j / 2][i / 2][j % 2 * 2 + i % 2] * (1 << kLeftover);
                store_vector(mine + (i / 2 * 8 + i % 2) * kAccPitch + strip * kStrip, vec);
            }
        }
    }

private:
    using Tokens = Array<Array<Bits<4>, kOctets>, kSteps>;

    static PRIMS_INLINE s32 representable(s32 zero) {
        return kZeroMayExceed ? minimum(maximum(zero, Dequantize::kLowestZero), Dequantize::kHighestZero) : zero;
    }

    template <class Visit>
    PRIMS_INLINE void for_each_acc(int strip, Visit visit) {
#pragma unroll
        for (int i = 0; i < kOwn * kOctets * 2; ++i) {
            const int j = i / (2 * kOctets), octet = i / 2 % kOctets, slot = j % 2 * 2 + i % 2;
            visit(acc_[strip][j / 2][octet][slot], j, octet, slot);
        }
    }

    // A word of K-major weights is 2 * kOwn neighbours in k, which come out as the pairs (j, j + kOwn). The order of k
    // is free so long as both operands agree, so the tokens are paired likewise.
    PRIMS_INLINE Bits<4> read_octet(const u8* corner) const {
        if constexpr (kLayout != kKMajor) {
            return ldmatrix<false>(corner + TokenPanel::offset(lane_ % 8, lane_ / 8 * 16));
        } else {
            Bits<4> pairs;
#pragma unroll
            for (int first = 0; first < 4; first += kOwn) {
                const auto words =
                    load_vector<Bits<kOwn>>(corner + TokenPanel::offset(lane_ / 4, lane_ % 4 * 4 * kOwn) + 16 * first);
#pragma unroll
                for (int j = 0; j < kOwn; ++j)
                    pairs[first + j] = join_halves(words[j / 2], words[(j + kOwn) / 2], j % 2);
            }
            return pairs;
        }
    }

    PRIMS_INLINE Tokens read_tokens(const Stage& stage, int k) const {
        Tokens tokens;
#pragma unroll
        for (int i = 0; i < kSteps * kOctets; ++i) {
            const int step = i / kOctets, octet = i % kOctets;
            tokens[step][octet] =
                read_octet(stage.tokens + 2 * slice_ * kSlice + TokenPanel::offset(8 * octet, 2 * (k + step * kStep)));
        }
        return tokens;
    }

    // Word i has the i-th quarter of the step for all the lane's columns or, if K-major, one column: i % kOwn.
    PRIMS_INLINE Bits<4> read_weights(const Stage& stage, int strip, int k) const {
        auto at = [](u32 column, u32 k) {
            if constexpr (kLayout == kPacked) return WeightPanel::offset(column / kStrip, 16 * k);
            else if constexpr (kLayout == kNMajor) return WeightPanel::offset(k, bytes_of<Weight>(column));
            else return WeightPanel::offset(column, bytes_of<Weight>(k));
        };
        const u32 word = lane_ / 8, first = slice_ * kSlice;
        const u32 mine = kLayout == kKMajor ? at(column_ + lane_ % 8 * kOwn + word % kOwn, first + word / kOwn * 16)
                                            : at(column_, first + lane_);
        return ldmatrix<kLayout != kKMajor>(stage.weights + mine + at(strip * kStrip, k));
    }

    template <class To, class T, class Values, int kGroup>
    PRIMS_INLINE Array<To, kOwn> read_values(const u8* panel, u32 tile, int strip, int k) const {
        const u32 row = kGroup % kTileK == 0 ? 0 : (tile * kTileK % kGroup + slice_ * kSlice + k) / kGroup;
        const u8* mine =
            panel + Values::offset(row, bytes_of<T>(column_ + lane_ / 4 * kOwn)) + bytes_of<T>(strip * kStrip);
        const auto stored = load_vector<conditional<kBits<T> == 4, Raw<kOwn / 2>, Array<T, kOwn>>>(mine);
        Array<To, kOwn> values;
#pragma unroll
        for (int j = 0; j < kOwn; ++j) {
            if constexpr (kBits<T> == 4) values[j] = convert<To>(T{u8(stored >> 4 * j & 0xf)});
            else values[j] = convert<To>(stored[j]);
        }
        return values;
    }

    PRIMS_INLINE Array<f32, kOwn> read_scales(const Stage& stage, u32 tile, int strip, int k) const {
        if constexpr (kScaleGroup == 0) return repeated<kOwn>(1.0f);
        else return read_values<f32, Scale, ScalePanel, kScaleGroup>(stage.values, tile, strip, k);
    }

    // The four lanes that have the same columns take turns to convert their scales.
    PRIMS_INLINE SpanScales read_span_scales(const Stage& stage, u32 tile, int strip, int k) const {
        SpanScales scales;
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
            const int own = k + (4 * turn + lane_ % 4) % kUnits * kUnit;
            const auto bytes = read_values<u8, u8, ScalePanel, kScaleGroup>(stage.values, tile, strip, own);
            const u32 codes = bit_cast<conditional<kOwn == 4, u32, u16>>(bytes);
#pragma unroll
            for (int couple = 0; couple < kOwn / 2; ++couple) scales[turn][couple] = Scales::pair(codes >> 16 * couple);
        }
        return scales;
    }

    // Those of two columns in half a step. Of K-major 4-bit weights, all that a lane has of a step lie in one half.
    PRIMS_INLINE u32 share(const SpanScales& scales, int step, int half, int couple) const {
        const int first = step * kStep / kUnit, along = kUnit == kStep ? 0 : kHalvesByLane ? lane_ / 2 % 2 : half;
        return shuffle(scales[first / 4][couple], lane_ / 4 * 4 + first % 4 + along);
    }

    PRIMS_INLINE Array<s32, kOwn> read_zeros(const Stage& stage, u32 tile, int strip, int k) const {
        if constexpr (kZeroGroup == 0) return repeated<kOwn>(single_zero_);
        else return read_values<s32, Zero, ZeroPanel, kZeroGroup>(stage.values + ScalePanel::kBytes, tile, strip, k);
    }

    // `weights(word, pair, step, half, j)` gives a register of A for the lane's column j.
    template <class Weights>
    PRIMS_INLINE void multiply_strip(StripAccumulators& acc, const Stage& stage, int strip, int k, const Tokens& tokens,
                                     Weights weights) const {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
            const Bits<4> words = read_weights(stage, strip, k + step * kStep);
#pragma unroll
            for (int i = 0; i < kOwn; ++i) {
                const int half = i / (kOwn / 2), couple = i % (kOwn / 2);  // of the step, and of the lane's columns
                Bits<4> a;
#pragma unroll
                for (int r = 0; r < 4; ++r) {
                    const int j = 2 * couple + r % 2, quarter = 2 * half + r / 2;
                    a[r] = kLayout == kKMajor ? weights(words[quarter / kOwn * kOwn + j], quarter % kOwn, step, half, j)
                                              : weights(words[quarter], j, step, half, j);
                }
#pragma unroll
                for (int octet = 0; octet < kOctets; ++octet)
                    mma_sync<Token, Token>(acc[couple][octet], a, part<2>(tokens[step][octet], half));
            }
        }
    }

    // A span of weights in a block format. With kMerges, each takes one multiplication and not two.
    template <bool kMerges, class Meanwhile>
    PRIMS_INLINE void multiply_scaled(const Stage& stage, int k, const Tokens& tokens,
                                      Array<SpanScales, kStrips> scales, Meanwhile meanwhile) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
            if constexpr (kMerges)
                for (auto& turn : scales[strip].items)
                    for (u32& pair : turn.items) pair = Scales::factors(pair);
            u32 shared[kSteps][2][kOwn / 2];
#pragma unroll
            for (int i = 0; i < kSteps * kOwn; ++i) {
                const int step = i / kOwn, half = i / (kOwn / 2) % 2, couple = i % (kOwn / 2);
                const bool is_repeat = half == 1 && (kUnit == kStep || kHalvesByLane);
                shared[step][half][couple] =
                    is_repeat ? shared[step][0][couple] : share(scales[strip], step, half, couple);
            }
            multiply_strip(acc_[strip], stage, strip, k, tokens, [&](u32 word, int pair, int step, int half, int j) {
                const u32 unscaled = kMerges ? Dequantize::shrunk(word, pair) : Dequantize::pair(word, pair, 0);
                return multiply_pairs<Token>(unscaled, broadcast_half(shared[step][half][j / 2], j % 2));
            });
            if (k == 0 && strip == 0) meanwhile();
        }
    }

    template <class Meanwhile>
    PRIMS_INLINE void multiply_block_format(const Stage& stage, u32 tile, int k, const Tokens& tokens,
                                            Meanwhile meanwhile) {
        if constexpr (kScalesWeights) {
            Array<SpanScales, kStrips> scales;
            u32 are_large = 0;
#pragma unroll
            for (int strip = 0; strip < kStrips; ++strip) {
                scales[strip] = read_span_scales(stage, tile, strip, k);
                for (const auto& turn : scales[strip].items)
                    for (const u32 pair : turn.items) are_large |= Scales::are_large(pair);
            }
            if (Scales::kAlwaysMerge || (Scales::kMayMerge && !__any_sync(~0u, are_large)))
                multiply_scaled<true>(stage, k, tokens, scales, meanwhile);
            else multiply_scaled<false>(stage, k, tokens, scales, meanwhile);
        }
    }

    // What the dequantizer could not take of a zero point multiplies the tokens' own sum. Every weight lies on the
    // other side of the part that it did take, so the two terms have one sign and nothing cancels.
    PRIMS_INLINE void subtract_excess(const Stage& stage, u32 tile, int k, const Tokens& tokens) {
        constexpr u32 kOnes = Dequantize::power_of_two(0);
        Quad totals[kOctets] = {};
#pragma unroll
        for (int i = 0; i < 2 * kSteps * kOctets; ++i) {
            const int octet = i % kOctets, half = i / kOctets;
            mma_sync<Token, Token>(totals[octet], {{kOnes, kOnes, kOnes, kOnes}},
                                   part<2>(tokens[half / 2][octet], half % 2));
        }
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
            const auto zeros = read_zeros(stage, tile, strip, k);
            const auto scales = read_scales(stage, tile, strip, k);
            for_each_acc(strip, [&](f32& sum, int j, int octet, int slot) {
                const f32 excess = f32(zeros[j] - representable(zeros[j]));
                if (excess != 0) sum -= scales[j] * excess * totals[octet][slot];
            });
        }
    }

    const u32 lane_ = threadIdx.x % kLanes;
    const u32 column_ = threadIdx.x / kLanes % kWarpsN * kStrips * kStrip, slice_ = threadIdx.x / kLanes / kWarpsN;
    const s32 single_zero_;
    StripAccumulators acc_[kStrips] = {};
};
