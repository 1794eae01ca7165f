// The catch-all convolution's wgrad: a team of threads sums one element over the images and positions of dst.
//
// Generated: Src, DiffDst, Geometry, Epilogue, Outputs, Positions (one channel of dst); the accumulator's type Acc.
#include "common/rows.cuh"

extern "C" __global__ void prims_conv_wgrad(Src src, DiffDst diff_dst, Geometry conv, Epilogue epilogue,
                                            Outputs outputs, Positions positions, int team) {
    sum_each_output<Acc>(outputs, epilogue, positions, team, [&](const Outputs::At& at) {
        return [&, weight = conv.weight_at(at)](Positions::At in_dst) {
            Positions::At in_src = in_dst;
            in_src[1] = conv.src_channel(weight);
            in_dst[1] = conv.dst_channel(weight);
            return conv.to_src(in_src, weight.tap) ? src.load<Acc>(in_src) * diff_dst.load<Acc>(in_dst) : Acc(0);
        };
    });
}
