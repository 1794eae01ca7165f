// The routing of a mixture of experts, as a stable counting sort of the tokens' choices, or *slots*, by expert. The
// sorted slots are the rows of its grouped GEMMs.
//
// A block takes one expert and reads all the ids, twice: to count those that come before its own, and to place its
// own. So blocks need not meet, and there is no atomic. An id that is out of range gets no row.
//
// Generated: Ids, a matrix of tokens by choices; kThreads.
#include "common/divisor.cuh"
#include "common/reduce.cuh"
#include "indexing/indices.cuh"

constexpr int kWarps = kThreads / kLanes, kAtOnce = 8;

struct Routing {
    int* ends;  // of each expert's rows
    int* token_of_row;
    int* row_of_slot;
    u32 slots, experts;
    Divisor top_k;
};

// Calls `visit(slot, id)` for the slots of this warp's share, a lane each. Those that do not exist have no expert's id.
template <class Visit>
PRIMS_INLINE void for_each_slot(const Ids& ids, const Routing& routing, Visit visit) {
    const u32 share = ceil_div(routing.slots, kWarps * kLanes) * kLanes, begin = threadIdx.x / kLanes * share;
    const u32 end = minimum(begin + share, routing.slots), lane = threadIdx.x % kLanes;
#pragma unroll 1
    for (u32 first = begin; first < end; first += kAtOnce * kLanes) {
        Array<u32, kAtOnce> found;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
            u32 token = minimum(first + i * kLanes + lane, end - 1);
            const u32 choice = routing.top_k.take(token);
            const i64 id = ids.load<i64>({token, choice});
            if (u64(id) >= routing.experts) refuse_index(id, 0, routing.experts);
            found[i] = u64(id) < routing.experts && first + i * kLanes + lane < end ? u32(id) : ~0u;
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) visit(first + i * kLanes + lane, found[i]);
    }
}

extern "C" __global__ void __launch_bounds__(kThreads) prims_route(Ids ids, Routing routing) {
    __shared__ u32 lower_in_warp[kWarps], own_in_warp[kWarps];
    const u32 expert = blockIdx.x, warp = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
    const auto sum = [](u32 value) { return reduce::wave(value, reduce::Add{}); };
    pdl_prologue();

    u32 lower = 0, own = 0;
    for_each_slot(ids, routing, [&](u32, u32 id) { lower += id < expert, own += id == expert; });
    lower = sum(lower), own = sum(own);
    if (lane == 0) lower_in_warp[warp] = lower, own_in_warp[warp] = own;
    sync_block();

    u32 row = sum(lane < kWarps ? lower_in_warp[lane] + (lane < warp ? own_in_warp[lane] : 0) : 0);
    if (threadIdx.x == kThreads - 1) routing.ends[expert] = row + own;
    if (own == 0) return;
    for_each_slot(ids, routing, [&](u32 slot, u32 id) {
        const u64 lanes = prims::ballot(id == expert);
        if (id == expert) {
            const u32 own_row = row + __popcll(lanes & ((1ull << lane) - 1));
            routing.row_of_slot[slot] = own_row;
            routing.top_k.take(slot);
            routing.token_of_row[own_row] = slot;
        }
        row += __popcll(lanes);
    });
}
