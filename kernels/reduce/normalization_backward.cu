// The gradient of a normalization in a single pass, or as the apply pass after "reduce/normalization_backward_sums.cu".
//
// Generated: the inputs DiffDst, Src, Workspace, Scale, Means, Variances, Sums, Products; the outputs DiffSrc,
// DiffSrc1, DiffShift, DiffScale; and
//
//     kGlobalStats   the statistics did not come from src, so the sums do not enter diff_src
//     kAffineVaries  scale varies along a row
//     kIsPerChannel  a statistic has one scale, which the sums leave out. They are then diff_shift and diff_scale
//     kIsPersistent  each position of a row has its own scale. The grid is persistent, and each thread sums the two
//                    gradients of its positions over many rows. It writes them as partial sums
//     kIsSegmented   a row is several channels, and a segmented reduction writes the two gradients as partial sums.
//                    The channels' vectors come in segments of `segment`, unless the channels end inside vectors
#include "reduce/skeleton.cuh"
#include "reduce/normalization.cuh"

using namespace normalization;

static_assert((!kIsPersistent && !kIsSegmented) || (kPass == kSinglePass && !kIsPeeled));

using PerPosition = Array<Real, kVectors * kVectorPositions>;

// Index 0 numbers the segments of a channel.
template <class Shift, class Scale>
PRIMS_INLINE void store_segments(const Tile& tile, const PerElement& dy, const PerElement& normal, u32 segment,
                                 const Shift& diff_shift, const Scale& diff_scale) {
    Array<Real, 2 * kVectors> sums = {};
    unrolled<kInVectors>([&](int i) {
        sums[i / kVectorSize] += dy[i];
        sums[kVectors + i / kVectorSize] += dy[i] * normal[i];
    });
    sums = tile.row.rows.teams.within_warp(sums, reduce::Add(), segment);
    unrolled<kVectors>([&](int v) {
        if (!tile.row.exists || !tile.has_vector(v) || (tile.row.member & (segment - 1)) != 0) return;
        At at = tile.vector_at(v);
        at[0] = u32(at[kLast]) / kVectorSize >> __popc(segment - 1);
        write_vector(diff_shift, at, Array<Real, 1>{sums[v]});
        write_vector(diff_scale, at, Array<Real, 1>{sums[kVectors + v]});
    });
}

// For channels that end inside vectors. A vector's sums before and after that end pass through shared memory, and a
// thread adds up each channel's. The whole block must call it.
template <class Shift, class Scale>
PRIMS_INLINE void store_channels(const Tile& tile, const PerElement& dy, const PerElement& normal,
                                 const Shift& diff_shift, const Scale& diff_scale) {
    struct alignas(2 * sizeof(Real)) Pair { Real shift, scale; };
    const Row& row = tile.row;
    const u32 group = row.rows.group(), extent = diff_shift.sharing.size;
    Pair* before = dynamic_shared<Pair>() + row.rows.slot() * group * kVectors;
    Pair* after = before + blockDim.x * kVectors;
    unrolled<kVectors>([&](int v) {
        const u32 left = diff_shift.left(tile.vector_at(v));
        Pair first = {}, second = {};
        unrolled<kVectorSize>([&](int i) {
            const Real g = dy[v * kVectorSize + i], x = normal[v * kVectorSize + i];
            if (i == 0 || i < left) first.shift += g, first.scale += g * x;
            else second.shift += g, second.scale += g * x;
        });
        before[tile.position(v)] = first, after[tile.position(v)] = second;
    });
    sync_block();
    At at = row.at;
    for (u32 channel = row.member; row.exists && channel * extent < row.positions * kVectorSize; channel += group) {
        const u32 begin = channel * extent;
        Pair sums = begin % kVectorSize ? after[begin / kVectorSize] : Pair{};
        for (u32 position = ceil_div(begin, u32(kVectorSize)); position * kVectorSize < begin + extent; ++position)
            sums.shift += before[position].shift, sums.scale += before[position].scale;
        at[kLast] = channel;
        diff_shift.tensor.store(at, sums.shift), diff_scale.tensor.store(at, sums.scale);
    }
}

template <class Shift, class Scale>
PRIMS_INLINE void store_partial_sums(const Tile& tile, const PerElement& dy, const PerElement& normal, u32 segment,
                                     const Shift& diff_shift, const Scale& diff_scale) {
    if constexpr (kIsSegmented && kIsGiven<Shift>) {
        if constexpr (reduce::kIsShared<decltype(diff_shift.output)>)
            store_channels(tile, dy, normal, diff_shift.output, diff_scale.output);
        else store_segments(tile, dy, normal, segment, diff_shift, diff_scale);
    }
}

PRIMS_ROW_KERNEL prims_normalization_backward_kernel(
    DiffDst diff_dst, Src src, Workspace workspace, Scale scale, Means means, Variances variances, Sums sums,
    Products products, DiffSrc diff_src, DiffSrc1 diff_src1, DiffShift diff_shift, DiffScale diff_scale, Real eps,
    Real inverse_length, u32 segment, Rows rows) {
    PerPosition shift_sums = {}, scale_sums = {};
    const auto differentiate = [&](const Row& row) {
        const Operand<kAffineVaries, Scale> scales(row, scale, 1);
        const PerRow mean = row.load(means), variance = row.load(variances);
        PerRow sum = row.load(sums), product = row.load(products);
        for_each_tile(row, [&](const Tile& tile) {
            const PerElement arriving = tile.load(diff_dst), x = tile.load(src), mask = tile.load(workspace, 1);
            const auto gamma = scales.on(tile);
            const PerRow rstd = per_row([&](int i) { return rstd_of(variance[i], eps); });
            const PerElement dy = per_element([&](int i) { return masked(arriving[i], mask[i]); });
            const PerElement normal = per_element([&](int i) { return (unfused(src, x[i]) - mean[i]) * rstd[i]; });
            if (kIsPersistent && row.exists) {
                unrolled<kInVectors>([&](int i) {
                    shift_sums[i / kVectorRows] += dy[i];
                    scale_sums[i / kVectorRows] += dy[i] * normal[i];
                });
            }
            store_partial_sums(tile, dy, normal, segment, diff_shift, diff_scale);
            const PerElement g = per_element([&](int i) { return kIsPerChannel ? dy[i] : dy[i] * gamma[i]; });
            if constexpr (kPass == kSinglePass && (kIsPerChannel || !kGlobalStats)) {
                sum = tile.fold(reduce::Add(), [&](int i) { return g[i]; });
                product = tile.fold(reduce::Add(), [&](int i) { return g[i] * normal[i]; });
                row.all_reduce_sums(sum, product);
            }
            const PerRow offset = per_row([&](int i) { return kIsGiven<Means> ? sum[i] * inverse_length : 0; });
            const PerRow slope = per_row([&](int i) { return product[i] * inverse_length; });
            tile.store(diff_src1, dy);
            tile.store(diff_src, per_element([&](int i) {
                const Real projected = kGlobalStats ? g[i] : g[i] - offset[i] - normal[i] * slope[i];
                return projected * (kIsPerChannel ? rstd[i] * gamma[i] : rstd[i]);
            }));
        });
        if (kIsPerChannel && row.split == 0) row.store(diff_shift, sum), row.store(diff_scale, product);
    };

    if constexpr (!kIsPersistent) {
        differentiate(my_row(rows));
    } else {
        pdl_prologue();
        const u32 first = rows.cluster_of(blockIdx.x), step = rows.cluster_of(gridDim.x);
        for (u32 block = first; block < rows.blocks.size; block += step) {
            // The accumulators leave too few threads to keep memory busy, so the next rows are prefetched.
            if (block + step < rows.blocks.size) {
                const Row next(rows, block + step, 0);
                Tile{next, 0}.prefetch(diff_dst), Tile{next, 0}.prefetch(src);
                // On an H100 this gains 7% with several rows in a block, and loses up to 4% otherwise.
                if (kIsInner && rows.per_block() > 1) next.prefetch(means), next.prefetch(variances);
            }
            differentiate(Row(rows, block, 0));
        }
        const Row row(rows, first, first * rows.per_block() + rows.slot());
        const Tile tile{row, 0};
        unrolled<kVectors>([&](int v) {
            if (!row.exists || !tile.has_vector(v)) return;
            const At at = tile.vector_at(v);
            const int start = v * kVectorPositions;
            write_vector(diff_shift, at, array_of<kVectorPositions>([&](int i) { return shift_sums[start + i]; }));
            write_vector(diff_scale, at, array_of<kVectorPositions>([&](int i) { return scale_sums[start + i]; }));
        });
    }
}
