# The order in which implementations are offered a problem; the first to accept runs it.
# Every list ends in the GPU's catch-all, then the CPU's reference.
lists:
  batch_normalization:
    - hopper:normalization
    - generic:normalization_lines
    - generic:normalization
    - reference:normalization
  binary: ["generic:binary_streamed", "generic:binary", "reference:binary"]
  composite:
    - hopper:composite
    - hopper:siblings
    - hopper:squeeze_excite
    - generic:column_sums
    - generic:foreach
    - nested:composite
    - reference:composite
  concat: ["generic:concat_streamed", "generic:concat", "reference:concat"]
  convolution:
    - nested:conv_border
    - generic:conv_filter
    - generic:depthwise
    - nested:conv_patches
    - mma:narrow_conv
    - nested:conv
    - nested:conv_wgrad
    - hopper:conv_small
    - hopper:conv
    - mma:conv
    - generic:conv_direct
    - generic:conv_tiled
    - nested:requantize
    - generic:conv
    - reference:conv
  cross_entropy:
    - hopper:cross_entropy
    - generic:cross_entropy_lines
    - generic:cross_entropy
    - reference:cross_entropy
  deconvolution: ["nested:deconv", "nested:requantize", "generic:deconv", "reference:deconv"]
  eltwise: ["generic:eltwise_streamed", "generic:eltwise", "reference:eltwise"]
  filter: ["generic:filter_tiled", "generic:filter", "reference:filter"]
  fused: ["generic:fused_vectorized", "hopper:fused", "generic:fused_rows", "generic:fused", "reference:fused"]
  gated_mlp: ["hopper:gated_mlp", "nested:gated_mlp", "generic:gated_mlp", "reference:gated_mlp"]
  gather: ["generic:gather_vectorized", "generic:gather", "reference:gather"]
  gemm: ["nested:gemm", "nested:requantize", "generic:gemm", "reference:gemm"]
  foreign: ["foreign:call"]
  graph: ["nested:graph", "reference:graph"]
  group_normalization:
    - hopper:normalization
    - generic:normalization_lines
    - generic:normalization
    - reference:normalization
  grouped_matmul:
    - hopper:grouped_matmul
    - nested:grouped_block_scaled
    - hopper:grouped_quantized
    - mma:grouped_matmul
    - mma:grouped_quantized
    - mma:grouped_mixed_input
    - generic:grouped_matmul_tiled
    - generic:grouped_matmul
    - reference:grouped_matmul
  inner_product:
    - nested:inner_product
    - nested:requantize
    - generic:requantize
    - generic:inner_product
    - reference:inner_product
  layer_normalization:
    - hopper:normalization
    - generic:normalization_lines
    - nested:requantize
    - generic:requantize
    - generic:normalization
    - reference:normalization
  lrn: ["generic:lrn_sliding", "generic:lrn_patches", "generic:lrn", "reference:lrn"]
  matmul:
    - generic:gemv
    - hopper:matmul
    - mma:preshuffled
    - nested:block_scaled
    - hopper:quantized
    - mma:quantized
    - mma:matmul
    - mma:mixed_input
    - generic:matmul_tiled
    - nested:requantize
    - generic:requantize
    - generic:matmul
    - reference:matmul
  moe: ["generic:moe_gemv", "hopper:moe", "mma:moe", "nested:moe", "generic:moe", "reference:moe"]
  pad: ["generic:pad_vectorized", "generic:pad", "reference:pad"]
  pointwise_depthwise:
    - nested:pointwise_depthwise
    - mma:pointwise_depthwise
    - generic:pointwise_depthwise
    - reference:pointwise_depthwise
  pooling:
    - nested:pooling_separable
    - nested:pooling
    - generic:pooling_patches
    - generic:pooling_runs
    - generic:pooling
    - reference:pooling
  prelu: ["generic:prelu_streamed", "generic:prelu", "reference:prelu"]
  projection: ["hopper:projection", "generic:projection", "reference:projection"]
  reduction: ["generic:reduction_lines", "generic:reduction", "reference:reduction"]
  reorder: ["generic:reorder_streamed", "generic:quantize", "generic:reorder", "reference:reorder"]
  resampling:
    - generic:resampling_patches
    - generic:resampling_rows
    - generic:resampling_runs
    - generic:resampling
    - reference:resampling
  rnn: ["hopper:rnn", "generic:rnn_resident", "nested:rnn", "generic:rnn", "reference:rnn"]
  rope: ["generic:rope_vectorized", "generic:rope", "reference:rope"]
  rope_qkv: ["generic:rope_qkv_vectorized", "generic:rope_qkv", "reference:rope_qkv"]
  sample: ["generic:sample_vectorized", "generic:sample", "reference:sample"]
  scatter: ["generic:scatter_vectorized", "generic:scatter", "reference:scatter"]
  sdpa: ["hopper:sdpa", "mma:sdpa", "generic:sdpa", "reference:sdpa"]
  shuffle: ["generic:shuffle_streamed", "generic:shuffle", "reference:shuffle"]
  softmax: ["hopper:softmax", "generic:softmax_lines", "generic:softmax", "reference:softmax"]
  sparse_matmul: ["generic:sparse_matmul_lines", "generic:sparse_matmul", "reference:sparse_matmul"]
  sum: ["generic:sum_streamed", "generic:sum", "reference:sum"]
  top_k: ["generic:top_k_vectorized", "generic:top_k", "reference:top_k"]
  zero_pad: ["generic:zero_pad_streamed", "generic:zero_pad", "reference:zero_pad"]

# The order in which fusions rewrite a graph, each as the module of prims.impls that holds it and its class.
fusions:
  - graph.fusions.simplify.Simplify
  - graph.fusions.simplify.Stacks
  - graph.fusions.simplify.BatchAxes
  - graph.fusions.copies.Rolls
  - graph.fusions.formulas.Activations
  - graph.fusions.formulas.Normalizations
  - graph.fusions.rotary.Rotary
  - graph.fusions.attention.Attention
  - graph.fusions.products.GatedMlp
  - graph.fusions.batch_norm.BatchNormFolding
  - graph.fusions.casts.Widening
  - graph.fusions.dropout.Dropout
  - graph.fusions.gradients.NormalizationGradients
  - graph.fusions.epilogue.Epilogue
  - graph.fusions.casts.Results
  - graph.fusions.products.Siblings
  - graph.fusions.copies.Windows
  - graph.fusions.decode.Projections
  - graph.fusions.decode.RopeAndCache
  - fused.slices.SliceHoisting
  - fused.fusion.Elementwise
  - graph.fusions.bundles.SqueezeExcite
  - graph.fusions.bundles.Tails
  - graph.fusions.bundles.AlikeProducts
  - graph.fusions.bundles.ColumnSums
  - graph.fusions.bundles.Foreach

# An implementation of the kind prims/kinds/FOLDER/KIND.py is in FOLDER/KIND.py, and a reference in reference/FOLDER.py.
# The others are in these modules of prims.impls.
modules:
  hopper:composite: composite.sm90
  hopper:squeeze_excite: composite.squeeze_excite
  generic:column_sums: composite.column_sums
  hopper:siblings: composite.siblings
  generic:foreach: composite.foreach
  nested:composite: composite.stages
  reference:composite: reference.graph
  reference:fused: reference.fused
  mma:pointwise_depthwise: composite.pointwise_depthwise
  nested:pointwise_depthwise: composite.pointwise_depthwise
  generic:pointwise_depthwise: composite.pointwise_depthwise
  generic:sdpa: attention.catch_all
  mma:sdpa: attention.mma
  hopper:sdpa: attention.sm90
  nested:conv_border: conv.border_nested
  generic:requantize: compose.requantize
  nested:requantize: compose.requantize
  generic:conv: conv.catch_all
  generic:deconv: conv.catch_all
  nested:deconv: conv.deconv_nested
  generic:depthwise: conv.direct.planner
  generic:conv_direct: conv.direct.planner
  generic:conv_filter: conv.filter.tiled
  generic:filter_tiled: conv.filter.tiled
  generic:filter: conv.filter.window
  mma:narrow_conv: conv.halo.narrow
  mma:conv: conv.implicit_gemm.mma
  generic:conv_tiled: conv.implicit_gemm.simt
  hopper:conv: conv.implicit_gemm.sm90
  hopper:conv_small: conv.implicit_gemm.sm90_small_f32
  nested:conv: conv.pointwise_nested
  nested:conv_patches: conv.patches_nested
  nested:conv_wgrad: conv.wgrad_nested
  generic:fused: fused.catch_all
  generic:fused_rows: fused.rows
  hopper:fused: fused.rows
  generic:fused_vectorized: fused.runs
  generic:gemm: gemm.catch_all
  nested:gemm: gemm.blas_nested
  generic:matmul: gemm.catch_all
  generic:grouped_matmul: gemm.grouped.catch_all
  mma:grouped_matmul: gemm.grouped.mma
  generic:grouped_matmul_tiled: gemm.grouped.simt
  nested:grouped_block_scaled: gemm.grouped.quantized
  hopper:grouped_quantized: gemm.grouped.quantized
  mma:grouped_quantized: gemm.grouped.quantized
  mma:grouped_mixed_input: gemm.grouped.quantized
  hopper:grouped_matmul: gemm.grouped.sm90
  generic:gemv: gemm.gemv
  mma:matmul: gemm.mma.matmul
  mma:mixed_input: gemm.mixed_input
  mma:preshuffled: gemm.mma.preshuffled
  nested:block_scaled: gemm.block_scaled
  generic:matmul_tiled: gemm.simt
  hopper:matmul: gemm.sm90.matmul
  mma:quantized: gemm.weight_only.matmul
  hopper:quantized: gemm.weight_only.sm90
  nested:graph: graph.planner
  foreign:call: graph.foreign
  generic:sparse_matmul: indexing.sparse_matmul
  generic:sparse_matmul_lines: indexing.sparse_matmul
  generic:gated_mlp: linear.gated_mlp_catch_all
  generic:moe: linear.gated_mlp_catch_all
  generic:moe_gemv: linear.moe_gemv
  mma:moe: linear.moe_mma
  nested:moe: linear.moe_nested
  hopper:moe: linear.moe_sm90
  nested:gated_mlp: linear.gated_mlp_nested
  hopper:gated_mlp: linear.gated_mlp_sm90
  generic:inner_product: linear.inner_product_catch_all
  nested:inner_product: linear.inner_product_nested
  generic:normalization_lines: reduce.normalization
  hopper:normalization: reduce.normalization
  generic:normalization: reduce.catch_all
  generic:quantize: reduce.quantize
  generic:reduction: reduce.catch_all
  generic:softmax: reduce.catch_all
  generic:rnn: rnn.catch_all
  generic:rnn_resident: rnn.persistent
  hopper:rnn: rnn.sm90_persistent
  nested:rnn: rnn.stepwise
  nested:pooling: stencil.pooling_nested
  nested:pooling_separable: stencil.pooling_nested
  generic:rope_qkv: indexing.rope
  generic:rope_qkv_vectorized: indexing.rope
  generic:projection: linear.projection
  hopper:projection: linear.projection
