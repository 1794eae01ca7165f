// Zero-point compensation for the weights: the sum of the input under each window, in each group.
//
// kTeam lanes share a sum, and each takes vectors of kVectorSize channels. L1 serves what neighbouring windows share.
//
// Generated: Input, Sums, Geometry; Pixels, the space of the sums; kIsFprop; kTeam; kVectorSize.
#include "common/tensor.cuh"

extern "C" __global__ void prims_window_sums(Input input, Sums sums, Geometry conv, Pixels pixels) {
    const i64 number = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / kTeam;
    const int channels = kIsFprop ? conv.group_inputs : conv.group_outputs, lane = threadIdx.x % kTeam;
    const Geometry::At at = pixels.locate(minimum(number, pixels.count - 1));
    let_next_kernel_start();
    wait_for_previous_kernel();

    s32 sum = 0;
    Geometry::Spatial tap = {};
    do {
        Geometry::At pixel = at;
        if (!(kIsFprop ? conv.to_src(pixel, tap) : conv.to_dst(pixel, tap))) continue;
#pragma unroll 4
        for (int channel = lane * kVectorSize; channel < channels; channel += kTeam * kVectorSize) {
            pixel[1] = at[1] * channels + channel;
            for (s32 value : input.load_run<s32, kVectorSize>(pixel, kVectorSize).items) sum += value;
        }
    } while (conv.advance(tap));
#pragma unroll
    for (int distance = kTeam / 2; distance > 0; distance /= 2) sum += shuffle_xor(sum, distance);
    if (lane == 0 && number < pixels.count) sums.store(at, sum);
}
