// Unrolled resampling by a ratio of small numbers, in every pass: a thread computes one register tile.
//
// Clamping a coordinate to the image reads what a mirror at its edge would show. The weights are symmetric, so the
// adjoint of that is a mirror too, and tiles at the edges need no weights of their own in either pass.
//
// Generated: Input (src or diff_dst), Epilogue, Grid; Outputs, a TileStore; the ratio in lowest terms, Before and
// After; kMaxThreads, kBlocksPerSm, kForward, kLinear.
#include "stencil/register_tile.cuh"

using namespace stencil;
using Real = Epilogue::Real;
using Tile = Outputs::Sizes;

// The weight of element i of src in element o of dst, on an axis without ends. Not positive if they do not meet.
PRIMS_INLINE Real weight(int axis, int i, int o) {
    const Scaling<PlainDivisor<s32>> scaling = {{2 * Before::on(axis)}, {2 * After::on(axis)}, Before::on(axis)};
    const int point = scaling.dst_centre(o), depth = point - i * scaling.unit();
    return kLinear ? Real(scaling.share(i, point)) / scaling.unit() : 0 <= depth && depth < scaling.unit();
}

PRIMS_INLINE auto resampled(const Array<Real, Input::Sizes::kProduct>& inputs) {
    return separable<Input::Sizes, Tile>(inputs, [](int axis, int to, auto row) {
        Real sum = 0;
        bool is_first = true;  // that term is not added to 0, which would cost an instruction and the sign of -0
#pragma unroll
        for (int i = 0; i < Input::Sizes::on(axis); ++i) {
            const int from = i - Input::Halos::on(axis);
            const Real share = kForward ? weight(axis, from, to) : weight(axis, to, from);
            if (share <= 0) continue;
            sum = is_first ? share * row(i) : sum + share * row(i);
            is_first = false;
        }
        return sum;
    });
}

extern "C" __global__ void __launch_bounds__(kMaxThreads, kBlocksPerSm)
prims_resampling_unrolled(Input input, Epilogue epilogue, Grid grid) {
    Outputs::for_each_tile(grid, epilogue, [&](const Coord<Tile::kRank>& tile) {
        return resampled(input.load<Edge::kMirror, Real>(tile));
    });
}
