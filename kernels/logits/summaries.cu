// The one pass over long rows that top-k and sampling spread over the GPU: a team for each segment.
//
// Generated: what "logits/segments.cuh" needs; Rows.
#include "logits/segments.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
prims_summarize(Src src, Temperature temperature, Summary* summaries, Segments segments, Rows rows) {
    const u32 blocks = ceil_div(segments.count, u32(kTeams)), number = blockIdx.x / blocks;
    const u32 segment = blockIdx.x % blocks * kTeams + threadIdx.x / kTeam;
    const SegmentedRow row{src, rows.locate(number), segments};
    pdl_prologue();
    const Summary summary = row.summarize(segment, temperature);
    if (threadIdx.x % kTeam == 0 && segment < segments.count)
        summaries[u64(number) * segments.count + segment] = summary;
}
