// Pooling over any window, in every pass: a thread gathers kVectorSize channels of one position.
//
// Generated: Input (src or diff_dst), Workspace (or Absent), Epilogue, Grid; Quotient, the divisor's type; kAxes,
// kVectorSize, kForward, kMax.
#include "common/reduce.cuh"
#include "stencil/gather.cuh"

using namespace stencil;
using Real = Epilogue::Value;
using Int = Quotient::Int;
using At = Index<2 + kAxes>;

struct PoolingAxis {
    using Int = ::Int;
    using Real = ::Real;
    static constexpr bool kHasFixedTaps = false;

    Window<Quotient> window;
    Int size, count;  // of src and of dst
    Range<Int> counted;

    PRIMS_INLINE Range<Int> taps(Int at) const {
        return kForward ? window.taps_within(at, {0, size}) : window.windows_over(at, count);
    }

    // Forward, i is a tap of the window `at`. Backward, it is a window over the position `at`.
    PRIMS_INLINE Tap<Int, Real> tap(Int at, Int i) const {
        if (kForward) return {window.position(at, i), 1, i, window.taps};
        const Int number = window.dilation.divide(at - window.position(i, 0));
        const auto weight = math::reciprocal(Weight<Real>(window.divisor(i, counted)));
        return {i, weight, number, window.taps, window.position(i, number) == at};
    }
};
using Geometry = Box<PoolingAxis, kAxes>;

template <class Workspace>
PRIMS_INLINE auto maxima(const Input& src, const Workspace& workspace, const Geometry& box, const At& at, int count) {
    constexpr bool kRecords = kForward && kIsGiven<Workspace>;
    auto best = repeated<kVectorSize>(reduce::Max::identity<Real>());
    auto winners = repeated<kVectorSize>(0);
    bool is_first = true;  // that tap wins even if it holds -inf
    box.for_each_tap(at, [&](const At& from, auto, Int number) {
        const auto vec = src.load_run<Real, kVectorSize>(from, count);
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) {
            if (!kRecords) best[i] = math::max(best[i], vec[i]);
            else if (is_first | beats(vec[i], best[i])) best[i] = vec[i], winners[i] = number;
        }
        is_first = false;
    });
    if constexpr (kRecords) store_run(workspace, at, winners, count);
    return best;
}

template <class Geometry, class At>
PRIMS_INLINE auto means(const Input& src, const Geometry& box, const At& at, int count) {
    auto sums = box.template weighted_sum<kVectorSize>(src, at, count);
    Weight<Real> divisor = 1;
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis)
        divisor *= box.axes[axis].window.divisor(at[2 + axis], box.axes[axis].counted);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) sums[i] /= divisor;
    return sums;
}

template <class Workspace>
PRIMS_INLINE auto max_gradient(const Input& diff_dst, const Workspace& workspace, const Geometry& box, const At& at,
                           int count) {
    auto sums = repeated<kVectorSize>(Real(0));
    if constexpr (!kForward && kIsGiven<Workspace>) {
        box.for_each_tap(at, [&](const At& from, auto, Int number) {
            const auto winners = workspace.template load_run<s32, kVectorSize>(from, count);
            const auto vec = diff_dst.load_run<Real, kVectorSize>(from, count);
#pragma unroll
            for (int i = 0; i < kVectorSize; ++i) sums[i] += winners[i] == number ? vec[i] : Real(0);
        });
    }
    return sums;
}

extern "C" __global__ void prims_pooling(Input input, Workspace workspace, Geometry box, Epilogue epilogue, Grid grid) {
    for_each_vector<kVectorSize>(grid, epilogue, [&](const auto& at, int count) {
        if constexpr (kForward && kMax) return maxima(input, workspace, box, at, count);
        else if constexpr (kForward) return means(input, box, at, count);
        else if constexpr (kMax) return max_gradient(input, workspace, box, at, count);
        else return box.weighted_sum<kVectorSize>(input, at, count);
    });
}
