// A convolution's diff_bias: a team of threads sums one channel of diff_dst.
//
// Generated: DiffDst, Epilogue, Outputs, Positions (one channel of dst); the accumulator's type Acc.
#include "common/rows.cuh"

extern "C" __global__ void prims_conv_bias(DiffDst diff_dst, Epilogue epilogue, Outputs outputs, Positions positions,
                                           int team) {
    sum_each_output<Acc>(outputs, epilogue, positions, team, [&](const Outputs::At& at) {
        return [&, channel = at[0]](Positions::At in_dst) {
            in_dst[1] = channel;
            return diff_dst.load<Acc>(in_dst);
        };
    });
}
