// The statistics pass of a normalization's gradient: the sums of g = scale * diff_dst and of g * normalized src.
//
// Without Variances it adds up such pairs of sums instead, which then arrive as diff_dst and src.
//
// Generated: the inputs DiffDst, Src, Workspace, Scale, Means, Variances; the outputs Sums, Products; kAffineVaries and
// kStatisticsVary, which say what varies along a row.
#include "reduce/skeleton.cuh"
#include "reduce/normalization.cuh"

using namespace normalization;

PRIMS_ROW_KERNEL prims_normalization_backward_sums_kernel(DiffDst diff_dst, Src src, Workspace workspace, Scale scale,
                                                          Means means, Variances variances, Sums sums,
                                                          Products products, Real eps, Rows rows) {
    const Row row = my_row(rows);
    const Operand<kAffineVaries, Scale> scales(row, scale, 1);
    const Operand<kStatisticsVary, Means> row_means(row, means);
    const Operand<kStatisticsVary, Variances> row_variances(row, variances);
    PerRow sum = each_row(0), product = each_row(0);
    for_each_tile(row, [&](const Tile& tile) {
        const PerElement dy = tile.load(diff_dst), x = tile.load(src), mask = tile.load(workspace, 1);
        const auto gamma = scales.on(tile);
        const auto mean = row_means.on(tile);
        const auto variance = row_variances.on(tile);
        const PerElement g = per_element([&](int i) { return masked(dy[i], mask[i]) * gamma[i]; });
        const PerRow first = tile.fold(reduce::Add(), [&](int i) { return g[i]; });
        const PerRow second = tile.fold(reduce::Add(), [&](int i) {
            if (!kIsGiven<Variances>) return x[i] * gamma[i];
            return g[i] * ((unfused(src, x[i]) - mean[i]) * rstd_of(variance[i], eps));
        });
        sum = per_row([&](int i) { return sum[i] + first[i]; });
        product = per_row([&](int i) { return product[i] + second[i]; });
    });
    row.all_reduce_sums(sum, product);
    row.store(sums, sum);
    row.store(products, product);
}
