// The catch-all gradient of eltwise: one thread for each element, so diff_src may be diff_dst.
//
// Generated: DiffDst, Saved (src or dst, as the algorithm needs), Epilogue, Outputs; the macro ALGORITHM.
#include "common/eltwise_backward.cuh"
#include "common/space.cuh"

using Real = Epilogue::Real;

extern "C" __global__ void eltwise_gradient(DiffDst diff_dst, Saved saved, Epilogue epilogue, Outputs outputs,
                                            Real alpha, Real beta) {
    for_each_output(outputs, epilogue, [&](const Outputs::At& at) {
        return eltwise_backward::ALGORITHM(diff_dst.load<Real>(at), saved.load<Real>(at), alpha, beta);
    });
}
