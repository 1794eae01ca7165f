// Halo tile loaders: the part of an image that one tile of a convolution reads, with zeros outside the image.
#pragma once

#include "conv/halo/geometry.cuh"

namespace prims::mma {

// An activation in global memory. Strides are in bytes.
struct Image {
    const u8* data;
    i64 channel_stride, w_stride;  // the first is that of whole blocks, if the channels have any
    int strides[3], sizes[3], channels;
    int starts[3], steps[3];  // position p's window starts at pixel start + p * step
    int vector;               // the values along a row that its alignment lets one access take

    template <class Traits>
    PRIMS_INLINE i64 channel_offset(u32 c) const {
        return c / Traits::kBlock * channel_stride + c % Traits::kBlock * u32(sizeof(typename Traits::Element));
    }
    PRIMS_INLINE i64 offset(int axis, int pixel) const { return i64(pixel) * strides[axis]; }
    PRIMS_INLINE bool has(int axis, int pixel) const { return u32(pixel) < u32(sizes[axis]); }
};

// How many threads should share c and d, as (those of c - 1) + (those of d - 1) * size_c.
// Starting a walk costs about two of its iterations.
PRIMS_INLINE constexpr int cheapest_teams(int threads, int across, int size_c, int size_d) {
    int best = 0, least = 1 << 30;
    for (int teams = 0; teams < size_c * size_d; ++teams) {
        const int c = teams % size_c + 1, d = teams / size_c + 1;
        const int cost = ceil_div(across * c * d, threads) * (ceil_div(size_c, c) * ceil_div(size_d, d) + 2);
        if (cost < least) best = teams, least = cost;
    }
    return best;
}

// Shares a box of kA x kB x kC x kD indices among a block's threads. A thread keeps its a and b while it walks over
// some of c and d by constant steps, so that it computes each address from the first with one instruction.
template <int kThreads, int kA, int kB, int kC, int kD>
struct ThreadMap {
    // Calls `visit(map)` for each of the thread's walks.
    template <class Visit>
    static PRIMS_INLINE void each(Visit visit) {
#pragma unroll 1
        for (u32 slot = threadIdx.x; slot < kA * kB * kTeamsC * kTeamsD; slot += kThreads) {
            const u32 team = slot / (kA * kB);
            visit(ThreadMap{slot % kA, slot / kA % kB, team % kTeamsC, kTeamsD == 1 ? 0 : team / kTeamsC});
        }
    }

    // Calls `write(i, j, read(i, j))` for c + i and d + j, with up to kMaxInFlight reads before their writes.
    template <int kMaxInFlight, class Read, class Write>
    PRIMS_INLINE void walk(Read read, Write write) const {
        constexpr int kIterationsC = ceil_div(kC, kTeamsC), kIterations = kIterationsC * ceil_div(kD, kTeamsD);
        constexpr int kBatch = ceil_div(kIterations, ceil_div(kIterations, kMaxInFlight));
        auto at = [&](int turn, auto action) {
            const int i = turn % kIterationsC * kTeamsC, j = turn / kIterationsC * kTeamsD;
            const bool exists = (i + kTeamsC <= kC || c < kC - i) && (j + kTeamsD <= kD || d < kD - j);
            if (turn < kIterations && exists) action(i, j);
        };
#pragma unroll
        for (int first = 0; first < kIterations; first += kBatch) {
            decltype(read(0, 0)) values[kBatch] = {};
#pragma unroll
            for (int n = 0; n < kBatch; ++n) at(first + n, [&](int i, int j) { values[n] = read(i, j); });
#pragma unroll
            for (int n = 0; n < kBatch; ++n) at(first + n, [&](int i, int j) { write(i, j, values[n]); });
        }
    }

    u32 a, b, c, d;

private:
    static constexpr int kTeams = cheapest_teams(kThreads, kA * kB, kC, kD);
    static constexpr int kTeamsC = kTeams % kC + 1, kTeamsD = kTeams / kC + 1;
};

// N values as a halo tile holds them. Bytes are widened to f16, which holds each exactly.
template <class Element, int N>
PRIMS_INLINE Raw<2 * N> widened(const Raw<sizeof(Element) * N>& stored) {
    // A byte in the low bits of 2^23 makes their sum, at eight times the rate of a conversion instruction.
    auto value = [&](int i) {
        constexpr u32 kAnchor = 0x4b000000 | (is_same<Element, s8> ? 0x80 : 0);
        u32 word;
        if constexpr (sizeof(stored) < 4) word = stored;
        else word = stored[i / 4];
        return bit_cast<f32>((word >> i % 4 * 8 & 0xff) ^ kAnchor) - bit_cast<f32>(kAnchor);
    };
    if constexpr (sizeof(Element) == 2) {
        return stored;
    } else if constexpr (N == 1) {
        return u16(pack2<f16>(value(0), 0.0f));
    } else {
        Raw<2 * N> pairs;
#pragma unroll
        for (int i = 0; i < N / 2; ++i) pairs[i] = pack2<f16>(value(2 * i), value(2 * i + 1));
        return pairs;
    }
}

enum Loader {
    kCopy,       // channels are aligned neighbours, so a piece is one access
    kTranspose,  // anything else: eight channels of kVector neighbours in x
    kFold,       // fewer than eight channels: a "pixel" of the tile is a position, and holds all its taps of x
};

// Brings a halo tile into shared memory. Traits has
//
//     kChunks, kX, kY, kZ      the extents of the tile, and Layout, its Pitches
//     kSkipX, kSkipY, kSkipZ   how many pixels of the image lie between two of the tile
//     kLoader, Fold, Element   the last is the image's type
//     kBlock, kWholePieces     the size of the channels' blocks in global memory, and whether 8 divides the channels
//     kVector, kLead           the most values of one access along a row, and how many of the first precede the tile
//     kMinVector               the fewest. Between the two, the image's own alignment decides
//     kBytes                   of a pipeline stage, which `load` fills
//     Rows, kInterleaved       for kFold: the Pitches of the image's rows in that stage, and the channels in each
//     kFoldedBytes             for kFold: of the tile that `fold` makes of them
//
// A thread may hold kSpareWords of what it has loaded.
template <class Traits, int kThreads, int kSpareWords = 48>
struct HaloLoader {
    using Layout = typename Traits::Layout;
    using Fold = typename Traits::Fold;
    using Element = typename Traits::Element;
    static constexpr int kSize = sizeof(Element);
    static constexpr bool kFolds = Traits::kLoader == kFold;

    // The stage is complete after the wait for `copies`, and a barrier.
    static PRIMS_INLINE void load(u8* to, const Image& image, u32 channel, const Point& position, AsyncCopies& copies) {
        Point origin = position;
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) origin[axis] = image.starts[axis] + position[axis] * image.steps[axis];
        const HaloLoader halo = {to, image, channel, origin};
        if constexpr (Traits::kLoader == kCopy) halo.copy_pieces(copies);
        else halo.template load_rows<Traits::kVector>(copies);
    }

    // The halo tile of a complete stage: the stage itself, or else `folded`. The whole block calls it.
    static PRIMS_INLINE const u8* finish(const u8* stage, u8* folded) {
        if constexpr (kFolds) {
            fold(stage, folded);
            sync_block();
        }
        return kFolds ? folded : stage;
    }

    u8* to;
    const Image& image;
    u32 first_channel;
    Point origin;

private:
    // One channel at one x of the image, from the tile's row (y, z) on.
    struct Source {
        const Image& image;
        const u8* first;
        int y, z;  // in the image
        bool is_inside;

        PRIMS_INLINE bool exists(int i, int j) const {
            return is_inside & image.has(1, y + i * Traits::kSkipY) & image.has(2, z + j * Traits::kSkipZ);
        }
        PRIMS_INLINE const u8* address(int i, int j) const {
            return first + image.offset(2, j * Traits::kSkipZ) + image.offset(1, i * Traits::kSkipY);
        }
        template <class T>
        PRIMS_INLINE T get(int i, int j) const { return exists(i, j) ? load_vector<T>(address(i, j)) : T{}; }
    };

    template <int kVector>
    PRIMS_INLINE void load_rows(AsyncCopies& copies) const {
        if constexpr (kVector > Traits::kMinVector) {
            if (image.vector < kVector) return load_rows<kVector / 2>(copies);
        }
        if constexpr (kFolds) copy_rows<kVector>(copies);
        else transpose<kVector>();
    }

    // `x` counts pixels of the image from the tile's first.
    PRIMS_INLINE Source source(u32 channel, int x, u32 y, u32 z) const {
        x += origin[0];
        return source_at(image.channel_offset<Traits>(channel) + image.offset(0, x), y, z,
                         channel < u32(image.channels) && image.has(0, x));
    }

    PRIMS_INLINE Source source_at(i64 offset, u32 y, u32 z, bool is_inside) const {
        const int j = origin[1] + y * Traits::kSkipY, k = origin[2] + z * Traits::kSkipZ;
        const u8* first = image.data + origin[3] * image.w_stride + offset + image.offset(1, j) + image.offset(2, k);
        return {image, first, j, k, is_inside};
    }

    // Copies N values of each row of a walk.
    template <int N, class To, class Map>
    PRIMS_INLINE void copy(const Map& at, const Source& from, typename To::Cell first, AsyncCopies& copies) const {
        auto slot = [&](int i, int j) { return to + (first + To::cell(0, 0, 0, j)).offset() + i * To::kY; };
        if constexpr (kHasAsyncCopies && kSize == 2 && N >= 2) {
            at.template walk<1>([&](int i, int j) { return from.exists(i, j); }, [&](int i, int j, bool exists) {
                copies.start<2 * N>(slot(i, j), from.address(i, j), exists);
            });
        } else {
            using Stored = Raw<kSize * N>;
            at.template walk<kSize == 1 ? 12 : 8>(
                [&](int i, int j) { return from.template get<Stored>(i, j); },
                [&](int i, int j, Stored values) { store_vector(slot(i, j), widened<Element, N>(values)); });
        }
    }

    // An asynchronous copy is several times slower unless neighbouring lanes are neighbours in both memories.
    PRIMS_INLINE void copy_pieces(AsyncCopies& copies) const {
        constexpr bool kPlanar = Traits::kBlock == kPiece;
        constexpr int kInner = kPlanar ? Traits::kX : Traits::kChunks;
        ThreadMap<kThreads, kInner, Traits::kChunks * Traits::kX / kInner, Traits::kY, Traits::kZ>::each([&](auto at) {
            const u32 chunk = kPlanar ? at.b : at.a, x = kPlanar ? at.a : at.b;
            const Source from = source(first_channel + chunk * kPiece, x * Traits::kSkipX, at.c, at.d);
            copy<kPiece, Layout>(at, from, Layout::cell(chunk, x, at.c, at.d), copies);
        });
    }

    template <int kVector>
    PRIMS_INLINE void copy_rows(AsyncCopies& copies) const {
        using Rows = typename Traits::Rows;
        constexpr int kInterleaved = Traits::kInterleaved;
        constexpr int kPixels = (Traits::kX - 1) * Traits::kSkipX + (Fold::kTaps - 1) * Fold::kGap + 1;
        constexpr int kVectors = ceil_div(Traits::kLead + kPixels * kInterleaved, kVector);
        ThreadMap<kThreads, kVectors, Fold::kChannels / kInterleaved, Traits::kY, Traits::kZ>::each([&](auto at) {
            const int x = at.a * kVector - Traits::kLead, value = origin[0] * kInterleaved + x;
            const bool is_inside = u32(value) < u32(image.sizes[0] * kInterleaved);
            const Source from = kInterleaved > 1 ? source_at(kSize * i64(value), at.c, at.d, is_inside)
                                                 : source(at.b, x, at.c, at.d);
            copy<kVector, Rows>(at, from, Rows::cell(at.b, at.a * kVector, at.c, at.d), copies);
        });
    }

    template <int kVector>
    PRIMS_INLINE void transpose() const {
        constexpr int kLead = Traits::kLead % kVector, kVectors = ceil_div(kLead + Traits::kX, kVector);
        using Vector = Raw<kSize * kVector>;
        ThreadMap<kThreads, Traits::kChunks, kVectors, Traits::kY, Traits::kZ>::each([&](auto at) {
            const u32 channel = first_channel + at.a * kPiece, x = at.b * kVector - kLead;
            const Source from = source(channel, int(x) * Traits::kSkipX, at.c, at.d);
            auto read = [&](int i, int j) {
                Array<Vector, kPiece> vectors = {};
                if (!from.exists(i, j)) return vectors;
#pragma unroll
                for (int c = 0; c < kPiece; ++c) {
                    const u8* address = from.address(i, j) + image.channel_offset<Traits>(c);
                    const bool exists = Traits::kWholePieces || channel + c < u32(image.channels);
                    if (exists) vectors[c] = load_vector<Vector>(address);
                }
                return vectors;
            };
            constexpr int kInFlight = kSpareWords / (kPiece * ceil_div(kVector, 2));
            at.template walk<kInFlight>(read, [&](int i, int j, const Array<Vector, kPiece>& stored) {
                Raw<2 * kVector> vectors[kPiece];
#pragma unroll
                for (int c = 0; c < kPiece; ++c) vectors[c] = widened<Element, kVector>(stored[c]);
#pragma unroll
                for (int e = 0; e < kVector; ++e) {
                    Bits<4> piece;
#pragma unroll
                    for (int word = 0; word < 4; ++word) piece[word] = zip(vectors[2 * word], vectors[2 * word + 1], e);
                    u8* const first = to + Layout::at(at.a, x + e, at.c, at.d);
                    if (x + e < Traits::kX) store_vector(first + Layout::at(0, 0, i, j), piece);
                }
            });
        });
    }

    // A thread gathers the values of one position in one row, by whole words if every position starts on one.
    static PRIMS_INLINE void fold(const u8* rows, u8* halo) {
        using Rows = typename Traits::Rows;
        constexpr int kInterleaved = Traits::kInterleaved, kStep = Traits::kSkipX * kInterleaved;
        using Pixel = Array<Bits<4>, Traits::kChunks>;
        ThreadMap<kThreads, Traits::kX, 1, Traits::kY, Traits::kZ>::each([&](auto at) {
            auto read = [&](int i, int j) {
                const u8* first = rows + Rows::at(0, at.a * kStep, at.c, at.d) + Rows::at(0, 0, i, j);
                auto value = [&](u32 number) -> u32 {
                    if (number >= Fold::kSize) return 0;
                    const u32 channel = Fold::channel(number), x = Fold::tap(number) * Fold::kGap * kInterleaved;
                    const u32 byte = Rows::at(channel / kInterleaved, Traits::kLead + x + channel % kInterleaved, 0, 0);
                    if (kStep % 2) return load_vector<u16>(first + byte);
                    return load_vector<u32>(first + byte / 4 * 4) >> byte % 4 * 8 & 0xffff;
                };
                Pixel pixel;
#pragma unroll
                for (int n = 0; n < 4 * Traits::kChunks; ++n)
                    pixel[n / 4][n % 4] = value(2 * n) | value(2 * n + 1) << 16;
                return pixel;
            };
            at.template walk<1>(read, [&](int i, int j, const Pixel& pixel) {
#pragma unroll
                for (int chunk = 0; chunk < Traits::kChunks; ++chunk) {
                    store_vector(halo + Layout::at(0, at.a, at.c, at.d) + Layout::at(chunk, 0, i, j), pixel[chunk]);
                }
            });
        });
    }

    // Value i of two vectors, as one word.
    template <class Vector>
    static PRIMS_INLINE u32 zip(const Vector& low, const Vector& high, int i) {
        if constexpr (sizeof(Vector) == 2) return low | u32(high) << 16;
        else return join_halves(low[i / 2], high[i / 2], i % 2);
    }
};

}  // namespace prims::mma
