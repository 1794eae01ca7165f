// The catch-all attention: SIMT, with an online softmax. A team of adjacent lanes computes a span of one row of an
// output. It takes the other side's rows one at a time, and shares each dot product among its lanes.
//
// Generated, beyond what the headers list: Real; Queries, Keys, Values, Mask and MaybeDropout (the last two perhaps
// Absent); kColumns, a lane's share of a span; kInfAsZero; kHasSoftcap. PRIMS_BACKWARD chooses the pass, and with it
// the other types that are named below.
#include "attention/coarse_lse.cuh"
#include "attention/dropout.cuh"
#include "attention/per_head.cuh"
#include "attention/sequences.cuh"
#include "common/space.cuh"

using namespace prims::attention;

using At = Index<4>;
using Acc = Array<Real, kColumns>;

PRIMS_INLINE Real minus_infinity() { return -math::infinity<Real>(); }
PRIMS_INLINE At with_column(At row, i64 column) { return row[3] = column, row; }

// A query and a key. Unless the query sees it, neither is read.
struct Pair {
    At query, key;  // in their tensors
    At at;          // in the score matrix
    i64 distance;
    bool is_seen, has_page;
};

struct Score { Real value, slope; };  // `slope` is the soft cap's derivative

struct Attention {
    Queries queries;
    Keys keys;
    Values values;
    Mask mask;
    MaybeDropout dropout;
    PerHead per_head;
    Batch batch;
    i64 heads, group, head_size, value_size, team;
    Real scale, softcap;

    PRIMS_INLINE int member() const { return threadIdx.x & (team - 1); }

    PRIMS_INLINE bool has_valid_offsets() const {
        bool are_valid = true;
        for (i64 index = 0; kIsPacked && index <= batch.size; ++index) are_valid &= batch.is_valid_offset(index);
        return are_valid;
    }

    // The sequence that a row of the queries belongs to, or one of the keys.
    template <bool kOfKeys>
    PRIMS_INLINE Sequence owner(const At& row) const {
        const bool offsets_are_valid = has_valid_offsets();
        Sequence sequence = batch.sequence(row[0], offsets_are_valid);
        for (i64 index = 1; kOfKeys ? kPacksKeys : kPacksQueries; ++index) {
            if (row[2] < (kOfKeys ? sequence.key_row(sequence.key_slots) : sequence.query_row(sequence.queries))) break;
            sequence = batch.sequence(index, offsets_are_valid);
        }
        return sequence;
    }

    // Calls `visit(pair)` for the keys that a query sees. A warp stays together for its shuffles, so it makes as many
    // calls as the team that needs most.
    template <class Visit>
    PRIMS_INLINE void for_each_key(const Sequence& sequence, const At& query, Visit visit) const {
        const i64 position = query[2] - sequence.query_start;
        const i64 first = sequence.first_key(position), end = sequence.end_of_keys(position);
        for (i64 i = 0, count = reduce::wave(end - first, reduce::Max()); i < count; ++i)
            visit(pair(sequence, query[1], position, first + i, first + i < end));
    }

    // Likewise for the queries of every head that see a key.
    template <class Visit>
    PRIMS_INLINE void for_each_query(const Sequence& sequence, const At& key, Visit visit) const {
        const i64 position = key[2] - sequence.key_start;
        const i64 first = sequence.first_query(position), end = sequence.end_of_queries(position);
        const i64 count = reduce::wave(end - first, reduce::Max());
        for (i64 head = key[1] * group; head < (key[1] + 1) * group; ++head)
            for (i64 i = 0; i < count; ++i) visit(pair(sequence, head, first + i, position, first + i < end));
    }

    // The sum of term(column) over `size` columns. Every lane of the warp must call it.
    template <class Term>
    PRIMS_INLINE Real team_sum(i64 size, Term term) const {
        Real sum = 0;
        for (i64 column = member(); column < size; column += team) sum += term(column);
        return reduce::wave(sum, reduce::Add(), team);
    }

    // Minus infinity where the key is hidden.
    PRIMS_INLINE Score score(const Pair& pair) const {
        Real product = team_sum(pair.is_seen ? head_size : 0, [&](i64 column) {
            return queries.load<Real>(with_column(pair.query, column)) * keys.load<Real>(with_column(pair.key, column));
        });
        if (!pair.is_seen) return {pair.has_page ? minus_infinity() : not_a_number<Real>(), 0};
        if (kHasSoftcap) product = math::tanh(product * scale / softcap);
        const Real bias = kHasAlibi ? -per_head.slope<Real>(pair.at[0], pair.at[1]) * pair.distance : 0;
        return {masked(mask, pair.at, product, bias), kHasSoftcap ? 1 - product * product : 1};
    }

    // What dropout multiplies a probability by.
    PRIMS_INLINE Real keep_scale(const Pair& pair) const {
        if constexpr (!kIsGiven<MaybeDropout>) return 1;
        const DropoutMask keep_mask = dropout_mask(dropout);
        const auto [index, head, query, key] = pair.at.items;
        const i64 number = ((index * heads + head) * batch.queries + query) * batch.keys + key;
        return keep_mask.keeps(number) ? keep_mask.gain<Real>() : 0;
    }

    // acc += weight * (the span of `row` that starts at column `first`).
    template <class Source>
    PRIMS_INLINE void add(Acc& acc, Real weight, const Source& source, const At& row, i64 first, i64 size) const {
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
            const i64 column = first + i * team;
            if (column < size) acc[i] += weight * source.template load<Real>(with_column(row, column));
        }
    }

    // Writes an output, with `compute(sequence, at, is_real)` for each lane's columns from `at` on. A warp stays
    // together for its shuffles, so a team with no row of its own goes through the motions on the first one.
    template <bool kOfKeys, class Rows, class Epilogue, class Compute>
    PRIMS_INLINE void for_each_span(const Rows& output, const Epilogue& epilogue, Compute compute) const {
        // A row without columns still has a workspace.
        const i64 teams = blockDim.x / team, spans = ceil_div(maximum(output.padded_dims[3], 1), team * kColumns);
        const i64 count = output.padded_dims[0] * output.padded_dims[1] * output.padded_dims[2] * spans;
        for (i64 first = blockIdx.x * teams; first < count; first += gridDim.x * teams) {
            u64 number = first + threadIdx.x / team;
            At row = {0, 0, 0, i64(take_digit(number, spans)) * team * kColumns + member()};
            row[2] = take_digit(number, output.padded_dims[2]);
            row[1] = take_digit(number, output.padded_dims[1]);
            row[0] = number;
            const bool is_real = !output.is_padding(with_column(row, -1));
            const Sequence sequence = owner<kOfKeys>(is_real ? row : At{});
            const Acc acc = compute(sequence, is_real ? row : At{}, is_real);
#pragma unroll
            for (int i = 0; i < kColumns; ++i) {
                const At at = with_column(row, row[3] + i * team);
                if (!output.is_padding(at)) finish(epilogue, at, sequence.is_bad ? not_a_number<Real>() : acc[i]);
                else if (at[0] < output.padded_dims[0] && at[3] < output.padded_dims[3]) epilogue.output.store(at, 0);
            }
        }
    }

private:
    PRIMS_INLINE Pair pair(const Sequence& sequence, i64 head, i64 query, i64 key, bool is_seen) const {
        const Slot slot = is_seen ? batch.slot(sequence, key) : Slot{};
        const i64 ahead = query + sequence.centre - key, distance = maximum(ahead, -ahead);
        const At own = {sequence.batch, head, sequence.query_row(query)}, at = {sequence.batch, head, query, key};
        const bool has_page = slot.batch >= 0;
        return {own, {slot.batch, head / group, slot.row}, at, distance, is_seen && has_page, has_page};
    }

    // The fma is explicit, so that no compiler contracts the scale into a later subtraction in just one of the kernels.
    PRIMS_INLINE Real masked(Absent, const At&, Real product, Real bias) const {
        return math::fma(kHasSoftcap ? softcap : scale, product, bias);
    }
    template <class Given>
    PRIMS_INLINE Real masked(const Given& given, const At& at, Real product, Real bias) const {
        const Real value = given.template load<Real>(at);
        if constexpr (!is_same<typename Given::Element, boolean>)
            return kHasAlibi ? masked(Absent{}, at, product, bias) + value : masked(Absent{}, at, product, value);
        return value != 0 ? masked(Absent{}, at, product, bias) : minus_infinity();
    }
};

struct OnlineSoftmax {
    Real row_max = minus_infinity(), row_sum = 0;

    // Returns a score's unnormalized probability, and rescales what was accumulated with the earlier ones.
    template <int N>
    PRIMS_INLINE Real update(Real score, Array<Real, N>& acc) {
        if (score == minus_infinity()) return 0;
        if (score > row_max) {
            const Real rescale = math::exp(row_max - score);
            for (int i = 0; i < N; ++i) acc[i] *= rescale;
            row_max = score, row_sum *= rescale;
        }
        const Real p = math::exp(score - row_max);
        row_sum += p;
        return p;
    }
};

#if !PRIMS_BACKWARD

PRIMS_INLINE Acc attend(const Attention& a, const Sequence& sequence, const At& query, Real& lse) {
    Acc acc = {};
    OnlineSoftmax softmax;
    softmax.update(a.per_head.sink<Real>(query[1]), acc);
    a.for_each_key(sequence, query, [&](const Pair& pair) {
        const Real score = a.score(pair).value, p = softmax.update(score, acc);
        if (pair.is_seen && score != minus_infinity())
            a.add(acc, p * a.keep_scale(pair), a.values, pair.key, query[3], a.value_size);
    });
    for (int i = 0; i < kColumns; ++i) acc[i] = kInfAsZero && softmax.row_sum == 0 ? 0 : acc[i] / softmax.row_sum;
    lse = sequence.is_bad ? not_a_number<Real>() : softmax.row_max + math::log(softmax.row_sum);
    return acc;
}

PRIMS_INLINE void store_lse(Absent, const At&, Real) {}
template <class Given>
PRIMS_INLINE void store_lse(const Given& workspace, const At& query, Real lse) {
    workspace.store({query[0], query[1], query[2]}, lse);
}

extern "C" __global__ void prims_sdpa(Attention attention, Rows rows, Epilogue epilogue, Workspace workspace) {
    attention.for_each_span<false>(rows, epilogue, [&](const Sequence& sequence, const At& query, bool is_real) {
        Real lse;
        const Acc acc = attend(attention, sequence, query, lse);
        if (is_real && query[3] == 0) store_lse(workspace, query, lse);
        return acc;
    });
}

#else

// P = exp(score - row_max - lse), and dS = P * (dP - delta - residual). An ordinary row has only the LSE.
struct RowStats {
    Real row_max, lse, residual;

    PRIMS_INLINE Real probability(Real score) const {
        return lse == minus_infinity() ? 0 : math::exp(score - row_max - lse);
    }
};

struct Saved {
    DiffDst diff_dst;
    Dst dst;
    Workspace workspace;
    RowStats* cache;  // filled by diff_queries. It is null without a scratchpad, and every key then recomputes them

    PRIMS_INLINE Real lse(const At& query) const { return workspace.load<Real>({query[0], query[1], query[2]}); }

    PRIMS_INLINE RowStats& cached(const Attention& a, const At& query) const {
        if (kPacksQueries) return cache[query[1] * a.batch.query_rows + query[2]];
        return cache[(query[0] * a.heads + query[1]) * a.batch.queries + query[2]];
    }

    PRIMS_INLINE Real delta(const Attention& a, const At& query) const {
        return a.team_sum(a.value_size, [&](i64 column) {
            return diff_dst.load<Real>(with_column(query, column)) * dst.load<Real>(with_column(query, column));
        });
    }

    PRIMS_INLINE Real dp_minus_delta(const Attention& a, const Pair& pair) const {
        const Real keep_scale = a.keep_scale(pair);
        return a.team_sum(pair.is_seen ? a.value_size : 0, [&](i64 column) {
            const At at = with_column(pair.query, column);
            const Real value = a.values.load<Real>(with_column(pair.key, column));
            return diff_dst.load<Real>(at) * (keep_scale * value - dst.load<Real>(at));
        });
    }

    // The residual is the mean of dP - delta under P, which is 0 but for the rounding of dst. A sink's dP is 0.
    PRIMS_INLINE RowStats compute_stats(const Attention& a, const Sequence& sequence, const At& query) const {
        const RowStats given = {0, lse(query), 0};
        const int is_coarse = attention::is_coarse(given.lse);
        if (reduce::wave(is_coarse, reduce::Add()) == 0) return given;  // the warp stays together for its shuffles
        OnlineSoftmax softmax;
        Array<Real, 1> residual = {};
        if (kHasSinks) {
            const Real p = softmax.update(a.per_head.sink<Real>(query[1]), residual);
            residual[0] = -p * delta(a, query);
        }
        a.for_each_key(sequence, query, [&](const Pair& pair) {
            const Real p = softmax.update(a.score(pair).value, residual);
            residual[0] += p * dp_minus_delta(a, pair);
        });
        if (!is_coarse) return given;
        const auto [row_max, row_sum] = softmax;
        return {row_max, math::log(row_sum), row_sum == 0 ? 0 : residual[0] / row_sum};
    }

    // A pair that is not seen may have no query, so the tensor's first stands in.
    PRIMS_INLINE RowStats stats(const Attention& a, const Sequence& sequence, const Pair& pair) const {
        const At query = pair.is_seen ? pair.query : At{};
        return cache ? cached(a, query) : compute_stats(a, pair.is_seen ? sequence : Sequence{}, query);
    }

    // The gradient of the unscaled dot product of a query and a key.
    PRIMS_INLINE Real gradient(const Attention& a, const Pair& pair, const RowStats& stats) const {
        const Score score = a.score(pair);
        return a.scale * score.slope * stats.probability(score.value) * (dp_minus_delta(a, pair) - stats.residual);
    }
};

extern "C" __global__ void prims_diff_queries(Attention a, Saved saved, QueryRows rows, QueryEpilogue epilogue) {
    a.for_each_span<false>(rows, epilogue, [&](const Sequence& sequence, const At& query, bool is_real) {
        const RowStats stats = saved.compute_stats(a, sequence, query);
        if (saved.cache && is_real && query[3] == 0) saved.cached(a, query) = stats;
        Acc acc = {};
        a.for_each_key(sequence, query, [&](const Pair& pair) {
            const Real gradient = saved.gradient(a, pair, stats);
            if (pair.is_seen) a.add(acc, gradient, a.keys, pair.key, query[3], a.head_size);
        });
        return acc;
    });
}

extern "C" __global__ void prims_diff_keys(Attention a, Saved saved, KeyRows rows, KeyEpilogue epilogue) {
    a.for_each_span<true>(rows, epilogue, [&](const Sequence& sequence, const At& key, bool) {
        Acc acc = {};
        a.for_each_query(sequence, key, [&](const Pair& pair) {
            const Real gradient = saved.gradient(a, pair, saved.stats(a, sequence, pair));
            if (pair.is_seen) a.add(acc, gradient, a.queries, pair.query, key[3], a.head_size);
        });
        return acc;
    });
}

extern "C" __global__ void prims_diff_values(Attention a, Saved saved, ValueRows rows, ValueEpilogue epilogue) {
    a.for_each_span<true>(rows, epilogue, [&](const Sequence& sequence, const At& key, bool) {
        Acc acc = {};
        a.for_each_query(sequence, key, [&](const Pair& pair) {
            const Real p = saved.stats(a, sequence, pair).probability(a.score(pair).value) * a.keep_scale(pair);
            if (pair.is_seen) a.add(acc, p, saved.diff_dst, pair.query, key[3], a.value_size);
        });
        return acc;
    });
}

#if PRIMS_HAS_SINKS
// A sink's gradient is the sum of -P * delta over its head's queries. A team takes a head, or one of the padding.
extern "C" __global__ void prims_diff_sinks(Attention a, Saved saved, SinkRows heads, SinkEpilogue epilogue) {
    const bool offsets_are_valid = a.has_valid_offsets();
    const i64 teams = blockDim.x / a.team;
    for (i64 first = blockIdx.x * teams; first < heads.padded_dims[0]; first += gridDim.x * teams) {
        const i64 own = first + threadIdx.x / a.team, head = minimum(own, a.heads - 1);
        Real sum = offsets_are_valid ? 0 : not_a_number<Real>();
        for (i64 index = 0; index < a.batch.size; ++index) {
            const Sequence sequence = a.batch.sequence(index, offsets_are_valid);
            if (sequence.is_bad) sum = not_a_number<Real>();
            for (i64 position = 0; sequence.keys > 0 && position < sequence.queries; ++position) {
                const At query = {index, head, sequence.query_row(position)};
                sum -= RowStats{0, saved.lse(query)}.probability(a.per_head.sink<Real>(head)) * saved.delta(a, query);
            }
        }
        if (a.member() > 0 || own >= heads.padded_dims[0]) continue;
        if (own < a.heads) finish(epilogue, Index<1>{own}, sum);
        else epilogue.output.store({own}, 0);
    }
}
#endif

#endif
