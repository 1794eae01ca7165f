// A persistent RNN for small layers, SIMT, on any GPU. A block runs one sequence, with the recurrent matrices in its
// shared memory. Blocks never wait for each other.
//
// Generated: what "rnn/cell.cuh" needs; Matrix0 and Matrix1; kThreads, which is at least the number of units.
#include "rnn/cell_for_pass.cuh"
#include "rnn/time_loop.cuh"

using namespace prims::rnn;

// A matrix as [k_size][slot][tile][width], so that adjacent threads read adjacent words.
template <class Matrix>
struct SharedMatrix {
    static constexpr int kSlots = Matrix::kSlots, kTiles = Matrix::kTiles;

    Operand* values;
    int k_size, width;

    PRIMS_INLINE int columns() const { return kSlots * kTiles * width; }

    PRIMS_INLINE void fill(const Matrix& matrix, int direction) const {
        for (int column = threadIdx.x; column < columns(); column += kThreads) {
            const int unit = column % width, tile = column / width % kTiles, slot = column / width / kTiles;
            for (int k = 0; k < k_size; ++k)
                values[k * columns() + column] = matrix.values.load({direction, slot, k, tile, unit});
        }
    }

    PRIMS_INLINE Array<Real, kTiles> multiply(const Real* emissions, Real* partials) const {
        sync_block();
        for (int column = threadIdx.x; column < columns(); column += kThreads) {
            const Real* const x = emissions + (kSlots == 1 ? 0 : column / (kTiles * width)) * kThreads;
            Real acc = 0;
#pragma unroll 16
            for (int k = 0; k < k_size; ++k) acc += x[k] * convert<Real>(values[k * columns() + column]);
            partials[column] = acc;
        }
        sync_block();
        Array<Real, kTiles> products = {};
#pragma unroll
        for (int i = 0; i < kSlots * kTiles; ++i)
            if (threadIdx.x < width) products[i % kTiles] += partials[i * width + threadIdx.x];
        return products;
    }
};

struct Exchange {
    Real *emissions, *partials;  // [slot][kThreads], and one for each column of a matrix
    SharedMatrix<Matrix0> first;
    SharedMatrix<Matrix1> second;

    template <int kSlots>
    PRIMS_INLINE void send(const Array<Array<Real, kSlots>, 1>& own) const {
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) emissions[slot * kThreads + threadIdx.x] = own[0][slot];
    }

    template <int kPhase>
    PRIMS_INLINE auto multiply() const {
        if constexpr (kPhase == 0) return Array<Array<Real, Matrix0::kTiles>, 1>{first.multiply(emissions, partials)};
        else return Array<Array<Real, Matrix1::kTiles>, 1>{second.multiply(emissions, partials)};
    }
};

extern "C" __global__ void __launch_bounds__(kThreads) prims_rnn_persistent(Cell cell, Matrix0 first, Matrix1 second) {
    Real* const vectors = dynamic_shared<Real>();
    Operand* const weights = reinterpret_cast<Operand*>(vectors + 2 * kGates * kThreads);
    Exchange exchange = {vectors, vectors + kGates * kThreads, {weights, int(first.k_size), int(first.width)}};
    exchange.second = {weights + first.k_size * exchange.first.columns(), int(second.k_size), int(second.width)};

    const int direction = blockIdx.y;
    exchange.first.fill(first, direction);
    if (kPhases == 2) exchange.second.fill(second, direction);
    Loop<1, Cell, Exchange>(cell, exchange, {direction, blockIdx.x, int(threadIdx.x)}).run();
}
