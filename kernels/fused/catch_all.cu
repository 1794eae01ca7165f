// The catch-all of fused expressions, on "common/rows.cuh": a thread holds one element of each value, and computes it
// anew for each reduction. With no reduction, a row is one element.
//
// Generated: Expression, Reduced, Rows; Real.
#include "common/rows.cuh"

struct ElementLoop {
    const Row<Rows::At>& row;
    const Reduced& reduced;
    Rows::At at;

    template <bool, class Input>
    PRIMS_INLINE auto load(const Input& input) const {
        return input.template load_run<fused::Held<typename Input::Element>, 1>(at, 1);
    }

    template <bool, class Function>
    PRIMS_INLINE auto map(Function function) const { return Array<decltype(function(0)), 1>{function(0)}; }

    template <bool kVaries, class Output, class Value>
    PRIMS_INLINE void store(const Output& output, const Value& value) const {
        if (kVaries || (row.exists && row.member == 0)) output.store(at, value[0]);
    }

    template <class... Values>
    PRIMS_INLINE Array<Real, sizeof...(Values)> terms(const Values&... values) const { return {Real(values[0])...}; }

    template <class Body>
    PRIMS_INLINE void for_each(Body body) const {
        row.for_each(0, row.length, [&](i64 position) { body(moved_to(position)); });
    }

    template <class Combine, class Body>
    PRIMS_INLINE auto reduce(Combine combine, Body body) const {
        constexpr int kTotals = sizeof(decltype(body(*this))) / sizeof(Real);
        Array<Array<Real, 1>, kTotals> totals;
#pragma unroll
        for (int i = 0; i < kTotals; ++i)
            totals[i][0] = row.reduce(combine, [&](i64 position) { return Real(body(moved_to(position))[i]); });
        return totals;
    }

private:
    PRIMS_INLINE ElementLoop moved_to(i64 position) const { return {row, reduced, reduced.locate(row.at, position)}; }
};

extern "C" __global__ void __launch_bounds__(kLargestRowGroup, 1)
prims_fused_rows(Expression expression, Reduced reduced, Rows rows, i64 length, int group_size) {
    for_each_row(rows, length, group_size, [&](const auto& row) { expression(ElementLoop{row, reduced, row.at}); });
}
