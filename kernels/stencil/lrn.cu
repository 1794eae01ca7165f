// The catch-all local response normalization, forward and backward: one thread for each element.
//
// Generated: Src, DiffDst (or Absent), Epilogue, Outputs; the window extends along kFirstAxis to kLastAxis.
#include "common/math.cuh"
#include "common/space.cuh"

using Real = Epilogue::Real;
using At = Outputs::At;

// The sum of `term(index)` over the window around `at`.
template <int kAxis = kFirstAxis, class Term>
PRIMS_INLINE Real window_sum(At at, const At& dims, i64 radius, Term term) {
    if constexpr (kAxis > kLastAxis) {
        return term(at);
    } else {
        Real sum = 0;
        const i64 last = minimum(at[kAxis] + radius, dims[kAxis] - 1);
#pragma unroll 1
        for (at[kAxis] = maximum(at[kAxis] - radius, 0); at[kAxis] <= last; ++at[kAxis])
            sum += window_sum<kAxis + 1>(at, dims, radius, term);
        return sum;
    }
}

extern "C" __global__ void prims_lrn(Src src, DiffDst diff_dst, Epilogue epilogue, Outputs outputs, i64 radius,
                                     Real coefficient, Real beta, Real k) {
    const auto x = [&](const At& at) { return src.load<Real>(at); };
    const auto base = [&](const At& at) {
        const auto square = [&](const At& near) { return x(near) * x(near); };
        return k + coefficient * window_sum(at, outputs.dims, radius, square);
    };
    const auto value = [&](const auto& gradient, const At& at) {
        Real own_base = base(at);
        own_base += 0 * own_base;  // an overflow gives NaN, since its power, 0, would pass for a result
        if constexpr (is_same<decltype(gradient), const Absent&>) {
            return x(at) * math::pow(own_base, -beta);
        } else {
            const auto direct = [&](const At& near, Real base) {
                return gradient.template load<Real>(near) * math::pow(base, -beta);
            };
            const Real crossed = window_sum(at, outputs.dims, radius, [&](const At& near) {
                const Real near_base = base(near);
                return direct(near, near_base) * x(near) / near_base;
            });
            return direct(at, own_base) - 2 * coefficient * beta * x(at) * crossed;
        }
    };
    for_each_output(outputs, epilogue, [&](const At& at) { return value(diff_dst, at); });
}
