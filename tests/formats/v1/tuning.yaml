version: 1
devices:
  NumPy on x86_64:
  - problem: {kind: matmul, src: '4x32:f16:ab', weights: '32x8:f16:ba', dst: '4x8:f16:ab'}
    impl: reference:matmul
    us: 202.33
    default_us: 202.33
  - problem:
      kind: convolution
      src: 1x4x6x6:u8:acdb
      weights: 8x2x3x3:s8:acdb
      bias: 8:f32:a
      dst: 1x8x3x3:s8:acdb
      stride: [2, 2]
      padding:
      - [1, 0]
      - [1, 1]
      dilation: [1, 1]
      groups: 2
      attr:
        post_ops:
        - binary: {alg: add, desc: '1x8x1x1:f32:abcd', name: skip}
        - sum: {scale: 0.5}
        - prelu: {desc: '8x1x1:f32:abc', name: post_op2}
        - eltwise: {alg: clip, alpha: 0.0, beta: inf}
        scales:
          dst:
            axes: []
            groups: []
            dtype: f32
          weights:
            axes: [0]
            groups: [1]
            dtype: f32
        zero_points:
          src:
            axes: []
            groups: []
            dtype: u8
        deterministic: true
    impl: reference:conv
    us: 725.04
    default_us: 725.04
  gfx942 emulated on the host, 64 lanes:
  - problem: {kind: matmul, src: '1x16:f32:ab', weights: '16x8:f32:ba', dst: '1x8:f32:ab'}
    impl: generic:matmul
    us: 29.44
    default_us: 681.75
