// Zero-point compensation: tabulates the sum over a window of the activation's zero point times the weight.
//
// Padding is a real zero and adds nothing, so windows on the border each have their own sum.
// "conv/zero_point_table.cuh" says which the table holds. A block computes one channel of the result.
//
// Generated: Weights, ZeroPoint, Table, Geometry; the spaces Taps and Entries (the table's spatial axes); kSpatialRank;
// kIsFprop; kThreads; kSlices, the teams that share the channels of one tap.
#include "conv/zero_point_table.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
prims_zero_point_table(Weights weights, ZeroPoint zero_point, Table table, Geometry conv, Taps taps, Entries entries,
                       Array<Border, kSpatialRank> borders) {
    i64* slice_sums = dynamic_shared<i64>();
    const i64 channel = blockIdx.x;
    const u32 outputs = kIsFprop ? conv.group_outputs : conv.group_inputs;
    const u32 inputs = kIsFprop ? conv.group_inputs : conv.group_outputs;
    const u32 group = blockIdx.x / outputs, output = blockIdx.x % outputs;
    constexpr int kTeam = 32;
    let_next_kernel_start();
    wait_for_previous_kernel();

    for (int first = 0; first < taps.count * kSlices; first += kThreads / kTeam) {
        const int slice = first + threadIdx.x / kTeam, tap = slice / kSlices, lane = threadIdx.x % kTeam;
        const Taps::At place = taps.locate(tap);
        i64 sum = 0;
#pragma unroll 4
        for (u32 input = slice % kSlices * kTeam + lane; tap < taps.count && input < inputs; input += kSlices * kTeam) {
            const Geometry::Weight weight = {group, kIsFprop ? output : input, kIsFprop ? input : output, place};
            sum += weights.load<i64>(conv.index_of(weight)) * zero_point.load<s32>(Index<1>{group * inputs + input});
        }
#pragma unroll
        for (int distance = kTeam / 2; distance > 0; distance /= 2) sum += shuffle_xor(sum, distance);
        if (lane == 0 && tap < taps.count) slice_sums[slice] = sum;
    }
    sync_block();

    for (i64 entry = threadIdx.x; entry < entries.count; entry += kThreads) {
        const Entries::At spatial = entries.locate(entry);
        Geometry::At at = {0, channel}, own = at;
#pragma unroll
        for (int i = 0; i < kSpatialRank; ++i)
            at[2 + i] = spatial[i], own[2 + i] = borders[i].pixel(spatial[i], kIsFprop ? 1 : conv.stride[i]);
        Geometry::Spatial tap = {};
        i64 sum = 0;
        for (int number = 0; number < taps.count; ++number, conv.advance(tap)) {
            Geometry::At pixel = own;
            if (!(kIsFprop ? conv.to_src(pixel, tap) : conv.to_dst(pixel, tap))) continue;
#pragma unroll
            for (int slice = 0; slice < kSlices; ++slice) sum += slice_sums[number * kSlices + slice];
        }
        table.store(at, f64(sum));
    }
}
