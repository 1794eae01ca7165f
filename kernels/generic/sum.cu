// The catch-all sum: one thread adds up each element, and writes it last, so dst may be a source.
//
// Generated: Sources (a chain of Terms), Epilogue, Outputs.
#include "common/space.cuh"

extern "C" __global__ void weighted_sum(Sources sources, Epilogue epilogue, Outputs outputs) {
    for_each_output(outputs, epilogue, [&](const Outputs::At& at) { return sources.add_to(Epilogue::Real(0), at); });
}
