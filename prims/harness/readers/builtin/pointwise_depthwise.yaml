# The expansion and the depthwise convolution of the inverted residual blocks of MobileNetV2 and EfficientNet.
version: 1
cases:
  - name: "{n}x{inputs}x{size}x{size} to {channels}, k{taps}s{stride}"
    kind: pointwise_depthwise
    src: "{n}x{inputs}x{size}x{size}:f16:nhwc"
    weights: "{channels}x{inputs}x1x1:f16:any"
    depthwise_weights: "{channels}x1x{taps}x{taps}:f16:any"
    bias: "{channels}:f16"
    depthwise_bias: "{channels}:f16"
    stride: "{stride}"
    padding: same
    between: [{eltwise: {alg: clip, alpha: 0, beta: 6}}]
    attr: {post_ops: [{eltwise: {alg: clip, alpha: 0, beta: 6}}]}
    vary:
      n, inputs, size, channels, taps, stride:
        - [32, 16, 112, 96, 3, 2]
        - [32, 24, 56, 144, 3, 1]
        - [32, 32, 28, 192, 3, 1]
        - [32, 64, 14, 384, 3, 1]
        - [32, 96, 14, 576, 3, 2]
        - [32, 160, 7, 960, 3, 1]
        - [32, 40, 28, 240, 5, 1]
        - [32, 112, 14, 672, 5, 1]
        - [1, 24, 56, 144, 3, 1]
        - [32, 128, 28, 256, 3, 1]
        - [32, 256, 28, 256, 3, 2]
        - [32, 192, 7, 1152, 5, 1]
        - [96, 16, 80, 96, 3, 2]
        - [48, 24, 60, 144, 3, 1]
        - [64, 32, 48, 192, 3, 2]
        - [16, 48, 96, 288, 3, 1]
        - [64, 80, 15, 480, 3, 1]
        - [64, 32, 40, 192, 5, 2]
