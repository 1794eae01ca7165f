// The catch-all eltwise: one thread for each element, which it reads before it writes, so dst may be src.
//
// Generated: Src, Epilogue, Outputs; the macro ALGORITHM.
#include "common/eltwise.cuh"
#include "common/space.cuh"

using Real = Epilogue::Real;

extern "C" __global__ void eltwise_forward(Src src, Epilogue epilogue, Outputs outputs, Real alpha, Real beta) {
    for_each_output(outputs, epilogue, [&](const Outputs::At& at) {
        return eltwise::ALGORITHM(src.load<Real>(at), alpha, beta);
    });
}
