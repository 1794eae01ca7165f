# The order in which implementations are offered a problem; the first to accept runs it.
# "family:what" lives in the module prims.impls.family.what. A kind has one list, or one for each pass.
# Every list ends in the GPU's catch-all, then the CPU's reference.

batch_normalization:
  - hopper:normalization
  - generic:normalization_lines
  - generic:normalization
  - reference:normalization
binary: ["generic:binary_streamed", "generic:binary", "reference:binary"]
concat: ["generic:concat_streamed", "generic:concat", "reference:concat"]
convolution:
  - generic:depthwise
  - mma:narrow_conv
  - nested:conv
  - hopper:conv_small
  - hopper:conv
  - mma:conv
  - generic:conv_direct
  - generic:conv_tiled
  - generic:conv
  - reference:conv
deconvolution: ["nested:deconv", "generic:deconv", "reference:deconv"]
eltwise: ["generic:eltwise_streamed", "generic:eltwise", "reference:eltwise"]
gated_mlp: ["hopper:gated_mlp", "nested:gated_mlp", "generic:gated_mlp", "reference:gated_mlp"]
gemm: ["nested:gemm", "generic:gemm", "reference:gemm"]
group_normalization:
  - hopper:normalization
  - generic:normalization_lines
  - generic:normalization
  - reference:normalization
inner_product: ["nested:inner_product", "generic:inner_product", "reference:inner_product"]
layer_normalization:
  - hopper:normalization
  - generic:normalization_lines
  - generic:normalization
  - reference:normalization
lrn: ["generic:lrn_patches", "generic:lrn", "reference:lrn"]
matmul:
  - generic:gemv
  - hopper:matmul
  - mma:preshuffled
  - mma:quantized
  - mma:matmul
  - generic:matmul_tiled
  - generic:matmul
  - reference:matmul
pooling: ["nested:pooling", "generic:pooling_patches", "generic:pooling_runs", "generic:pooling", "reference:pooling"]
prelu: ["generic:prelu_streamed", "generic:prelu", "reference:prelu"]
reduction: ["generic:reduction_lines", "generic:reduction", "reference:reduction"]
reorder: ["generic:reorder_streamed", "generic:reorder", "reference:reorder"]
resampling:
  - generic:resampling_patches
  - generic:resampling_rows
  - generic:resampling_runs
  - generic:resampling
  - reference:resampling
rnn: ["hopper:rnn", "generic:rnn_resident", "nested:rnn", "generic:rnn", "reference:rnn"]
sdpa: ["hopper:sdpa", "mma:sdpa", "generic:sdpa", "reference:sdpa"]
shuffle: ["generic:shuffle_streamed", "generic:shuffle", "reference:shuffle"]
softmax: ["hopper:softmax", "generic:softmax_lines", "generic:softmax", "reference:softmax"]
sum: ["generic:sum_streamed", "generic:sum", "reference:sum"]
zero_pad: ["generic:zero_pad_streamed", "generic:zero_pad", "reference:zero_pad"]
