// Scatter: each run of src is written to the row that its index names, unless a later index names it too.
//
// Generated: Src, Indices, Writers, Epilogue, Inputs; Value; kRun.

extern "C" __global__ void prims_scatter(Src src, Indices indices, Writers writers, Epilogue epilogue, Inputs inputs) {
    for_each_run(inputs, Absent(), [&](const Inputs::At& at) {
        const auto own = indices.own_part(at);
        const i64 row = indices.row_at(own);
        const auto run = src.load_run<Value, kRun>(at, kRun);
        const bool is_last = writers.is_last(indices, indices.position_of(own), row);
        if (is_last & (row != kNoRow)) finish_run(epilogue, indices.in_indexed(at, row), run, kRun);
    });
}
