version: 1
cases:
  - name: "{dtype} m{m}"
    form: "{dtype}"
    kind: matmul
    src: "{m}x{k}:{dtype}"
    weights: "{k}x8:{dtype}:ba"
    vary:
      dtype: [f16, f32]
      m, k: [[1, 16], [4, 32]]

  - name: fused
    kind: convolution
    src: 1x4x6x6:u8:nhwc
    weights: 8x2x3x3:s8:any
    bias: "8:f32"
    dst_dtype: s8
    stride: 2
    padding: [[1, 0], [1, 1]]
    groups: 2
    attr:
      post_ops:
        - binary: {alg: add, desc: "1x8x1x1:f32", name: skip}
        - sum: {scale: 0.5}
        - prelu: {desc: "8x1x1:f32"}
        - eltwise: {alg: clip, alpha: 0, beta: inf}
      scales: {weights: {axes: [0]}, dst: {}}
      zero_points: {src: {dtype: u8}}
      deterministic: true

  - kind: softmax
    src: "3x5:bf16:strides=8,1:offset=2"
    log: true
    prop: backward_data
