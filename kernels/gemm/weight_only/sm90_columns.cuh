// A column of weights as one of a thread's two rows of wgmma's operand A. It holds the current scale and zero point,
// and `dequantize` turns a word of the loader's into a register.
#pragma once

#include "gemm/weight_only/sm90_loaders.cuh"

namespace prims::hopper {

constexpr int kChunk = 32;  // of K, in one commit group. On an H100, 16 and 64 are as fast
constexpr int kChunkScales = kScaleGroup == 16 ? 2 : 1;  // groups of 16 give each of a chunk's wgmmas its own

// For 16-bit tokens. A scale multiplies the weights unless kPromote.
template <class Token, bool kHasZero>
class PairColumn {
    using Dequantize = mma::Dequantizer<Weight, Token, false>;
    static constexpr int kMantissa = Dequantize::kMantissa, kSignBit = Dequantize::kSignBit;
    static constexpr bool kScalesWeights = kScaleGroup > 0 && !kPromote;
    static constexpr bool kInPairs = kZeroIsExact && (!kScalesWeights || mma::kHoldsScale<Token, Scale>);  // or else in f32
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
        scales_[step] = mma::scale_pair<Token>(scale);
    }

    PRIMS_INLINE f32 scale() const { return scale_[0]; }

    PRIMS_INLINE u32 dequantize(u32 word, int step) const {
        const int bit = WeightLoader::first_bit(row_, 0), own = step % kChunkScales;
        u32 pair = kFoldsZero ? Dequantize::raised(word >> (bit - place(0)), place(0), place(1))
                              : Dequantize::pair(word, bit / kBits<Weight>, 0);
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
