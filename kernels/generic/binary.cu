// The catch-all binary: one thread for each element, which it reads before it writes, so dst may be a source.
//
// Generated: Src0, Src1 (at dst's rank), Epilogue, Outputs; the macro ALGORITHM, or for select Src2.
#include "common/binary.cuh"
#include "common/space.cuh"

using Real = Epilogue::Real;

#ifdef ALGORITHM
extern "C" __global__ void binary_op(Src0 src0, Src1 src1, Epilogue epilogue, Outputs outputs) {
    for_each_output(outputs, epilogue, [&](const Outputs::At& at) {
        return binary::ALGORITHM(src0.load<Real>(at), src1.load<Real>(at));
    });
}
#else
extern "C" __global__ void binary_select(Src0 src0, Src1 src1, Src2 condition, Epilogue epilogue, Outputs outputs) {
    for_each_output(outputs, epilogue, [&](const Outputs::At& at) {
        return condition.load<bool>(at) ? src0.load<Real>(at) : src1.load<Real>(at);
    });
}
#endif
