// The entries of a sparse factor. Each has a *position* among them, a *line*, which is its index along the axis that
// the matrix shares with the result, and a k.
#pragma once

#include "indexing/indices.cuh"

namespace prims::sparse {

enum Order {
    kCompressed,  // where each index's entries start, and then their count
    kAscending,   // one for each entry, and they never fall
    kAnyOrder,
};

// A line with a bad index is NaN, or 0 in an integer type.
PRIMS_INLINE f32 filling() { return bit_cast<f32>(0x7fc00000); }

struct Span {
    i64 begin, end;
    bool is_good;
};

// The indices along axis kAxis of the matrix, which has `size` of them and `count` entries.
template <class Stored, Order kOrder_, int kAxis>
struct Axis {
    static constexpr Order kOrder = kOrder_;

    Stored stored;
    i64 size, count;

    PRIMS_INLINE i64 at(i64 place) const { return stored.template load<i64>({place}); }

    PRIMS_INLINE bool has(i64 index) const {
        return u64(index) < u64(size) || (refuse_index(index, kAxis, size), false);
    }

    // The index of an entry, or kNoRow.
    PRIMS_INLINE i64 of(i64 position) const {
        if constexpr (kOrder == kCompressed) {
            const i64 index = first_above(position, size + 1) - 1;
            if (u64(index) >= u64(size)) return refuse_index(at(index < 0 ? 0 : size), kAxis, count + 1), kNoRow;
            return span(index).is_good ? index : kNoRow;
        } else {
            const i64 index = at(position);
            return has(index) ? index : kNoRow;
        }
    }

    // The positions that hold all the entries of `index`. They lie inside the matrix even if the indices are bad.
    PRIMS_INLINE Span span(i64 index) const {
        if constexpr (kOrder == kAnyOrder) return {0, count, true};
        const i64 begin = kOrder == kCompressed ? at(index) : index ? first_above(index - 1, count) : 0;
        const i64 end = kOrder == kCompressed ? at(index + 1) : index + 1 < size ? first_above(index, count) : count;
        const bool is_begin_good = index ? begin >= 0 : begin == 0;
        const bool is_end_good = index + 1 < size ? end <= count : end == count;
        if (is_begin_good && is_end_good && begin <= end) return {begin, end, true};
        refuse_index(is_begin_good ? end : begin, kAxis, count + 1);
        return {0, 0, false};
    }

    // Whether an entry in the span of `index` is its own, as it must be unless the order is any. The spans cover every
    // position whatever the indices are, so this finds each broken promise.
    PRIMS_INLINE bool agrees(i64 position, i64 index) const {
        if (kOrder != kAscending || at(position) == index) return true;
        return refuse_index(at(position), kAxis, size), false;
    }

private:
    PRIMS_INLINE i64 first_above(i64 value, i64 high) const {
        i64 low = 0;
        while (low < high) {
            const i64 middle = (low + high) >> 1;
            if (at(middle) <= value) low = middle + 1;
            else high = middle;
        }
        return low;
    }
};

// An index of the result or of the dense factor, in which the lines, or k, are on axis kAxis.
template <int kAxis>
PRIMS_INLINE Index<2> oriented(i64 along, i64 across) {
    return {kAxis ? across : along, kAxis ? along : across};
}

}  // namespace prims::sparse
