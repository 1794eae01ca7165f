// The optional numbers that each head has: its sink and its ALiBi slope.
//
// Generated: Sinks, Slopes (or Absent).
#pragma once

#include "common/math.cuh"
#include "common/tensor.cuh"

namespace prims::attention {

constexpr bool kHasSinks = kIsGiven<Sinks>, kHasAlibi = kIsGiven<Slopes>;

template <class Real, class Given, int kRank>
PRIMS_INLINE Real load_or(const Given& given, const Index<kRank>& at, Real otherwise) {
    if constexpr (kIsGiven<Given>) return given.template load<Real>(at);
    else return otherwise;
}

struct PerHead {
    Sinks sinks;
    Slopes slopes;

    template <class Real>
    PRIMS_INLINE Real sink(i64 head) const { return load_or(sinks, Index<1>{head}, -math::infinity<Real>()); }
    template <class Real>
    PRIMS_INLINE Real slope(i64 batch, i64 head) const { return load_or(slopes, Index<2>{batch, head}, Real(0)); }
};

}  // namespace prims::attention
