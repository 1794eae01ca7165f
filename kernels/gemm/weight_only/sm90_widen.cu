// 8-bit activations as f16 tokens for the weight-only GEMM. Each value less its zero point is exact there.
//
// Scales that vary along K are not applied, which would round. They are transposed into a row of f32 for each group.
//
// Generated: Values, Scale and Zero, of src; Tokens and TokenScales; Vectors, the space of its runs of kVectorSize.
// Tokens is Absent for a GEMM that reads src as it is, and a run is then a group.
#include "common/space.cuh"
#include "common/vector.cuh"

template <class From, class To>
PRIMS_INLINE void copy_scale(const From& from, const To& to, const Vectors::At& at) {
    if constexpr (kIsGiven<From>)
        if (at[Vectors::kRank - 1] % kTokenGroup == 0) to.store(at, from.template load<f32>(at));
}

template <class From, class To>
PRIMS_INLINE void copy_run(const From& from, const To& to, const Vectors::At& at, int count) {
    if constexpr (kIsGiven<To>) vector::store(to, at, from.template load_run<f32, kVectorSize>(at, count));
}

extern "C" __global__ void prims_widen(Values values, Scale scale, Zero zero, Tokens tokens, TokenScales token_scales,
                                       Vectors vectors, i64 length) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const Quantized<Values, Absent, Zero> centred = {values, {}, zero};
    for_each_index(vectors, [&](Vectors::At at) {
        const i64 k = at[Vectors::kRank - 1] *= kVectorSize;
        copy_run(centred, tokens, at, minimum(length - k, i64(kVectorSize)));
        copy_scale(scale, token_scales, at);
    });
}
