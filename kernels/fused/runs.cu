// A fused expression with no reduction, on the loops of "elementwise/loop_*.cuh".
//
// Generated: Expression, Outputs.
#include "elementwise/loop_contiguous.cuh"
#include "fused/runs.cuh"

template <class Loop>
PRIMS_INLINE void prefetch_inputs(const Expression&, const Loop&) {}

template <class Word, int N, int kThreads>
PRIMS_INLINE void prefetch_inputs(const Expression& expression,
                                  const flat::ContiguousLoop<Word, N, kThreads, 1, flat::NoBound>& loop) {
    const Word first = (Word(blockIdx.x) * kThreads + threadIdx.x) * N;
    if (first < loop.count) expression.prefetch(fused::RunLoop<N, flat::At<Word>>{{first}});
}

extern "C" __global__ void __launch_bounds__(Outputs::kMaxThreads) prims_fused_runs(Expression expression,
                                                                                    Outputs outputs) {
    fused::wait_for_inputs([&] { prefetch_inputs(expression, outputs); });
    outputs.transform<Absent>(fused::AsEpilogue<Expression>{expression}, [] { return Absent(); });
}
