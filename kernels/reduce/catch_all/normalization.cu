// The catch-all normalization: a group of threads passes over what each statistic covers, for its mean, its variance
// and its results.
//
// Generated: the inputs Src, Src1, Scale, Shift, Means, Variances; the outputs Dst, Workspace, NewMeans, NewVariances;
// kRms and kRelu.
#include "reduce/catch_all/normalization.cuh"

extern "C" __global__ void __launch_bounds__(kLargestRowGroup, 1)
prims_normalize(Src src, Src1 src1, Scale scale, Shift shift, Means means, Variances variances, Dst dst,
                Workspace workspace, NewMeans new_means, NewVariances new_variances, Real eps, Members members,
                i64 channels, Rows rows, i64 length, int group_size) {
    for_each_row(rows, length, group_size, [&](const Row<At>& row) {
        const auto index = [&](i64 i) { return covered(members, row.at, i, channels); };
        Real mean = row.exists ? read(means, row.at) : 0, variance = row.exists ? read(variances, row.at) : 0;
        Real correction = 0, rstd = rstd_of(variance, eps);
        const auto deviation = [&](i64 i) { return read(src, index(i)) - mean; };
        if constexpr (!kIsGiven<Variances>) {
            if (!kRms) {  // relative to the first element, the mean of a constant row is exact
                if (row.length) mean = read(src, index(0));
                mean += row.reduce(reduce::Add(), deviation) / length;
            }
            const Real sum = kRms ? 0 : row.reduce(reduce::Add(), deviation);
            const Real squares = row.reduce(reduce::Add(), [&](i64 i) { return deviation(i) * deviation(i); });
            const Real shrunk = row.reduce(reduce::Add(), [&](i64 i) { return shrunk_square(deviation(i)); });
            const Moments<Real> moments(length, sum, squares, shrunk);
            correction = moments.correction, variance = moments.variance(), rstd = moments.rstd(eps);
        }
        row.for_each(0, row.length, [&](i64 i) {
            const At at = index(i);
            const Real y = (deviation(i) - correction) * rstd * read(scale, at, 1) + read(shift, at) + read(src1, at);
            write(workspace, at, y > 0);
            write(dst, at, activated<kRelu>(y));
        });
        if (!row.exists || row.member != 0) return;
        write(new_means, row.at, mean + correction), write(new_variances, row.at, variance);
    });
}
