// A persistent RNN on Hopper clusters, with the recurrent matrices on chip throughout.
//
// A cluster runs eight sequences, and each of its blocks owns some of the units. It holds their rows of the matrices,
// part in registers and the rest in shared memory, and at every phase writes its units' emissions to all the blocks,
// through distributed shared memory. Clusters never wait for each other, and the blocks of one are scheduled together,
// so the kernel ends however few of them fit on the GPU.
//
// Sliced-K: two warps share each 16 units. Each accumulates half of K for all 16, and then finishes 8 of them.
//
// Generated: what "rnn/cell.cuh" and "rnn/sm90_weights.cuh" need; Matrix0 and Matrix1, which have whole, aligned
// vectors along K; kInSmem0 and kInSmem1, how many fragments of each lie in shared memory; kSharedBytes.
#include "rnn/cell_for_pass.cuh"
#include "rnn/time_loop.cuh"
#include "arch/sm90_ptx.cuh"
#include "rnn/sm90_weights.cuh"

using namespace prims::hopper;
using namespace prims::rnn;

using Pair = Array<f32, 2>;  // a value for each of a thread's two sequences

// Shared memory: two emissions, the halves that the warps hand over, weights, and two mbarriers.
constexpr int kEmissionBytes = maximum(Matrix0::kSlots, Matrix1::kSlots) * kSlotBytes;
constexpr int kFragmentBytes = 2 * sizeof(Bits<4>) * kThreads;  // one fragment of every warp
constexpr int kHalves = 2 * kEmissionBytes;
constexpr int kWeights = kHalves + maximum(Matrix0::kTiles, Matrix1::kTiles) * sizeof(Pair) * kThreads;
constexpr int kBarriers = kWeights + (kInSmem0 + kInSmem1) * kFragmentBytes;
static_assert(kBarriers + 16 == kSharedBytes);

// Emissions alternate between two buffers, each with an mbarrier that counts its bytes in. Nothing has to say that a
// buffer is free: emission e + 2 depends on every warp's part of e + 1, which that warp sent after it had read e.
// The same chain protects the barriers' phases.
class Exchange {
public:
    PRIMS_INLINE Exchange(const Thread& thread, u8* shared)
        : thread_(thread), shared_(shared), first_(shared + kWeights),
          second_(shared + kWeights + kInSmem0 * kFragmentBytes) {
        if constexpr (kClusterSize > 1) {
            if (threadIdx.x < 2) barrier(threadIdx.x).init(1);
            fence_barrier_init();
            sync_cluster_relaxed();
        }
    }

    PRIMS_INLINE void fill(const Matrix0& first, const Matrix1& second, int direction) {
        first_.fill(first, thread_, direction);
        if constexpr (kPhases == 2) second_.fill(second, thread_, direction);
    }

    template <int kSlots>
    PRIMS_INLINE void send(const Array<Array<f32, kSlots>, 2>& emissions) const {
        const int offset = count_ % 2 * kEmissionBytes + unit_offset(thread_.unit());
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot)
            broadcast(offset + slot * kSlotBytes, packed(emissions[0][slot], emissions[1][slot]));
        if constexpr (kClusterSize > 1) {
            if (threadIdx.x == 0) barrier(count_ % 2).arrive_expecting(kSlots * kSlotBytes);
        }
    }

    template <int kPhase>
    PRIMS_INLINE auto multiply() {
        if constexpr (kClusterSize > 1) barrier(count_ % 2).wait(count_ / 2 % 2);
        else sync_block();
        sync_warp();
        const u8* const emission = shared_ + count_++ % 2 * kEmissionBytes;
        if constexpr (kPhase == 0) return add_halves(first_.multiply(emission, thread_));
        else return add_halves(second_.multiply(emission, thread_));
    }

private:
    static constexpr int kWords = sizeof(Operand) / 2;  // of a thread's two values

    PRIMS_INLINE u32 address(int offset) const { return u32(__cvta_generic_to_shared(shared_)) + offset; }
    PRIMS_INLINE Barrier barrier(int buffer) const { return {address(kBarriers + 8 * buffer)}; }

    template <class T = Operand>
    static PRIMS_INLINE Bits<kWords> packed(f32 first, f32 second) {
        if constexpr (sizeof(T) == 2) return {pack2<T>(first, second)};
        else return bit_cast<Bits<kWords>>(Pair{first, second});
    }

    // To the unit at `offset` in every block. Adjacent lanes pool 16 bytes, and share out the blocks.
    PRIMS_INLINE void broadcast(int offset, const Bits<kWords>& own) const {
        if constexpr (kClusterSize == 1) {
            store_vector(shared_ + offset + thread_.lane % 4 * sizeof(own), own);
        } else {
            constexpr int kPool = 4 / kWords;
            const int member = thread_.lane % kPool, leader = thread_.lane - member;
            Bits<4> words;
#pragma unroll
            for (int i = 0; i < 4; ++i) words[i] = shuffle(own[i % kWords], leader + i / kWords);
#pragma unroll
            for (int first = 0; first < kClusterSize; first += kPool)
                if (kClusterSize % kPool == 0 || first + member < kClusterSize)
                    store_async(address(offset + leader % 4 * sizeof(own)), barrier(count_ % 2), first + member, words);
        }
    }

    // Each warp of a pair hands over the units that the other finishes.
    template <int kTiles>
    PRIMS_INLINE Array<Array<f32, kTiles>, 2> add_halves(const Array<Array<f32, 4>, kTiles>& acc) const {
        const auto address_of = [&](int tile, int thread) {
            return shared_ + kHalves + (tile * kThreads + thread) * sizeof(Pair);
        };
        const auto of_half = [&](int tile, int half) {
            return Pair{half ? acc[tile][2] : acc[tile][0], half ? acc[tile][3] : acc[tile][1]};
        };
        named_sync(1 + thread_.pair, 64);  // the other warp has read the last ones
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile)
            store_vector(address_of(tile, threadIdx.x ^ 32), of_half(tile, !thread_.half));
        named_sync(1 + thread_.pair, 64);
        Array<Array<f32, kTiles>, 2> products;
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
            const Pair own = of_half(tile, thread_.half), other = load_vector<Pair>(address_of(tile, threadIdx.x));
            products[0][tile] = own[0] + other[0], products[1][tile] = own[1] + other[1];
        }
        return products;
    }

    const Thread thread_;
    u8* const shared_;
    Weights<Matrix0, kInSmem0> first_;
    Weights<Matrix1, kInSmem1> second_;
    u32 count_ = 0;  // of the emissions received
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
prims_rnn_cluster(const __grid_constant__ Cell cell, const __grid_constant__ Matrix0 first,
                  const __grid_constant__ Matrix1 second) {
    const int warp = warp_index(), rank = blockIdx.x % kClusterSize, direction = blockIdx.y;
    const Thread thread = {lane_id(), warp / 2, warp % 2, 16 * (rank * kWarpPairs + warp / 2)};
    Exchange exchange(thread, dynamic_shared());
    exchange.fill(first, second, direction);

    const i64 row = i64(blockIdx.x / kClusterSize) * kSequences + thread.lane % 4 * 2;
    Loop<2, Cell, Exchange>(cell, exchange, {direction, row, thread.unit()}).run();
    if constexpr (kClusterSize > 1) sync_cluster_relaxed();  // no block leaves while its last emission is in flight
}
