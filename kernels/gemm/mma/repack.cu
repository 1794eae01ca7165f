// Repacks an operand that cannot be read in wide vectors into dense K-major rows, padded with zeros to whole vectors.
//
// Generated: Traits; the tile, kTileMn rows of kTileK elements, on kThreads threads.
#include "gemm/mma/loaders.cuh"

using namespace prims::mma;
using T = Traits::Element;

struct Shape {
    static constexpr int kMn = kTileMn, kK = kTileK, kThreads = ::kThreads, kPrefetch = 1;
    static PRIMS_INLINE u32 source(u32 place) { return place; }
};
using Loader = SmemLoader<Traits, Shape, NoAtom>;

extern "C" __global__ void __launch_bounds__(kThreads)
prims_repack(const T* from, T* to, OperandView<Traits> view, u32 pitch) {
    constexpr u32 kPiece = 16 / sizeof(T), kPiecesPerRow = kTileK / kPiece;
    const u32 tiles_per_row = ceil_div(pitch, u32(kTileK));
    const u32 first_row = blockIdx.x / tiles_per_row * kTileMn, first_k = blockIdx.x % tiles_per_row * kTileK;

    Loader loader(from, view, {0, first_row, first_k, pitch}, dynamic_shared());
    loader.prime(0);
    loader.store(0, 0);
    sync_block();

#pragma unroll
    for (u32 pass = 0; pass < kTileMn * kPiecesPerRow / kThreads; ++pass) {
        const u32 piece = pass * kThreads + threadIdx.x;
        const u32 row = piece / kPiecesPerRow, k = piece % kPiecesPerRow * kPiece;
        if (first_row + row >= view.mn.count() || first_k + k >= pitch) continue;
        const u8* source = Loader::Rows::at(dynamic_shared(), row, k * sizeof(T));
        store_vector(to + u64(first_row + row) * pitch + first_k + k, load_vector<Bits<4>>(source));
    }
}
