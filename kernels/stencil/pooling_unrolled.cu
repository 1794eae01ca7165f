// Unrolled pooling over a small window, in every pass: a thread computes one register tile.
//
// Generated: Input (src or diff_dst), Workspace (a Tensor forward, a TileLoader backward, or Absent), Epilogue, Grid;
// Outputs, a TileStore; the window's Taps, Strides, Dilations and Lows; kMaxThreads, kBlocksPerSm, kForward, kMax.
#include "stencil/register_tile.cuh"

using namespace stencil;
using Real = Epilogue::Real;
using Tile = Outputs::Sizes;
using Inputs = Input::Sizes;

constexpr int kRank = Tile::kRank;
using Values = Array<Real, Tile::kProduct>;
using Counted = Array<Range<s32>, kRank>;

// The channels are pooled too, by a window of one tap.
PRIMS_INLINE Window<PlainDivisor<s32>> window(int axis) {
    return {Taps::on(axis), Lows::on(axis), {Strides::on(axis)}, {Dilations::on(axis)}};
}

// Where in the input tile the element is that output o meets through `tap`, or -1 if there is none.
PRIMS_INLINE int input_index(int axis, int o, int tap) {
    if (kForward) return window(axis).position(o, tap) + Input::Halos::on(axis);
    const int distance = o - window(axis).position(0, tap);
    return distance % Strides::on(axis) ? -1 : distance / Strides::on(axis) + Input::Halos::on(axis);
}

// Combines, in the order of the taps, what `term(i, tap)` makes of each input i of output o.
template <class T, class Term, class Combine>
PRIMS_INLINE T over_taps(int axis, int o, T nothing, Term term, Combine combine) {
    T result = nothing;
    bool is_first = true;
#pragma unroll
    for (int tap = 0; tap < Taps::on(axis); ++tap) {
        const int i = input_index(axis, o, tap);
        if (i < 0) continue;
        result = is_first ? term(i, tap) : combine(result, term(i, tap));
        is_first = false;
    }
    return result;
}

PRIMS_INLINE Values maxima(const Input& src, const Coord<kRank>& tile) {
    const auto inputs = src.load<Edge::kFill>(tile, -math::infinity<Real>());
    return separable<Inputs, Tile>(inputs, [](int axis, int o, auto row) {
        const auto larger = [](Real a, Real b) { return math::max(a, b); };
        return over_taps(axis, o, Real(0), [&](int i, int) { return row(i); }, larger);
    });
}

// The first maximum of each row, and then the first row with the maximum, is the first in row-major order.
template <class Workspace>
PRIMS_INLINE Values recorded_maxima(const Input& src, const Workspace& workspace, const Coord<kRank>& tile,
                                    const Coord<kRank>& dims) {
    struct Candidate { Real value; s32 tap; };
    const auto inputs = src.load<Edge::kFill>(tile, -math::infinity<Real>());
    Array<Candidate, Inputs::kProduct> candidates;
#pragma unroll
    for (int i = 0; i < Inputs::kProduct; ++i) candidates[i] = {inputs[i], 0};
    const auto best = separable<Inputs, Tile>(candidates, [](int axis, int o, auto row) {
        const auto term = [&](int i, int tap) {
            return Candidate{row(i).value, row(i).tap + tap * Taps::pitch(axis)};
        };
        return over_taps(axis, o, Candidate{}, term, [](Candidate a, Candidate b) {
            const bool wins = beats(b.value, a.value);
            return Candidate{wins ? b.value : a.value, wins ? b.tap : a.tap};
        });
    });

    // Padding holds the lowest value of src's type. If that is the maximum, the first tap inside the image wins.
    const Real lowest = convert<Real>(convert<Input::Element>(-math::infinity<Real>()));
    Values values;
    Array<s32, Tile::kProduct> winners;
#pragma unroll
    for (int i = 0; i < Tile::kProduct; ++i) {
        s32 first_inside = 0;
#pragma unroll
        for (int axis = 2; axis < kRank; ++axis) {
            const s32 o = tile[axis] * Tile::on(axis) + Tile::coord(i, axis);
            first_inside += window(axis).taps_within(o, {0, src.dims[axis]}).begin * Taps::pitch(axis);
        }
        values[i] = best[i].value;
        winners[i] = best[i].value == lowest ? first_inside : best[i].tap;
        __builtin_assume(u32(winners[i]) < 256);  // so narrowing it takes no instruction
    }
    Outputs::store(workspace, tile, dims, winners, [](const auto& vec, auto) { return vec; });
    return values;
}

// Forward, the sum of each window over its divisor. Backward, the sum of such quotients over an element's windows.
PRIMS_INLINE Values means(const Input& input, const Coord<kRank>& tile, const Counted& counted) {
    const auto divisor = [&](int axis, s32 o) { return Real(window(axis).divisor(o, counted[axis])); };
    Values sums = separable<Inputs, Tile>(input.load<Edge::kFill>(tile, Real(0)), [&](int axis, int o, auto row) {
        const auto term = [&](int i, int) {
            if (kForward || axis == 1) return row(i);
            return row(i) * math::reciprocal(divisor(axis, Input::origin(tile, axis) + i));
        };
        return over_taps(axis, o, Real(0), term, [](Real a, Real b) { return a + b; });
    });
    if (!kForward) return sums;

    // A 16-bit float cannot show the last bit of an f32. Elsewhere a mean such as 9 / 6 has to be exact.
    using Element = decltype(Epilogue::output)::Element;
    constexpr bool kIsCoarse = is_same<Element, f16> || is_same<Element, bf16>;
#pragma unroll
    for (int i = 0; i < Tile::kProduct; ++i) {
        Real count = 1;
#pragma unroll
        for (int axis = 2; axis < kRank; ++axis)
            count *= divisor(axis, tile[axis] * Tile::on(axis) + Tile::coord(i, axis));
        sums[i] = kIsCoarse ? sums[i] * math::reciprocal(count) : sums[i] / count;
    }
    return sums;
}

// Calls `visit(o, i, tap, is_first)` for each output o and each of its inputs i, as numbers in their tiles.
template <int kAxis = 1, class Visit>
PRIMS_INLINE void for_each_pair(Visit visit, int o = 0, int i = 0, int tap = 0, bool is_first = true) {
    if constexpr (kAxis == kRank) {
        visit(o, i, tap, is_first);
    } else {
        constexpr int kOutputs = Tile::on(kAxis), kInputs = Inputs::on(kAxis), kTaps = Taps::on(kAxis);
#pragma unroll
        for (int coord = 0; coord < kOutputs; ++coord) {
            bool leads = is_first;
#pragma unroll
            for (int t = 0; t < kTaps; ++t) {
                const int from = input_index(kAxis, coord, t);
                if (from < 0) continue;
                for_each_pair<kAxis + 1>(visit, o * kOutputs + coord, i * kInputs + from, tap * kTaps + t, leads);
                leads = false;
            }
        }
    }
}

// The sum of diff_dst over the windows that each element won.
template <class Workspace>
PRIMS_INLINE Values max_gradient(const Input& diff_dst, const Workspace& workspace, const Coord<kRank>& tile) {
    constexpr s32 kNoTap = 255;
    static_assert(Taps::kProduct <= kNoTap, "a window that does not exist needs a number that no tap has");
    const auto winners = workspace.template load<Edge::kFill>(tile, kNoTap);
    const auto gradients = diff_dst.load<Edge::kAny, Real>(tile);
    Values sums = repeated<Tile::kProduct>(Real(0));
    for_each_pair([&](int o, int i, int tap, bool is_first) {
        if (winners[i] == tap) sums[o] = is_first ? gradients[i] : sums[o] + gradients[i];
    });
    return sums;
}

template <class Workspace>
PRIMS_INLINE Values compute(const Input& input, const Workspace& workspace, const Coord<kRank>& tile,
                            const Coord<kRank>& dims, const Counted& counted) {
    if constexpr (!kIsGiven<Workspace>) return kMax ? maxima(input, tile) : means(input, tile, counted);
    else if constexpr (kForward) return recorded_maxima(input, workspace, tile, dims);
    else return max_gradient(input, workspace, tile);
}

extern "C" __global__ void __launch_bounds__(kMaxThreads, kBlocksPerSm)
prims_pooling_unrolled(Input input, Workspace workspace, Counted counted, Epilogue epilogue, Grid grid) {
    Outputs::for_each_tile(grid, epilogue, [&](const Coord<kRank>& tile) {
        return compute(input, workspace, tile, grid.dims, counted);
    });
}
