// The gradient of scatter: each run of diff_src is read from the row that it was written to, and is 0 if it was not.
//
// Generated: DiffDst, Indices, Writers, Epilogue, Outputs; Value; kRun.

extern "C" __global__ void prims_scatter_gradient(DiffDst diff_dst, Indices indices, Writers writers, Epilogue epilogue,
                                                  Outputs outputs) {
    for_each_run(outputs, epilogue.output, [&](const Outputs::At& at) {
        const auto own = indices.own_part(at);
        const i64 row = indices.row_at(own);
        if (row == kNoRow && indices.values.load<i64>(own) >= 0)
            return epilogue.output.store_run(at, repeated<kRun>(bit_cast<f32>(0x7fc00000)), kRun);
        const bool was_written = writers.is_last(indices, indices.position_of(own), row) & (row != kNoRow);
        const auto run = was_written ? diff_dst.load_run<Value, kRun>(indices.in_indexed(at, row), kRun)
                                     : repeated<kRun>(convert<Value>(0));
        finish_run(epilogue, at, run, kRun);
    });
}
