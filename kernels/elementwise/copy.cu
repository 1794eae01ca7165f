// The vectorized copy of reorder, concat and shuffle, in which the accessors and the loop do all the work.
//
// Generated: Src, Epilogue, Outputs; the type Value, which is src's own where bits are to be kept.

extern "C" __global__ void __launch_bounds__(Outputs::kMaxThreads)
prims_move(PRIMS_GRID_CONSTANT Src src, Epilogue epilogue, Outputs outputs) {
    outputs.transform<Value>(epilogue, [](Value x) { return x; }, src);
}
