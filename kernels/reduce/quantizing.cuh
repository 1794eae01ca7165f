// An output of "reduce/skeleton.cuh" that computes its own scales from the tile, while that is in registers.
//
// impls/reduce/quantize.py writes such an output. It is a struct with
//
//     epilogue      which ends before the scale. Its accessor of a 4-bit Element is that of as many bytes
//     scales, Rule  the Tensor of each row's first scale, and a ScaleRule
//     kGroupLanes   the neighbouring threads whose vectors share a scale, or 0 if a whole row does
#pragma once

#include "common/numbers/quantize.cuh"
#include "reduce/skeleton.cuh"

// Stores a kernel's result, whichever kind of output it has. The whole block must call it.
template <class Output, class = decltype(Output::output)>
PRIMS_INLINE void store_result(const Tile& tile, const Output& output, const PerElement& x) {
    tile.store(output, x);
}

template <class Output, class Rule = typename Output::Rule, class Element = typename Output::Element>
PRIMS_INLINE void store_result(const Tile& tile, const Output& to, const PerElement& values) {
    constexpr int kGroupLanes = Output::kGroupLanes;
    static_assert(kGroupLanes == 0 || kIsInner);
    const Row& row = tile.row;
    const auto vector_of = [](const PerElement& x, int v) {
        return array_of<kVectorSize>([&](int i) { return x[v * kVectorSize + i]; });
    };
    PerElement x;
    unrolled<kVectors>([&](int v) {
        const auto finished = to.epilogue.apply(vector_of(values, v), tile.vector_at(v), kVectorSize);
        unrolled<kVectorSize>([&](int i) { x[v * kVectorSize + i] = finished[i]; });
    });

    PerRow scale;
    if constexpr (!kGroupLanes) {
        const PerRow amax = tile.total(reduce::Max(), [&](int i) { return math::abs(x[i]); });
        scale = per_row([&](int i) { return Rule::scale(amax[i]); });
        if (row.exists && row.member == 0) store_converted(to.scales, row.at, scale.values);
    }
    unrolled<kVectors>([&](int v) {
        auto run = vector_of(x, v);
        const bool exists = row.exists && tile.has_vector(v);
        if constexpr (kGroupLanes) {
            Real amax = 0;
            unrolled<kVectorSize>([&](int i) { amax = math::max(amax, math::abs(run[i])); });
            scale = each_row(Rule::scale(reduce::wave(amax, reduce::Max(), kGroupLanes)));
            if (exists && row.member % kGroupLanes == 0)
                to.scales.data[to.scales.offset(row.at) + tile.position(v) / kGroupLanes] =
                    convert<typename Rule::Scale>(scale[0]);
        }
        if constexpr (kIsInner) run = Rule::divided(run, scale[0]);
        else run = array_of<kVectorSize>([&](int i) { return Rule::divided(Array<Real, 1>{run[i]}, scale[i])[0]; });

        if (!exists) return;
        const auto& output = to.epilogue.output;
        const At at = tile.vector_at(v);
        Element* const bytes = reinterpret_cast<Element*>(output.data);
        if constexpr (kBits<Element> == 8) store_converted(output, at, run);
        else store_whole(bytes + (output.offset(at) >> 1), vector::pack<Element>(run));
    });
}
