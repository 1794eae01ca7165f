// Lists the work tiles of a ragged batch, longest first, by a counting sort. A block makes one table.
//
// Atomics order the tiles of equal length differently from run to run, but no result depends on that order.
//
// Generated, beyond what the headers list: kThreads, kTables.
#include "attention/schedule.cuh"

using namespace prims::attention;

constexpr int kBuckets = 256;

struct Table {
    ScheduleHeader* header;
    Assignment* assignments;
    Tiling tiling;
    int team;   // the threads that share a sequence, a power of two
    int shift;  // a bucket holds 2^shift lengths
};

// Calls `visit(assignment, bucket)` for each of this thread's tiles.
template <class Visit>
PRIMS_INLINE void for_each_tile(const Batch& batch, const Table& table, bool offsets_are_valid, Visit visit) {
    for (int index = threadIdx.x / table.team; index < batch.size + kIsPacked; index += kThreads / table.team) {
        const Sequence sequence = batch.sequence(index, offsets_are_valid);
        for (int tile = threadIdx.x % table.team; tile < table.tiling.tiles(sequence); tile += table.team) {
            Assignment work = table.tiling.assign(sequence, tile);
            work.first_stat = kPacksQueries ? ceil_div(sequence.query_start, 4) * 4 + 4 * index : 0;
            visit(work, kBuckets - 1 - minimum(work.steps >> table.shift, kBuckets - 1));
        }
    }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    prims_schedule(PRIMS_GRID_CONSTANT Batch batch, PRIMS_GRID_CONSTANT Array<Table, kTables> tables) {
    __shared__ int cursors[kBuckets];
    const Table table = tables[blockIdx.x];
    if (threadIdx.x < kBuckets) cursors[threadIdx.x] = 0;
    pdl_prologue();

    int faults = 0;
    for (int index = threadIdx.x; kIsPacked && index <= batch.size; index += kThreads)
        faults += !batch.is_valid_offset(index);
    const bool offsets_are_valid = reduce::block(faults, reduce::Add()) == 0;
    for_each_tile(batch, table, offsets_are_valid, [&](const Assignment&, int bucket) {
        atomic_add(cursors + bucket, 1);
    });
    sync_block();

    if (threadIdx.x < kLanes) {
        constexpr int kPerLane = kBuckets / kLanes;
        int* const own = cursors + threadIdx.x * kPerLane;
        int sum = 0;
        for (int i = 0; i < kPerLane; ++i) sum += own[i];
        int end = reduce::prefix_sum(sum);
        if (threadIdx.x == kLanes - 1) *table.header = {end, offsets_are_valid};
        for (int i = kPerLane - 1; i >= 0; --i) own[i] = end -= own[i];
    }
    sync_block();
    for_each_tile(batch, table, offsets_are_valid, [&](const Assignment& work, int bucket) {
        table.assignments[atomic_add(cursors + bucket, 1)] = work;
    });
}
