// Dequantization by magic numbers: weights to pairs of f16 or bf16, exactly, with no conversion instruction.
//
// An integer that is written into the low mantissa bits of a suitable power of two makes that power plus the integer.
// One subtraction then removes the power and the zero point together, for both halves of a register.
#pragma once

#include "common/tensor.cuh"

namespace prims::mma {

PRIMS_INLINE constexpr u32 twice(u32 half) { return half * 0x10001; }

// (bits & mask) ^ flips. Given two constants, the compiler would spend an instruction on each.
PRIMS_INLINE u32 mask_and_flip(u32 bits, u32 mask, u32 flips) {
#if PRIMS_CUDA
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flips));
    return bits;
#else
    return (bits & mask) ^ flips;
#endif
}

// Each bit from `set` where the mask has it, and else from `clear`.
PRIMS_INLINE u32 select_bits(u32 mask, u32 set, u32 clear) {
#if PRIMS_CUDA
    asm("lop3.b32 %0, %0, %1, %2, 0xe2;" : "+r"(set) : "r"(mask), "r"(clear));
    return set;
#else
    return (set & mask) | (clear & ~mask);
#endif
}

// a * b + c on pairs of X. Before sm_90 this is the only arithmetic that bf16 has.
#if PRIMS_CUDA
template <class X>
PRIMS_INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
    if constexpr (is_same<X, f16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}
#else
template <class X>
__attribute__((noinline)) u32 fma_pairs(u32 a, u32 b, u32 c) {
    auto half = [](u32 pair, int bit) { return convert<f32>(X{u16(pair >> bit)}); };
    return pack2<X>(half(a, 0) * half(b, 0) + half(c, 0), half(a, 16) * half(b, 16) + half(c, 16));
}
#endif

template <class X>
PRIMS_INLINE u32 multiply_pairs(u32 a, u32 b) { return fma_pairs<X>(a, b, twice(0x8000)); }

// Of pairs of bf16 that are neither negative nor NaN.
PRIMS_INLINE u32 larger_of_pairs(u32 a, u32 b) {
#if PRIMS_CUDA && PRIMS_SM >= 80
    asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
#else
    return maximum(a & 0xffff, b & 0xffff) | maximum(a & 0xffff0000, b & 0xffff0000);
#endif
}

// One half in both. As an operand of arithmetic on pairs it costs no instruction.
PRIMS_INLINE u32 broadcast_half(u32 pair, int half) {
#if PRIMS_CUDA
    const u16 bits = half ? pair >> 16 : pair;
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(bits));
    return pair;
#else
    return twice(pair >> 16 * half & 0xffff);
#endif
}

// Turns a word of W into X. Pair j is the j-th weight of the word's low half with the j-th of its high half.
template <class W, class X, bool kHasZero>
struct Dequantizer {
    static constexpr int kWidth = kBits<W>, kPairs = 16 / kWidth;
    static constexpr bool kIsHalf = is_same<X, f16>;
    static constexpr int kMantissa = kIsHalf ? 10 : 7, kBias = kIsHalf ? 15 : 127;
    static constexpr int kSignBit = detail::kIsSigned<W> ? 1 << (kWidth - 1) : 0;  // flipping it adds as much

    // The zero points that `pair` takes. They include every value of W.
    static constexpr int kLowestZero = -kSignBit, kHighestZero = (kWidth == 4 ? 63 : 255) - kSignBit;

    static PRIMS_INLINE constexpr u32 power_of_two(int exponent) { return twice((kBias + exponent) << kMantissa); }

    // The integers at bit `low` of the low half and at bit `high` of the other, each plus kSignBit and the power of two
    // whose mantissa has its units there.
    static PRIMS_INLINE u32 raised(u32 word, int low, int high) {
        const u32 units = 1 << low | 0x10000 << high;
        const u32 anchors = (power_of_two(kMantissa - low) & 0xffff) | (power_of_two(kMantissa - high) & 0xffff0000);
        return mask_and_flip(word, units * ((1 << kWidth) - 1), anchors | units * kSignBit);
    }

    static PRIMS_INLINE u32 pair(u32 word, int j, s32 zero) {
        if constexpr (is_same<W, f4_e2m1>) {
            return multiply_pairs<X>(shrunk(word, j), power_of_two(kShrinkage));
        } else if constexpr (detail::kIsNarrowFloat<W>) {
            return from_float(j ? word : word << 8);
        } else if constexpr (kWidth <= kMantissa) {
            const int shift = kIsHalf && kWidth == 4 ? j % 2 * 4 : 0;  // f16 has room for a second nibble where it lies
            const u32 minus_anchor = power_of_two(kMantissa - shift) | kMinus;
            return add(raised(word >> (kWidth * j - shift), shift, shift),
                       minus_anchor + u32(zero + kSignBit) * twice(1 << shift));
        } else if constexpr (kHasZero || kSignBit == 0) {
            return fma_pairs<X>(centred(twice(zero & 0xff)), power_of_two(0) | kMinus, centred(word >> 8 * j));
        } else {
            return centred(word >> 8 * j);
        }
    }

    // With its sign and its magnitude moved into X's fields, a 4-bit float is 2^kShrinkage times too small. In bf16 the
    // fields of a byte's two nibbles do not collide, so they move together, unless the pair `is_alone` in its word.
    static constexpr int kShrinkage = kBias - 1;
    static PRIMS_INLINE u32 shrunk(u32 word, int j, bool is_alone = false) {
        constexpr int kPlace = kMantissa - 1, kGap = 12 - kPlace;
        constexpr u32 kMagnitudes = twice(7 << kPlace), kSigns = twice(0x8800);
        if constexpr (kIsHalf) {
            const u32 on_top = word << (12 - 4 * j);
            return mask_and_flip(on_top, kMinus, on_top >> kGap & kMagnitudes);
        } else if (is_alone) {
            return (word >> 4 * j & twice(0xf)) * (1 << 12 | 1 << kPlace) & (kMinus | kMagnitudes);
        } else {
            const u32 both = j < 2 ? select_bits(kSigns, word << 8, word << (8 - kGap))
                                   : select_bits(kSigns, word, word >> kGap);
            return (j % 2 ? both : both << 4) & (kMinus | kMagnitudes);
        }
    }

private:
    static constexpr u32 kMinus = 0x80008000, kLowBits = 0x007f007f, kTopBits = 0x00800080;

    static PRIMS_INLINE u32 add(u32 a, u32 b) { return fma_pairs<X>(a, power_of_two(0), b); }

    // Bytes less the middle of their range. bf16 has room for seven bits, and the eighth chooses between -128 and -256.
    static PRIMS_INLINE u32 centred(u32 bytes) {
        const u32 anchor = power_of_two(7), flip = kSignBit ? 0 : kTopBits;
        return add(mask_and_flip(bytes, kLowBits, anchor), mask_and_flip(bytes, kTopBits, anchor | kMinus | flip));
    }

    // The high byte of each half. With its fields moved into X's, a code is too small by a power of two, subnormals
    // included, and the codes that are not finite have become numbers.
    static PRIMS_INLINE u32 from_float(u32 bytes) {
        using Format = detail::Format<W>;
        if constexpr (Format::kBias == kBias) return bytes & 0xff00ff00;

        constexpr int kShift = 8 + Format::kMantissa - kMantissa;
        const u32 fields = bytes >> kShift & twice(0x7f00 >> kShift), factor = power_of_two(kBias - Format::kBias);
        if constexpr (is_same<W, f8_e5m2>) {
            const u32 not_finite = (fields + twice(0x400 >> kShift)) & twice(0x8000 >> kShift);
            return fma_pairs<X>(fields | not_finite * 7 | (bytes & kMinus), factor, kMinus);
        } else {
            // NaN has become 480, the one value that overflows in this product, and infinity times 0 is NaN again.
            const u32 values = fma_pairs<X>(mask_and_flip(bytes, kMinus, fields), factor, kMinus);
            const u32 nine_eighths = power_of_two(kBias - 8) | twice(1 << (kMantissa - 3));
            return fma_pairs<X>(fma_pairs<X>(values, nine_eighths, kMinus), 0, values);
        }
    }
};

// 8-bit scales that X holds exactly, and their products with weights of W.
//
// A 4-bit float needs one multiplication for its shrinkage and one for its scale. Their product is one `factor` where
// it fits in X. An e4m3 scale always does, but for 2^kLeftover, which the sums get. An e8m0 scale does if it is at most 2.
template <class W, class X, class Scale>
struct BlockScales {
    using Weights = Dequantizer<W, X, false>;
    static constexpr bool kIsHeld = kBits<Scale> == 8 && (is_same<X, bf16> || !is_same<Scale, e8m0>);
    static constexpr bool kAlwaysMerge = is_same<W, f4_e2m1> && is_same<Scale, f8_e4m3>;
    static constexpr bool kMayMerge = is_same<W, f4_e2m1> && is_same<Scale, e8m0> && kIsHeld;
    static constexpr int kLeftover = !kAlwaysMerge ? 0 : Weights::kIsHalf ? 7 : 8;

    // The two lowest bytes of `codes`, as a pair.
    static PRIMS_INLINE u32 pair(u32 codes) {
        if constexpr (is_same<Scale, e8m0>) {
            // As an exponent, 0 has become zero and not 2^-127, and 255 infinity and not NaN.
            const u32 powers = larger_of_pairs(__byte_perm(codes, 0, 0x4140) * 128, twice(0x40));
            return fma_pairs<X>(powers, 0, powers);
        } else {
#if PRIMS_CUDA && PRIMS_SM >= 89
            if constexpr (is_same<Scale, f8_e4m3>) {
                u32 halves;
                asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(codes)));
                if constexpr (Weights::kIsHalf) return halves;
                else return pack2<X>(convert<f32>(f16{u16(halves)}), convert<f32>(f16{u16(halves >> 16)}));
            }
#endif
            return pack2<X>(convert<f32>(Scale{u8(codes)}), convert<f32>(Scale{u8(codes >> 8)}));
        }
    }

    // Not 0 if one of a pair of e8m0's powers is above 2, or NaN.
    static PRIMS_INLINE u32 are_large(u32 scales) { return (scales + twice(0x3fff)) & twice(0x8000); }
    static PRIMS_INLINE u32 factors(u32 scales) {
        return multiply_pairs<X>(scales, Weights::power_of_two(Weights::kShrinkage - kLeftover));
    }
};

}  // namespace prims::mma
