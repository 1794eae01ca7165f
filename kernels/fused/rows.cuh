// The loop of a fused expression on "reduce/skeleton.cuh": a thread holds its share of a tile of each value.
#pragma once

#include "reduce/skeleton.cuh"

constexpr int kMaxHeldEarly = 8;  // elements of an input that a thread loads ahead of the reductions

struct TileLoop {
    const Row& row;
    Tile tile;

    template <bool kVaries, class Input>
    PRIMS_INLINE auto load(const Input& input) const {
        if constexpr (kVaries) return tile.load(input);
        else return row.load(input);
    }

    template <class Input>
    PRIMS_INLINE auto request(const Input& input) const {
        if constexpr (kCount <= kMaxHeldEarly) return [values = tile.load(input)] { return values; };
        else return [this, &input] { return tile.load(input); };
    }

    template <bool, class Input>
    PRIMS_INLINE void prefetch(const Input&) const {}

    template <bool kVaries, class T, class Runs>
    PRIMS_INLINE void prefetch(const Tensor<T, kRank, Runs>& input) const {
        unrolled<kVaries ? kVectors : 1>([&](int v) { prefetch_to_l2(input.data + input.offset(tile.vector_at(v))); });
    }

    template <bool kVaries, class Function>
    PRIMS_INLINE auto map(Function function) const {
        if constexpr (kVaries) return per_element(function);
        else return per_row(function);
    }

    template <bool kVaries, class Output, class Value>
    PRIMS_INLINE void store(const Output& output, const Value& value) const {
        if constexpr (kVaries) tile.store(output, spread(value));
        else if (kPass == kStatistics || row.split == 0) row.store(output, value);
    }

    template <class... Values>
    PRIMS_INLINE Array<PerElement, sizeof...(Values)> terms(const Values&... values) const {
        return {{spread(values)...}};
    }

    template <class Body>
    PRIMS_INLINE void for_each(Body body) const {
        for_each_tile(row, [&](const Tile& each) { body(TileLoop{row, each}); });
    }

    // All the totals of a round share their barriers.
    template <class Combine, class Body>
    PRIMS_INLINE auto reduce(Combine combine, Body body) const {
        constexpr int kTotals = sizeof(decltype(body(*this))) / sizeof(PerElement);
        auto sums = repeated<kTotals * kVectorRows>(Combine::template identity<Real>());
        for_each([&](const TileLoop& loop) {
            const auto terms = body(loop);
            unrolled<kTotals>([&](int total) {
                const PerRow part = loop.tile.fold(combine, [&](int i) { return terms[total][i]; });
                unrolled<kVectorRows>([&](int r) {
                    Real& sum = sums[total * kVectorRows + r];
                    sum = kPass == kSinglePass ? part[r] : combine(sum, part[r]);
                });
            });
        });
        sums = row.all_reduce(combine, sums);
        Array<PerRow, kTotals> totals;
        unrolled<kTotals>([&](int total) {
            totals[total] = per_row([&](int r) { return sums[total * kVectorRows + r]; });
        });
        return totals;
    }

protected:
    template <class Value>
    static PRIMS_INLINE PerElement spread(const Value& value) { return per_element([&](int i) { return value[i]; }); }
};
