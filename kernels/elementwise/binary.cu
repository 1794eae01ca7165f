// Binary, and the forward pass of prelu.
//
// Generated: Src0, Src1 (at dst's rank), Epilogue, Outputs; the macro ALGORITHM, or for select Src2.
#include "common/binary.cuh"

using Value = Epilogue::Value;

#ifdef ALGORITHM
extern "C" __global__ void __launch_bounds__(Outputs::kMaxThreads)
prims_binary_op(Src0 src0, Src1 src1, Epilogue epilogue, Outputs outputs) {
    outputs.transform<Value>(epilogue, [](Value a, Value b) { return binary::ALGORITHM(a, b); }, src0, src1);
}
#else
extern "C" __global__ void __launch_bounds__(Outputs::kMaxThreads)
prims_binary_select(Src0 src0, Src1 src1, Src2 src2, Epilogue epilogue, Outputs outputs) {
    const auto select = [](Value a, Value b, Value condition) { return condition != 0 ? a : b; };
    outputs.transform<Value>(epilogue, select, src0, src1, src2);
}
#endif
