// How a sequence falls into work tiles, and the table in which "attention/schedule.cu" lists those of a ragged batch.
//
// Generated: kAlignsSteps, that under a window a query meets its keys in the same steps whatever tile it is in.
#pragma once

#include "attention/sequences.cuh"

namespace prims::attention {

// A tile of a sequence's own side, which meets `steps` steps of the other from position `first` on.
struct alignas(16) Assignment {
    Sequence sequence;
    int tile, first, steps;
    int first_stat;  // where the sequence's queries start in a plane of the backward pass's stats
};

struct Tiling {
    int by_keys;
    int rows, step;
    int grain;                    // the first step starts at a multiple of this
    Divisor packing = {1, 1, 0};  // GQA packing: the rows that each query has

    PRIMS_INLINE int tiles(const Sequence& sequence) const {
        return ceil_div(by_keys ? sequence.key_slots : sequence.queries * int(packing.size), rows);
    }

    PRIMS_INLINE Assignment assign(const Sequence& sequence, int tile) const {
        const int own = packing.divide(tile * rows), last = packing.divide(tile * rows + rows - 1);
        if (!by_keys) return keys_for(sequence, tile, own, minimum(last, sequence.queries - 1));
        const int first = sequence.first_query(own), end = sequence.end_of_queries(last);
        const int start = maximum(minimum(first, sequence.queries - 1), 0) / grain * grain;
        return {sequence, tile, start, first < end ? ceil_div(end - start, step) : 0};
    }

    // Of the queries from `own` to `last`.
    PRIMS_INLINE Assignment keys_for(const Sequence& sequence, int tile, int own, int last) const {
        const int origin = sequence.first_key(0) / grain * grain, stride = kAlignsSteps ? step : grain;
        const int first = origin + (sequence.first_key(own) - origin) / stride * stride;
        return {sequence, tile, first, ceil_div(maximum(sequence.end_of_keys(last) - first, 0), step)};
    }

    // Split-KV: one of `splits` equal shares of the steps. The last ones may be empty.
    PRIMS_INLINE void keep_split(Assignment& work, int split, const Divisor& splits) const {
        const int each = splits.divide(maximum(work.steps, 1) + splits.size - 1);
        work.first += split * each * step;
        work.steps = maximum(minimum(work.steps - split * each, each), 0);
    }
};

struct ScheduleHeader { int count, offsets_are_valid; };

// A ragged batch's tiles, longest first. Each is work for a number of units, which are heads or their slices. The units
// go through the table a section at a time, so that their keys stay in L2. Sections alternate in direction, which lets
// a tile's cost change smoothly from the first of all to the last.
struct Schedule {
    const ScheduleHeader* header;
    const Assignment* table;
    Divisor section;  // its units
    u32 sections;

    // Returns false past the end.
    PRIMS_INLINE bool find(u32 number, Assignment& work, u32& unit) const {
        const u32 count = header->count, member = section.take(number);
        if (number >= count * sections) return false;
        const u32 index = number / count, rank = number - index * count;
        work = table[(sections - index) % 2 ? rank : count - 1 - rank];
        unit = index * section.size + member;
        return true;
    }
};

// Persistent blocks are dealt their numbers back and forth, which evens out a list that is sorted by cost.
PRIMS_INLINE u32 dealt_in_round(u32 round) {
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

}  // namespace prims::attention
