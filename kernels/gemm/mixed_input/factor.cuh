// The loader of the mixed-input GEMM: a k-tile goes through registers, where it becomes the instruction's type.
//
// An integer loses its zero point on the way, which is exact in 16 bits while the difference is at most kExactInteger.
// Scales go to shared memory as f32, for the accumulators, unless their products with the values are exact too.
#pragma once

#include "arch/mma_atoms.cuh"
#include "common/vector.cuh"

namespace prims::mma {

constexpr int kExactInteger = 256;  // bf16 holds it, and f32 the sum of a k-tile of such products

// src or weights. Scale and Zero may be Absent. A *run* is kRun values that are one aligned access, along K or else
// across it; with kSharesZero they have one zero point. With kScalesValues a run along K has one scale.
template <class Values_, class Scale_, class Zero_, int kRun_, bool kKMajor_, bool kSharesZero_,
          bool kScalesValues_>
struct Factor : Quantized<Values_, Scale_, Zero_> {
    using Scale = Scale_;
    using Zero = Zero_;
    static constexpr int kRun = kRun_;
    static constexpr bool kKMajor = kKMajor_, kSharesZero = kSharesZero_, kScalesValues = kScalesValues_;
};

// `Place` has kMn, the tile's rows or columns; kTileK; kSpan, the stretch of K that has one scale; kThreads; and
// `index(mn, k)`, which clamps `mn` to the matrix.
template <class Factor, class Operand, class Atom, class Place>
class FactorLoader {
    using T = typename Factor::Element;
    static constexpr int kMn = Place::kMn, kTileK = Place::kTileK, kThreads = Place::kThreads, kRun = Factor::kRun;
    static constexpr int kPitch = kTileK * sizeof(Operand) + 16;  // the padding spreads a fragment over the banks
    static constexpr int kRuns = kMn * kTileK / kRun, kPasses = kRun > 1 ? ceil_div(kRuns, kThreads) : 0;
    static constexpr bool kHasScale = kIsGiven<typename Factor::Scale> && !Factor::kScalesValues;
    static constexpr bool kHasZero = kIsGiven<typename Factor::Zero>;
    static constexpr int kScales = kHasScale * kMn * kTileK / Place::kSpan, kScalePasses = ceil_div(kScales, kThreads);

public:
    static constexpr int kBytes = kMn * kPitch + kScales * sizeof(f32);

    PRIMS_INLINE FactorLoader(const Factor& factor, Place place, u8* shared, u32 k_end)
        : factor_(factor), place_(place), shared_(shared), k_end_(k_end) {}

    // Starts the loads of the k-tile from `first` on. Whatever lies past the end repeats the last run.
    PRIMS_INLINE void fetch(u32 first) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            const Position run = position(pass * kThreads + threadIdx.x);
            const auto at = index(run.mn, first + run.k);
            const T* from = factor_.values.data + (factor_.values.offset(at) >> (kBits<T> == 4));
            if constexpr (kRun > 1) runs_[pass] = vector::load<kRun>(from);
            if constexpr (Factor::kSharesZero) zeros_[pass] = zero(at);
            if constexpr (Factor::kKMajor) own_scales_[pass] = own_scale(at);
        }
        if constexpr (kHasScale) {
#pragma unroll
            for (int pass = 0; pass < kScalePasses; ++pass) {
                const u32 i = (pass * kThreads + threadIdx.x) % kScales;
                const u32 k = minimum(first + i / kMn * Place::kSpan, k_end_ - 1);
                scales_[pass] = factor_.scale.template load<f32>(place_.index(i % kMn, k));
            }
        }
    }

    // Writes that k-tile to shared memory, K-major and with zeros past the end of K.
    PRIMS_INLINE void store(u32 first) {
        if constexpr (kRun > 1) {
#pragma unroll
            for (int pass = 0; pass < kPasses; ++pass)
                if (const u32 number = pass * kThreads + threadIdx.x; kRuns % kThreads == 0 || number < kRuns)
                    store_run(position(number), first, runs_[pass], zeros_[pass], own_scales_[pass]);
        } else {
#pragma unroll 4
            for (u32 number = threadIdx.x; number < kRuns; number += kThreads) {
                const Position own = position(number);
                const auto at = index(own.mn, first + own.k);
                store_run(own, first, Array<T, 1>{factor_.values.load(at)}, zero(at), own_scale(at));
            }
        }
#pragma unroll
        for (int pass = 0; pass < kScalePasses; ++pass)
            if (const u32 i = pass * kThreads + threadIdx.x; i < kScales) shared_scales()[i] = scales_[pass];
    }

    template <bool kIsB>
    PRIMS_INLINE typename Atom::Fragment read(u32 mn, int k) const {
        const u8* corner = shared_ + mn * kPitch + k * sizeof(Operand);
        return Atom::template read<kIsB, false>(threadIdx.x % kLanes,
                                                [=](u32 row, u32 byte) { return corner + row * kPitch + byte; });
    }

    PRIMS_INLINE f32 scale(u32 mn, int k) const { return kHasScale ? shared_scales()[k / Place::kSpan * kMn + mn] : 1; }

    // Whether this thread has met a zero point that is too far from the values of T.
    PRIMS_INLINE bool is_inexact() const { return is_inexact_; }

private:
    struct Position {
        u32 mn, k;
    };

    // Neighbouring threads go along K in either order, so that their stores do not conflict.
    static PRIMS_INLINE Position position(u32 number) {
        constexpr u32 kAlongK = Factor::kKMajor ? kRun : 1, kPerLine = kTileK / kAlongK;
        return {number % kRuns / kPerLine * (kRun / kAlongK), number % kPerLine * kAlongK};
    }

    // Of a run's first value.
    PRIMS_INLINE auto index(u32 mn, u32 k) const {
        return place_.index(mn, minimum(k, k_end_ - (Factor::kKMajor ? kRun : 1)), Factor::kKMajor ? 1 : kRun);
    }

    template <class At>
    PRIMS_INLINE s32 zero(const At& at) const {
        if constexpr (kHasZero) return factor_.zero_point.template load<s32>(at);
        else return 0;
    }

    template <class At>
    PRIMS_INLINE f32 own_scale(const At& at) const {
        if constexpr (Factor::kScalesValues) return factor_.scale.template load<f32>(at);
        else return 1;
    }

    template <class Run>
    PRIMS_INLINE void store_run(Position own, u32 first, const Run& run, s32 shared_zero, f32 shared_scale) {
        Array<Operand, kRun> values;
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
            auto at = index(own.mn, first + own.k);
            at[Factor::kKMajor ? Place::kKAxis : Place::kMnAxis] += i;
            values[i] = converted(run[i], Factor::kSharesZero ? shared_zero : zero(at),
                                  Factor::kKMajor ? shared_scale : own_scale(at));
        }
        if (first + own.k >= k_end_) values = {};
        auto words = bit_cast<Words<decltype(values)>>(values);
        for (auto& word : words.words) word = Atom::template recode<Operand>(word);
        values = bit_cast<decltype(values)>(words);
        u8* const to = shared_ + own.mn * kPitch + own.k * sizeof(Operand);
        if constexpr (Factor::kKMajor) {
            store_vector(to, values);
        } else {
#pragma unroll
            for (int i = 0; i < kRun; ++i) store_vector(to + i * kPitch, values[i]);
        }
    }

    PRIMS_INLINE Operand converted(T value, s32 zero, f32 scale) {
        if constexpr (is_same<T, Operand>) {
            return value;
        } else {
            if constexpr (kHasZero)
                is_inexact_ |= zero < detail::kHighest<T> - kExactInteger || zero > detail::kLowest<T> + kExactInteger;
            f32 exact = kHasZero ? convert<f32>(value) - f32(zero) : convert<f32>(value);
            if constexpr (Factor::kScalesValues) exact *= scale;
            if constexpr (is_same<Operand, bf16>) return {u16(bit_cast<u32>(exact) >> 16)};
            else return convert<Operand>(exact);
        }
    }

    PRIMS_INLINE f32* shared_scales() const { return reinterpret_cast<f32*>(shared_ + kMn * kPitch); }

    const Factor& factor_;
    const Place place_;
    u8* const shared_;
    const u32 k_end_;
    Array<Vector<T, maximum(kRun, 2)>, kPasses> runs_;
    Array<s32, kPasses> zeros_ = {};
    Array<f32, kPasses> own_scales_ = {};
    Array<f32, kScalePasses> scales_;
    bool is_inexact_ = false;
};

}  // namespace prims::mma
