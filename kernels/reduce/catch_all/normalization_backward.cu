// The catch-all gradient of a normalization by src: a group of threads passes over what each statistic covers, for two
// sums and its results.
//
// Generated: the inputs DiffDst, Src, Workspace, Scale, Means, Variances; the outputs DiffSrc, DiffSrc1; kGlobalStats.
#include "reduce/catch_all/normalization.cuh"

extern "C" __global__ void __launch_bounds__(kLargestRowGroup, 1)
prims_normalization_gradient(DiffDst diff_dst, Src src, Workspace workspace, Scale scale, Means means,
                             Variances variances, DiffSrc diff_src, DiffSrc1 diff_src1, Real eps, Members members,
                             i64 channels, Rows rows, i64 length, int group_size) {
    for_each_row(rows, length, group_size, [&](const Row<At>& row) {
        const auto index = [&](i64 i) { return covered(members, row.at, i, channels); };
        const Real mean = row.exists ? read(means, row.at) : 0;
        const Real rstd = rstd_of(row.exists ? read(variances, row.at) : 0, eps);
        const auto dy = [&](i64 i) { return masked(read(diff_dst, index(i)), read(workspace, index(i), 1)); };
        const auto g = [&](i64 i) { return dy(i) * read(scale, index(i), 1); };
        const auto normal = [&](i64 i) { return (read(src, index(i)) - mean) * rstd; };
        Real offset = 0, slope = 0;
        if (!kGlobalStats && kIsGiven<Means>) offset = row.reduce(reduce::Add(), g) / length;
        if (!kGlobalStats) slope = row.reduce(reduce::Add(), [&](i64 i) { return g(i) * normal(i); }) / length;
        row.for_each(0, row.length, [&](i64 i) {
            write(diff_src1, index(i), dy(i));
            write(diff_src, index(i), (kGlobalStats ? g(i) : g(i) - offset - normal(i) * slope) * rstd);
        });
    });
}
