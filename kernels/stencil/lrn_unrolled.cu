// Unrolled local response normalization over a small window, forward and backward: a thread computes one register tile.
//
// Generated: Src, DiffDst (or Absent), Epilogue, Grid; Outputs, a TileStore; Radii; kMaxThreads, kBlocksPerSm.
#include "stencil/lrn.cuh"
#include "stencil/register_tile.cuh"

using namespace stencil;
using Real = Epilogue::Real;
using Tile = Outputs::Sizes;
using Values = Array<Real, Tile::kProduct>;

// Both shrink a tile by a radius on every side.
template <class From, class To>
PRIMS_INLINE auto window_sums(const Array<Real, From::kProduct>& values) {
    return separable<From, To>(values, [](int axis, int o, auto row) {
        // Two neighbours share all but one term, and that sum shares its pairs with the next two's.
        const int radius = Radii::on(axis), shared = o | 1;
        if (radius == 0) return row(o);
        Real sum = row(shared) + row(shared + 1);
#pragma unroll
        for (int i = 2; i < 2 * radius; i += 2) sum += row(shared + i) + row(shared + i + 1);
        return sum + row(o == shared ? o + 2 * radius : o);
    });
}

template <class From, class To>
PRIMS_INLINE auto centres(const Array<Real, From::kProduct>& values) {
    return separable<From, To>(values, [](int axis, int o, auto row) { return row(o + Radii::on(axis)); });
}

using Constants = Lrn<Real>;

template <class To>
PRIMS_INLINE auto bases(Array<Real, Src::Sizes::kProduct> x, const Constants& lrn) {
#pragma unroll
    for (int i = 0; i < Src::Sizes::kProduct; ++i) x[i] *= x[i];
    auto sums = window_sums<Src::Sizes, To>(x);
#pragma unroll
    for (int i = 0; i < To::kProduct; ++i) sums[i] = lrn.base(sums[i]);
    return sums;
}

template <class DiffDst>
PRIMS_INLINE Values compute(const Src& src, const DiffDst& diff_dst, const Coord<Tile::kRank>& tile,
                            const Constants& lrn) {
    const auto wide = src.load<Edge::kFill>(tile, Real(0));
    if constexpr (!kIsGiven<DiffDst>) {
        const Values base = bases<Tile>(wide, lrn);
        Values y = centres<Src::Sizes, Tile>(wide);
#pragma unroll
        for (int i = 0; i < Tile::kProduct; ++i) y[i] = lrn.normalized(y[i], base[i]);
        return y;
    } else {
        using Near = typename DiffDst::Sizes;
        auto direct = diff_dst.template load<Edge::kFill>(tile, Real(0));
        const auto base = bases<Near>(wide, lrn), near = centres<Src::Sizes, Near>(wide);
        Array<Real, Near::kProduct> terms;
#pragma unroll
        for (int i = 0; i < Near::kProduct; ++i) lrn.split_gradient(direct[i], near[i], base[i], direct[i], terms[i]);
        const Values x = centres<Near, Tile>(near), crossed = window_sums<Near, Tile>(terms);
        Values dx = centres<Near, Tile>(direct);
#pragma unroll
        for (int i = 0; i < Tile::kProduct; ++i) dx[i] = lrn.gradient(dx[i], x[i], crossed[i]);
        return dx;
    }
}

extern "C" __global__ void __launch_bounds__(kMaxThreads, kBlocksPerSm)
prims_lrn_unrolled(Src src, DiffDst diff_dst, Constants lrn, Epilogue epilogue, Grid grid) {
    Outputs::for_each_tile(grid, epilogue, [&](const auto& tile) { return compute(src, diff_dst, tile, lrn); });
}
