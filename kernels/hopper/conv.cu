// Channels-last forward convolution on Hopper, as an implicit GEMM. The rows are the output pixels of all images, the
// columns a group's output channels, and the batch is the groups.
//
// Generated: the loaders Rows and Columns; Epilogue; Extras; kSpatialRank.
#include "hopper/product.cuh"

struct Result {
    conditional<kBulk, TensorMap, Absent> map;
    u32 group_channels;
    Array<u32, kSpatialRank> sizes;

    PRIMS_INLINE Coordinates<3> box(int group, int pixel, int channel) const { return {channel, pixel, group}; }

    PRIMS_INLINE Index<2 + kSpatialRank> index(u32 group, u32 pixel, u32 channel) const {
        Index<2 + kSpatialRank> at;
#pragma unroll
        for (int axis = kSpatialRank - 1; axis >= 0; --axis) at[2 + axis] = pixel % sizes[axis], pixel /= sizes[axis];
        at[0] = pixel;
        at[1] = group * group_channels + channel;
        return at;
    }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
conv(const __grid_constant__ Rows rows, const __grid_constant__ Columns columns, const __grid_constant__ Result result,
     const __grid_constant__ Epilogue epilogue, const __grid_constant__ Schedule schedule,
     const __grid_constant__ Extras extras) {
    product(rows, columns, result, epilogue, schedule, extras);
}
