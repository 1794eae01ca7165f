// How keys and values reach the forward kernel's consumers: by TMA, a page at a time if they are paged, and through
// converter warpgroups if they are fp8.
//
// Generated, beyond what the headers list:
//     kQueryStages, kKeyStages
//     Code, KeyScale, ValueScale   with kConverters: the cache's type, and its scales (or Absent), constant in a head
//     kCodeStages                  of the pipelines that TMA fills for the converters
#pragma once

#include "attention/sm90/forward_work.cuh"

namespace prims::attention {

using QueryTile = Tile<kBlockM, kHeadDim>;
using KeyTile = Tile<kBlockN, kHeadDim>;
using ValueTile = Tile<kBlockN, kValueSlice>;

// What TMA delivers. To it, two codes are one element.
using LoadedKeys = Tile<kBlockN, kConverters ? kHeadDim / 2 : kHeadDim>;
using LoadedValues = Tile<kBlockN, kConverters ? kValueDim / 2 : kIsLatent ? kSlices * kSliceDim : kValueSlice>;

struct Maps {
    TensorMap queries;  // (column, head in its group, query, group, batch). With kPackBits the query comes first
    SideMap<true> keys, values;
    conditional<(kStagedPanels > 0), SideMap<false>, Absent> dst;
    KeyScale key_scale;
    ValueScale value_scale;
    const void *key_address, *value_address;

    // In MLA they are the first columns of the keys, so one copy serves both GEMMs.
    PRIMS_INLINE bool values_are_keys() const { return kIsLatent && key_address == value_address; }
};

// Finding a ragged batch's next tile is a long chain of loads and divisions. So only the producer does, ahead of time,
// and posts the tile beside its queries. One without steps says that there are no more.
struct TileMail {
    static constexpr int kBytes = 96;  // for each stage
    static_assert(sizeof(WorkTile) <= kBytes);

    WorkTile* slots;

    // By one thread. Returns the barrier that copies of `bytes` must signal.
    template <class Pipeline>
    PRIMS_INLINE Barrier post(const Pipeline& pipeline, const WorkTile& tile, u32 bytes) const {
        const Barrier full = pipeline.wait_until_free();
        slots[pipeline.stage()] = tile;
        full.arrive_expecting(bytes);
        return full;
    }

    template <class Pipeline>
    PRIMS_INLINE bool collect(const Pipeline& pipeline, WorkTile& tile) const {
        pipeline.wait();
        tile = slots[pipeline.stage()];
        sync_warp();  // one lane releases the stage for all
        return tile.steps > 0;
    }
};

// A latent kernel has one ring, on which `values` follows `keys`. If they are not the same memory, they take turns.
struct Pipelines {
    using Queries = TmaPipeline<kQueryStages, QueryTile::kBytes, 1>;
    using Keys = TmaPipeline<kKeyStages, KeyTile::kBytes, 1>;
    using Values = TmaPipeline<kKeyStages, kIsLatent ? KeyTile::kBytes : ValueTile::kBytes, 1>;
    using KeyCodes = TmaPipeline<kCodeStages, LoadedKeys::kBytes, 1>;
    using ValueCodes = TmaPipeline<kCodeStages, LoadedValues::kBytes, 1>;
    static constexpr int kKeysAt = Queries::kBytes, kValuesAt = kKeysAt + (kIsLatent ? 0 : Keys::kBytes);
    static constexpr int kCodesAt = kValuesAt + Values::kBytes;
    static constexpr int kStoreAt = kCodesAt + KeyCodes::kBytes + ValueCodes::kBytes;
    static constexpr int kExchangeAt = kStoreAt + StripStore::kBytes;  // a latent kernel's mailboxes
    static constexpr int kMailAt = kExchangeAt + (kIsLatent ? 64 * kGroupThreads : 0);
    static constexpr int kBarriersAt = kMailAt + (kPostsTiles ? kQueryStages * TileMail::kBytes : 0);
    static constexpr int kCodeBarriersAt = kBarriersAt + 2 * Keys::kBarrierBytes + Queries::kBarrierBytes;
    static_assert(kCodeBarriersAt + 2 * KeyCodes::kBarrierBytes == kSharedBytes);
    static_assert(!kIsLatent || (kKeyStages % 2 == 0 && LoadedValues::kBytes <= KeyTile::kBytes));

    Queries queries;
    Keys keys;
    Values values;
    KeyCodes key_codes;
    ValueCodes value_codes;
    TileMail mail;
    bool take_turns;

    PRIMS_INLINE Pipelines(u8* shared, u32 base, const Maps& maps)
        : queries(base, base + kBarriersAt + 2 * Keys::kBarrierBytes),
          keys(base + kKeysAt, base + kBarriersAt),
          values(base + kValuesAt, base + kBarriersAt + (kIsLatent ? 0 : Keys::kBarrierBytes)),
          key_codes(base + kCodesAt, base + kCodeBarriersAt),
          value_codes(base + kCodesAt + KeyCodes::kBytes, base + kCodeBarriersAt + KeyCodes::kBarrierBytes),
          mail{reinterpret_cast<WorkTile*>(shared + kMailAt)},
          take_turns(kIsLatent && !maps.values_are_keys()) {
        if (take_turns) values.advance();
    }

    // By one warp.
    PRIMS_INLINE void init() const {
        queries.init(kConsumerWarps + (kPostsTiles ? 4 * kConverters : 0));
        keys.init(kConsumerWarps, kConverters ? 4 : 1);
        if (!kIsLatent) values.init(kConsumerWarps, kConverters ? 4 : 1);
        if (kConverters) key_codes.init(4), value_codes.init(4);
    }

    template <class Pipeline>
    PRIMS_INLINE void advance(Pipeline& pipeline) const {
        pipeline.advance();
        if (take_turns) pipeline.advance();
    }
};

// The next tile of a consumer or a converter, or false after the last.
PRIMS_INLINE bool next_tile(const Batch& batch, const Work& work, const Pipelines& pipes, u32& turn, WorkTile& tile) {
    return kPostsTiles ? pipes.mail.collect(pipes.queries, tile) : work.next(batch, turn, tile);
}

constexpr bool kProducesByWarp = kIsPaged || kOrder == kStreamK;

// Where a box of keys starts, and how many of its rows exist.
struct Box { int batch, row, rows; };

// With pages the producer is a warp, whose lanes have a box each. So 32 page lookups are in flight at once, and they
// are made a round ahead.
template <Delivery kHow>
struct Producer {
    using Batch = BatchOf<kHow == kToCache>;
    static constexpr int kBoxes = kBlockN / kPageRows, kStepsPerRound = kIsPaged ? 32 / kBoxes : 1;
    static_assert(kBlockN % kPageRows == 0 && kPageRows % 8 == 0 && kBoxes <= 32);

    const Maps& maps;
    const Batch& batch;
    const Work& work;
    Pipelines pipes;

    PRIMS_INLINE void run() {
        Cursor<Batch> cursor(batch, work);
        for (WorkTile tile; cursor.next(batch, work, tile);) {
            const int steps = kHow == kToCache ? 1 : tile.steps;
            if (kHow != kToCache) load_queries(tile);
            if (kHow != kToCache && kOrder == kStreamK) batch.prefetch_pages(tile.sequence.batch + 1 + lane());
            Box box, upcoming = kIsPaged ? find_box(tile, 0) : Box{};
#pragma unroll 1
            for (int step = 0; step < steps; ++step) {
                if (!kIsPaged) box = find_box(tile, step);
                else if (step % kStepsPerRound == 0) box = upcoming, upcoming = find_box(tile, step + kStepsPerRound);
                load_step(tile, box, lane() / kBoxes == step % kStepsPerRound);
            }
            if (kHow == kToCache) return;
        }
        if (kPostsTiles && kHow != kToCache && lane() == 0) pipes.mail.post(pipes.queries, {}, 0);
    }

private:
    static PRIMS_INLINE int lane() { return kProducesByWarp ? lane_id() : 0; }

    PRIMS_INLINE Box find_box(const WorkTile& tile, int step) const {
        const Sequence& sequence = tile.sequence;
        const int key = tile.first + step * kBlockN + lane() * kPageRows;
        if (kIsPaged && (key >= sequence.keys || step + lane() / kBoxes >= tile.steps)) return {};
        const Slot slot = batch.slot(sequence, key);
        return {slot.batch, slot.row, kIsPaged && slot.batch < 0 ? 0 : sequence.keys - key};
    }

    PRIMS_INLINE void load_queries(const WorkTile& tile) {
        const int index = kPacksQueries ? 0 : tile.sequence.batch, row = tile.sequence.query_row(tile.query);
        Coordinates<5> corner = {0, tile.member, row, tile.kv_head, index};
        if (kPackBits) corner[1] = row, corner[2] = tile.member;
        if (lane() == 0) {
            const Barrier full =
                kPostsTiles ? pipes.mail.post(pipes.queries, tile, QueryTile::kBytes) : pipes.queries.acquire();
            QueryTile{pipes.queries.data()}.load(maps.queries, corner, full);
        }
        pipes.queries.advance();
    }

    PRIMS_INLINE void load_step(const WorkTile& tile, const Box& box, bool has_box) {
        const auto load = [&](auto& pipeline, auto loaded, const SideMap<true>& map, int column) {
            Barrier full = {};
            if (kHow != kToCache && lane() == 0) full = pipeline.acquire(loaded.kBytes);
            if (kIsPaged) sync_warp(), full.address = shuffle(full.address, 0);
            loaded.address = pipeline.data() + lane() % kBoxes * kPageRows * kPanelPitch;
            const auto corner = map.corner<kPageRows>(column, box.row, box.rows, tile.kv_head, box.batch);
            if (has_box) loaded.template load<kHow>(map.map, corner, full);
            pipes.advance(pipeline);
        };
        if constexpr (kConverters > 0) {
            load(pipes.key_codes, LoadedKeys{}, maps.keys, 0);
            load(pipes.value_codes, LoadedValues{}, maps.values, 0);
        } else {
            load(pipes.keys, LoadedKeys{}, maps.keys, 0);
            if (!maps.values_are_keys()) load(pipes.values, LoadedValues{}, maps.values, tile.slice * kSliceDim);
        }
    }
};

// A warpgroup that turns tiles of codes into tiles of Operands. With two, one has the keys and the other the values.
struct Converter {
    const Maps& maps;
    const Batch& batch;
    const Work& work;
    Pipelines pipes;
    u8* shared;
    int group;

    PRIMS_INLINE void run() {
        WorkTile tile;
        for (u32 turn = 0; next_tile(batch, work, pipes, turn, tile);) {
            const Index<4> head = {tile.sequence.batch, tile.kv_head};
            const f32 key_scale = load_or(maps.key_scale, head, 1.f);
            const f32 value_scale = load_or(maps.value_scale, head, 1.f);
#pragma unroll 1
            for (int step = 0; step < tile.steps; ++step) {
                if (group == 0) convert<KeyTile>(pipes.key_codes, pipes.keys, key_scale);
                if (group == kConverters - 1) convert<ValueTile>(pipes.value_codes, pipes.values, value_scale);
            }
            if (kPostsTiles) pipes.queries.release(pipes.queries.stage()), pipes.queries.advance();
        }
    }

private:
    // Eight threads write a row of a panel, so no store has a bank conflict. A thread's rows are 16 apart, which leaves
    // its swizzle the same for all of them.
    template <class To, class Codes, class Operands>
    PRIMS_INLINE void convert(Codes& codes, Operands& operands, f32 scale) {
        constexpr int kRuns = kBlockN / 16;
        const u32 row = threadIdx.x % kGroupThreads / 8, chunk = threadIdx.x % 8;
        const u32 base = __cvta_generic_to_shared(shared);
        const u8* from = shared + (codes.data() - base) + row * kPanelPitch + chunk % 2 * 8;
        const u32 to = operands.data() + row * kPanelPitch + 16 * (chunk ^ row % 8);
        codes.wait();
        const Barrier full = operands.wait_until_free();
#pragma unroll
        for (int panel = 0; panel < To::kPanels; ++panel) {
            const u8* column = from + panel / 2 * To::kPanelBytes + 16 * ((panel % 2 * 4 + chunk / 2) ^ row % 8);
            Array<Vector<Code, 8>, kRuns> loaded;
#pragma unroll
            for (int run = 0; run < kRuns; ++run)
                loaded[run] = vector::load<8>(reinterpret_cast<const Code*>(column + run * 16 * kPanelPitch));
#pragma unroll
            for (int run = 0; run < kRuns; ++run)
                store_shared(to + panel * To::kPanelBytes + run * 16 * kPanelPitch, dequantized(loaded[run], scale));
        }
        fence_async_proxy();
        sync_warp();
        if (lane_id() == 0) full.arrive();
        codes.release(codes.stage());
        codes.advance(), operands.advance();
    }

    // Through f16, which holds every code and to which one instruction converts a pair.
    static PRIMS_INLINE Array<u32, 4> dequantized(const Vector<Code, 8>& codes, f32 scale) {
        Array<f32, 8> values;
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
#if PRIMS_CUDA
            Vector<f16, 2> pair;
            u16 two[2];
            asm("mov.b32 {%0, %1}, %2;" : "=h"(two[0]), "=h"(two[1]) : "r"(codes.words[i / 4]));
            if constexpr (is_same<Code, f8_e4m3>)
                asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair.words[0]) : "h"(two[i / 2 % 2]));
            else pair.words[0] = __byte_perm(codes.words[i / 4], 0, i % 4 ? 0x3424 : 0x1404);
#else
            const Code pair[] = {codes[i], codes[i + 1]};
#endif
            values[i] = prims::convert<f32>(pair[0]) * scale, values[i + 1] = prims::convert<f32>(pair[1]) * scale;
        }
        return pack<Operand>(values);
    }
};

}  // namespace prims::attention
