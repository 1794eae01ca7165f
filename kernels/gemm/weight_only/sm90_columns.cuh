// A column of weights as one of a thread's two rows of wgmma's operand A. It holds the current scale and zero point,
// and `dequantize` turns a word of the loader's into a register.
#pragma once

#include "gemm/weight_only/sm90_loaders.cuh"

namespace prims::hopper {

constexpr int kChunk = 32;  // of K, in one commit group. On an H100, 16 and 64 are as fast
constexpr int kChunkScales = kScaleGroup == 16 ? 2 : 1;  // groups of 16 give each of a chunk's wgmmas its own

// The 8-bit scales of a block format, which change with every chunk. The four lanes that have the same two columns take
// turns to convert those of a stage.
template <class Token>
class StageScalesOf {
    using Scales = mma::BlockScales<Weight, Token, Scale>;
    static constexpr int kGroup = maximum(kScaleGroup, 16), kGroups = maximum(kStageK / kGroup, 1);
    static constexpr int kTurns = ceil_div(kGroups, 4);

public:
    static constexpr bool kIsUsed =
        kScaleGroup > 0 && kScaleGroup <= kChunk && Scales::kIsHeld && !kPromote && kZeroIsExact;
    // They make up for the shrinkage of 4-bit floats too. Doing so for small e8m0 scales gains nothing on an H100.
    static constexpr bool kMerges = kIsUsed && Scales::kAlwaysMerge;
    static constexpr int kLeftover = kMerges ? Scales::kLeftover : 0;

    PRIMS_INLINE void read(u32 shared, u32 column, u32 lane) {
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
            const u32 row = shared + (4 * turn + lane % 4) % kGroups * WeightLoader::Scales::kPitch;
            const auto word = [=](u32 own) { return load_shared<u32, 1>(row + own / 4 * 4)[0]; };
            const u32 first = word(column), second = kSecondRow == 1 ? first >> 8 : word(column + kSecondRow);
            const u32 pair = Scales::pair(__byte_perm(first, second, 0x40 + column % 4 * 0x11));
            pairs_[turn] = kMerges ? Scales::factors(pair) : pair;
        }
    }

    // Those of the two columns at `k` of the stage.
    PRIMS_INLINE u32 share(int k, u32 lane) const {
        return shuffle(pairs_[k / kGroup / 4], lane / 4 * 4 + k / kGroup % 4);
    }

private:
    Array<u32, kTurns> pairs_;
};
using StageScales = StageScalesOf<Token>;

// For 16-bit tokens. A scale multiplies the weights unless kPromote.
template <class Token, bool kHasZero>
class PairColumn {
    using Dequantize = mma::Dequantizer<Weight, Token, false>;
    static constexpr int kMantissa = Dequantize::kMantissa, kSignBit = Dequantize::kSignBit;
    static constexpr bool kScalesWeights = kScaleGroup > 0 && !kPromote;
    static constexpr bool kHoldsScale = is_same<Scale, Token> || mma::BlockScales<Weight, Token, Scale>::kIsHeld;
    static constexpr bool kInPairs = kZeroIsExact && (!kScalesWeights || kHoldsScale);  // or else in f32
    static constexpr u32 kOne = Dequantize::power_of_two(0), kMinusZero = 0x80008000;

    // One addition removes the magic number and the zero point together, if Token holds their sum.
    static constexpr bool kFoldsZero = !detail::kIsNarrowFloat<Weight> && kBits<Weight> <= kMantissa && kZeroIsExact &&
                                       kSignBit + kHasZero * detail::kHighest<Zero> <= 1 << kMantissa;

public:
    using Sum = f32;
    static PRIMS_INLINE auto read(u32 shared, int k, u32 column, u32 lane) {
        return WeightLoader::read_pairs(shared, k, column, lane);
    }

    PRIMS_INLINE explicit PairColumn(int row) : row_(row) { set_zero(0); }

    PRIMS_INLINE void set_zero(s32 zero) {
        const auto offset = [&](int half) { return kFoldsZero ? (1 << (kMantissa - place(half))) + kSignBit : 0; };
        zero_ = zero;
        addend_ = pack2<Token>(-zero_ - offset(0), -zero_ - offset(1));
    }
    PRIMS_INLINE void set_scale(Scale scale, int step) {
        scale_[step] = convert<f32>(scale);
        scales_[step] = mma::twice(convert<Token>(scale).bits);
    }
    PRIMS_INLINE void set_scale_of_pair(u32 pair, int step) { scales_[step] = mma::broadcast_half(pair, row_); }

    PRIMS_INLINE f32 scale() const { return scale_[0]; }

    PRIMS_INLINE u32 dequantize(u32 word, int step) const {
        const int bit = WeightLoader::first_bit(row_, 0), own = step % kChunkScales;
        u32 pair;
        if constexpr (is_same<Weight, f4_e2m1>) {
            pair = Dequantize::shrunk(word, bit / 4, kLayout == mma::kKMajor);
            if constexpr (!StageScales::kMerges)
                pair = mma::multiply_pairs<Token>(pair, Dequantize::power_of_two(Dequantize::kShrinkage));
        } else {
            pair = kFoldsZero ? Dequantize::raised(word >> (bit - place(0)), place(0), place(1))
                              : Dequantize::pair(word, bit / kBits<Weight>, 0);
        }
        if (kFoldsZero || (kHasZero && kZeroIsExact)) pair = mma::fma_pairs<Token>(pair, kOne, addend_);
        if constexpr (kInPairs) return kScalesWeights ? mma::fma_pairs<Token>(pair, scales_[own], kMinusZero) : pair;
        const f32 zero = kZeroIsExact ? 0 : zero_;
        const auto half = [&](u16 bits) { return (convert<f32>(Token{bits}) - zero) * scale_[own]; };
        return pack2<Token>(half(pair), half(pair >> 16));
    }

private:
    // The bit of the mantissa at which a weight enters it.
    PRIMS_INLINE int place(int half) const {
        return WeightLoader::kKeepsNibbles ? WeightLoader::first_bit(row_, half) : 0;
    }

    const int row_;
    f32 zero_;
    u32 addend_;
    Array<f32, kChunkScales> scale_ = repeated<kChunkScales>(1.0f);
    Array<u32, kChunkScales> scales_ = repeated<kChunkScales>(kOne);
};

// For 8-bit tokens and 4-bit weights, which become s8. What s8 has no room for of a zero point is left as `excess`.
template <class Weight>
class ByteColumn {
    static constexpr s32 kSignBit = -detail::kLowest<Weight>;  // flipping it adds as much
    static constexpr s32 kLowestZero = detail::kHighest<Weight> - 127, kHighestZero = detail::kLowest<Weight> + 128;

public:
    using Sum = s32;
    static PRIMS_INLINE auto read(u32 shared, int k, u32 column, u32 lane) {
        return WeightLoader::read_quads(shared, k, column, lane);
    }

    PRIMS_INLINE explicit ByteColumn(int) { set_zero(0); }

    PRIMS_INLINE void set_zero(s32 zero) {
        const s32 taken = minimum(maximum(zero, kLowestZero), kHighestZero);
        excess_ = zero - taken;
        addend_ = (128 - kSignBit - taken) * 0x01010101u;
    }
    PRIMS_INLINE void set_scale(Scale scale, int) { scale_ = convert<f32>(scale); }
    PRIMS_INLINE void set_scale_of_pair(u32, int) {}

    PRIMS_INLINE f32 scale() const { return scale_; }
    PRIMS_INLINE s32 excess() const { return excess_; }

    // Each byte becomes its difference plus 128, so that none carries into the next.
    PRIMS_INLINE u32 dequantize(u32 word, int) const {
        return (mma::mask_and_flip(word, 0x0f0f0f0f, kSignBit * 0x01010101u) + addend_) ^ 0x80808080;
    }

private:
    s32 excess_;
    u32 addend_;
    f32 scale_ = 1;
};

}  // namespace prims::hopper
