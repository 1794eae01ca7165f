// Separable linear resampling, channels-first, in every pass: a block computes a few rows of kVectorSize channels.
//
// It resamples every axis but the last from global into shared memory, and then the last from there. So loads and
// stores in global memory are all side by side, and an output costs the sum of the axes' taps and not their product.
//
// Generated: Input (src or diff_dst), Epilogue, Grid; Quotient, the divisor's type; kAxes, kVectorSize, kMaxThreads,
// kBlocksPerSm, kForward, kLinear.
#include "stencil/resampling.cuh"

using namespace stencil;
using Real = Epilogue::Real;
using Geometry = Box<ResamplingAxis<Quotient, Real, kForward, kLinear>, kAxes, 1>;  // two taps would spill
using At = Geometry::At;

constexpr int kRowAxis = kAxes, kColumnAxis = kAxes + 1;

struct BlockTile {
    FastDivisor<s32> input_width, output_width;
    s32 height;
};

// The block's rows at the input's width. The channels are split into vectors, and each has a plane of its own.
struct Rows {
    static constexpr int kVector = kVectorLength<Real>;
    static_assert(kVectorSize % kVector == 0, "a thread's channels are whole 16-byte vectors");

    s32 first, width, area;

    PRIMS_INLINE Real* address(const At& at, int channel) const {
        const s32 position = (s32(at[kRowAxis]) - first) * width + s32(at[kColumnAxis]);
        return dynamic_shared<Real>() + position * kVector + channel * area;
    }

    PRIMS_INLINE void store_run(const At& at, const Array<Real, kVectorSize>& vec) const {
        const auto vectors = bit_cast<Array<Array<Real, kVector>, kVectorSize / kVector>>(vec);
#pragma unroll
        for (int i = 0; i < kVectorSize / kVector; ++i) store_vector(address(at, i * kVector), vectors[i]);
    }

    template <class, int>
    PRIMS_INLINE Array<Real, kVectorSize> load_run(const At& at, int) const {
        Array<Array<Real, kVector>, kVectorSize / kVector> vectors;
#pragma unroll
        for (int i = 0; i < kVectorSize / kVector; ++i)
            vectors[i] = load_vector<Array<Real, kVector>>(address(at, i * kVector));
        return bit_cast<Array<Real, kVectorSize>>(vectors);
    }
};

extern "C" __global__ void __launch_bounds__(kMaxThreads, kBlocksPerSm)
prims_resampling_separable(Input input, Geometry box, Epilogue epilogue, BlockTile block, Grid grid) {
    const Coord<kAxes + 2> tile = grid.claim(blockIdx.x);
    const Rows rows = {tile[kRowAxis] * block.height, block.input_width.size, block.height * block.input_width.size};
    const s32 height = minimum(block.height, grid.dims[kRowAxis] - rows.first);
    const int count = minimum(grid.dims[1] - tile[1] * kVectorSize, kVectorSize);

    const auto for_each_position = [&](const FastDivisor<s32>& width, auto visit) {
        At at = {u32(tile[0]), u32(tile[1] * kVectorSize), u32(tile[2])};
#pragma unroll 1
        for (s32 i = threadIdx.x; i < height * width.size; i += blockDim.x) {
            const s32 row = width.divide(i);
            at[kRowAxis] = u32(rows.first + row), at[kColumnAxis] = u32(i - row * width.size);
            visit(at);
        }
    };
    for_each_position(block.input_width, [&](const At& at) {
        rows.store_run(at, box.weighted_sum<kVectorSize, 0, kAxes - 1>(input, at, count));
    });
    sync_block();
    for_each_position(block.output_width, [&](const At& at) {
        const auto sums = box.weighted_sum<kVectorSize, kAxes - 1>(rows, at, count);
        store_run(epilogue.output, at, epilogue.apply(sums, at, count), count);
    });
}
