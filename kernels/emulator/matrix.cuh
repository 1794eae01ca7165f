// mma.sync, cp.async, MFMA and WMMA for "arch/mma_instructions.cuh", from the layouts that NVIDIA and AMD document.
//
// Nothing here is shared with the atoms that use them: a mistake in one must not cancel against the other.
#pragma once

#include "emulator/ldmatrix.cuh"

namespace prims::emulator {

// A lane's fragments of A and B, widened, from the low bits of its first register up.
template <class Acc, int kSlotsA, int kSlotsB>
struct Fragments {
    Acc a[kSlotsA], b[kSlotsB];
};

// What the target takes an 8-bit float for, whichever encoding the kernel meant.
template <class T>
using Native = conditional<sizeof(T) != 1 || mma::kIsInteger<T>, T,
                           conditional<PRIMS_GFX == 0x942, conditional<mma::kIsE4m3<T>, f8_e4m3fnuz, f8_e5m2fnuz>,
                                       conditional<mma::kIsE4m3<T>, f8_e4m3, f8_e5m2>>>;

template <class T, class Acc, int N>
PRIMS_EMULATOR_UNCHECKED void widen(Acc (&slots)[N], const void* registers) {
    for (int slot = 0; slot < N; ++slot) slots[slot] = convert<Acc>(static_cast<const Native<T>*>(registers)[slot]);
}

template <class A, class B, int kWordsA, int kWordsB>
const auto* exchange_fragments(const mma::Bits<kWordsA>& a, const mma::Bits<kWordsB>& b, Site site) {
    Fragments<mma::SumOf<A>, 4 * kWordsA / sizeof(A), 4 * kWordsB / sizeof(B)> mine;
    widen<A>(mine.a, &a);
    widen<B>(mine.b, &b);
    return exchange(mine, kWholeWarp, site);
}

// On AMD, lane x + kSize * g holds the g-th part of both row x of a and column x of b, with their k in one order.
template <int kSize, int kParts, class Acc, int kSlots>
PRIMS_EMULATOR_UNCHECKED Acc dot(const Fragments<Acc, kSlots, kSlots>* lanes, int row, int column, Acc sum) {
    for (int g = 0; g < kParts; ++g) {
        for (int e = 0; e < kSlots; ++e) sum += lanes[row + kSize * g].a[e] * lanes[column + kSize * g].b[e];
    }
    return sum;
}

}  // namespace prims::emulator

namespace prims::mma {

using emulator::Site;

template <class A, class B>
PRIMS_EMULATOR_UNCHECKED void mma_sync(Array<SumOf<A>, 4>& d, Bits<4> a, Bits<2> b, Site site = Site::here()) {
    constexpr int kSince = is_same<A, f16> || kIsInteger<A> ? 75 : sizeof(A) == 1 ? 89 : 80;
    static_assert(PRIMS_SM >= kSince, "the target lacks this mma.sync");
    if constexpr (is_same<A, f32>) {
        for (u32& word : a.items) word &= ~0x1fffu;
        for (u32& word : b.items) word &= ~0x1fffu;
    }
    // Lane 4 * g + t holds the t-th word of each 16-byte half of k: of rows g and g + 8 of a, and of column g of b.
    // In f64 it holds the t-th of all four values.
    constexpr int kPerWord = maximum(4 / sizeof(A), 1ul), kLength = 32 / sizeof(A);
    const auto* lanes = emulator::exchange_fragments<A, B>(a, b, site);
    const int lane = emulator::lane();
    for (int slot = 0; slot < 4; ++slot) {
        const int g = lane / 4, lower = slot / 2, column = lane % 4 * 2 + slot % 2;
        for (int k = 0; k < kLength; ++k) {
            const int half = k / (4 * kPerWord), t = k / kPerWord % 4, e = k % kPerWord;
            d.items[slot] += lanes[4 * g + t].a[(2 * half + lower) * kPerWord + e] *
                             lanes[4 * column + t].b[half * kPerWord + e];
        }
    }
}

template <class A, class B>
void mma_sync_half(Array<SumOf<A>, 4>& d, Bits<2> a, u32 b, Site site = Site::here()) {
    mma_sync<A, B>(d, {{a[0], a[1], 0, 0}}, {{b, 0}}, site);
}

inline u32 round_to_tf32(u32 bits) { return ((bits & 0x7f800000) == 0x7f800000 ? bits : bits + 0x1000) & ~0x1fffu; }

template <bool kTransposed>
Bits<4> ldmatrix(const u8* row, Site site = Site::here()) {
    return bit_cast<Bits<4>>(emulator::distribute_rows<kTransposed>(load_vector<Array<u16, 8>>(row), site));
}

#if PRIMS_SM >= 80
// A copy may land at any time up to the wait for it. So it spoils its destination at once, and lands only then.
class AsyncCopies {
public:
    template <int kBytes>
    void start(u8* to, const void* from, bool exists, bool is_wanted = true) {
        static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16, "no such cp.async");
        using Data = Bits<kBytes / 4>;
        if (!is_wanted) return;
        if (started_ - landed_ == kCapacity) emulator::fail("has too many asynchronous copies in flight");
        Copy& copy = copies_[started_++ % kCapacity];
        copy = {{}, to, kBytes, groups_};
        store_vector(&copy.data, exists ? load_vector<Data>(from) : Data{});
        store_vector(to, load_vector<Data>(&spoiled_));
    }

    void end_group() { ++groups_; }

    template <int kUnfinishedGroups>
    void wait() {
        for (; landed_ < started_ && copies_[landed_ % kCapacity].group < groups_ - kUnfinishedGroups; ++landed_) {
            const Copy& copy = copies_[landed_ % kCapacity];
            memcpy(copy.to, &copy.data, copy.bytes);
        }
    }

private:
    static constexpr int kCapacity = 512;
    struct Copy {
        Bits<4> data;
        u8* to;
        int bytes, group;
    };
    Copy copies_[kCapacity];
    const Bits<4> spoiled_ = {{~0u, ~0u, ~0u, ~0u}};
    int started_ = 0, landed_ = 0, groups_ = 0;
};
#endif

template <int kSize, class A, class B>
void mfma(Registers<SumOf<A>, kSize * kSize / 64>& d, Bits<kMfmaWords<A>> a, Bits<kMfmaWords<A>> b,
          Site site = Site::here()) {
    static_assert(PRIMS_GFX >> 8 == 0x9 && !is_same<A, u8> && !is_same<B, u8>, "the target lacks this MFMA");
    static_assert(!kIsEarlyCdna || sizeof(A) > 1 || kIsInteger<A>, "the target has no 8-bit floats");
    static_assert(PRIMS_GFX != 0x908 || sizeof(A) < 8, "gfx908 has no f64");
    static_assert(sizeof(A) < 8 || kSize == 16, "f64 has no wider MFMA");
    const auto* lanes = emulator::exchange_fragments<A, B>(a, b, site);
    const int x = emulator::lane() % kSize, g = emulator::lane() / kSize;
    for (int e = 0; e < kSize * kSize / 64; ++e) {
        const int row = is_same<A, f64> ? 4 * e + g : 8 * (e / 4) + 4 * g + e % 4;
        d[e] = emulator::dot<kSize, 64 / kSize>(lanes, row, x, d[e]);
    }
}

template <class A, class B>
void wmma(Registers<SumOf<A>, 8>& d, Bits<kWmmaWords<A>> a, Bits<kWmmaWords<A>> b, Site site = Site::here()) {
    static_assert(PRIMS_GFX >> 8 == 0x12 || (kIsRdna3 && (sizeof(A) == 2 || kIsInteger<A>)), "no such WMMA");
    if constexpr (kIsRdna3) {
        const auto& twin = emulator::exchange(Array<Bits<kWmmaWords<A>>, 2>{a, b})[emulator::lane() ^ 16];
        for (int i = 0; i < kWmmaWords<A>; ++i) {
            if (twin[0][i] != a[i] || twin[1][i] != b[i]) emulator::fail("gives WMMA two unequal half waves", site);
        }
    }
    const auto* lanes = emulator::exchange_fragments<A, B>(a, b, site);
    const int x = emulator::lane() % 16, g = emulator::lane() / 16;
    for (int e = 0; e < 8; ++e) {
        d[e] = emulator::dot<16, kIsRdna3 ? 1 : 2>(lanes, kIsRdna3 ? 2 * e + g : 8 * g + e, x, d[e]);
    }
}

}  // namespace prims::mma
