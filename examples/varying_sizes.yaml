# Layers whose sizes vary. N is a batch, L a length or a row count, and H and W are an image's sides.
matmul: {src: "Lx1024:f16", weights: "1024x1024:f16"}
matmul linear: {src: "NxLx768:bf16", weights: "768x3072:bf16:ba", bias: "3072:bf16", attr: {post_ops: [{eltwise: {alg: gelu_erf}}]}}
matmul residual: {src: "Lx512:f16", weights: "512x512:f16:any", attr: {post_ops: [{binary: {alg: add, desc: "Lx512:f16"}}]}}
matmul f32: {src: "Lx512:f32", weights: "512x640:f32"}
matmul int8: {src: "Lx1024:s8", weights: "1024x1024:s8:any"}
matmul s4: {src: "Lx4096:bf16", weights: "4096x1024:s4:any", dst: "Lx1024:bf16", attr: {scales: {weights: {axes: [0, 1], groups: [128, 1], dtype: bf16}}}}
matmul w4a8: {src: "Lx4096:s8", weights: "4096x4096:u4:ba", dst: "Lx4096:f16", attr: {scales: {src: {axes: [0, 1], groups: [1, 128]}, weights: {axes: [0, 1], groups: [128, 1]}}}}
matmul zero points: {src: "Lx1024:u8", weights: "1024x1024:u8:ba", dst: "Lx1024:f16", attr: {scales: {src: {axes: [0]}}, zero_points: {src: {axes: [0], dtype: u8}, weights: {axes: [1], dtype: u8}}}}
matmul scores: {src: "12xLx64:f16", weights: "12x64xL:f16:acb"}
inner_product: {src: "Lx4096:bf16", weights: "4096x4096:bf16"}
inner_product dgrad: {src: "Lx1024:bf16", weights: "2048x1024:bf16", prop: backward_data}
inner_product wgrad: {src: "Lx1024:bf16", weights: "2048x1024:bf16", bias: "2048:bf16", prop: backward_weights}
convolution: {src: "1x64xHxW:f16:nhwc", weights: "64x64x3x3:f16:ohwi", padding: 1}
convolution batch: {src: "Nx128x28x28:bf16", weights: "128x128x3x3:bf16", padding: 1}
convolution dgrad: {src: "2x64xHxW:bf16:nhwc", weights: "128x64x3x3:bf16:ohwi", padding: 1, stride: 2, prop: backward_data}
convolution wgrad: {src: "2x64xHxW:bf16:nhwc", weights: "64x64x3x3:bf16:ohwi", padding: 1, prop: backward_weights}
convolution first: {src: "1x3xHxW:f16:nhwc", weights: "64x3x7x7:f16:ohwi", padding: 3, stride: 2}
convolution first nchw: {src: "1x3xHxW:f16", weights: "64x3x7x7:f16", padding: 3, stride: 2}
convolution grouped: {src: "1x128xHxW:f16:nhwc", weights: "128x4x3x3:f16:ohwi", padding: 1, groups: 32}
convolution depthwise: {src: "1x96xHxW:f16:nhwc", weights: "96x1x3x3:f16:any", padding: 1, groups: 96}
convolution int8: {src: "1x3xHxW:u8:nhwc", weights: "32x3x3x3:s8:any", padding: 1, attr: {zero_points: {src: {}}}}
convolution f32: {src: "1x32xHxW:f32", weights: "32x32x3x3:f32", padding: 1}
sdpa: {queries: "2x8xLx64:bf16", keys: "2x8xLx64:bf16", values: "2x8xLx64:bf16", causal: top_left}
sdpa decode: {queries: "1x32x1x128:f16", keys: "1x8xLx128:f16", values: "1x8xLx128:f16"}
sdpa backward: {queries: "2x8xLx64:bf16", keys: "2x8xLx64:bf16", values: "2x8xLx64:bf16", prop: backward}
sdpa wide: {queries: "1x1xLx512:f16", keys: "1x1xLx512:f16", values: "1x1xLx512:f16"}
rnn: {src_layer: "LxNx256:f16", weights_layer: "1x1x256x4x256:f16:any", weights_iter: "1x1x256x4x256:f16:any", cell: vanilla_lstm}
rnn wide: {src_layer: "Lx2x1024:bf16", weights_layer: "1x1x1024x4x1024:bf16:any", weights_iter: "1x1x1024x4x1024:bf16:any", cell: vanilla_lstm}
rnn stepwise: {src_layer: "Lx64x1024:bf16", weights_layer: "1x1x1024x4x1024:bf16:any", weights_iter: "1x1x1024x4x1024:bf16:any", cell: vanilla_lstm, prop: backward}
layer_normalization: {src: "Lx768:bf16", scale: "768:bf16", shift: "768:bf16"}
layer_normalization backward: {src: "Lx768:bf16", scale: "768:bf16", shift: "768:bf16", prop: backward}
group_normalization: {src: "2x128xHxW:f16", scale: "128:f16", shift: "128:f16", groups: 32}
group_normalization nhwc: {src: "2x128xHxW:f16:nhwc", scale: "128:f16", shift: "128:f16", groups: 32}
batch_normalization: {src: "Nx64xHxW:f16:nhwc", scale: "64:f32", shift: "64:f32", prop: forward_training}
softmax: {src: "12xLxL:f16"}
softmax rows: {src: "Lx50257:f32"}
reduction: {src: "NxLx768:f32", alg: mean, axis: 1}
eltwise: {src: "Nx64xHxW:f16:nhwc", alg: relu}
binary: {src0: "NxLx768:bf16", src1: "768:bf16", alg: add}
sum: {srcs: ["Lx768:f32", "Lx768:f32"]}
concat: {srcs: ["1x64xHxW:f16:nhwc", "1x32xHxW:f16:nhwc"], axis: 1}
reorder: {src: "1x64xHxW:f16", to: nhwc}
pooling: {src: "1x64xHxW:f16:nhwc", alg: max, kernel: 3, stride: 2, padding: 1}
group_normalization backward: {src: "2x128xHxW:f16", scale: "128:f16", shift: "128:f16", groups: 32, prop: backward}
batch_normalization inference: {src: "Nx64xHxW:f16", scale: "64:f32", shift: "64:f32", global_stats: true}
softmax backward: {src: "12xLxL:bf16", prop: backward_data}
reduction images: {src: "1x320xHxW:f16:nhwc", alg: mean, axis: [2, 3]}
pooling nchw: {src: "Nx64xHxW:f16", alg: avg_exclude_padding, kernel: 3, stride: 2, padding: 1}
batch_normalization nchw: {src: "Nx64xHxW:f16", scale: "64:f32", shift: "64:f32", prop: backward}
reorder back: {src: "Nx3xHxW:f16:nhwc", to: nchw}
prelu backward: {src: "Nx64xHxW:f16", weights: "64x1x1:f16", prop: backward}
shuffle: {src: "Nx64xHxW:f16", group_size: 16}
pooling backward: {src: "Nx64xHxW:f16", alg: max, kernel: 3, stride: 2, padding: 1, prop: backward_data}
gather: {src: "50257x768:bf16", indices: "NxL:s64"}
gather backward: {src: "50257x768:bf16", indices: "NxL:s64", prop: backward_data}
scatter: {src: "Lx8x128:bf16", indices: "L:s64", dst: "65536x8x128:bf16"}
filter: {src: "NxHxW:f32", weights: "1x5x5:f32", padding: same, mode: symmetric}
pad: {src: "Nx64xHxW:f16:nhwc", pad_width: [[0, 0], [0, 0], [1, 1], [1, 1]], mode: reflect}
fused:
  srcs: ["NxLx768:bf16", "768:bf16"]
  steps: [{op: add, operands: [0, 1], dtype: bf16, math: f32}, {op: mul, operands: [0, 2], dtype: bf16, math: f32}]
  results: [3]
  dsts: ["NxLx768:bf16"]
fused rows:
  srcs: ["12xLxL:bf16"]
  steps: [{op: reduce_max, operands: [0], dtype: f32, math: f32}, {op: sub, operands: [0, 1], dtype: bf16, math: f32}]
  results: [2]
  dsts: ["12xLxL:bf16"]
  axes: [2]
grouped_matmul: {src: "Lx2048:bf16", weights: "64x2048x1024:bf16:any", offsets: "64:s32"}
grouped_matmul wgrad: {src: "1024xL:bf16:ba", weights: "Lx2048:bf16", offsets: "64:s32"}
grouped_matmul s4: {src: "Lx2048:bf16", weights: "64x2048x1024:s4:any", offsets: "64:s32", attr: {scales: {weights: {axes: [0, 1, 2], groups: [1, 128, 1], dtype: bf16}}}}
moe: {src: "Lx2048:bf16", weights_gate: "64x2048x1024:bf16:any", weights_up: "64x2048x1024:bf16:any", weights_down: "64x1024x2048:bf16:any", expert_ids: "Lx8:s32", expert_weights: "Lx8:f32"}
