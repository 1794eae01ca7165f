// Gather: each run of dst is read from the row that its index names. Where there is none, dst gets NaN.
//
// Generated: Src, Indices, Epilogue, Outputs; Value; kRun.

extern "C" __global__ void prims_gather(Src src, Indices indices, Epilogue epilogue, Outputs outputs) {
    for_each_run(outputs, epilogue.output, [&](const Outputs::At& at) {
        const i64 row = indices.row_at(indices.own_part(at));
        if (row == kNoRow) epilogue.output.store_run(at, repeated<kRun>(bit_cast<f32>(0x7fc00000)), kRun);
        else finish_run(epilogue, at, src.load_run<Value, kRun>(indices.in_indexed(at, row), kRun), kRun);
    });
}
