// Operand loaders: from global memory to a warp's fragments, a k-tile at a time, by cp.async or through registers.
//
// Every loader has the same calls, and ignores those that it has no use for:
//
//     prime(slot)                    starts loading one of the first Shape::kPrefetch k-tiles into registers
//     request(tile, stage, ...)      starts a part of the copies of a later k-tile into a free stage of shared memory.
//                                    A k-tile past the last is not wanted: its zeros would only take bandwidth
//     store(stage, slot)             moves a k-tile from registers to its stage
//     refill(tile, slot)             starts loading a later k-tile into those registers
//     read(stage, slot, step)        the warp's fragments for one step
//     release(tile, slot, step)      those fragments have been multiplied, so their registers are free
//
// `slot` is tile % kPrefetch, passed separately because it has to be a constant once loops are unrolled. Past the end
// of K it reads zeros. Rows and columns past the end repeat the last one: their results are never stored.
#pragma once

#include "arch/mma_atoms.cuh"
#include "gemm/mma/layout.cuh"

namespace prims::mma {

// What a load reads in place of an element that does not exist. A branch around the load would make the compiler wait
// for it at once. It is not const, which on AMD would put it in another address space.
__device__ Bits<4> zeros = {};

template <class Atom, class T, class Vec>
PRIMS_INLINE Vec recoded(Vec vec) {
    if constexpr (sizeof(Vec) < 4) {
        vec = Atom::template recode<T>(vec);
    } else {
#pragma unroll
        for (int i = 0; i < sizeof(Vec) / 4; ++i) vec[i] = Atom::template recode<T>(vec[i]);
    }
    return vec;
}

// The part of an operand that one block multiplies.
struct Slice {
    u32 batch, mn, k, k_end;
    const int* indices = nullptr;  // if set, the rows to gather, of which those before `mn_end` exist
    u32 mn_end = 0;
};

// The calls that do nothing.
struct IdleLoader {
    static constexpr bool kIsAsync = false;
    static constexpr int kStageBytes = 0;
    PRIMS_INLINE void prime(int) {}
    PRIMS_INLINE void request(u32, u32, int, int, bool, AsyncCopies&) const {}
    PRIMS_INLINE void store(u32, int) const {}
    PRIMS_INLINE void refill(u32, int) {}
    PRIMS_INLINE void release(u32, int, int) {}
};

// Rows of shared memory whose pieces are permuted, so that one piece of any kPeriod consecutive rows, or any kPeriod
// consecutive pieces, cover all the banks.
template <int kRowBytes, int kPieceBytes = 16>
struct Swizzle {
    static_assert(kRowBytes % kPieceBytes == 0, "a row is whole pieces");
    static constexpr u32 kPeriod = 128 / kPieceBytes, kSpan = gcd(kRowBytes / kPieceBytes, kPeriod);

    // The pattern repeats, so going a constant `further` rows costs an immediate, not a register.
    static PRIMS_INLINE u8* at(u8* tile, u32 row, u32 byte, u32 further = 0) {
        row += further % kPeriod;
        return tile + (row * kRowBytes + (byte ^ row / (kPeriod / kSpan) % kSpan * kPieceBytes)) +
               further / kPeriod * kPeriod * kRowBytes;
    }
};

// The loader through shared memory. Shape has kMn x kK, the elements of a tile, kThreads, kPrefetch and source().
template <class Traits, class Shape, class Atom>
class SmemLoader : public IdleLoader {
    using T = typename Traits::Element;
    using Position = mma::Position<typename Traits::Word>;
    using Elements = Array<T, Traits::kVector>;
    using Vector = Raw<sizeof(Elements)>;
    static constexpr int kItem = sizeof(T), kVector = Traits::kVector, kThreads = Shape::kThreads;

    // A tile keeps the order that it has in global memory if the atom can read that. Otherwise each thread loads the
    // same vector for kBundle neighbours in k, and stores them transposed.
    static constexpr bool kGathers = Atom::kGathers && (kItem == 8 || !Traits::kKMajor);
    static constexpr bool kTransposes = !Traits::kKMajor && !Atom::kReadsTransposed && !kGathers;
    static constexpr bool kSmemKMajor = Traits::kKMajor || kTransposes;
    static constexpr int kVectorsPerThread = Shape::kMn * Shape::kK / kVector / kThreads;
    static constexpr int kBundle = !kTransposes ? 1 : (kVectorsPerThread * kItem >= 8 ? 8 : 4) / kItem;

    // Threads lie first along kLow vectors of M or N, then along K, then along the rest of M or N.
    // A transposing store is free of conflicts with lanes along k, so it puts only narrow vectors side by side.
    static constexpr int kMnUnit = Traits::kKMajor ? 1 : kVector;
    static constexpr int kKUnit = Traits::kKMajor ? kVector : kBundle;
    static constexpr int kMnUnits = Shape::kMn / kMnUnit, kKUnits = Shape::kK / kKUnit;
    static constexpr int kSideBySide = !kTransposes ? kThreads : sizeof(Vector) == 16 ? 1 : 32 / sizeof(Vector);
    static constexpr int kLow = Traits::kKMajor ? 1 : gcd(kMnUnits, kSideBySide);
    static constexpr int kKThreads = gcd(kKUnits, kThreads / kLow), kMnThreads = kThreads / kKThreads;
    static constexpr int kMnPasses = ceil_div(kMnUnits, kMnThreads);
    static constexpr int kAccesses = kMnPasses * (kKUnits / kKThreads);

public:
    static constexpr bool kIsAsync = Atom::kCopiesAsync && !kTransposes && sizeof(Vector) >= 4;
    static constexpr int kStageBytes = Shape::kMn * Shape::kK * kItem;
    static constexpr int kRowBytes = (kSmemKMajor ? Shape::kK : Shape::kMn) * kItem;
    using Rows = Swizzle<kRowBytes, kGathers ? 32 : 16>;  // a gather takes 32 bytes from each of four rows

    PRIMS_INLINE SmemLoader(const T* data, const OperandView<Traits>& view, const Slice& slice, u8* stages)
        : data_(data), view_(view), stages_(stages), begin_(slice.k),
          end_(minimum(slice.k_end, view.k.count())) {
        const Position origin = view.origin + view.batch(slice.batch);
#pragma unroll
        for (int i = 0; i < kMnPasses; ++i) {
            const u32 own = slice.mn + Shape::source(own_mn(i));
            const u32 mn = slice.indices ? slice.indices[minimum(own, slice.mn_end - 1)]
                                         : minimum(own, view.mn.count() - kMnUnit);
            mn_positions_[i] = origin + view.mn(mn);
            if constexpr (Traits::kEvenTiles) mn_positions_[i] = mn_positions_[i] + view.k.step() * own_k(0);
        }
    }

    PRIMS_INLINE void prime(int slot) { refill(slot, slot); }

    template <class Copies>
    PRIMS_INLINE void request(u32 tile, u32 stage, int part, int parts, bool is_wanted, Copies& copies) const {
        if constexpr (kIsAsync) {
#pragma unroll
            for (int access = 0; access < kAccesses; ++access) {
                const int i = access % kMnPasses, j = access / kMnPasses;
                if (access * parts / kAccesses != part || !takes_part(i)) continue;
                const Source source = locate(tile, i, j, 0);
                u8* to = destination(stage, i, j);
                copies.template start<sizeof(Vector)>(to, source.address, source.exists, is_wanted);
            }
        }
    }

    PRIMS_INLINE void store(u32 stage, int slot) const {
        if constexpr (!kIsAsync) {
#pragma unroll
            for (int access = 0; access < kAccesses; ++access) {
                const int i = access % kMnPasses, j = access / kMnPasses;
                if (!takes_part(i)) continue;
                if constexpr (kTransposes) {
#pragma unroll
                    for (int e = 0; e < kVector; ++e) {
                        Array<T, kBundle> bundle;
#pragma unroll
                        for (int r = 0; r < kBundle; ++r) bundle[r] = bit_cast<Elements>(held_[slot][access][r])[e];
                        write(destination(stage, i, j, e), bit_cast<Raw<sizeof(bundle)>>(bundle));
                    }
                } else {
                    write(destination(stage, i, j), held_[slot][access][0]);
                }
            }
        }
    }

    PRIMS_INLINE void refill(u32 tile, int slot) {
        if constexpr (!kIsAsync) {
#pragma unroll
            for (int access = 0; access < kAccesses; ++access) {
#pragma unroll
                for (int r = 0; r < kBundle; ++r) {
                    const Source source = locate(tile, access % kMnPasses, access / kMnPasses, r);
                    const void* address = source.exists ? static_cast<const void*>(source.address) : &zeros;
                    held_[slot][access][r] = *static_cast<const Vector*>(address);
                }
            }
        }
    }

    // The warp's MMA tiles start at `first` of the tile's M or N.
    template <bool kIsB, int kMmaTiles>
    PRIMS_INLINE auto read(u32 stage, int, int step, u32 first) const {
        Array<typename Atom::Fragment, kMmaTiles> fragments;
#pragma unroll
        for (int i = 0; i < kMmaTiles; ++i) fragments[i] = fragment<kIsB>(stage, step, first, i);
        return fragments;
    }

    template <bool kIsB>
    PRIMS_INLINE auto fragment(u32 stage, int step, u32 first, int i) const {
        u8* tile = stages_ + stage * kStageBytes;
        const auto piece = [&](u32 row, u32 byte, u32 further = 0) {
            if constexpr (kSmemKMajor) {
                return Rows::at(tile, first + row, step * Atom::kStepBytes + byte, i * Atom::kSize + further);
            } else {
                const u32 mma_tile = (first + i * Atom::kSize) * kItem;
                return Rows::at(tile, row, mma_tile + byte, step * Atom::kStepBytes / kItem + further);
            }
        };
        const auto element = [&](u32 mn, u32 k, u32 further_mn, u32 further_k) {
            return kSmemKMajor ? piece(mn, (k + further_k) * kItem, further_mn)
                               : piece(k, (mn + further_mn) * kItem, further_k);
        };
        if constexpr (kGathers) return Atom::template gather<kIsB>(threadIdx.x % kLanes, element);
        else return Atom::template read<kIsB, !kSmemKMajor>(threadIdx.x % kLanes, piece);
    }

private:
    struct Source {
        const T* address;
        bool exists;
    };

    // Where in a tile this thread's passes are.
    static PRIMS_INLINE u32 own_mn(int i) {
        const u32 thread = threadIdx.x;
        return (thread % kLow + thread / (kLow * kKThreads) * kLow + i * kMnThreads) * kMnUnit;
    }
    static PRIMS_INLINE u32 own_k(int j) {
        return (threadIdx.x / kLow % kKThreads + j * kKThreads) * kKUnit;
    }
    static PRIMS_INLINE bool takes_part(int i) {
        return (i + 1) * kMnThreads <= kMnUnits || own_mn(i) < Shape::kMn;
    }

    // With even tiles, the carries of k are worked out once for the whole block.
    PRIMS_INLINE Source locate(u32 tile, int i, int j, int r) const {
        const u32 corner = begin_ + tile * Shape::kK, further = j * kKThreads * kKUnit + r;
        const u32 k = corner + own_k(0) + further;
        const Position position = Traits::kEvenTiles ? view_.k(corner) + view_.k.step() * further : view_.k(k);
        const bool inside = view_.is_inside(mn_positions_[i].key + position.key);
        return {data_ + view_.source(position + mn_positions_[i]), bool((k < end_) & inside)};
    }

    PRIMS_INLINE u8* destination(u32 stage, int i, int j, int e = 0) const {
        const u32 across = i * kMnThreads * kMnUnit + e, along = j * kKThreads * kKUnit;
        u8* tile = stages_ + stage * kStageBytes;
        return kSmemKMajor ? Rows::at(tile, own_mn(0), own_k(j) * kItem, across)
                                : Rows::at(tile, own_k(0), own_mn(i) * kItem, along);
    }

    template <class Vec>
    static PRIMS_INLINE void write(u8* to, Vec vec) { *reinterpret_cast<Vec*>(to) = recoded<Atom, T>(vec); }

    const T* data_;
    const OperandView<Traits>& view_;
    u8* stages_;
    u32 begin_, end_;
    Position mn_positions_[kMnPasses];
    Vector held_[Shape::kPrefetch][kAccesses][kBundle];
};

// Weights that are stored as fragments: a warp's lanes read 16 consecutive bytes each, straight into the registers
// that the instruction takes. The view counts elements, but walks whole MMA tiles and steps. Unless Traits::kIsRagged,
// those fill whole tiles, and there is nothing to check.
template <class Traits, class Shape, class Atom>
class PreshuffledLoader : public IdleLoader {
    using T = typename Traits::Element;
    static constexpr int kStepK = Atom::kStepBytes / sizeof(T), kSteps = Shape::kK / kStepK;
    static constexpr int kMmaTiles = Shape::kWarpMn / Atom::kSize;

public:
    PRIMS_INLINE PreshuffledLoader(const T* data, const OperandView<Traits>& view, const Slice& slice, u8*)
        : view_(view), begin_(slice.k / kStepK),
          end_(ceil_div(minimum(slice.k_end, view.k.count()), kStepK)) {
        const u32 last = (view.mn.count() - 1) / Atom::kSize;
#pragma unroll
        for (int i = 0; i < kMmaTiles; ++i) {
            const u32 mma_tile = (slice.mn + Shape::warp_mn()) / Atom::kSize + i;
            const auto position = view.mn(Traits::kIsRagged ? minimum(mma_tile, last) : mma_tile);
            mma_tiles_[i] = data + position.signed_offset() + threadIdx.x % kLanes * Traits::kVector;
        }
    }

    PRIMS_INLINE void prime(int slot) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) fetch(slot, slot, step);
    }

    template <bool kIsB, int>
    PRIMS_INLINE auto read(u32, int slot, int step, u32) const {
        Array<Bits<4>, kMmaTiles> fragments;
#pragma unroll
        for (int i = 0; i < kMmaTiles; ++i) fragments[i] = recoded<Atom, T>(held_[slot][step][i]);
        return fragments;
    }

    PRIMS_INLINE void release(u32 tile, int slot, int step) { fetch(tile + Shape::kPrefetch, slot, step); }

private:
    // What is loaded ahead past the last tile is never multiplied, so any valid address will do for it.
    PRIMS_INLINE void fetch(u32 tile, int slot, int step) {
        const u32 first = begin_ + tile * kSteps;
        const u32 index = (Traits::kIsRagged ? first : minimum(first, end_ - kSteps)) + step;
#pragma unroll
        for (int i = 0; i < kMmaTiles; ++i) {
            const void* address = mma_tiles_[i] + view_.k(index).signed_offset();
            held_[slot][step][i] = *static_cast<const Bits<4>*>(!Traits::kIsRagged || index < end_ ? address : &zeros);
        }
    }

    const OperandView<Traits>& view_;
    u32 begin_, end_;
    const T* mma_tiles_[kMmaTiles];
    Bits<4> held_[Shape::kPrefetch][kSteps][kMmaTiles];
};

// An operand of all ones, which turns the contraction into a sum of the other operand over K.
template <class Traits, class Shape, class Atom>
struct OnesLoader : IdleLoader {
    using T = typename Traits::Element;
    using Fragment = typename Atom::Fragment;

    PRIMS_INLINE OnesLoader(const T*, const OperandView<Traits>&, const Slice&, u8*) {}

    template <bool kIsB, int kMmaTiles>
    PRIMS_INLINE auto read(u32, int, int, u32) const {
        Array<T, sizeof(Fragment) / sizeof(T)> ones;
#pragma unroll
        for (T& one : ones.items) one = convert<T>(1.0f);
        Array<Fragment, kMmaTiles> fragments;
#pragma unroll
        for (Fragment& fragment : fragments.items) fragment = recoded<Atom, T>(bit_cast<Fragment>(ones));
        return fragments;
    }
};

}  // namespace prims::mma
