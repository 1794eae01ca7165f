// Rotary position embeddings of up to four tensors, each written in place of its tokens or to their slots of a cache.
//
// A thread takes two runs of a head that pair up, in kHeads heads of one token, which share its angles. Past the pairs
// that rotate, it copies two runs.
//
// Generated: Cos, Sin, Positions; Slots and Writers, as for "indexing/scatter.cu"; Part0 to Part3, or Absent; Real;
// kRank, kRun, kHeads, kIsInterleaved, kIsBackward; kIsPerElement, if the tables have a column for each element.
#include "common/math.cuh"
#include "indexing/indices.cuh"

using At = Index<kRank>;
using Run = Array<Real, kRun>;
constexpr int kHeadAxis = kRank - 2, kColumnAxis = kRank - 1;

// Two runs, or the first and the second members of their pairs.
struct Runs2 {
    Run a, b;

    PRIMS_INLINE Runs2 deinterleaved() const {
        Runs2 pairs;
#pragma unroll
        for (int i = 0; i < 2 * kRun; ++i) (i % 2 ? pairs.b : pairs.a)[i / 2] = (i < kRun ? a : b)[i % kRun];
        return pairs;
    }
    PRIMS_INLINE Runs2 interleaved() const {
        Runs2 runs;
#pragma unroll
        for (int i = 0; i < 2 * kRun; ++i) (i < kRun ? runs.a : runs.b)[i % kRun] = (i % 2 ? b : a)[i / 2];
        return runs;
    }
};

template <int N>
PRIMS_INLINE Index<N> first_axes(const At& at) {
    Index<N> first = {};
#pragma unroll
    for (int axis = 0; axis < N; ++axis) first[axis] = at[axis];
    return first;
}

// A table at the pairs from `pair` on, whose elements start at the columns `first` and `second`.
template <class Table>
PRIMS_INLINE Runs2 angles(const Table& table, typename Table::At at, i64 pair, i64 first, i64 second) {
    const auto run = [&](i64 column) {
        at[sizeof(at) / sizeof(i64) - 1] = column;
        return table.template load_run<Real, kRun>(at, kRun);
    };
    const Run a = run(kIsPerElement ? first : pair);
    const Runs2 both = {a, kIsPerElement ? run(second) : a};
    return kIsPerElement && kIsInterleaved ? both.deinterleaved() : both;
}

template <class Given>
PRIMS_INLINE auto table_row(const Given& positions, i64 rows, const At& at, bool& exists) {
    if constexpr (kIsGiven<Given>) {
        const i64 position = positions.template load<i64>(first_axes<kHeadAxis>(at));
        exists = u64(position) < u64(rows);
        if (!exists) refuse_index(position, 0, rows);
        return Index<2>{exists ? position : 0};
    } else {
        return first_axes<kRank - 1>(at);
    }
}

struct Tables {
    Cos cos;
    Sin sin;
    Positions positions;
    i64 rows;
};

template <class Part, class Cache, class Last>
PRIMS_INLINE void rotate(const Part& part, const Tables& tables, const Cache& slots, const Last& writers, i64 number) {
    At at = part.space.locate(number);
    const i64 pair = at[kColumnAxis] * kRun, head = at[kHeadAxis] * kHeads;
    const bool rotates = pair < part.pairs;
    const i64 first = rotates && !kIsInterleaved ? pair : 2 * pair;
    const i64 second = first + (rotates && !kIsInterleaved ? part.pairs : kRun);
    const auto in_head = [&](int i, i64 column) {
        at[kHeadAxis] = minimum(head + i, part.heads - 1), at[kColumnAxis] = column < part.size ? column : first;
        return at;
    };
    pdl_prologue();
    if (number >= part.space.count) return;

    Array<Runs2, kHeads> x;
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
        x[i].a = part.src.template load_run<Real, kRun>(in_head(i, first), kRun);
        x[i].b = part.src.template load_run<Real, kRun>(in_head(i, second), kRun);
    }
    i64 slot = 0;
    if constexpr (Part::kIsCached) {
        slot = slots.row_at(slots.own_part(at));
        if (!writers.is_last(slots, slots.position_of(slots.own_part(at)), slot)) slot = kNoRow;
    }

    if (rotates) {
        bool exists = true;
        const auto row = table_row(tables.positions, tables.rows, at, exists);
        const Runs2 cos = angles(tables.cos, row, pair, first, second);
        const Runs2 sin = angles(tables.sin, row, pair, first, second);
#pragma unroll
        for (int i = 0; i < kHeads; ++i) {
            Runs2 pairs = kIsInterleaved ? x[i].deinterleaved() : x[i];
#pragma unroll
            for (int j = 0; j < kRun; ++j) {
                const Real a = exists ? pairs.a[j] : bit_cast<f32>(0x7fc00000), b = pairs.b[j];
                pairs.a[j] = math::fma(a, cos.a[j], b * (kIsBackward ? sin.b[j] : -sin.a[j]));
                pairs.b[j] = math::fma(b, cos.b[j], a * (kIsBackward ? -sin.a[j] : sin.b[j]));
            }
            x[i] = kIsInterleaved ? pairs.interleaved() : pairs;
        }
    }

    const auto store = [&](const At& to, const Run& run) {
        if constexpr (Part::kIsCached) finish_run(part.dst, slots.in_indexed(to, slot), run, kRun);
        else finish_run(part.dst, to, run, kRun);
    };
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
        if (slot == kNoRow || head + i >= part.heads) break;
        store(in_head(i, first), x[i].a);
        if (second < part.size) store(in_head(i, second), x[i].b);
    }
}

// Each part has its own blocks.
extern "C" __global__ void prims_rope(Tables tables, Slots slots, Writers writers, Part0 p0, Part1 p1, Part2 p2,
                                      Part3 p3) {
    i64 number = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    const auto run = [&](const auto& part) {
        if constexpr (!is_same<decltype(part), const Absent&>) {
            if (0 <= number && number < part.threads) rotate(part, tables, slots, writers, number);
            number -= part.threads;
        }
    };
    run(p0), run(p1), run(p2), run(p3);
}
