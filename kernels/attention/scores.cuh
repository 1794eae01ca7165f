// What every tiled attention kernel does to a strip of scores that it holds in registers.
//
// A strip is 16 lines of a matrix product, spread over a wave. Its lines are queries and its columns keys or, "by
// keys", the other way round. A Layout says where a lane's elements lie in it:
//     kLines, kRun            the lines that a lane has a part of, and how many of its columns are neighbours
//     line(i), column(i)      for element i, as constants: which of those lines, and its column after first_column()
//     row(line)               where that line is in the strip
//     kSharers, kSharerStride the lanes that share a line, and how far apart they are
//
// Generated:
//     Factor         the type that the matrix instructions multiply
//     Mask, Dropping or Absent
//     kHeadTile, kValueTile   the head sizes, rounded up as the kernel holds them
//     kMaskRun       how many neighbouring keys of the mask one access takes, or 0 if they are not adjacent
//     kScalesFirst   scores are scaled before the softmax, not inside its exponential: a mask is added, or scale <= 0
#pragma once

#include "attention/dropout.cuh"
#include "common/divisor.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"

namespace prims::attention {

constexpr bool kHasMask = kIsGiven<Mask>, kDrops = kIsGiven<Dropping>;

PRIMS_INLINE f32 minus_infinity() { return -math::infinity<f32>(); }

// Within two units in the last place. NVIDIA's flushes results below 2^-126, which no sum that holds a 1 would notice.
PRIMS_INLINE f32 quick_exp2(f32 x) {
#if PRIMS_CUDA
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return math::exp2(x);
#endif
}

// A query of a head or, by keys, a key as a query head sees it. Lines that do not exist have a position past the end.
struct Line { int batch, head, position; };
template <class Layout> using Lines = Array<Line, Layout::kLines>;

struct Scoring {
    Mask mask;
    Dropping dropout;
    int batch, kv_heads, group, queries, keys, head_size, value_size;
    int diagonal;  // query q sees the keys up to q + diagonal
    f32 scale;
    f32 to_exponent;  // turns a prepared score into an exponent of 2

    PRIMS_INLINE int heads() const { return kv_heads * group; }
    PRIMS_INLINE i64 number_of(const Line& query) const {
        return (i64(query.batch) * heads() + query.head) * queries + query.position;
    }

    // The end of the keys that a query sees, and the first query that sees a key.
    PRIMS_INLINE int end_of_keys(int query) const { return minimum(keys, query + diagonal + 1); }
    PRIMS_INLINE int first_query(int key) const { return maximum(0, key - diagonal); }

    // Whether any of `count` columns from `first` on is hidden from a line of the strip that starts at `position`.
    template <bool kByKeys>
    PRIMS_INLINE bool is_edge(int position, int first, int count) const {
        if constexpr (kByKeys) return first < first_query(position + 15) || first + count > queries;
        else return first + count > end_of_keys(position);
    }
};

// The choices for the 16 probabilities from number `first` on.
PRIMS_INLINE u32 draw_sixteen(const DropoutMask& choices, u64 first) {
    u32 bits = 0;
#pragma unroll
    for (int quad = 0; quad < 4; ++quad) bits |= choices.keeps_four(first / 4 + quad) << 4 * quad;
    if (first % 4) bits |= choices.keeps_four(first / 4 + 4) << 16;
    return bits >> first % 4;
}

// Everything about a strip but its products. Making it before those hides the latency of the mask's loads.
// The strip has the columns from `first` on, and a lane has N of its elements.
template <class Layout, bool kByKeys, int N>
class Patch {
public:
    PRIMS_INLINE Patch(const Scoring& scoring, const Lines<Layout>& lines, int first, bool on_edge)
        : scoring_(scoring), lines_(lines), first_(first + Layout::first_column()), on_edge_(on_edge) {
        if constexpr (kHasMask) fetch(scoring.mask);
        if constexpr (kDrops) draw(first);
    }

    // Applies the mask and, on an edge, hides what lies beyond the diagonal or the end. A hidden score is replaced, so
    // a NaN there does no harm.
    PRIMS_INLINE void prepare(Array<f32, N>& scores) const {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            if constexpr (kScalesFirst) scores[i] *= scoring_.scale;
            if constexpr (kHasMask) scores[i] = masked(scores[i], runs_[i / kRun], i % kRun);
        }
        if (!on_edge_) return;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const int position = lines_[Layout::line(i)].position, column = Layout::column(i);
            const bool is_seen = kByKeys ? column >= scoring_.first_query(position) - first_ && column < columns_left()
                                         : column < scoring_.end_of_keys(position) - first_;
            scores[i] = is_seen ? scores[i] : minus_infinity();
        }
    }

    // With zeros in place of what dropout drops.
    PRIMS_INLINE Array<f32, N> thinned(Array<f32, N> values) const {
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = !kDrops || kept_[i / 32] >> i % 32 & 1 ? values[i] : 0;
        return values;
    }

private:
    static constexpr int kRun = kByKeys || kMaskRun < 2 || Layout::kRun < 2 ? 1 : 2;
    using Element = typename conditional<kHasMask, Mask, Tensor<boolean, 0>>::Element;
    using Run = Vector<Element, kRun>;

    PRIMS_INLINE int columns_left() const { return (kByKeys ? scoring_.queries : scoring_.keys) - first_; }

    static PRIMS_INLINE f32 masked(f32 score, const Run& run, int k) {
        if constexpr (is_same<Element, boolean>) return run.words[0] & 0xff << 8 * k ? score : minus_infinity();
        else return score + vector::unpack<f32>(run)[k];
    }

    template <class Given>
    PRIMS_INLINE void fetch(const Given& mask) {
        const i64 step = kByKeys ? mask.strides[2] : kMaskRun ? 1 : mask.strides[3];
        Array<const Element*, Layout::kLines> starts;
#pragma unroll
        for (int line = 0; line < Layout::kLines; ++line) {
            const auto [batch, head, position] = lines_[line];
            const int real = minimum(position, (kByKeys ? scoring_.keys : scoring_.queries) - 1);
            starts[line] = mask.data + mask.offset({batch, head, kByKeys ? first_ : real, kByKeys ? real : first_});
        }
#pragma unroll
        for (int i = 0; i < N; i += kRun) {
            const Element* address = starts[Layout::line(i)] + Layout::column(i) * step;
            runs_[i / kRun] = Layout::column(i) < columns_left() ? vector::load<kRun>(address) : Run{};
        }
    }

    // A draw serves four neighbouring keys, which different lanes hold. So that none is made twice, each lane draws for
    // 16 keys of one query, and the others fetch their bits from it. By keys, the lines must be neighbours.
    PRIMS_INLINE void draw(int first) {
        constexpr int kSquare = 256 / kLanes;  // a lane's elements in 16 columns
        constexpr int kRound = kByKeys ? kLanes : 16 * Layout::kSharers / Layout::kLines;  // the columns of one round
        const DropoutMask choices = choices_of(scoring_.dropout);
        const int lane = threadIdx.x % kLanes, sharer = lane / Layout::kSharerStride % Layout::kSharers;
        Line query = sharer % Layout::kLines ? lines_[Layout::kLines - 1] : lines_[0];
        const int key = kByKeys ? lines_[0].position - Layout::row(0) : first + sharer / Layout::kLines * 16;
        if (kByKeys) query.position = first + lane;
        const u64 number = scoring_.number_of(query) * scoring_.keys + key;
        u32 own = 0, fetched[4];
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const int start = i / kSquare * 16, column = Layout::first_column() + Layout::column(i);
            if (i % kSquare == 0 && start % kRound == 0)
                own = draw_sixteen(choices, number + start * u64(kByKeys ? scoring_.keys : 1));
            const int other = start % kRound / 16 * Layout::kLines + Layout::line(i);
            const int source = kByKeys ? column % kLanes : lane + (other - sharer) * Layout::kSharerStride;
            u32& bits = fetched[kByKeys ? i % Layout::kRun : Layout::line(i)];
            if (kByKeys ? Layout::line(i) == 0 : Layout::column(i) == start) bits = shuffle(own, source);
            kept_[i / 32] |= (bits >> (kByKeys ? Layout::row(Layout::line(i)) : column - start) & 1) << i % 32;
        }
    }

    const Scoring& scoring_;
    Lines<Layout> lines_;
    int first_;  // this lane's first column
    bool on_edge_;
    Array<Run, kHasMask ? N / kRun : 1> runs_;
    Array<u32, (N + 31) / 32> kept_ = {};
};

PRIMS_INLINE f32 dropout_gain(const Scoring& scoring) { return choices_of(scoring.dropout).gain<f32>(); }

// Over the lanes that share a line.
template <class Layout, class Combine>
PRIMS_INLINE f32 across_line(f32 x, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < Layout::kSharers; distance *= 2)
        x = combine(x, shuffle_xor(x, distance * Layout::kSharerStride));
    return x;
}

// Neighbouring values in pairs, as a matrix instruction takes them.
template <class To, int N>
PRIMS_INLINE Array<u32, N / 2> pack(const Array<f32, N>& values) {
    Array<u32, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = pack2<To>(values[2 * i], values[2 * i + 1]);
    return pairs;
}

// Sends a strip of `columns` columns through an epilogue, each line times its factor. Lines end at position `end`.
template <class Layout, class Epilogue, int N>
PRIMS_INLINE void finish_strip(const Epilogue& epilogue, const Array<f32, N>& sums, const Lines<Layout>& lines,
                               const Array<f32, Layout::kLines>& factors, int end, int columns) {
    constexpr int kRun = minimum(Layout::kRun, 2);
#pragma unroll
    for (int i = 0; i < N; i += kRun) {
        const auto [batch, head, position] = lines[Layout::line(i)];
        const int column = Layout::first_column() + Layout::column(i);
        Array<f32, kRun> run;
#pragma unroll
        for (int k = 0; k < kRun; ++k) run[k] = sums[i + k] * factors[Layout::line(i)];
        if (position < end && column < columns)
            finish_run(epilogue, Index<4>{batch, head, position, column}, run, columns - column);
    }
}

// NVIDIA's accumulators: four lanes share two lines, eight apart.
struct QuadLayout {
    static constexpr int kLines = 2, kRun = 2, kSharers = 4, kSharerStride = 1;
    static PRIMS_INLINE constexpr int line(int i) { return i / 2 % 2; }
    static PRIMS_INLINE constexpr int column(int i) { return i / 4 * 8 + i % 2; }
    static PRIMS_INLINE int first_column() { return threadIdx.x % 4 * 2; }
    static PRIMS_INLINE int row(int line) { return threadIdx.x % 32 / 4 + 8 * line; }
};

}  // namespace prims::attention
