// The catch-all convolution, fprop and dgrad: one thread computes one element of dst or diff_src.
//
// Generated: Input (src or diff_dst), Weights, Epilogue, Outputs, Geometry; the accumulator's type Acc; kIsFprop.

extern "C" __global__ void prims_conv_fprop_dgrad(Input input, Weights weights, Epilogue epilogue, Outputs outputs,
                                                  Geometry conv, Array<Geometry::Spatial, 2> padded) {
    const i64 n_channels = kIsFprop ? conv.group_outputs : conv.group_inputs;
    const i64 k_channels = kIsFprop ? conv.group_inputs : conv.group_outputs;
    for_each_output(outputs, epilogue, [&](const Outputs::At& at) {
        Geometry::Weight weight = {at[1] / n_channels, 0, 0, {}};
        (kIsFprop ? weight.output : weight.input) = at[1] % n_channels;
        i64& k = kIsFprop ? weight.input : weight.output;
        Acc acc = 0;
        const auto add_windows = [&](const Outputs::At& position) {
            do {
                // Zero padding is skipped, not loaded as 0, so it adds nothing whatever the zero point is.
                Outputs::At from = position;
                if (!(kIsFprop ? conv.to_src(from, weight.tap) : conv.to_dst(from, weight.tap))) continue;
                for (k = 0; k < k_channels; ++k) {
                    from[1] = kIsFprop ? conv.src_channel(weight) : conv.dst_channel(weight);
                    acc += input.load<Acc>(from) * weights.load<Acc>(conv.index_of(weight));
                }
            } while (conv.advance(weight.tap));
        };
        if constexpr (kIsFprop || Geometry::kBorder == border::kConstant) add_windows(at);
        else border::for_each_image<Geometry::kBorder>(at, conv.image_sizes, padded[0], padded[1], add_windows);
        return acc;
    });
}
