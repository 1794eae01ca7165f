// The catch-all projection: a group of threads for each result, which finds its token's norm for itself.
//
// Generated: Src, NormScale, Weights, Gate, Activation, Epilogue, Outputs; kNormalizes.
#include "common/eltwise.cuh"
#include "common/rows.cuh"

using Real = Epilogue::Real;
constexpr int kLast = Outputs::kRank - 1;

extern "C" __global__ void __launch_bounds__(kLargestRowGroup, 1)
prims_projection(Src src, NormScale scale, Weights weights, Gate gate, Activation activation, Epilogue epilogue,
                 Outputs outputs, f64 eps, i64 length, int group_size) {
    for_each_row(outputs, length, group_size, [&](const Row<Outputs::At>& row) {
        const auto x = [&](i64 k) { return src.load<f64>(along<kLast>(row, k)); };
        const f64 squares = kNormalizes ? row.reduce(reduce::Add(), [&](i64 k) { return x(k) * x(k); }) : 0;
        const f64 rstd = kNormalizes ? math::rsqrt(squares / length + eps) + 0 * squares : 1;
        const auto dot = [&](const auto& matrix, const auto& gains) {
            return row.reduce(reduce::Add(), [&](i64 k) {
                f64 normalized = x(k) * rstd;
                if constexpr (!is_same<decltype(gains), const Absent&>) normalized *= gains.template load<f64>({k});
                const Real value = kNormalizes ? convert<Real>(convert<Src::Element>(normalized)) : Real(normalized);
                return value * matrix.template load<Real>({k, row.at[kLast]});
            });
        };
        const Real result = [&](const auto& matrix, const auto& function) {
            if constexpr (is_same<decltype(matrix), const Absent&>) return dot(weights, scale);
            else return function(dot(matrix, scale)) * dot(weights, scale);
        }(gate, activation);
        finish_total(row, outputs, epilogue, result);
    });
}
