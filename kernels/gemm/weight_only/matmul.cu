// Weight-only quantized GEMM (W4A16, W8A16): f16 or bf16 tokens by weights that are dequantized in registers.
//
// Weights take mma.sync's 16-row side and tokens its 8-wide side. A block owns kTileM tokens by kTileN columns, and
// streams k-tiles of kTileK through kStages stages. Its warps share out the columns kWarpsN ways and slice each k-tile
// kWarpsK ways. Dequantization is exact, and a group's scale multiplies that group's f32 accumulator. With
// kScalesWeights it multiplies the weights instead, which the host allows only where the products are exact too.
//
// Generated: those constants; the types Token, Weight, Scale and Zero; a Panel for each of the four; kLayout;
// kScaleGroup and kZeroGroup, 0 where no array of them is streamed; kSpan, the stretch of K over which both stay the
// same, unless kScalesWeights; SingleZero; kPrefetchTiles; Epilogue, for vectors of kVectorSize columns of an
// output of kRank dims; Offsets, a `Groups` of the tokens or Absent.
#include "common/epilogue.cuh"
#include "common/split_k.cuh"
#include "gemm/groups.cuh"
#include "gemm/weight_only/warp.cuh"
#include "linear/tokens.cuh"

using Vec = Array<f32, kVectorSize>;

struct Inputs {
    OperandSlice weights, tokens, scales, zeros;

    // The part that a block reads. Its columns are whole strips.
    PRIMS_INLINE Inputs crop(s32 token, s32 column, s32 columns) const {
        auto along_rows = [&](const OperandSlice& slice, auto element) {
            using T = decltype(element);
            return slice.from(0, bytes_of<T>(column)).first_bytes(bytes_of<T>(columns));
        };
        constexpr int kInRow = kLayout == kPacked ? kStrip : 1;
        return {kLayout == kNMajor ? along_rows(weights, Weight{})
                                   : weights.from(column / kInRow, 0).first_rows(columns / kInRow),
                tokens.from(token, 0).first_rows(kTileM), along_rows(scales, Scale{}), along_rows(zeros, Zero{})};
    }

    // Moves on by `count` tiles, given that it starts at tile `from`.
    PRIMS_INLINE Inputs advanced(u32 from, u32 count) const {
        auto groups = [=](u32 size) { return size ? (from * kTileK % size + count * kTileK) / size : 0; };
        return {kLayout == kNMajor ? weights.from(count * kTileK, 0) : weights.from(0, count * WeightPanel::kRowBytes),
                tokens.from(0, count * TokenPanel::kRowBytes), scales.from(groups(kScaleGroup), 0),
                zeros.from(groups(kZeroGroup), 0)};
    }

    PRIMS_INLINE Inputs first_tiles(s32 count) const {
        return {kLayout == kNMajor ? weights.first_rows(count * kTileK)
                                   : weights.first_bytes(count * WeightPanel::kRowBytes),
                tokens.first_bytes(count * TokenPanel::kRowBytes), scales.first_rows(count * ScalePanel::kRows),
                zeros.first_rows(count * ZeroPanel::kRows)};
    }

    PRIMS_INLINE Inputs own_part() const {
        return {WeightPanel::own_part(weights), TokenPanel::own_part(tokens), ScalePanel::own_part(scales),
                ZeroPanel::own_part(zeros)};
    }

    PRIMS_INLINE void request(Stage& stage, AsyncCopies& copies) const {
        WeightPanel::request<kThreads>(stage.weights, weights, copies);
        TokenPanel::request<kThreads>(stage.tokens, tokens, copies);
        ScalePanel::request<kThreads>(stage.values, scales, copies);
        ZeroPanel::request<kThreads>(stage.values + ScalePanel::kBytes, zeros, copies);
    }

    PRIMS_INLINE void prefetch() const {
        tokens.first_bytes(kStages * TokenPanel::kRowBytes).prefetch();
        if constexpr (kScaleGroup > 0 && ScalePanel::kPiece == 16) scales.prefetch();
        if constexpr (kZeroGroup > 0 && ZeroPanel::kPiece == 16) zeros.prefetch();
        if constexpr (kLayout != kNMajor) weights.prefetch();
    }
};

struct Grouping {
    Offsets offsets;
    i64 weights, scales, zeros;  // the bytes from one group's to the next's

    PRIMS_INLINE Inputs narrow(Inputs inputs, const GroupTile& tile) const {
        inputs.weights.data += tile.group * weights;
        inputs.scales.data += tile.group * scales;
        inputs.zeros.data += tile.group * zeros;
        inputs.tokens.rows = tile.end_row;
        return inputs;
    }
};

struct Outputs {
    f32* partials;  // as [split][token][column], with rows of whole vectors
    u32 splits, tokens, columns;
    u32 dims[kRank - 1];  // those that the tokens run through

    PRIMS_INLINE u32 vectors() const { return ceil_div(columns, kVectorSize); }
    PRIMS_INLINE f32* partial(u32 split, u32 token, u32 column) const {
        return partials + (u64(split) * tokens + token) * vectors() * kVectorSize + column;
    }

    PRIMS_INLINE Index<kRank> index(u32 group, u32 token, u32 column) const {
        Index<kRank> at;
        if constexpr (kIsGiven<Offsets>) at[0] = group, at[1] = token, at[kRank - 1] = column;
        else at = token_index<kRank>(dims, token, column);
        return at;
    }

    PRIMS_INLINE void finish(const Epilogue& epilogue, u32 token, u32 column, const Vec& acc, u32 group = 0) const {
        finish_run(epilogue, index(group, token, column), acc, minimum(columns - column, u32(kVectorSize)));
    }
};

template <class Single>
PRIMS_INLINE s32 value_of(const Single& zero) {
    if constexpr (!kIsGiven<Single>) return 0;
    else return zero.template load<s32>(0);
}

// The grid is (tokens in a rasterization group, columns, group and split). Strips and k-tiles are dealt out evenly.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
prims_quantized(Inputs whole, SingleZero single_zero, u32 all_tiles, Outputs outputs, Epilogue epilogue,
                Grouping grouping) {
    auto share = [](u32 count, u32 index, u32 ways) { return count / ways * index + minimum(index, count % ways); };
    if constexpr (kIsGiven<Offsets>) outputs.splits = 1;
    const u32 split = blockIdx.z % outputs.splits, strips = ceil_div(outputs.columns, kStrip);
    u32 token = (blockIdx.z / outputs.splits * gridDim.x + blockIdx.x) * kTileM, group = 0;
    const u32 column = share(strips, blockIdx.y, gridDim.y) * kStrip,
              end = share(strips, blockIdx.y + 1, gridDim.y) * kStrip;
    const u32 first = share(all_tiles, split, outputs.splits), last = share(all_tiles, split + 1, outputs.splits);
    if constexpr (kIsGiven<Offsets>) {
        wait_for_previous_kernel();
        const GroupTile tile = find_group_tile<kTileM>(grouping.offsets, 0, token / kTileM, outputs.tokens, 0);
        if (tile.is_rest) {
            return for_each_in_tile<kTileM, kTileN>(tile, column, minimum(end, outputs.columns), [&](u32 i, u32 j) {
                epilogue.output.store(outputs.index(0, i, j), tile.filling);
            });
        }
        whole = grouping.narrow(whole, tile), group = tile.group, token = tile.row, outputs.tokens = tile.end_row;
    }
    if (token >= outputs.tokens) return;
    const Inputs inputs = whole.crop(token, column, end - column).advanced(0, first).first_tiles(last - first);

    // Memory would idle while one kernel ends and the next begins. With PDL, the first k-tiles are prefetched then.
    if (kPrefetchTiles > 0 && token == 0) inputs.first_tiles(kPrefetchTiles).prefetch();
    wait_for_previous_kernel();

    Stage* stages = dynamic_shared<Stage>();
    AsyncCopies copies;
    Inputs unrequested = inputs.own_part();
    auto request = [&](u32 tile, u32 stage) {
        unrequested.request(stages[stage], copies);
        copies.end_group();
        unrequested = unrequested.advanced(tile, 1);
        if (tile + 1 >= last) let_next_kernel_start();
    };
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) request(first + stage, stage);

    Warp warp(value_of(single_zero));
    u32 stage = 0, free_stage = kStages - 1;
#pragma unroll 1
    for (u32 tile = first; tile < last; ++tile) {
        copies.wait<kStages - 2>();
        sync_shared();  // the tile has arrived, and the one before it has been read
        warp.multiply(stages[stage], tile, [&] { request(tile + kStages - 1, free_stage); });
        free_stage = stage;
        stage = stage == kStages - 1 ? 0 : stage + 1;
    }

    f32* acc = dynamic_shared<f32>();
    copies.wait<0>();
    sync_shared();  // the stages are free
    warp.store(acc);
    sync_shared();
#pragma unroll 2
    for (u32 done = 0; done < kTileM * kTileN; done += kThreads * kVectorSize) {
        const u32 position = done + threadIdx.x * kVectorSize, i = position / kTileN, j = position % kTileN;
        if (i >= kTileM || token + i >= outputs.tokens || column + j >= minimum(end, outputs.columns)) continue;
        const Vec total = split_k::sum<kVectorSize, kWarpsK>(acc + i * kAccPitch + j, kTileM * kAccPitch, kWarpsK);
        if (outputs.splits > 1) store_vector(outputs.partial(split, token + i, column + j), total);
        else outputs.finish(epilogue, token + i, column + j, total, group);
    }
}

// A thread for each vector.
extern "C" __global__ void prims_split_k_reduce(Outputs outputs, Epilogue epilogue) {
    const u32 vec = blockIdx.x * blockDim.x + threadIdx.x, token = vec / outputs.vectors(),
              column = vec % outputs.vectors() * kVectorSize;
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (token >= outputs.tokens) return;
    const u64 distance = outputs.partial(1, 0, 0) - outputs.partials;
    const Vec total = split_k::sum<kVectorSize, 8>(outputs.partial(0, token, column), distance, outputs.splits);
    outputs.finish(epilogue, token, column, total);
}
