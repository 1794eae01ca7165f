// Unsigned keys in the order of the values that they stand for. NaN is the greatest, and the two zeros are equal.
//
// Generated: Src; Ordered, a type that holds its values (f32, f64 or s64); kKeyShift, the low bits of that type
// which src's own lacks; kAxis, along which the rows lie.
#pragma once

#include "common/math.cuh"
#include "common/space.cuh"

using Key = conditional<sizeof(Ordered) == 8, u64, u32>;
using At = Src::At;

constexpr int kRun = 8;  // elements of one load

PRIMS_INLINE Key key_of(Ordered x) {
    constexpr Key kSign = Key(1) << (kBits<Key> - 1);
    if constexpr (is_same<Ordered, s64>) return bit_cast<Key>(x) ^ kSign;
    const Key bits = bit_cast<Key>(x + 0);
    return (x != x ? ~Key(0) : bits & kSign ? ~bits : bits | kSign) >> kKeyShift;
}

// No value with this key or a greater one is less than the result, which may be NaN.
PRIMS_INLINE Ordered value_of(Key key) {
    constexpr Key kSign = Key(1) << (kBits<Key> - 1);
    const Key bits = key << kKeyShift;
    return bit_cast<Ordered>(is_same<Ordered, s64> || bits & kSign ? bits ^ kSign : ~bits);
}

PRIMS_INLINE At along(At row, i64 position) {
    row[kAxis] = position;
    return row;
}
