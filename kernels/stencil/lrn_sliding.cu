// Local response normalization over a square of pixels, forward and backward, as a sliding window.
//
// A thread takes kVectorSize channels of one column, and moves down a band of rows. It keeps the last rows in
// registers for the vertical sums, and the horizontal ones pass through shared memory. So no element is loaded twice,
// but for the halo between two bands or two strips of columns. "stencil/lrn.cuh" has the formulas.
//
// Generated: Src, DiffDst (or Absent), Epilogue; kRadius, kVectorSize, kMaxThreads, kBlocksPerSm; kHasVectors, which
// says that the inputs hold those channels side by side.
#include "stencil/grid.cuh"
#include "stencil/lrn.cuh"

using namespace stencil;
using Real = Epilogue::Real;
using Values = Array<Real, kVectorSize>;

constexpr int kTaps = 2 * kRadius + 1;
constexpr int kReach = kIsGiven<DiffDst> ? 2 * kRadius : kRadius;  // from an output to the last src that it needs

// Rows between a load and its use. NVIDIA's few scoreboards would make the oldest load wait for the newest, so there
// it is an L2 prefetch that runs far ahead.
constexpr int kAhead = PRIMS_CUDA ? 1 : kTaps, kPrefetched = 6;

// Blocks are numbered by these three, the fastest first, and then by the image.
struct Grid {
    Divisor chunks, strips, bands;  // of channels, of columns and of rows
    Divisor minor;                  // a block's threads along the innermost axis
    s32 is_channels_last, vectors, columns, halo, band_rows;
};

template <class Compute>
PRIMS_INLINE Values each(Compute compute) {
    Values values;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) values[i] = compute(i);
    return values;
}

// One thread's column of an input. Loads run ahead, and stay unconverted so that nothing waits for them.
template <class Input>
struct Column {
    using T = typename Input::Element;
    using Stored = conditional<kHasVectors, Vector<T, kVectorSize>, Array<T, kVectorSize>>;

    const Input& input;
    const T* top;
    u32 end;  // the rows from here on are zeros
    Stored ahead[kAhead];

    PRIMS_INLINE Column(const Input& input, const Coord<4>& at, s32 first, s32 end)
        : input(input), top(opaque(input.image(at[0]) + (at[1] * input.strides[1] + at[3] * input.strides[3]))),
          end(end) {
#pragma unroll
        for (int slot = 0; slot < kAhead; ++slot) fetch(slot, first + slot);
#pragma unroll
        for (int row = kAhead; row < kPrefetched; ++row) prefetch(first + row);
    }

    // Neighbouring threads share sectors, so they take turns at channels that are not side by side.
    PRIMS_INLINE void prefetch(s32 row) const {
        const s32 channel = kHasVectors ? 0 : threadIdx.x % kVectorSize;
        if (u32(row) < end) prefetch_to_l2(top + (row * input.strides[2] + channel * input.strides[1]));
    }

    PRIMS_INLINE void fetch(int slot, s32 row) {
        ahead[slot] = {};
        if (u32(row) >= end) return;
        const T* from = top + row * input.strides[2];
        if constexpr (kHasVectors) {
            ahead[slot] = vector::load<kVectorSize>(from);
        } else {
#pragma unroll
            for (int i = 0; i < kVectorSize; ++i) ahead[slot][i] = from[i * input.strides[1]];
        }
    }

    PRIMS_INLINE Values take(int slot, s32 row) {
        const Values values = each([&](int i) { return convert<Real>(ahead[slot % kAhead][i]); });
        fetch(slot % kAhead, row + kAhead);
        prefetch(row + kPrefetched);
        return values;
    }
};

template <>
struct Column<Absent> {
    PRIMS_INLINE Column(const Absent&, const Coord<4>&, s32, s32) {}
    PRIMS_INLINE Values take(int, s32) { return {}; }
};

// Sums over the neighbouring columns. Two buffers take turns, so that each sum needs only one barrier.
struct Neighbours {
    using Stored = Words<Values>;
    Stored (&buffers)[2][kMaxThreads + 1];  // the last entry holds zeros, for what lies beyond the block
    u32 threads[kTaps];

    PRIMS_INLINE Values sum(int buffer, Values own) const {
        store_vector(&buffers[buffer][threadIdx.x], own);
        sync_block();
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
            if (tap == kRadius) continue;
            const Values other = load_vector<Values>(&buffers[buffer][threads[tap]]);
            own = each([&](int i) { return own[i] + other[i]; });
        }
        return own;
    }
};

template <bool kSquares>
PRIMS_INLINE Values column_sum(const Values (&rows)[kTaps]) {
    return each([&](int i) {
        Real sum = kSquares ? rows[0][i] * rows[0][i] : rows[0][i];
#pragma unroll
        for (int tap = 1; tap < kTaps; ++tap)
            sum = kSquares ? math::fma(rows[tap][i], rows[tap][i], sum) : sum + rows[tap][i];
        return sum;
    });
}

template <int kValue_> struct Slot { static constexpr int kValue = kValue_; };

// Calls `visit(slot, row)` for kTaps rows, and says whether there are more. The slot is a type, since ring buffers
// stay in registers only if it is a constant, and the compiler declines to unroll so long a body.
template <int kSlot = 0, class Visit>
PRIMS_INLINE bool for_each_slot(s32 row, s32 end, Visit visit) {
    if (row >= end) return false;
    if constexpr (kSlot == kTaps) return true;
    else return visit(Slot<kSlot>(), row), for_each_slot<kSlot + 1>(row + 1, end, visit);
}

extern "C" __global__ void __launch_bounds__(kMaxThreads, kBlocksPerSm)
prims_lrn_sliding(Src src, DiffDst diff_dst, Lrn<Real> lrn, Epilogue epilogue, Grid grid) {
    __shared__ Neighbours::Stored buffers[2][kMaxThreads + 1];
    if (threadIdx.x == 0) buffers[0][kMaxThreads] = buffers[1][kMaxThreads] = {};

    u32 image = blockIdx.x, major = threadIdx.x;
    const s32 chunk = grid.chunks.take(image), strip = grid.strips.take(image), band = grid.bands.take(image);
    const s32 minor = grid.minor.take(major), column = grid.is_channels_last ? major : minor;
    const s32 channel = (chunk * grid.vectors + (grid.is_channels_last ? minor : major)) * kVectorSize;
    const Coord<4> at = {s32(image), channel, 0, strip * (grid.columns - 2 * grid.halo) + column - grid.halo};
    const bool exists = channel < src.dims[1] && u32(at[3]) < u32(src.dims[3]);
    const bool stores = exists && column >= grid.halo && column < grid.columns - grid.halo;

    Neighbours neighbours = {buffers};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
        const s32 distance = tap - kRadius;
        const s32 thread = threadIdx.x + distance * (grid.is_channels_last ? grid.vectors : 1);
        neighbours.threads[tap] = u32(column + distance) < u32(grid.columns) ? thread : kMaxThreads;
    }

    const s32 begin = band * grid.band_rows, end = minimum(begin + grid.band_rows, src.dims[2]);
    const s32 first = maximum(begin - kReach, 0), loaded = exists ? minimum(end + kReach, src.dims[2]) : 0;
    const Coord<4> inside = {at[0], exists ? at[1] : 0, 0, exists ? at[3] : 0};
    const auto output = rebased(epilogue.output, {inside[0], inside[1], 0, inside[3]});
    pdl_prologue();
    Column<Src> sources(src, inside, first, loaded);
    Column<DiffDst> gradients(diff_dst, inside, first - kRadius, loaded);

    // Ring buffers. `slot` has the newest row: `row` of src, and one radius above it of the other two.
    Values x[kTaps] = {}, terms[kTaps] = {}, direct[kTaps] = {};
    const auto advance = [&](auto position, s32 row) {
        constexpr int slot = decltype(position)::kValue;
        constexpr int middle = (slot + kTaps - kRadius) % kTaps, oldest = (slot + 1) % kTaps;
        x[slot] = sources.take(slot, row);
        const Values squares = column_sum<true>(x);
        const Values sums = neighbours.sum(kIsGiven<DiffDst> ? 0 : row & 1, squares);
        Values result;
        if constexpr (kIsGiven<DiffDst>) {
            const Values dy = gradients.take(slot, row - kRadius);
#pragma unroll
            for (int i = 0; i < kVectorSize; ++i)
                lrn.split_gradient(dy[i], x[middle][i], lrn.base(sums[i]), direct[slot][i], terms[slot][i]);
            const Values crossed = neighbours.sum(1, column_sum<false>(terms));
            result = each([&](int i) { return lrn.gradient(direct[middle][i], x[oldest][i], crossed[i]); });
        } else {
            result = each([&](int i) { return lrn.normalized(x[middle][i], lrn.base(sums[i])); });
        }
        if (!stores || row - kReach < begin) return;
        const Index<4> index = {at[0], at[1], u32(row - kReach), at[3]};
        vector::store(rebased(output, {0, 0, index[2], 0}), {}, epilogue.apply(result, index, kVectorSize));
    };
    for (s32 row = first; for_each_slot(row, end + kReach, advance);) row += kTaps;
}
