// Normalization in a single pass, which finds each row's statistics, or as the apply pass on known statistics.
//
// A single pass leaves out the rare rows on which the plain sums fail, and then reads those again.
//
// Generated: the inputs Src, Src1, Scale, Shift, Means, and Variances or Rstds; the outputs Dst, Workspace, NewMeans,
// NewVariances; kRms, kRelu; kAffineVaries, which says that scale and shift vary along a row.
#include "reduce/quantizing.cuh"
#include "reduce/normalization.cuh"

using namespace normalization;

constexpr int kFirstBlocks = 128;  // about one for each SM. They would wait for scale and shift after their sums
constexpr bool kHasRoom = kPass == kSinglePass && kCount <= 16;  // to hold those two while it sums

struct Centred {
    PerElement values;
    PerRow mean, variance, rstd;
};

// The textbook's two sums, which serve every ordinary row.
PRIMS_INLINE Centred centre(const Tile& tile, const Src& src, Real eps, Real length) {
    const PerElement x = tile.load(src);
    const PerRow sum = kRms ? each_row(0) : tile.total(reduce::Add(), [&](int i) { return x[i]; });
    const PerRow mean = per_row([&](int i) { return kRms ? 0 : sum[i] / length; });
    const PerElement d = per_element([&](int i) { return x[i] - mean[i]; });
    const PerRow squares = tile.total(reduce::Add(), [&](int i) { return d[i] * d[i]; });
    const PerRow variance = per_row([&](int i) { return squares[i] / length; });
    return {d, mean, variance, per_row([&](int i) { return math::rsqrt(variance[i] + eps); })};
}

// Whether a sum overflowed, or the deviations are so small beside the mean that its rounding errors would show.
PRIMS_INLINE bool is_ill_conditioned(Real mean, Real variance) {
    return !(variance < math::infinity<Real>() && (mean == 0 || mean * mean < 0x1p12f * variance));
}

// For such rows. The mean is summed relative to the first element, which makes it exact for a constant row.
PRIMS_INLINE Centred centre_carefully(const Tile& tile, const Src& src, Real eps, Real length) {
    const PerElement x = tile.load(src);
    const PerRow first = kRms ? each_row(0) : tile.row.load(src);
    const PerRow offset = tile.total(reduce::Add(), [&](int i) { return unfused(src, x[i]) - unfused(src, first[i]); });
    const PerRow mean = per_row([&](int i) { return kRms ? 0 : unfused(src, first[i]) + offset[i] / length; });
    const PerElement d = per_element([&](int i) { return unfused(src, x[i]) - mean[i]; });
    PerRow sum = tile.fold(reduce::Add(), [&](int i) { return kRms ? 0 : d[i]; });
    PerRow squares = tile.fold(reduce::Add(), [&](int i) { return d[i] * d[i]; });
    PerRow shrunk = tile.fold(reduce::Add(), [&](int i) { return shrunk_square(d[i]); });
    tile.row.all_reduce_sums(sum, squares, shrunk);
    const auto moments = [&](int i) { return Moments<Real>(length, sum[i], squares[i], shrunk[i]); };
    return {per_element([&](int i) { return d[i] - moments(i).correction; }),
            per_row([&](int i) { return mean[i] + moments(i).correction; }),
            per_row([&](int i) { return moments(i).variance(); }),
            per_row([&](int i) { return moments(i).rstd(eps); })};
}

PRIMS_ROW_KERNEL prims_normalization_kernel(Src src, Src1 src1, Scale scale, Shift shift, Means means,
                                            Variances variances, Rstds rstds, Dst dst, Workspace workspace,
                                            NewMeans new_means, NewVariances new_variances, Real eps, Real length,
                                            Rows rows) {
    const auto normalize = [&](Row& row, auto centre_tile) {
        const Operand<kAffineVaries, Scale> scales(row, scale, 1);
        const Operand<kAffineVaries, Shift> shifts(row, shift);
        for_each_tile(row, [&](const Tile& tile) {
            decltype(scales.on(tile)) gamma;
            decltype(shifts.on(tile)) beta;
            if (kHasRoom) gamma = scales.on(tile), beta = shifts.on(tile);
            else if (kPass == kSinglePass && blockIdx.x < kFirstBlocks) scales.prefetch(tile), shifts.prefetch(tile);
            const Centred x = centre_tile(tile);
            if (!kHasRoom) gamma = scales.on(tile), beta = shifts.on(tile);
            const PerElement other = tile.load(src1), y = per_element([&](int i) {
                Real value = kAffineVaries ? x.values[i] * x.rstd[i] * gamma[i] : x.values[i] * (x.rstd[i] * gamma[i]);
                if (kIsGiven<Shift>) value += beta[i];
                return kIsGiven<Src1> ? value + other[i] : value;
            });
            tile.store(workspace, per_element([&](int i) { return y[i] > 0; }));
            store_result(tile, dst, per_element([&](int i) { return activated<kRelu>(y[i]); }));
            row.store(new_means, x.mean), row.store(new_variances, x.variance);
        });
    };

    Row row = my_row(rows);
    if constexpr (kPass == kSinglePass) {
        bool is_left = false;
        normalize(row, [&](const Tile& tile) {
            const Centred x = centre(tile, src, eps, length);
            is_left = any_row([&](int i) { return is_ill_conditioned(x.mean[i], x.variance[i]); });
            row.exists &= !is_left;
            return x;
        });
        // The sums hold barriers, so a block goes back together, but stores only the rows that it has left.
        if (!(rows.per_block() == 1 ? is_left : __syncthreads_or(is_left))) return;
        // `splits` is 1. If the compiler knew that, it would keep the first attempt's addresses, and spill.
        Row again(rows, rows.cluster_of(blockIdx.x) * rows.splits, 0);
        again.member *= rows.splits, again.exists &= is_left;
        normalize(again, [&](const Tile& tile) { return centre_carefully(tile, src, eps, length); });
    } else {
        const PerRow mean = row.load(means), variance = row.load(variances), given = row.load(rstds);
        normalize(row, [&](const Tile& tile) {
            const PerElement x = tile.load(src), d = per_element([&](int i) { return unfused(src, x[i]) - mean[i]; });
            const PerRow rstd = kIsGiven<Rstds> ? given : per_row([&](int i) { return rstd_of(variance[i], eps); });
            return Centred{d, mean, variance, rstd};
        });
    }
}
