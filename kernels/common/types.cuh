// One storage type for each dtype, and `convert<To>(from)` between any two of them.
//
//   same type      keeps every bit
//   to an integer  rounds half to even and saturates; NaN gives 0
//   to f16, bf16   rounds half to even, once, whatever the source; overflow gives infinity
//   to fp8         the same, but saturates, infinities too; NaN stays NaN
//   to f4_e2m1     as to fp8, but NaN gives 0, since it has none
//   to e8m0        the nearest power of two, ties upward, saturating at both ends; NaN stays NaN
//   from complex   to another complex type part by part, and else its real part
//   to boolean     x != 0
//   to WideInt     as to s64, but what is not 0 stays so, since the only floats loaded that way are conditions
//
// Subnormals are kept throughout.
#pragma once

#include "common/numbers/complex.cuh"
#include "common/numbers/wide_int.cuh"

namespace prims {

using f64 = double;
using f32 = float;
using s64 = i64;
using s32 = int;
using s16 = short;
using s8 = signed char;

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct f8_e4m3 { u8 bits; };
struct f8_e5m2 { u8 bits; };
struct f8_e4m3fnuz { u8 bits; };
struct f8_e5m2fnuz { u8 bits; };
struct s4 { u8 bits; };  // one value in the low four bits; memory holds two to a byte
struct u4 { u8 bits; };
struct f4_e2m1 { u8 bits; };
struct e8m0 { u8 bits; };  // 2^(bits - 127), and 255 is NaN
struct boolean { u8 bits; };  // any value but 0 is true

// The bits that one element takes in memory.
template <class T> constexpr int kBits = is_same<T, s4> || is_same<T, u4> || is_same<T, f4_e2m1> ? 4 : 8 * sizeof(T);

namespace detail {

// The floats that are narrower than f32. Codes are magnitudes, without the sign bit.
template <int kMantissa_, int kBias_, u32 kLargest_, u32 kInfinity_, u32 kNan_>
struct Encoding {
    static constexpr int kMantissa = kMantissa_, kBias = kBias_;
    static constexpr u32 kLargest = kLargest_, kInfinity = kInfinity_ /* 0 if there is none */, kNan = kNan_;
    static constexpr bool kUnsignedZero = kNan == 0x80;  // FNUZ: the pattern of -0 is the only NaN
};
template <class T> struct Format;
template <> struct Format<f16> : Encoding<10, 15, 0x7bff, 0x7c00, 0x7fff> {};
template <> struct Format<bf16> : Encoding<7, 127, 0x7f7f, 0x7f80, 0x7fff> {};
template <> struct Format<f8_e4m3> : Encoding<3, 7, 0x7e, 0, 0x7f> {};
template <> struct Format<f8_e5m2> : Encoding<2, 15, 0x7b, 0x7c, 0x7f> {};
template <> struct Format<f8_e4m3fnuz> : Encoding<3, 8, 0x7f, 0, 0x80> {};
template <> struct Format<f8_e5m2fnuz> : Encoding<2, 16, 0x7f, 0, 0x80> {};
template <> struct Format<f4_e2m1> : Encoding<1, 1, 7, 0, 0> {};

template <class T>
constexpr bool kIsNarrowFloat = is_same<T, f16> || is_same<T, bf16> || is_same<T, f8_e4m3> || is_same<T, f8_e5m2> ||
                                is_same<T, f8_e4m3fnuz> || is_same<T, f8_e5m2fnuz> || is_same<T, f4_e2m1> ||
                                is_same<T, e8m0>;

template <class T>
constexpr bool kIsSigned = is_same<T, s4> || is_same<T, s8> || is_same<T, s16> || is_same<T, s32> || is_same<T, i64>;
template <class T> constexpr i64 kHighest = i64(~0ull >> (64 - kBits<T> + kIsSigned<T>));
template <class T> constexpr i64 kLowest = kIsSigned<T> ? -kHighest<T> - 1 : 0;

PRIMS_INLINE f32 power_of_two(int exponent) { return bit_cast<f32>(u32(127 + exponent) << 23); }

// bits / 2^kShift, rounded half to even.
template <int kShift>
PRIMS_INLINE u32 shift_rounding(u32 bits) {
    return (bits + (1u << (kShift - 1)) - 1 + (bits >> kShift & 1)) >> kShift;
}

template <class T>
PRIMS_INLINE f32 decode(T x) {
    using F = Format<T>;
    constexpr u32 kSign = 1u << (kBits<T> - 1);
    const u32 code = x.bits & (kSign - 1);
    u32 bits = (code << (23 - F::kMantissa)) + (u32(127 - F::kBias) << 23);
    if (code >> F::kMantissa == 0) bits = bit_cast<u32>(f32(code) * power_of_two(1 - F::kBias - F::kMantissa));
    if (code > F::kLargest) bits = code == F::kInfinity ? 0x7f800000 : 0x7fc00000;
    if (F::kUnsignedZero && x.bits == kSign) bits = 0x7fc00000;
    return bit_cast<f32>(bits | (x.bits & kSign) << (32 - kBits<T>));
}

template <class T>
PRIMS_INLINE T encode(f32 x) {
    using F = Format<T>;
    const u32 magnitude = bit_cast<u32>(x) & 0x7fffffff;
    u32 code = shift_rounding<23 - F::kMantissa>(magnitude - (u32(127 - F::kBias) << 23));
    if (magnitude < u32(128 - F::kBias) << 23) {
        // Adding a number whose last place is T's smallest subnormal makes the adder do the rounding.
        const f32 anchor = power_of_two(24 - F::kBias - F::kMantissa);
        code = bit_cast<u32>(bit_cast<f32>(magnitude) + anchor) - bit_cast<u32>(anchor);
    }
    code = minimum(code, kBits<T> <= 8 ? F::kLargest : F::kInfinity);
    if (!F::kUnsignedZero || code != 0) code |= bit_cast<u32>(x) >> 31 << (kBits<T> - 1);
    return {decltype(T::bits)(magnitude > 0x7f800000 ? F::kNan : code)};
}

// widen: the same value in a type that has arithmetic, one of f64, f32, i64 and s32.
PRIMS_INLINE f64 widen(f64 x) { return x; }
PRIMS_INLINE f32 widen(f32 x) { return x; }
PRIMS_INLINE i64 widen(i64 x) { return x; }
PRIMS_INLINE i64 widen(u32 x) { return x; }
PRIMS_INLINE s32 widen(s32 x) { return x; }  // s16, u16, s8, u8 and bool are promoted to this one
PRIMS_INLINE s32 widen(s4 x) { return ((x.bits & 0xf) ^ 8) - 8; }
PRIMS_INLINE s32 widen(u4 x) { return x.bits & 0xf; }
PRIMS_INLINE s32 widen(boolean x) { return x.bits != 0; }
PRIMS_INLINE f32 widen(bf16 x) { return bit_cast<f32>(u32(x.bits) << 16); }
PRIMS_INLINE f32 widen(f8_e4m3fnuz x) { return decode(x); }
PRIMS_INLINE f32 widen(f8_e5m2fnuz x) { return decode(x); }

// At the bottom of f32's exponent the code is 2^-126 times its value, and its subnormal is f32's.
PRIMS_INLINE f32 widen(f4_e2m1 x) { return bit_cast<f32>(u32(x.bits & 8) << 28 | u32(x.bits & 7) << 22) * 0x1p126f; }

// The two codes that are no normal f32 both need the top bit of the fraction: it makes 2^-127 of 0, and NaN of 255.
PRIMS_INLINE f32 widen(e8m0 x) { return bit_cast<f32>(u32(x.bits) << 23 | (u8(x.bits + 1) < 2 ? 1u << 22 : 0)); }

PRIMS_INLINE f32 widen(f16 x) {
#if PRIMS_CUDA
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
#elif PRIMS_ROCM
    return bit_cast<_Float16>(x.bits);
#else
    return decode(x);
#endif
}

PRIMS_INLINE f32 widen(f8_e5m2 x) { return widen(f16{u16(x.bits << 8)}); }

PRIMS_INLINE f32 widen(f8_e4m3 x) {
#if PRIMS_CUDA && PRIMS_SM >= 89
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(x.bits)));
    return widen(f16{u16(pair)});
#else
    return decode(x);
#endif
}

// round_to_odd: an f32 whose last bit is set if anything was lost. Rounding that again, to a type at least two bits
// shorter, gives what rounding the original once would.
PRIMS_INLINE f32 round_to_odd(f32 x) { return x; }

PRIMS_INLINE f32 round_to_odd(f64 x) {
    const f32 nearest = f32(x);
    if (nearest == x || x != x) return nearest;
    const bool overshot = x > 0 ? nearest > x : nearest < x;
    return bit_cast<f32>((bit_cast<u32>(nearest) - overshot) | 1);
}

// Folds the bits that a float with kDigits digits might not hold into one sticky bit above them.
template <int kDigits, class Integer>
PRIMS_INLINE Integer fold_low_bits(Integer x) {
    constexpr Integer kExact = Integer(1) << kDigits, kSticky = Integer(1) << (kBits<Integer> - kDigits);
    return (-kExact <= x && x <= kExact) || x % kSticky == 0 ? x : (x & -kSticky) | kSticky;
}

PRIMS_INLINE f32 round_to_odd(s32 x) { return f32(fold_low_bits<24>(x)); }
PRIMS_INLINE f32 round_to_odd(i64 x) { return round_to_odd(f64(fold_low_bits<53>(x))); }

template <class To>
PRIMS_INLINE To narrow(f32 x) {
#if PRIMS_CUDA
    u16 bits;
    if constexpr (is_same<To, f16>) {
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
        return {bits};
    } else if constexpr (is_same<To, bf16> && PRIMS_SM >= 80) {
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
        return {bits};
    } else if constexpr (is_same<To, f8_e4m3> && PRIMS_SM >= 89) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(bits) : "f"(x));
        return {u8(bits)};
    } else if constexpr (is_same<To, f8_e5m2> && PRIMS_SM >= 89) {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(bits) : "f"(x));
        return {u8(bits)};
    } else
#elif PRIMS_ROCM
    if constexpr (is_same<To, f16>) {
        return {bit_cast<u16>(_Float16(x))};
    } else
#endif
    if constexpr (is_same<To, bf16>) {
        return {u16(x != x ? 0x7fff : shift_rounding<16>(bit_cast<u32>(x)))};
    } else if constexpr (is_same<To, e8m0>) {
        const u32 code = x < 0x1.8p-127f ? 0 : minimum((bit_cast<u32>(x) + (1u << 22)) >> 23, 254u);
        return {u8(x != x ? 255 : code)};
    } else {
        return encode<To>(x);
    }
}

// The nearest integer, saturating at the limits of Integer, which is s32 or i64.
template <class Integer, class Float>
PRIMS_INLINE Integer round_to_integer(Float x) {
#if PRIMS_CUDA
    // The instruction saturates, but gives 0 for NaN only between these two types.
    if constexpr (is_same<Integer, s32> && is_same<Float, f32>) return __float2int_rn(x);
#endif
    constexpr Float kLimit = -Float(kLowest<Integer>);  // a power of two, so exact
    const Float whole = is_same<Float, f32> ? ::rintf(x) : Float(::rint(f64(x)));
    if (whole >= kLimit) return kHighest<Integer>;
    if (whole <= -kLimit) return kLowest<Integer>;
    return x != x ? 0 : Integer(whole);
}

}  // namespace detail

template <class To, class From>
PRIMS_INLINE To convert(From from) {
    if constexpr (is_same<To, From>) {
        return from;
    } else if constexpr (kIsComplex<From>) {
        if constexpr (kIsComplex<To>) return {Component<To>(from.re), Component<To>(from.im)};
        else return convert<To>(from.re);
    } else if constexpr (kIsComplex<To>) {
        return convert<Component<To>>(from);
    } else if constexpr (is_same<From, WideInt>) {
        return is_same<To, s64> || from.fits() ? convert<To>(from.saturated()) : convert<To>(from.estimate);
    } else if constexpr (is_same<To, WideInt>) {
        const i64 x = convert<i64>(from);
        return x ? x : convert<bool>(from);
    } else {
        auto x = detail::widen(from);
        using Wide = decltype(x);
        if constexpr (is_same<To, f32> || is_same<To, f64>) {
            return To(x);
        } else if constexpr (is_same<To, boolean> || is_same<To, bool>) {
            return To{x != 0};
        } else if constexpr (detail::kIsNarrowFloat<To>) {
            return detail::narrow<To>(detail::round_to_odd(x));
        } else if constexpr (is_same<Wide, f32> || is_same<Wide, f64>) {
            return convert<To>(detail::round_to_integer<conditional<is_same<To, i64>, i64, s32>>(x));
        } else if constexpr (is_same<To, i64>) {
            return x;
        } else {
            static_assert(kBits<To> <= 16 || is_same<To, s32>, "convert's result must be a dtype");
            x = minimum(maximum(x, Wide(detail::kLowest<To>)), Wide(detail::kHighest<To>));
            if constexpr (kBits<To> == 4) return To{u8(x & 0xf)};
            else return To(x);
        }
    }
}

// Two values as f16 or bf16 in one word, `low` at the lower address.
template <class To>
PRIMS_INLINE u32 pack2(f32 low, f32 high) {
    static_assert(is_same<To, f16> || is_same<To, bf16>, "pack2 makes f16 or bf16");
#if PRIMS_CUDA && PRIMS_SM >= 80
    u32 pair;
    if constexpr (is_same<To, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return u32(convert<To>(high).bits) << 16 | convert<To>(low).bits;
#endif
}

}  // namespace prims
