// The catch-all reduction: a group of threads makes each element of dst.
//
// Generated: Src, Reduced, Epilogue, Rows (dst's indices), Norm (or Absent); the types Combine, Kept, and Total, which
// accumulates; kIsMean.
#include "common/rows.cuh"
#include "reduce/reduction.cuh"

template <class Norm, class Load>
PRIMS_INLINE auto reduce_row(const Row<Rows::At>& row, i64 length, const Norm& norm, Load x) {
    if constexpr (kIsGiven<Norm>) {
        const auto bound = norm.bound(row.reduce(reduce::Max(), [&](i64 i) { return norm.key(x(i)); }));
        return norm.result(row.reduce(reduce::Add(), [&](i64 i) { return norm.term(x(i), bound); }), bound);
    } else {
        const auto total = row.reduce(Combine(), x);
        using Quotient = conditional<is_same<Total, f32>, f32, f64>;
        if constexpr (kIsMean) return Quotient(total) / Quotient(length);
        else return total;
    }
}

extern "C" __global__ void __launch_bounds__(kLargestRowGroup, 1)
prims_reduce_rows(Src src, Reduced reduced, Epilogue epilogue, Norm norm, Rows rows, i64 length, int group_size) {
    for_each_row(rows, length, group_size, [&](const Row<Rows::At>& row) {
        const auto corner = Kept::corner<Src::At>(row.at);
        const auto x = [&](i64 position) { return src.load<Total>(reduced.locate(corner, position)); };
        finish_total(row, rows, epilogue, reduce_row(row, length, norm, x));
    });
}
