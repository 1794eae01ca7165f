// FlashAttention-3's forward pass: persistent, warp-specialized and ping-pong.
//
// A warpgroup starts Q @ K.T of one step and P @ V of the step before, and computes its softmax while the latter runs.
// The warpgroups take turns to start their GEMMs, so that one's softmax overlaps another's wgmma. The pipeline runs on
// from one work tile into the next.
#include "attention/sm90/forward_producer.cuh"

using namespace prims::attention;

struct Consumer {
    static constexpr bool kTakesTurns = kConsumers > 1 && !kIsLatent;
    using Scores = Array<f32, kBlockN / 2>;
    using StepFragment = ScoreFragment<Layout, false, kBlockN / 2>;

    const Maps& maps;
    const Params& params;
    const Output& output;
    const Work& work;
    Pipelines pipes;
    u8* shared;
    StripStore store;
    int warp;

    OnlineSoftmax<Layout> softmax;
    Array<u32, kBlockN / 4> probabilities;
    Array<f32, kValueSlice / 2> acc;

    PRIMS_INLINE void run() {
        u32 turn = 0;
        WorkTile tile;
        list_split_sequence({});
        if (!next_tile(params.batch, work, pipes, turn, tile)) return;
        bool is_whole = is_sound(params, tile, kBlockN);
        if (warp / 4 == kConsumers - 1) pass_turn();

        Scores first;
        const StepFragment fragment = fragment_of(tile, 0);
        pipes.queries.wait();
        start_qk(first);
        pass_turn();
        await_qk(first, tile.steps == 1);
        softmax.update(params, fragment, first);
        probabilities = pack<Operand>(first);
        for (;;) {
#pragma unroll 1
            for (int step = 1; step < tile.steps; ++step) softmax.rescale(acc, advance(tile, step, step > 1));
            const WorkTile done = tile;
            const OnlineSoftmax<Layout> finished = softmax;
            softmax = {};
            const bool goes_on = next_tile(params.batch, work, pipes, turn, tile), was_whole = is_whole;
            if (goes_on) {
                is_whole = is_sound(params, tile, kBlockN);
                pipes.queries.wait();
                advance(tile, 0, done.steps > 1);
            } else {
                start_pv(done.steps > 1);
                await_pv();
            }
            write(done, finished, was_whole);
            if (!goes_on) return store.close();
        }
    }

    // A latent kernel's warpgroups have half of P @ V each. The first also has Q @ K.T, and the second the softmax. A
    // thread and its twin pass a mailbox back and forth, with scores one way and a Softmaxed the other.
    struct Softmaxed {
        Array<u32, kBlockN / 4> probabilities;
        Array<f32, 2> row_max, row_sum, scales;
    };

    PRIMS_INLINE void run_latent() {
        list_split_sequence({});
        WorkTile tile;
        for (u32 turn = 0; next_tile(params.batch, work, pipes, turn, tile);) {
            const bool is_whole = is_sound(params, tile, kBlockN);
            pipes.queries.wait();
            if (warp < 4) run_scores(tile);
            else run_softmax(tile);
            write(tile, softmax, is_whole);
        }
    }

    // A step's scores are computed while the other warpgroup has the softmax of the step before.
    PRIMS_INLINE void run_scores(const WorkTile& tile) {
#pragma unroll 1
        for (int step = 0; step <= tile.steps; ++step) {
            Scores scores;
            Softmaxed previous;
            if (step < tile.steps) start_qk(scores), await_qk(scores, step == tile.steps - 1);
            if (step > 0) previous = receive<Softmaxed>();
            if (step < tile.steps) send(scores);
            if (step > 0) accumulate(previous, step > 1);
        }
    }

    PRIMS_INLINE void run_softmax(const WorkTile& tile) {
        softmax = {};
#pragma unroll 1
        for (int step = 0; step < tile.steps; ++step) {
            const StepFragment fragment = fragment_of(tile, step);
            Scores scores = receive<Scores>();
            release_operands(step == tile.steps - 1);
            const auto scales = softmax.update(params, fragment, scores);
            const Softmaxed result = {pack<Operand>(scores), softmax.row_max, softmax.row_sum, scales};
            send(result);
            accumulate(result, step > 0);
        }
    }

    PRIMS_INLINE void accumulate(const Softmaxed& step, bool is_later) {
        probabilities = step.probabilities, softmax.row_max = step.row_max, softmax.row_sum = step.row_sum;
        softmax.rescale(acc, step.scales);
        fence_registers(acc);
        start_pv(is_later);
        await_pv();
    }

    // A warp signals on named barrier 1 + its number. The mailboxes' 16-byte parts are interleaved across the banks.
    template <class Message>
    union Mail {
        Array<Array<u32, 4>, 4> parts;
        Message message;
    };
    PRIMS_INLINE u8* mailbox(int part) const {
        return shared + Pipelines::kExchangeAt + 16 * (part * kGroupThreads + threadIdx.x % kGroupThreads);
    }
    template <class Message>
    PRIMS_INLINE void send(const Message& message) const {
        static_assert(!kIsLatent || sizeof(Message) <= sizeof(Mail<Message>::parts));
        Mail<Message> mail = {};
        mail.message = message;
#pragma unroll
        for (int part = 0; part < 4; ++part) store_vector(mailbox(part), mail.parts[part]);
        named_arrive(1 + warp, 2 * kLanes);
    }
    template <class Message>
    PRIMS_INLINE Message receive() const {
        Mail<Message> mail;
        named_sync(1 + (warp ^ 4), 2 * kLanes);
#pragma unroll
        for (int part = 0; part < 4; ++part) mail.parts[part] = load_vector<Array<u32, 4>>(mailbox(part));
        return mail.message;
    }

    // This warp's place among the tile's strips, and its slice.
    PRIMS_INLINE int strip() const { return kIsLatent ? warp % 4 : warp; }
    PRIMS_INLINE int slice_of(const WorkTile& tile) const { return kIsLatent ? warp / 4 : tile.slice; }

    template <class Pipeline>
    PRIMS_INLINE void release_stage(Pipeline& pipeline, bool is_last_reader = true) {
        if (is_last_reader) pipeline.release(pipeline.stage());
        pipes.advance(pipeline);
    }

    // Ping-pong: named barrier 1 + g is warpgroup g's turn.
    PRIMS_INLINE void take_turn() const {
        if (kTakesTurns) named_sync(1 + warp / 4, 2 * kGroupThreads);
    }
    PRIMS_INLINE void pass_turn() const {
        if (kTakesTurns) named_arrive(1 + (warp / 4 + 1) % kConsumers, 2 * kGroupThreads);
    }

    PRIMS_INLINE void start_qk(Scores& scores) {
        pipes.keys.wait();
        take_turn();
        start_gemm_ss(scores, QueryTile{pipes.queries.data()}, strip() / 4, KeyTile{pipes.keys.data()});
    }

    PRIMS_INLINE void release_operands(bool is_last) {
        release_stage(pipes.keys, !maps.values_are_keys());
        if (is_last) pipes.queries.release(pipes.queries.stage()), pipes.queries.advance();
    }

    // kLater wgmma groups may go on.
    template <int kLater = 0>
    PRIMS_INLINE void await_qk(Scores& scores, bool is_last) {
        wgmma_wait<kLater>();
        fence_registers(scores);
        release_operands(is_last);
    }

    PRIMS_INLINE void start_pv(bool accumulate) {
        pipes.values.wait();
        const int left = kIsLatent ? warp / 4 * kSliceDim : 0;
        start_gemm_rs(acc, probabilities, ValueTile{pipes.values.data()}.columns<kValueSlice>(left), accumulate);
    }

    PRIMS_INLINE void await_pv() {
        wgmma_wait<0>();
        fence_registers(acc);
        release_stage(pipes.values);
    }

    PRIMS_INLINE StepFragment fragment_of(const WorkTile& tile, int step) const {
        const int key = tile.first + step * kBlockN, row = 16 * strip();
        const int query = kMaySplit ? tile.query + (row >> work.shift()) : work.row(params, tile, row).position;
        const bool on_edge = is_edge<false>(tile.sequence, query, key, kBlockN);
        return {params, tile.sequence, work.rows(params, tile, strip()), key, on_edge};
    }

    // Accumulates P @ V for the pending probabilities, and replaces them with this step's.
    PRIMS_INLINE Array<f32, 2> advance(const WorkTile& tile, int step, bool accumulate) {
        Scores scores;
        const StepFragment fragment = fragment_of(tile, step);
        fence_registers(acc);
        start_qk(scores);
        start_pv(accumulate);
        pass_turn();
        await_qk<1>(scores, step == tile.steps - 1);
        const auto scales = softmax.update(params, fragment, scores);
        fence_registers(scores);
        pin_arithmetic(pipes.values);
        await_pv();
        probabilities = pack<Operand>(scores);
        return scales;
    }

    PRIMS_INLINE void write(const WorkTile& tile, OnlineSoftmax<Layout> finished, bool is_whole) {
        const Rows<Layout> rows = work.rows(params, tile, strip());
        finished.finalize(is_whole);
        if constexpr (kOrder == kInCluster) combine_in_cluster(tile, rows, finished);
        else write(maps.dst, tile, rows, finished);
        const Sequence& sequence = tile.sequence;
        if (tile.split.index == 0 && tile.split.count > 1)
            list_split_sequence({sequence.batch, sequence.query_row(0), sequence.queries, tile.split.count});
    }
    PRIMS_INLINE void write(Absent, const WorkTile& tile, const Rows<Layout>& rows,
                            const OnlineSoftmax<Layout>& finished) {
        output.write(params, tile.sequence, rows, finished, acc, slice_of(tile), tile.split);
    }
    PRIMS_INLINE void write(const SideMap<false>& map, const WorkTile& tile, const Rows<Layout>& rows,
                            const OnlineSoftmax<Layout>& finished) {
        const auto scales = output.normalize(params, tile.sequence, rows, finished, tile.slice);
        store.write<false>(map, tile.sequence, work.row(params, tile, 16 * warp), tile.slice, acc, scales);
    }

    // For the combine kernel. The first block of each share keeps its entry.
    PRIMS_INLINE void list_split_sequence(const SplitSequence& entry) const {
        u32 share = blockIdx.x;
        SplitSequence* const list = work.stream_k.split_sequences;
        if (kOrder == kStreamK && list && work.stream_k.units.take(share) == 0 && threadIdx.x == 0) list[share] = entry;
    }

    // Each block leaves its partials where its keys were, and the cluster's warps take a row each. That saves a launch.
    PRIMS_INLINE void combine_in_cluster(const WorkTile& tile, const Rows<Layout>& rows,
                                         const OnlineSoftmax<Layout>& finished) const {
        constexpr int kRoom = Pipelines::kStoreAt - Pipelines::kKeysAt;
        static_assert(kOrder != kInCluster || (kConsumers == 1 && kBlockM * sizeof(Partial) <= kRoom));
        Partial* const partials = reinterpret_cast<Partial*>(shared + Pipelines::kKeysAt);
        named_sync(1, kGroupThreads);  // every warp's wgmma has read the last tiles
#pragma unroll
        for (int row = 0; row < Layout::kRows; ++row) {
            if (rows[row].position < tile.sequence.queries)
                store_partial(partials[16 * warp + Layout::row_offset(row)], row, finished, acc);
        }
        sync_cluster();
        for (int row = warp * tile.split.count + tile.split.index; row < kBlockM; row += 4 * tile.split.count) {
            const Row query = work.row(params, tile, row);
            if (query.position >= tile.sequence.queries) continue;
            const u32 address = __cvta_generic_to_shared(partials + row);
            Combination<2> sum;
            sum.add(params, 0, 1, tile.split.count, [&](Array<f32, 2>, int split, int word) {
                return load_shared<f32, 2, true>(map_to_rank(address + sizeof(f32) * word, split));
            });
            sum.finish(params, output, query, tile.slice);
        }
        sync_cluster_relaxed();  // no block may exit before all have read
    }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    prims_sdpa(const __grid_constant__ Maps maps, const __grid_constant__ Params params,
               const __grid_constant__ Output output, const __grid_constant__ Work work) {
    extern __shared__ __align__(1024) u8 shared[];
    const u32 base = __cvta_generic_to_shared(shared);
    const Pipelines pipes(shared, base, maps);
    if (threadIdx.x < 32) {
        pipes.init();
    } else if (threadIdx.x == 32) {
        prefetch_map(maps.queries);
        prefetch_map(maps.keys.map);
        prefetch_map(maps.values.map);
    }
    publish_barriers();

    // L2 prefetch under PDL: L2 is coherent, so a decode's first K and V may leave DRAM while the previous kernel ends.
    // That may still change the lengths and pages, which then only makes the hint a wrong one.
    if (kMaySplit && kOrder != kSorted && (kProducesByWarp ? warp_index() == 1 : threadIdx.x == 32))
        Producer<kToCache>{maps, reinterpret_cast<const BatchOf<true>&>(params.batch), work, pipes}.run();

    const auto consume = [&](int warp) {
        Consumer consumer = {maps, params, output, work, pipes, shared, {base + Pipelines::kStoreAt, warp}, warp};
        if constexpr (kIsLatent) consumer.run_latent();
        else consumer.run();
    };
    const auto convert = [&](int group) {
        if constexpr (kConverters > 0) Converter{maps, params.batch, work, pipes, shared, group}.run();
    };
    const auto produce = [&] { Producer<kToBlock>{maps, params.batch, work, pipes}.run(); };
    specialize_warps<kIsRagged || kIsLatent, kProducesByWarp>(produce, consume, convert);
}

#if PRIMS_COMBINES
extern "C" __global__ void prims_combine(const __grid_constant__ Params params, const __grid_constant__ Output output,
                                         const __grid_constant__ CombineWork work) {
    combine_splits<2>(params, output, work);
}
#endif
