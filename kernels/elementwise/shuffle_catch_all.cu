// The catch-all shuffle: along kAxis, src is a matrix of rows by columns, and the output is its transpose.
//
// Generated: Src, Epilogue, Outputs; kAxis, and the type Value, which is src's own where bits are to be kept.

extern "C" __global__ void prims_shuffle_axis(Src src, Epilogue epilogue, Outputs outputs, i64 rows, i64 columns) {
    for_each_output(outputs, epilogue, [&](Outputs::At at) {
        u64 column = at[kAxis];
        const u64 row = take_digit(column, rows);
        at[kAxis] = row * columns + column;
        return src.load<Value>(at);
    });
}
