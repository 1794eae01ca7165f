// The pointwise kernel of a stepwise RNN, which runs between two recurrent GEMMs.
//
// Generated: what "rnn/cell.cuh" needs; Exchange; Sites, which numbers [direction, row, unit]; kTiles0 and
// kTiles1, the products that a unit gets in each phase.
#include "common/space.cuh"
#include "rnn/cell_for_pass.cuh"

using namespace prims::rnn;

enum Stage { kPhase0, kPhase1, kStart, kFinish };

// PDL, in this order: the next kernel may start only once the previous one has ended. So when a phase starts,
// everything from before the time loop is complete, and a frame can be loaded while the phase's GEMM is still running.
PRIMS_INLINE void wait_then_trigger() {
    wait_for_previous_kernel();
    let_next_kernel_start();
}

// Emissions and products are dense rows, with the values of each slot or tile together.
template <int kSlots>
PRIMS_INLINE void emit(const Exchange& exchange, const Site& site, i64 width, const Array<Real, kSlots>& emission) {
    for (int slot = 0; slot < kSlots && site.unit < width; ++slot)
        exchange.emissions.store(site.direction, 0, site.row, slot * width + site.unit, emission[slot]);
}

PRIMS_INLINE Carry& carry_of(const Exchange& exchange, const Site& site) {
    return reinterpret_cast<Carry*>(exchange.carries.at(site.direction, 0, site.row))[site.unit];
}

template <int kPhase, int kTiles>
PRIMS_INLINE void advance(const Cell& cell, const Exchange& exchange, const Site& site, i64 step) {
    const i64 width = cell.width<kPhase>();
    Cell::Frame frame = {};
    if (site.unit < width) cell.load<kPhase>(site, step, frame);
    wait_then_trigger();
    if (site.unit >= width) return;

    Carry carry = carry_of(exchange, site);
    Array<Real, kTiles> products;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
        products[tile] = exchange.products.load(site.direction, 0, site.row, tile * width + site.unit);
    emit(exchange, site, width, cell.apply<kPhase>(frame, carry, products));
    carry_of(exchange, site) = carry;
    cell.store<kPhase>(site, step, frame);
}

extern "C" __global__ void prims_rnn_step(Cell cell, Exchange exchange, Sites sites, int stage, i64 step) {
    for_each_index(sites, [&](const Sites::At& at) {
        const Site site = {int(at[0]), at[1], int(at[2])};
        if (stage == kPhase0) return advance<0, kTiles0>(cell, exchange, site, step);
        if (stage == kPhase1) return advance<kPhases - 1, kTiles1>(cell, exchange, site, step);
        wait_then_trigger();
        Carry& carry = carry_of(exchange, site);
        if (stage == kStart) emit(exchange, site, cell.start_width(), cell.start(site, carry));
        else cell.finish(site, carry, exchange.products.load(site.direction, 0, site.row, site.unit));
    });
}
