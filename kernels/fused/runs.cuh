// The loop of a fused expression with no reduction: a thread holds a run of each value.
#pragma once

#include "elementwise/flat_tensor.cuh"
#include "fused/expression.cuh"

namespace prims::fused {

template <int N, class At>
struct RunLoop {
    At at;

    template <bool, class Input>
    PRIMS_INLINE auto load(const Input& input) const {
        return input.template load_run<fused::Held<typename Input::Element>, N>(at, N);
    }

    template <bool, class Input>
    PRIMS_INLINE void prefetch(const Input& input) const {
        prefetch_to_l2(flat::locate(input.data, input.map(at.index)));
    }

    template <bool, class Function>
    PRIMS_INLINE auto map(Function function) const {
        Array<decltype(function(0)), N> run;
#pragma unroll
        for (int i = 0; i < N; ++i) run[i] = function(i);
        return run;
    }

    template <bool, class Output, class Run>
    PRIMS_INLINE void store(const Output& output, const Run& run) const { output.store_padded(at, run); }
};

// To those loops the expression is an epilogue, which reads its own operands. It has stored its results by the time
// that they would.
template <class Expression>
struct AsEpilogue {
    struct Stored {
        template <class At> PRIMS_INLINE void store_padded(const At&, Absent) const {}
    };

    const Expression& expression;
    Stored output;

    template <int N, class At>
    PRIMS_INLINE Absent apply(const Array<Absent, N>&, const At& at, int) const {
        expression(RunLoop<N, At>{at});
        return {};
    }
};

}  // namespace prims::fused
