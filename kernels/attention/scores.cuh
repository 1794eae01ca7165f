// FlashAttention's score fragment: scaling, the soft cap, masks, the band and dropout, on scores in registers.
//
// A strip is 16 rows of S = Q @ K.T, held by one warp. Its rows are queries and its columns keys or, "by keys", the
// other way round. A Layout maps a lane's accumulator elements to it:
//     kRows, kVector              the rows that a lane has a part of, and how many of its columns are adjacent
//     row(i), column(i)           for element i, as constants: which of those rows, and its column after first_column()
//     row_offset(row)             where that row is in the strip
//     kLanesPerRow, kLaneStride   the lanes that share a row, and how far apart they are
//
// Generated:
//     Operand               the type that the MMA instructions multiply
//     Mask, MaybeDropout    or Absent
//     kHeadDim, kValueDim   the head sizes, padded as the kernel holds them
//     kSlices, kSliceDim    a result too wide for registers is cut into slices of that many columns. Each slice has a
//                           block of its own, which computes the scores again
//     kMaskVector           how many adjacent keys of the mask one access takes, or 0 if they are not adjacent
//     kScalesFirst          scores are scaled before the softmax, not inside its exp2: a bias is added, or scale <= 0
//     kHasSoftcap
#pragma once

#include "attention/dropout.cuh"
#include "attention/per_head.cuh"
#include "attention/schedule.cuh"
#include "common/vector.cuh"

namespace prims::attention {

constexpr bool kHasMask = kIsGiven<Mask>, kHasDropout = kIsGiven<MaybeDropout>;

// The columns that a block accumulates of a result as wide as the keys, and of one as wide as the values.
constexpr int kHeadSlice = kSlices > 1 ? kSliceDim : kHeadDim, kValueSlice = kSlices > 1 ? kSliceDim : kValueDim;

// The fastest mode of a block's work is its slice, so that the blocks that read the same rows run together.
PRIMS_INLINE int take_slice(u32& number) {
    const int slice = number % kSlices;
    number /= kSlices;
    return slice;
}

constexpr f32 kLog2e = 1.44269504f;

PRIMS_INLINE f32 minus_infinity() { return -math::infinity<f32>(); }

// Within 2 ulp. NVIDIA's flushes results below 2^-126, which no row sum that holds a 1 would notice.
PRIMS_INLINE f32 fast_exp2(f32 x) {
#if PRIMS_CUDA
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return math::exp2(x);
#endif
}

// tanh of every element, to 2^-19 of its value for 16-bit Operands. The instruction has only 11 bits, and competes with
// exp2 for its unit. Scores far below their cap, as most are, need only a polynomial.
template <int N>
PRIMS_INLINE void apply_tanh(Array<f32, N>& x) {
    constexpr f32 kNear = 0.75f;
    const auto near = [](f32 x) {
        const f32 u = x * x, high = math::fma(math::fma(0.0131056346f, u, -0.0502777621f), u, 0.132682323f);
        return x * math::fma(math::fma(high, u, -0.333296686f), u, 1.f);
    };
    const auto far = [](f32 x) { return math::fma(-2.f, math::reciprocal(fast_exp2(2 * kLog2e * x) + 1), 1.f); };
    f32 largest = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) largest = ::fmaxf(largest, math::abs(x[i]));
    if (sizeof(Operand) == 2 && largest <= kNear) {
#pragma unroll
        for (int i = 0; i < N; ++i) x[i] = near(x[i]);
    } else {
#pragma unroll
        for (int i = 0; i < N; ++i)
            x[i] = sizeof(Operand) > 2 ? math::tanh(x[i]) : math::abs(x[i]) <= kNear ? near(x[i]) : far(x[i]);
    }
}

// A query of a head or, by keys, a key as a query head sees it. Rows that do not exist have a position past the end.
struct Row { int batch, head, position; };
template <class Layout> using Rows = Array<Row, Layout::kRows>;

// Where a sequence's rows of a result start in its tensor, and how many it has.
struct Span { int start, count; };
template <bool kByKeys>
PRIMS_INLINE Span owned_rows(const Sequence& sequence) {
    return kByKeys ? Span{sequence.key_row(0), sequence.key_slots} : Span{sequence.query_row(0), sequence.queries};
}

// A score is `gain` times a product or, under a soft cap, times the tanh of `cap_scale` times it. Unless kScalesFirst,
// a prepared score still lacks its gain.
struct Params {
    Mask mask;
    MaybeDropout dropout;
    PerHead per_head;
    Batch batch;
    int kv_heads, group, head_size, value_size;
    f32 scale, cap_scale, gain;
    f32 scale_log2;  // turns a prepared score into an exponent of 2

    PRIMS_INLINE int heads() const { return kv_heads * group; }
    PRIMS_INLINE i64 index_of(const Row& query) const {
        return (i64(query.batch) * heads() + query.head) * batch.queries + query.position;
    }
    PRIMS_INLINE f32 as_score(f32 prepared) const { return kScalesFirst ? prepared : prepared * gain; }
};

// Whether any of `count` columns from `first` on is hidden from one of `rows` rows from `position` on.
template <bool kByKeys>
PRIMS_INLINE bool is_edge(const Sequence& sequence, int position, int first, int count, int rows = 16) {
    const int last = position + rows - 1, end = first + count;
    if constexpr (kByKeys) return first < sequence.first_query(last) || end > sequence.end_of_queries(position);
    else return (kHasWindow && first < sequence.first_key(last)) || end > sequence.end_of_keys(position);
}

// The keep bits of the 16 probabilities from index `first` on.
PRIMS_INLINE u32 draw_sixteen(const DropoutMask& keep_mask, u64 first) {
    u32 bits = 0;
#pragma unroll
    for (int quad = 0; quad < 4; ++quad) bits |= keep_mask.keeps_four(first / 4 + quad) << 4 * quad;
    if (first % 4) bits |= keep_mask.keeps_four(first / 4 + 4) << 16;
    return bits >> first % 4;
}

// A lane's N elements of a strip whose columns start at `first`. It holds their mask and dropout bits, not the scores:
// constructing it before the GEMM hides the latency of the mask's loads.
template <class Layout, bool kByKeys, int N>
class ScoreFragment {
public:
    PRIMS_INLINE ScoreFragment(const Params& params, const Sequence& sequence, const Rows<Layout>& rows, int first,
                               bool on_edge)
        : params_(params), sequence_(sequence), rows_(rows), first_(first + Layout::first_column()), on_edge_(on_edge) {
        if constexpr (kHasMask) fetch(params.mask);
        if constexpr (kHasDropout) draw(first);
#pragma unroll
        for (int row = 0; row < Layout::kRows; ++row)
            slopes_[row] = params.per_head.slope<f32>(rows[row].batch, rows[row].head);
    }

    // The first step from products to prepared scores.
    PRIMS_INLINE void cap(Array<f32, N>& scores) const {
        if constexpr (!kHasSoftcap) return;
#pragma unroll
        for (int i = 0; i < N; ++i) scores[i] *= params_.cap_scale;
        apply_tanh(scores);
    }

    // The second. It applies ALiBi and the mask and, on an edge, hides what lies outside the band or beyond the end. A
    // hidden score is replaced, so a NaN there does no harm.
    PRIMS_INLINE void prepare(Array<f32, N>& scores) const {
#pragma unroll
        for (int i = 0; i < N; ++i) scores[i] = masked(scores[i], i);
        if (!on_edge_) return;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const int position = rows_[Layout::row(i)].position, column = Layout::column(i);
            const int first = kByKeys ? sequence_.first_query(position) : sequence_.first_key(position);
            const int end = kByKeys ? sequence_.end_of_queries(position) : sequence_.end_of_keys(position);
            const bool is_seen = (!(kByKeys || kHasWindow) || column >= first - first_) && column < end - first_;
            scores[i] = is_seen ? scores[i] : minus_infinity();
        }
    }

    // With zeros in place of what dropout drops.
    PRIMS_INLINE Array<f32, N> apply_dropout(Array<f32, N> values) const {
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = !kHasDropout || kept_[i / 32] >> i % 32 & 1 ? values[i] : 0;
        return values;
    }

private:
    static constexpr int kVector = kByKeys || kMaskVector < 2 || Layout::kVector < 2 ? 1 : 2;
    using Element = typename conditional<kHasMask, Mask, Tensor<boolean, 0>>::Element;
    using MaskVector = Vector<Element, kVector>;

    PRIMS_INLINE int columns_left() const { return (kByKeys ? params_.batch.queries : params_.batch.keys) - first_; }

    // The fma is explicit, so that no compiler contracts the scale differently from one kernel to the next.
    PRIMS_INLINE f32 masked(f32 score, int i) const {
        const MaskVector& mask = mask_[kHasMask ? i / kVector : 0];
        f32 bias = 0;
        if constexpr (!is_same<Element, boolean>) bias = vector::unpack<f32>(mask)[i % kVector];
        if constexpr (kHasAlibi) {
            const int centre = rows_[Layout::row(i)].position + (kByKeys ? -sequence_.centre : sequence_.centre);
            bias = math::fma(math::abs(f32(centre - first_) - Layout::column(i)), -slopes_[Layout::row(i)], bias);
        }
        if constexpr (kScalesFirst) score = math::fma(score, params_.gain, bias);
        if constexpr (!is_same<Element, boolean>) return score;
        return !kHasMask || mask.words[0] & 0xff << 8 * (i % kVector) ? score : minus_infinity();
    }

    template <class Given>
    PRIMS_INLINE void fetch(const Given& mask) {
        const i64 step = kByKeys ? mask.strides[2] : kMaskVector ? 1 : mask.strides[3];
        Array<const Element*, Layout::kRows> starts;
#pragma unroll
        for (int row = 0; row < Layout::kRows; ++row) {
            const auto [batch, head, position] = rows_[row];
            const int real = minimum(position, (kByKeys ? params_.batch.keys : params_.batch.queries) - 1);
            starts[row] = mask.data + mask.offset({batch, head, kByKeys ? first_ : real, kByKeys ? real : first_});
        }
#pragma unroll
        for (int i = 0; i < N; i += kVector) {
            const Element* address = starts[Layout::row(i)] + Layout::column(i) * step;
            mask_[i / kVector] = Layout::column(i) < columns_left() ? vector::load<kVector>(address) : MaskVector{};
        }
    }

    // One Philox call serves four adjacent keys, which different lanes hold. So that none is made twice, each lane
    // draws for 16 keys of one query, and the others get their bits by shuffle. By keys, the rows must be adjacent.
    PRIMS_INLINE void draw(int first) {
        constexpr int kPerMmaTile = 256 / kLanes;  // a lane's elements in 16 columns
        constexpr int kRound = kByKeys ? kLanes : 16 * Layout::kLanesPerRow / Layout::kRows;  // columns in a round
        const DropoutMask keep_mask = dropout_mask(params_.dropout);
        const int lane = threadIdx.x % kLanes, row_lane = lane / Layout::kLaneStride % Layout::kLanesPerRow;
        Row query = row_lane % Layout::kRows ? rows_[Layout::kRows - 1] : rows_[0];
        const int key = kByKeys ? rows_[0].position - Layout::row_offset(0) : first + row_lane / Layout::kRows * 16;
        if (kByKeys) query.position = first + lane;
        const u64 number = params_.index_of(query) * params_.batch.keys + key;
        u32 own = 0, fetched[4];
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const int start = i / kPerMmaTile * 16, column = Layout::first_column() + Layout::column(i);
            if (i % kPerMmaTile == 0 && start % kRound == 0)
                own = draw_sixteen(keep_mask, number + start * u64(kByKeys ? params_.batch.keys : 1));
            const int other = start % kRound / 16 * Layout::kRows + Layout::row(i);
            const int source = kByKeys ? column % kLanes : lane + (other - row_lane) * Layout::kLaneStride;
            u32& bits = fetched[kByKeys ? i % Layout::kVector : Layout::row(i)];
            if (kByKeys ? Layout::row(i) == 0 : Layout::column(i) == start) bits = shuffle(own, source);
            kept_[i / 32] |= (bits >> (kByKeys ? Layout::row_offset(Layout::row(i)) : column - start) & 1) << i % 32;
        }
    }

    const Params& params_;
    Sequence sequence_;
    Rows<Layout> rows_;
    int first_;  // this lane's first column
    bool on_edge_;
    Array<f32, Layout::kRows> slopes_;
    Array<MaskVector, kHasMask ? N / kVector : 1> mask_;
    Array<u32, (N + 31) / 32> kept_ = {};
};

PRIMS_INLINE f32 dropout_scale(const Params& params) { return dropout_mask(params.dropout).gain<f32>(); }

// All-reduce over the lanes that share a row.
template <class Layout, class Combine>
PRIMS_INLINE f32 across_row(f32 x, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < Layout::kLanesPerRow; distance *= 2)
        x = combine(x, shuffle_xor(x, distance * Layout::kLaneStride));
    return x;
}

// Adjacent values in 16-bit pairs, as an MMA operand.
template <class To, int N>
PRIMS_INLINE Array<u32, N / 2> pack(const Array<f32, N>& values) {
    Array<u32, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = pack2<To>(values[2 * i], values[2 * i + 1]);
    return pairs;
}

// Stores a slice of a strip through an epilogue, each row times its scale. The tensor has `columns` columns.
template <class Layout, class Epilogue, int N>
PRIMS_INLINE void store_strip(const Epilogue& epilogue, const Array<f32, N>& acc, const Rows<Layout>& rows,
                              const Array<f32, Layout::kRows>& scales, int slice, Span span, int columns) {
    constexpr int kVector = minimum(Layout::kVector, 2);
#pragma unroll
    for (int i = 0; i < N; i += kVector) {
        const auto [batch, head, position] = rows[Layout::row(i)];
        const int column = slice * kSliceDim + Layout::first_column() + Layout::column(i);
        Array<f32, kVector> values;
#pragma unroll
        for (int k = 0; k < kVector; ++k) values[k] = acc[i + k] * scales[Layout::row(i)];
        if (position < span.count && column < columns)
            finish_run(epilogue, Index<4>{batch, head, span.start + position, column}, values, columns - column);
    }
}

// NVIDIA's accumulators: four lanes share two rows, eight apart.
struct QuadLayout {
    static constexpr int kRows = 2, kVector = 2, kLanesPerRow = 4, kLaneStride = 1;
    static PRIMS_INLINE constexpr int row(int i) { return i / 2 % 2; }
    static PRIMS_INLINE constexpr int column(int i) { return i / 4 * 8 + i % 2; }
    static PRIMS_INLINE int first_column() { return threadIdx.x % 4 * 2; }
    static PRIMS_INLINE int row_offset(int row) { return threadIdx.x % 32 / 4 + 8 * row; }
};

}  // namespace prims::attention
