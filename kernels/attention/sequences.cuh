// Where a batch's sequences lie: dense, packed, padded or paged. Every index is checked as it is read.
//
// Kernels address every tensor as [batch, head, row, column]. A packed one has a single batch, whose stride is 0, and a
// paged one has the page as its batch.
//
// Generated:
//     Position       s32 or s64
//     QueryOffsets, KeyOffsets, KeyLengths, PageTable, or Absent
//     kHasWindow     whether a query's keys are bounded on the left
#pragma once

#include "common/divisor.cuh"
#include "common/reduce.cuh"

namespace prims::attention {

constexpr bool kPacksQueries = kIsGiven<QueryOffsets>, kPacksKeys = kIsGiven<KeyOffsets>;
constexpr bool kIsPacked = kPacksQueries || kPacksKeys, kIsPaged = kIsGiven<PageTable>;
constexpr bool kIsRagged = kIsPacked || kIsPaged || kIsGiven<KeyLengths>;

template <class Real> PRIMS_INLINE Real not_a_number() { return bit_cast<f32>(0x7fc00000u); }

// The emulator ends the launch and names the value. A GPU goes on, and the affected results are NaN.
#if PRIMS_EMULATOR
extern "C" int snprintf(char*, size_t, const char*, ...) noexcept;
PRIMS_EMULATOR_UNCHECKED inline bool is_within(i64 value, i64 least, i64 most, const char* name) {
    if (least <= value && value <= most) return true;
    char message[128];
    snprintf(message, sizeof message, "read %lld in %s, which must lie between %lld and %lld", value, name, least,
             most);
    emulator::fail(message);
    return false;
}
#else
PRIMS_INLINE bool is_within(i64 value, i64 least, i64 most, const char*) { return least <= value && value <= most; }
#endif

// The rows of a sequence. Those after the last of a packed tensor count as one more, which has no keys.
struct Extent {
    Position batch;
    Position query_start, queries;
    Position key_start, keys;
    Position key_slots;  // its rows in the tensor, used or not
    Position is_bad;     // an offset or its length is out of range. It then has no keys
};

struct Sequence : Extent {
    Position lower, centre, upper;  // query q stands at key q + centre, and sees those from q + lower to q + upper

    // The keys that a query sees, and the queries that see a key.
    PRIMS_INLINE Position first_key(Position query) const {
        return kHasWindow ? maximum(query + lower, Position(0)) : 0;
    }
    PRIMS_INLINE Position end_of_keys(Position query) const { return minimum(keys, query + upper + 1); }
    PRIMS_INLINE Position first_query(Position key) const {
        return kIsRagged && key >= keys ? queries : maximum(key - upper, Position(0));
    }
    PRIMS_INLINE Position end_of_queries(Position key) const {
        return kHasWindow ? minimum(queries, key - lower + 1) : queries;
    }

    PRIMS_INLINE f32 poisoned(f32 x) const { return is_bad ? not_a_number<f32>() : x; }

    PRIMS_INLINE Position query_row(Position query) const { return kPacksQueries ? query_start + query : query; }
    PRIMS_INLINE Position key_row(Position key) const { return kPacksKeys ? key_start + key : key; }
};

// Where a key lies along axes 0 and 2.
struct Slot { Position batch, row; };

// With kIsEarly it is read for a prefetch, before the previous kernel has ended, so its indices must stay out of L1.
template <bool kIsEarly>
struct BatchOf {
    QueryOffsets query_offsets;
    KeyOffsets key_offsets;
    KeyLengths key_lengths;
    PageTable page_table;
    Position size, queries, keys;    // the sequences, and the most that one has
    Position lower, centre, upper;   // of such a longest one
    Position left, right;            // how far a query sees from where it stands
    Position is_top_left;
    Position query_rows, key_rows;   // axis 0 of those tensors
    Position key_slots;              // axis 2 of the keys
    Divisor page_size;               // the same

    // Whether offset `index` is in order. Unless all are, no row of a packed tensor has a known owner.
    PRIMS_INLINE bool is_valid_offset(Position index) const {
        return is_in_order(query_offsets, index, query_rows, "cu_seqlens_q") &
               is_in_order(key_offsets, index, key_rows, "cu_seqlens_k");
    }

    // Of sequence `index`, up to `size`.
    PRIMS_INLINE Extent extent(Position index, bool offsets_are_valid = true) const {
        const bool is_rest = kIsPacked && index == size;
        Extent extent = {is_rest ? 0 : index, 0, is_rest ? 0 : queries, 0, is_rest ? 0 : keys};
        extent.key_slots = is_rest || kIsPaged ? 0 : kIsRagged ? key_slots : keys;
        if constexpr (kPacksQueries)
            find_span(query_offsets, index, query_rows, offsets_are_valid, extent.query_start, extent.queries);
        if constexpr (kPacksKeys) {
            find_span(key_offsets, index, key_rows, offsets_are_valid, extent.key_start, extent.key_slots);
            extent.keys = is_rest ? 0 : extent.key_slots;
        }
        bool is_valid = offsets_are_valid;
        if (kPacksQueries && !is_rest) is_valid &= is_within(extent.queries, 0, queries, "the lengths of cu_seqlens_q");
        if (kPacksKeys && !is_rest) is_valid &= is_within(extent.keys, 0, keys, "the lengths of cu_seqlens_k");
        if (kIsGiven<KeyLengths> && !is_rest) {
            const i64 length = read(key_lengths, {index});
            is_valid &= is_within(length, 0, extent.keys, "seqlens_k");
            extent.keys = length;
        }
        extent.keys = is_valid ? extent.keys : 0;
        extent.is_bad = !is_valid;
        return extent;
    }

    PRIMS_INLINE Sequence sequence(Position index, bool offsets_are_valid = true) const {
        const Extent rows = extent(index, offsets_are_valid);
        if constexpr (!kIsRagged) return {rows, lower, centre, upper};
        const Position own = is_top_left ? 0 : rows.keys - rows.queries;
        return {rows, maximum(own - left, -rows.queries), own, minimum(own + right, rows.keys)};
    }

    // Of a key that exists. Its batch is -1 if its page does not.
    PRIMS_INLINE Slot slot(const Sequence& sequence, Position key) const {
        if constexpr (!kIsPaged) return {sequence.batch, sequence.key_row(key)};
        u32 entry = key;
        const Position row = page_size.take(entry);
        return {page(sequence, entry), row};
    }

    // The start of a sequence's row of the table, if there is such a sequence.
    PRIMS_INLINE void prefetch_pages(Position index) const {
        if (index < size) prefetch_entry(page_table, {index, 0});
    }

    // By a whole warp: whether the keys from `first` to `end` all lie in pages that exist.
    PRIMS_INLINE bool has_pages(const Sequence& sequence, Position first, Position end) const {
        if (!kIsPaged || first >= end) return true;
        Position least = 0;
        for (u32 entry = page_size.divide(first) + lane_id(); entry <= page_size.divide(end - 1); entry += kLanes)
            least = minimum(least, page(sequence, entry));
        return ballot(least < 0) == 0;
    }

private:
    static PRIMS_INLINE i64 read(Absent, const Index<2>&) { return 0; }
    template <class Given>
    static PRIMS_INLINE i64 read(const Given& given, const typename Given::At& at) {
        using Element = conditional<kIsEarly, const volatile typename Given::Element, typename Given::Element>;
        return static_cast<Element*>(given.data)[given.offset(at)];
    }

    template <class Table>
    static PRIMS_INLINE void prefetch_entry(const Table& table, const Index<2>& at) {
        if constexpr (kIsGiven<Table>) table.prefetch(at);
    }

    PRIMS_INLINE Position page(const Sequence& sequence, u32 entry) const {
        const i64 page = read(page_table, {sequence.batch, entry});
        return is_within(page, 0, key_rows - 1, "page_table") ? page : -1;
    }

    template <class Offsets>
    static PRIMS_INLINE bool is_in_order(const Offsets& offsets, Position index, Position rows, const char* name) {
        if constexpr (!kIsGiven<Offsets>) return true;
        return is_within(read(offsets, {index}), index ? read(offsets, {index - 1}) : 0, index ? rows : 0, name);
    }

    template <class Offsets>
    PRIMS_INLINE void find_span(const Offsets& offsets, Position index, Position rows, bool offsets_are_valid,
                                Position& start, Position& count) const {
        const Position end = index == size ? rows : offsets_are_valid ? Position(read(offsets, {index + 1})) : 0;
        start = offsets_are_valid ? Position(read(offsets, {index})) : 0;
        count = end - start;
    }
};
using Batch = BatchOf<false>;

}  // namespace prims::attention
