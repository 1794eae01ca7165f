# What sanitize.py chooses from before it turns to random problems. A case without `prop` stands for all its passes.
# Sizes are small, but ragged and long enough for a ring of stages to turn and for a sum to split.
version: 1
cases:
  - {kind: matmul, src: "264x1160:f16", weights: "1160x280:f16:ba", bias: "280:f16"}
  - {kind: matmul, src: "1x3080:f16", weights: "3080x37:f16:ba", bias: "37:f32"}
  - {kind: matmul, src: "2184x136:f16", weights: "136x2184:f16:ba", attr: {post_ops: [{sum: {}}]}}
  - {kind: matmul, src: "520x520:f32", weights: "520x536:f32"}
  - {kind: matmul, src: "520x333:f16", weights: "333x777:f16"}
  - {kind: matmul, src: "128x520:bf16:ba", weights: "520x128:bf16", dst: "128x128:bf16:ba"}
  - {kind: matmul, src: "3x72x136:bf16:acb", weights: "3x136x75:bf16", dst: "3x72x75:f32:acb"}
  - {kind: matmul, src: "136x1040:f8_e4m3", weights: "1040x144:f8_e4m3:ba", dst: "136x144:bf16"}
  - {kind: matmul, src: "40x2176:s8", weights: "2176x136:u4:ba", dst: "40x136:f16",
     attr: {scales: {src: {axes: [0, 1], groups: [1, 128]}, weights: {axes: [0, 1], groups: [64, 1]}}}}
  - {kind: matmul, src: "72x1040:u8", weights: "1040x136:u8:ba", attr: {zero_points: {src: {}, weights: {axes: [1]}}}}
  - {kind: matmul, src: "136x1040:u8", weights: "1040x144:s8:ba"}
  - {kind: matmul, src: "5x4096:bf16", weights: "4096x136:s4:any", dst: "5x136:bf16",
     attr: {scales: {weights: {axes: [0, 1], groups: [128, 1], dtype: bf16}}}}
  - {kind: matmul, src: "256x1024:f8_e4m3", weights: "1024x256:f8_e4m3:ba", dst: "256x256:bf16",
     attr: {scales: {src: {axes: [0, 1], groups: [1, 128]}, weights: {axes: [0, 1], groups: [128, 128]}}}}
  - {kind: matmul, src: "40x1056:f4_e2m1", weights: "1056x136:f4_e2m1:ba", dst: "40x136:f8_e4m3",
     attr: {scales: {src: {axes: [0, 1], groups: [1, 16], dtype: f8_e4m3}, dst: {axes: [0], dynamic: amax},
                     weights: {axes: [0, 1], groups: [16, 1], dtype: f8_e4m3}}}}
  - {kind: matmul, src: "5x2880:bf16", weights: "2880x136:f4_e2m1:any", dst: "5x136:bf16",
     attr: {scales: {weights: {axes: [0, 1], groups: [32, 1], dtype: e8m0}}, rounding: stochastic}}
  - {kind: reorder, src: "37x416:bf16", dst: "37x416:f4_e2m1",
     attr: {scales: {dst: {axes: [0, 1], groups: [1, 32], dtype: e8m0, dynamic: ceil}}}}
  - {kind: layer_normalization, prop: forward_inference, src: "37x2880:bf16", dst: "37x2880:f4_e2m1",
     attr: {scales: {dst: {axes: [0, 1], groups: [1, 32], dtype: e8m0, dynamic: floor}}}}
  - {kind: grouped_matmul, src: "600x328:f16", weights: "5x328x264:f16:acb", offsets: "5:s32", bias: "5x264:f16"}
  - {kind: grouped_matmul, src: "136x600:bf16:ba", weights: "600x264:bf16", offsets: "40:s64"}
  - {kind: pointwise_depthwise, src: "2x24x19x9:f16:nhwc", weights: "72x24x1x1:f16", depthwise_weights: "72x1x3x3:f16",
     bias: "72:f16", padding: 1}
  - {kind: sparse_matmul, src: "9000:f32", weights: "200x72:f32", rows: "301:s32", columns: "9000:s32", shape: [300, 200]}
  - {kind: sparse_matmul, src: "13x200:f16", weights: "3000:f16", rows: "201:s64", columns: "3000:s64", shape: [200, 300],
     sparse: weights}
  - {kind: grouped_matmul, src: "150x70:f32", weights: "4x70x50:f32", offsets: "4:s32"}
  - {kind: grouped_matmul, src: "200x512:bf16", weights: "3x512x160:s4:any", offsets: "3:s32",
     attr: {scales: {weights: {axes: [0, 1, 2], groups: [1, 128, 1], dtype: bf16}}}}
  - {kind: grouped_matmul, src: "30x512:f16", weights: "5x512x160:f4_e2m1:acb", offsets: "5:s32",
     attr: {scales: {weights: {axes: [0, 1, 2], groups: [1, 16, 1], dtype: f8_e4m3}}}}
  - {kind: moe, src: "300x392:bf16", weights_gate: "3x392x200:bf16:any", weights_up: "3x392x200:bf16:any",
     weights_down: "3x200x392:bf16:any", expert_ids: "300x2:s64", expert_weights: "300x2:f32"}
  - {kind: moe, src: "2x392:f16", weights_gate: "9x392x200:f16:any", weights_up: "9x392x200:f16:any",
     weights_down: "9x200x392:f16:any", expert_ids: "2x2:s32", expert_weights: "2x2:f16"}
  - {kind: gated_mlp, src: "72x136:f16", weights_gate: "136x264:f16", weights_up: "136x264:f16",
     weights_down: "264x136:f16"}
  - {kind: convolution, src: "3x128x14x13:f16:nhwc", weights: "136x128x3x3:f16:ohwi", bias: "136:f16", padding: 1}
  - {kind: convolution, src: "2x64x15x15:bf16:nhwc", weights: "72x64x3x3:bf16:ohwi", stride: 2, padding: 1}
  - {kind: convolution, src: "2x64x12x12:f16:nhwc", weights: "72x64x1x1:f16:ohwi"}
  - {kind: convolution, src: "2x32x16x16:f32:nchw", weights: "40x32x3x3:f32", padding: 1}
  - {kind: convolution, src: "16x64x24x24:f32:nhwc", weights: "64x64x3x3:f32:any", padding: 1}
  - {kind: convolution, src: "1x512x7x7:f32:nchw", weights: "128x512x1x1:f32:any", prop: forward_inference}
  - {kind: convolution, src: "2x64x16x16:bf16:nchw", weights: "64x64x3x3:bf16", padding: 1}
  - {kind: convolution, src: "2x32x16x16:bf16:nchw", weights: "32x8x3x3:bf16", groups: 4, padding: 1}
  - {kind: convolution, src: "2x8x14x14:bf16:nchw", weights: "8x1x3x3:bf16", bias: "8:f32", groups: 8, padding: 1}
  - {kind: convolution, src: "1x32x4x4:s8:nhwc", weights: "16x32x3x3:s8:any", padding: 1, prop: forward_inference,
     attr: {zero_points: {src: {}}}}
  - {kind: convolution, src: "2x3x19x21:u8:nhwc", weights: "16x3x3x3:u8", stride: 2, padding: 1, prop: forward_inference,
     attr: {zero_points: {src: {}, weights: {}}}}
  - {kind: filter, src: "70x150:f32", weights: "5x4:f32", padding: same, mode: reflect, sparse: true}
  - {kind: filter, src: "7x19x70:c64", weights: "3x2x5:c64", padding: full}
  - {kind: convolution, src: "2x1x5000:s16", weights: "1x1x75:f32", padding: same, padding_mode: circular}
  - {kind: convolution, src: "2x16x14x15:f16:nhwc", weights: "24x16x3x3:f16:ohwi", padding: 1, padding_mode: reflect}
  - {kind: convolution, src: "2x16x14x15:f16:nhwc", weights: "24x16x3x3:f16:ohwi", padding: 1, padding_mode: reflect,
     prop: backward_data}
  - {kind: convolution, src: "2x4x700:f32", weights: "4x1x101:f32", groups: 4, padding: 50}
  - {kind: convolution, src: "2x3x33x33:f16:nhwc", weights: "32x3x7x7:f16:ohwi", bias: "32:f32", stride: 2, padding: 3}
  - {kind: convolution, src: "1x32x6x9x9:f16:ndhwc", weights: "32x8x3x3x3:f16:any", groups: 4, padding: 1}
  - {kind: convolution, src: "2x72x28x28:bf16:nhwc", weights: "72x1x7x7:bf16:any", groups: 72, padding: 3}
  # Only a full GPU makes threads march along strips.
  - {kind: convolution, src: "32x192x28x28:bf16:nhwc", weights: "192x1x7x7:bf16:any", groups: 192, padding: 3}
  - {kind: sdpa, queries: "1x4x301x128:bf16", keys: "1x2x333x128:bf16", values: "1x2x333x128:bf16", causal: bottom_right}
  - {kind: sdpa, queries: "1x2x140x64:f16", keys: "1x2x270x64:f16", values: "1x2x270x64:f16", mask: "140x270:bool",
     attr: {dropout: true}}
  - {kind: sdpa, queries: "1x4x1x128:f16", keys: "1x1x2100x128:f16", values: "1x1x2100x128:f16", prop: forward_inference}
  - {kind: sdpa, queries: "1x2x70x328:bf16", keys: "1x1x150x328:bf16", values: "1x1x150x520:bf16"}
  - {kind: sdpa, queries: "420x4x64:bf16", keys: "420x2x64:bf16", values: "420x2x64:bf16", cu_seqlens_q: "6:s32", cu_seqlens_k: "6:s32",
     max_seqlen_q: 300, max_seqlen_k: 300, causal: bottom_right, window_size: [70, 0], softcap: 5, sinks: "4:f32", alibi_slopes: "4:f32"}
  - {kind: sdpa, queries: "1x2x9x8:f64", keys: "1x1x9x8:f64", values: "1x1x9x8:f64", sinks: "2:f64"}
  - {kind: sdpa, queries: "5x4x1x64:bf16", keys: "90x2x16x64:bf16:acbd", values: "90x2x16x64:bf16:acbd", page_table: "5x40:s32",
     seqlens_k: "5:s32", prop: forward_inference}
  - {kind: sdpa, queries: "5x4x1x128:f16", keys: "90x2x16x128:f8_e4m3", values: "90x2x16x128:f8_e4m3", page_table: "5x40:s64",
     seqlens_k: "5:s64", prop: forward_inference, attr: {scales: {keys: {}, values: {axes: [1]}}}}
  - {kind: sdpa, queries: "3x16x1x576:bf16", keys: "16x1x64x576:bf16", values: "16x1x64x512:bf16:strides=36864,576,576,1",
     page_table: "3x8:s32", seqlens_k: "3:s32", prop: forward_inference}
  - {kind: sdpa, queries: "1x2x35x40:f32", keys: "1x2x70x40:f32", values: "1x2x70x40:f32"}
  - {kind: rnn, cell: vanilla_lstm, src_layer: "4x19x64:f16", weights_layer: "1x1x64x4x264:f16:any",
     weights_iter: "1x1x264x4x264:f16:any"}
  - {kind: rnn, cell: vanilla_lstm, src_layer: "12x3x24:bf16", weights_layer: "1x1x24x4x604:bf16:any",
     weights_iter: "1x1x604x4x604:bf16:any"}
  - {kind: rnn, cell: vanilla_gru, src_layer: "4x9x24:f32", weights_layer: "1x1x24x3x40:f32:any",
     weights_iter: "1x1x40x3x40:f32:any"}
  - {kind: softmax, src: "3x131072:f32"}
  - {kind: softmax, src: "3x50257:bf16", log: true}
  - {kind: softmax, src: "37x1000:f16"}
  - {kind: layer_normalization, src: "67x4096:bf16", scale: "4096:bf16", shift: "4096:bf16"}
  - {kind: layer_normalization, src: "19x1000:f16", scale: "1000:f16", rms: true}
  - {kind: group_normalization, src: "2x16x56x56:f16", scale: "16:f16", shift: "16:f16", groups: 2}
  - {kind: group_normalization, src: "2x64x32x32:f16:nhwc", scale: "64:f16", shift: "64:f16", groups: 4}
  - {kind: batch_normalization, src: "8x24x28x28:f16:nhwc", scale: "24:f32", shift: "24:f32", relu: true}
  - {kind: batch_normalization, src: "16x3x56x56:f32", scale: "3:f32", shift: "3:f32"}
  - {kind: group_normalization, src: "3x64x7x7:f16", scale: "64:f16", shift: "64:f16", groups: 4}
  - {kind: reduction, src: "300x1000:f32", alg: sum}
  - {kind: lrn, src: "2x24x35x70:f16:nhwc", alg: within_channel}
  - {kind: reorder, src: "3x70x33x9:f16", to: nhwc}
  - {kind: binary, src0: "33x70:f16", src1: "70:f16", src2: "33x70:bool", alg: select}
  - {kind: composite, stages: [{kind: convolution, src: "9x64x19x17:bf16:nhwc", weights: "72x64x1x1:bf16:ohwi"},
     {kind: batch_normalization, src: "9x72x19x17:bf16:nhwc", prop: forward_training, links: {src: dst_0}}]}
  - {kind: composite, hidden: [diff_src_0], stages: [
     {kind: convolution, src: "9x72x19x17:bf16:nhwc", weights: "40x72x1x1:bf16:ohwi", prop: backward_data},
     {kind: eltwise, src: "9x72x19x17:bf16:nhwc", alg: relu, prop: backward_data, links: {diff_dst: diff_src_0}},
     {kind: batch_normalization, src: "9x72x19x17:bf16:nhwc", prop: backward, links: {diff_dst: diff_src_1}}]}
  - {kind: composite, stages: [{kind: matmul, src: "2184x72:f16", weights: "72x1160:f16"},
     {kind: binary, src0: "2184x1160:f16", src1: "2184x1160:f16", alg: mul, links: {src0: dst_0}}]}
  - {kind: composite, stages: [{kind: eltwise, src: "3001:f16", alg: exp}, {kind: eltwise, src: "77:f16", alg: exp}]}
  - {kind: composite, hidden: [dst_0, dst_1, dst_2], stages: [
     {kind: reduction, src: "3x144x9x7:bf16:nhwc", alg: mean, axis: [2, 3]},
     {kind: inner_product, src: "3x144:bf16", weights: "6x144:bf16", links: {src: dst_0}},
     {kind: inner_product, src: "3x6:bf16", weights: "144x6:bf16", links: {src: dst_1}},
     {kind: binary, src0: "3x144x9x7:bf16:nhwc", src1: "3x144x1x1:bf16", alg: mul, links: {src1: dst_2}}]}
  - {kind: composite, stages: [{kind: fused, srcs: ["9000x136:f32"], dsts: ["9000x136:f32"], results: [2], axes: [1], steps: [
     {op: reduce_max, operands: [0], dtype: f32, math: f32}, {op: sub, operands: [0, 1], dtype: f32, math: f32}]},
     {kind: reduction, src: "9000x136:f32", alg: sum, axis: 0, links: {src: dst0_0}}]}
  - {kind: composite, stages: [{kind: matmul, src: "264x520:f16", weights: "520x136:f16"},
     {kind: matmul, src: "264x520:f16", weights: "520x136:f16"}]}
  - {kind: fused, srcs: ["3x50257:bf16"], dsts: ["3x50257:bf16", "3x1:f32"], results: [2, 1], axes: [1], steps: [
      {op: reduce_max, operands: [0], dtype: f32, math: f32}, {op: sub, operands: [0, 1], dtype: bf16, math: f32}]}
  - {kind: fused, srcs: ["70x136:f16:ba"], dsts: ["70x136:f16"], results: [1], steps: [
      {op: add, operands: [0, 0], dtype: f16, math: f32}]}
  - {kind: gather, src: "300x72:f16", indices: "3x333:s64"}
  - {kind: scatter, src: "200x72:f16", indices: "200:s32", dst: "90x72:f16"}
  - {kind: cross_entropy, logits: "3x50257:bf16", labels: "3:s64", label_smoothing: 0.1}
  - {kind: top_k, src: "3x20011:bf16", k: 40}
  - {kind: top_k, src: "70x72:f32", k: 6}
  - {kind: sample, logits: "3x20011:bf16", seed: "3:s64", temperature: "3:f32", top_k: "3:s32", top_p: "3:f32"}
  - {kind: rope, src: "9x3x80:bf16", cos: "50x32:f32", sin: "50x32:f32", positions: "9:s32"}
  - {kind: projection, src: "3x4160:bf16", weights: "4160x2200:bf16:ba", norm_scale: "4160:bf16", eps: 0.001}
  - {kind: projection, src: "1x2304:bf16", weights: "2304x72:s4:any", weights_gate: "2304x72:s4:any", is_settled: true,
     attr: {scales: {weights: {axes: [0, 1], groups: [128, 1], dtype: bf16},
                     weights_gate: {axes: [0, 1], groups: [128, 1], dtype: bf16}}}}
  - {kind: rope_qkv, keys: "9x2x64:bf16", values: "9x2x64:bf16", cos: "9x32:f32", sin: "9x32:f32", slots: "9:s32",
     key_cache: "20x2x64:bf16", value_cache: "20x2x64:bf16"}
