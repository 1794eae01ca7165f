// SpMM over entries that are in order of their lines. Each entry scales one contiguous slice of the dense factor.
//
// kAcross lanes load one slice together, and share the entries that each of them has read by shuffles. A block takes
// many lines of one narrow strip of the result. Those lines move along K at about the same pace, so a slice that one
// has fetched from L2 is still in L1 for the others.
//
// Generated: Values, Lines, Ks, Epilogue; Element, of the dense factor; Acc; kAxis, that of the lines; kThreads; and
//     kRun      elements of a slice for each lane, as one vector
//     kAcross   lanes
//     kSplit    such groups of lanes that share a line
#include "common/reduce.cuh"
#include "common/vector.cuh"
#include "indexing/sparse.cuh"

constexpr int kTeam = kAcross * kSplit, kBlockLines = kThreads / kTeam;
constexpr int kHeld = kAcross < 4 ? 4 / kAcross : 1;  // entries of a lane, so that four loads at least are in flight
static_assert(Ks::kOrder == sparse::kAnyOrder);
constexpr u32 kNoSlice = ~0u;
using Sums = Array<Acc, kRun>;

struct Sizes {
    u32 width;                    // of the result, across the lines
    u32 k_stride, across_stride;  // of the dense factor
    u32 long_line;                // entries beyond which the whole block takes a line
    Divisor line_blocks;
};

struct Entry {
    Acc value;
    decltype(Ks::stored)::Element k;
};

extern "C" __global__ void __launch_bounds__(kThreads, PRIMS_CUDA && sizeof(Acc) == 4 ? 1024 / kThreads : 1)
    prims_sparse_matmul(Values values, Lines lines, Ks ks, const Element* dense, Epilogue epilogue, Sizes sizes) {
    u32 strip = blockIdx.x;
    const u32 first_line = sizes.line_blocks.take(strip) * kBlockLines;
    const u32 column = (strip * kAcross + threadIdx.x % kAcross) * kRun;
    const Element* slices = dense + computed_here((column < sizes.width ? column : 0) * sizes.across_stride);
    const int leader = lane_id() & -kAcross;

    // By `groups` neighbouring groups of lanes. Every thread of the block calls it.
    const auto multiply = [&](auto groups, u32 line, sparse::Span span, bool is_stored) {
        constexpr int kGroups = sizeof(groups.items), kLanesOfLine = kGroups * kAcross;
        const u32 end = span.end;
        bool is_good = span.is_good;

        // Nothing here depends on a loaded value, so the next entries arrive while these are multiplied.
        const auto fetch = [&](u32 first) {
            Array<Entry, kHeld> entries = {};
#pragma unroll
            for (int i = 0; i < kHeld; ++i)
                if (const u32 position = first + i * kLanesOfLine; position < end)
                    entries[i] = {values.load<Acc>({position}), ks.stored.load({position})};
            return entries;
        };

        Sums sums = {};
        u32 position = u32(span.begin) + threadIdx.x % kLanesOfLine;
        for (auto next = fetch(position); prims::ballot(position < end);) {
            Array<Acc, kHeld> factors;
            Array<u32, kHeld> offsets;
#pragma unroll
            for (int i = 0; i < kHeld; ++i, position += kLanesOfLine) {
                const bool is_valid = position >= end || (ks.has(next[i].k) && lines.agrees(position, line));
                is_good &= is_valid;
                factors[i] = next[i].value;
                offsets[i] = position >= end ? kNoSlice : is_valid ? u32(next[i].k) * sizes.k_stride : 0;
            }
            next = fetch(position);

            // A missing entry reads nothing, since 0 times infinity is NaN.
            const auto accumulate = [&](bool are_all_there) {
#pragma unroll 8  // more loads in flight would spill
                for (int i = 0; i < kHeld * kAcross; ++i) {
                    const auto shared = [&](auto x) { return kAcross > 1 ? shuffle(x, leader + i % kAcross) : x; };
                    const u32 offset = shared(offsets[kHeld > 1 ? i / kAcross : 0]);
                    const Acc factor = shared(factors[kHeld > 1 ? i / kAcross : 0]);
                    Vector<Element, kRun> stored = {};
                    if (are_all_there || offset != kNoSlice) stored = vector::load<kRun>(slices + offset);
                    const Sums slice = vector::unpack<Acc>(stored);
#pragma unroll
                    for (int j = 0; j < kRun; ++j) sums[j] += factor * slice[j];
                }
            };
            if (prims::ballot(offsets[kHeld - 1] == kNoSlice)) accumulate(false);
            else accumulate(true);
        }
        sums = reduce::team<kThreads, kAcross, kGroups>(sums, reduce::Add());
        const u32 faults = reduce::group(u32(!is_good), reduce::Add(), kLanesOfLine);

        if (!is_stored || column >= sizes.width || threadIdx.x % kLanesOfLine >= kAcross) return;
        const Index<2> at = sparse::oriented<kAxis>(line, column);
        const int count = minimum(sizes.width - column, u32(kRun));
        if (faults) epilogue.output.store_run(at, repeated<kRun>(sparse::filling()), count);
        else finish_run(epilogue, at, sums, count);
    };

    pdl_prologue();
    const u32 line = first_line + threadIdx.x / kTeam;
    const sparse::Span none = {0, 0, true}, span = line < lines.size ? lines.span(line) : none;
    const bool is_long = kBlockLines > 1 && span.end - span.begin > sizes.long_line;
    multiply(Array<u8, kSplit>(), line, is_long ? none : span, line < lines.size && !is_long);

    // In a power-law graph a few lines hold much of the matrix, and each would keep one team busy long after the rest.
    if constexpr (kBlockLines > 1) {
        __shared__ bool are_long[kBlockLines];
        if (threadIdx.x % kTeam == 0) are_long[threadIdx.x / kTeam] = is_long;
        sync_block();
        for (int first = 0; first < kBlockLines; first += kLanes) {
            u64 found = prims::ballot(first + lane_id() < kBlockLines && are_long[first + lane_id()]);
            for (u32 other = first_line + first; found; found >>= 1, ++other)
                if (found & 1) multiply(Array<u8, kThreads / kAcross>(), other, lines.span(other), true);
        }
    }
}
