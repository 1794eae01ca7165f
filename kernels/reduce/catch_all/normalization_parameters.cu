// The catch-all gradients of a normalization by its scale and its shift: a group of threads sums each channel.
//
// Generated: the inputs DiffDst, Src, Workspace, Means, Variances; the outputs DiffScale, DiffShift.
#include "reduce/catch_all/normalization.cuh"

extern "C" __global__ void __launch_bounds__(kLargestRowGroup, 1)
prims_parameter_gradients(DiffDst diff_dst, Src src, Workspace workspace, Means means, Variances variances,
                          DiffScale diff_scale, DiffShift diff_shift, Real eps, Members members, i64 channels,
                          Rows rows, i64 length, int group_size) {
    for_each_row(rows, length, group_size, [&](const Row<At>& row) {
        const auto dy = [&](const At& at) { return masked(read(diff_dst, at), read(workspace, at, 1)); };
        const Real sum = row.reduce(reduce::Add(), [&](i64 i) { return dy(members.locate(row.at, i)); });
        const Real product = row.reduce(reduce::Add(), [&](i64 i) {
            const At at = members.locate(row.at, i);
            At statistic = at;
            if constexpr (kHasGroups) statistic[1] /= channels;
            const Real centred = read(src, at) - read(means, statistic);
            return dy(at) * (centred * rstd_of(read(variances, statistic), eps));
        });
        if (row.exists && row.member == 0) write(diff_scale, row.at, product), write(diff_shift, row.at, sum);
    });
}
