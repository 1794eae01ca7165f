// A persistent RNN for wide layers and few sequences: the recurrent matrices lie in the registers of the whole GPU.
//
// A block owns kBlockUnits units, and multiplies their rows on the CUDA cores. At every phase it needs the emissions of
// all the others, so the launch is cooperative: its blocks are resident together. They meet in L2, with no barrier and
// no fence. Every emission has a place of its own, which starts as zero bits and is written once with other bits, so a
// reader polls the data itself. A phase thus costs one store's latency and one load's.
//
// Generated: what "rnn/cell.cuh" needs; Matrix0 and Matrix1; kThreads; kBlockUnits; kUnits, in whole vectors;
// kMaxInFlight, the vectors that a thread has registers to poll at once.
#include "common/polling.cuh"
#include "common/vector.cuh"
#include "rnn/cell_for_pass.cuh"
#include "rnn/time_loop.cuh"

using namespace prims::rnn;

constexpr int kWarps = kThreads / kLanes, kMaxSlots = maximum(Matrix0::kSlots, Matrix1::kSlots);
constexpr int kPaddedUnits = kBlockUnits <= 8 ? 8 : 16;  // a power of two, for the reduce-scatter
constexpr int kPartials = kWarps * kPaddedUnits;         // of a sequence
constexpr int kPolled = kVectorLength<Operand>;  // values in one load
static_assert(kBlockUnits <= kPaddedUnits && kUnits % kPolled == 0);

// The sum over the warp of element lane / (kDistance * 2 / N). Each round halves what a lane holds.
template <int kDistance = kLanes / 2, int N>
PRIMS_INLINE f32 reduce_scatter(const Array<f32, N>& x) {
    const bool is_upper = N > 1 && threadIdx.x & kDistance;
    Array<f32, ceil_div(N, 2)> sums;
#pragma unroll
    for (int i = 0; i < ceil_div(N, 2); ++i) {
        const f32 lower = x[i], upper = x[i + N / 2];
        sums[i] = (is_upper ? upper : lower) + shuffle_xor(is_upper ? lower : upper, kDistance);
    }
    if constexpr (kDistance == 1) return sums[0];
    else return reduce_scatter<kDistance / 2>(sums);
}

// A thread's part of a matrix, in f32. Sliced-K: a warp has one tile of all the block's units, and a share of K.
template <class Matrix>
class Weights {
public:
    static constexpr int kTiles = Matrix::kTiles, kK = Matrix::kSlots * kUnits, kShares = kWarps / kTiles;
    static constexpr int kTileThreads = kLanes * kShares;
    static constexpr int kChunks = ceil_div(kK, 4 * kTileThreads);  // of four adjacent k

    PRIMS_INLINE void fill(const Matrix& matrix, int direction) {
#pragma unroll
        for (int i = 0; i < kChunks * 4; ++i) {
            const int k = first_k(i / 4) + i % 4, first_unit = blockIdx.x * kBlockUnits;
            const bool has_k = tile() < kTiles && k < kK && k % kUnits < matrix.k_size;
            const Index<5> at = {direction, k / kUnits, k % kUnits, tile(), first_unit};
            const auto* row = matrix.values.data + matrix.values.offset(at);
#pragma unroll
            for (int unit = 0; unit < kBlockUnits; ++unit) {
                const bool exists = has_k && first_unit + unit < matrix.width;
                values_[i][unit] = exists ? convert<f32>(row[unit * matrix.values.strides[4]]) : 0;
            }
        }
    }

    // Writes this warp's sums for kRows sequences to `partials`, which is [sequence][warp][kPaddedUnits].
    template <int kRows>
    PRIMS_INLINE void multiply(const f32* emissions, f32* partials) const {
        Array<f32, kRows * kPaddedUnits> acc = {};
#pragma unroll
        for (int i = 0; i < kChunks * kRows; ++i) {
            const int chunk = i / kRows, row = i % kRows, k = first_k(chunk);
            const bool exists = (chunk + 1) * 4 * kTileThreads <= kK || k < kK;
            const auto x = exists ? load_vector<Array<f32, 4>>(emissions + row * kK + k) : Array<f32, 4>{};
#pragma unroll
            for (int n = 0; n < 4 * kBlockUnits; ++n) {
                f32& sum = acc[row * kPaddedUnits + n % kBlockUnits];
                sum = math::fma(values_[4 * chunk + n / kBlockUnits][n % kBlockUnits], x[n / kBlockUnits], sum);
            }
        }
        constexpr int kLanesPerSum = kLanes / (kRows * kPaddedUnits);
        const u32 warp = threadIdx.x / kLanes, own = threadIdx.x % kLanes / kLanesPerSum;
        const f32 sum = reduce_scatter(acc);
        if (threadIdx.x % kLanesPerSum == 0)
            partials[own / kPaddedUnits * kPartials + warp * kPaddedUnits + own % kPaddedUnits] = sum;
    }

    static PRIMS_INLINE Array<f32, kTiles> add_shares(const f32* partials, int unit) {
        Array<f32, kTiles> products = {};
#pragma unroll
        for (int warp = 0; warp < kTiles * kShares; ++warp)
            products[warp / kShares] += partials[warp * kPaddedUnits + unit];
        return products;
    }

private:
    static PRIMS_INLINE int tile() { return threadIdx.x / kTileThreads; }
    static PRIMS_INLINE int first_k(int chunk) { return 4 * (chunk * kTileThreads + threadIdx.x % kTileThreads); }

    f32 values_[4 * kChunks][kBlockUnits];
};

class Exchange {
public:
    // `mailbox` is [emission][sequence][slot][kUnits], with room for kMaxSlots in each emission.
    PRIMS_INLINE Exchange(Operand* mailbox, int batch) : mailbox_(mailbox), batch_(batch) {}

    PRIMS_INLINE void fill(const Matrix0& first, const Matrix1& second, int direction) {
        first_.fill(first, direction);
        if constexpr (kPhases == 2) second_.fill(second, direction);
    }

    static PRIMS_INLINE int row() { return threadIdx.x / kBlockUnits; }
    static PRIMS_INLINE int unit() { return blockIdx.x * kBlockUnits + threadIdx.x % kBlockUnits; }

    // A zero goes as -0, which multiplies alike.
    template <int kSlots>
    PRIMS_INLINE void send(const Array<Array<f32, kSlots>, 1>& own) const {
        if (row() >= batch_ || unit() >= kUnits) return;
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) {
            const Word bits = bit_cast<Word>(convert<Operand>(own[0][slot]));
            Word* const to = reinterpret_cast<Word*>(mailbox_) + (row() * kSlots + slot) * kUnits + unit();
            polling::store(to, bits ? bits : Word(1u << (kBits<Operand> - 1)));
        }
    }

    template <int kPhase>
    PRIMS_INLINE auto multiply() {
        if constexpr (kPhase == 0) return multiply(first_);
        else return multiply(second_);
    }

private:
    using Word = conditional<sizeof(Operand) == 2, u16, u32>;
    using Packed = Vector<Operand, kPolled>;

    template <class Part>
    PRIMS_INLINE Array<Array<f32, Part::kTiles>, 1> multiply(const Part& weights) {
        f32 *const partials = dynamic_shared<f32>(), *const emissions = partials + batch_ * kPartials;
        receive<minimum(ceil_div(8 * Part::kK, kPolled * kThreads), kMaxInFlight)>(emissions, batch_ * Part::kK);
        sync_block();
        int first = 0;  // two sequences share the latency of one reduce-scatter
#pragma unroll 1
        for (; first + 1 < batch_; first += 2)
            weights.template multiply<2>(emissions + first * Part::kK, partials + first * kPartials);
        if (first < batch_) weights.template multiply<1>(emissions + first * Part::kK, partials + first * kPartials);
        sync_block();
        return {Part::add_shares(partials + minimum(row(), batch_ - 1) * kPartials, threadIdx.x % kBlockUnits)};
    }

    // Waits for `count` values, and copies them to shared memory.
    template <int kInFlight>
    PRIMS_INLINE void receive(f32* emissions, int count) {
        constexpr int kStride = kThreads * kPolled;
#pragma unroll 1
        for (int first = threadIdx.x * kPolled; first < count; first += kInFlight * kStride) {
            Packed loaded[kInFlight] = {};
            bool is_due[kInFlight];
#pragma unroll
            for (int i = 0; i < kInFlight; ++i) is_due[i] = first + i * kStride < count;
            for (bool is_waiting = true; is_waiting;) {
#pragma unroll
                for (int i = 0; i < kInFlight; ++i)
                    if (is_due[i]) loaded[i] = polling::load<Packed>(mailbox_ + first + i * kStride);
                is_waiting = false;
#pragma unroll
                for (int i = 0; i < kInFlight; ++i) is_waiting |= is_due[i] &= has_zero(loaded[i]);
                if (is_waiting) polling::yield();
            }
#pragma unroll
            for (int i = 0; i < kInFlight; ++i) {
                const int at = first + i * kStride;
                if (at >= count) break;
                const auto quads = bit_cast<Array<Array<f32, 4>, kPolled / 4>>(vector::unpack<f32>(loaded[i]));
#pragma unroll
                for (int quad = 0; quad < kPolled / 4; ++quad) store_vector(emissions + at + 4 * quad, quads[quad]);
            }
        }
        mailbox_ += batch_ * kMaxSlots * kUnits;
    }

    // Only a zero borrows into a sign bit that was clear, unless another zero lies below it.
    static PRIMS_INLINE bool has_zero(const Packed& packed) {
        constexpr u32 kOnes = sizeof(Operand) == 2 ? 0x00010001 : 1;
        u32 borrows = 0;
#pragma unroll
        for (const u32 word : packed.words) borrows |= (word - kOnes) & ~word;
        return borrows & kOnes << (kBits<Operand> - 1);
    }

    Operand* mailbox_;  // the emission that is sent or awaited next
    const int batch_;
    Weights<Matrix0> first_;
    Weights<Matrix1> second_;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
prims_rnn_cooperative(PRIMS_GRID_CONSTANT Cell cell, PRIMS_GRID_CONSTANT Matrix0 first,
                      PRIMS_GRID_CONSTANT Matrix1 second, Operand* mailbox, int direction) {
    Exchange exchange(mailbox, cell.sizes.batch);
    exchange.fill(first, second, direction);
    Loop<1, Cell, Exchange>(cell, exchange, {direction, Exchange::row(), Exchange::unit()}).run();
}
