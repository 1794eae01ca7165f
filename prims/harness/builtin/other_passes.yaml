# Not a benchmark: problems that lead `prims compile` to the kernels that the suites do not reach.
version: 1
cases:
  - {kind: eltwise, src: "1024x1024:f16", alg: gelu_erf, prop: backward_data}
  - {kind: softmax, src: "1024x1024:f16", prop: backward_data}
  - {kind: convolution, src: "8x64x28x28:f16:nhwc", weights: "64x64x3x3:f16:ohwi", bias: "64:f16", prop: backward_weights}
