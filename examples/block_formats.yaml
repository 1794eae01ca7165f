# MXFP4, NVFP4 and MXFP8 beside int4 and fp8: `prims bench examples/block_formats.yaml`.
# The products are Qwen2.5-7B's up projection, and their peer multiplies by the same weights in bf16.
version: 1
cases:
  - name: "{format} weights {m}x18944x3584"
    form: "{format}"
    kind: matmul
    src: "{m}x3584:bf16:ab"
    weights: "3584x18944:{dtype}:any"
    dst: "{m}x18944:bf16:ab"
    attr: {scales: {weights: {axes: [0, 1], groups: ["{group}", 1], dtype: "{scale}"}}}
    vary:
      m: [1, 16, 64, 256, 3000]
      format, dtype, group, scale:
        - [mxfp4, f4_e2m1, 32, e8m0]
        - [nvfp4, f4_e2m1, 16, f8_e4m3]
        - [int4, s4, 128, bf16]
        - [mxfp8, f8_e4m3, 32, e8m0]
        - [fp8, f8_e4m3, 3584, f32]
  - name: "{format} factors {m}x18944x3584"
    form: "{format}"
    kind: matmul
    src: "{m}x3584:{dtype}:ab"
    weights: "3584x18944:{dtype}:any"
    dst: "{m}x18944:bf16:ab"
    attr:
      scales:
        src: {axes: [0, 1], groups: [1, 32], dtype: e8m0}
        weights: {axes: [0, 1], groups: [32, 1], dtype: e8m0}
    vary:
      m: [16, 3000]
      format, dtype: [[mxfp4, f4_e2m1], [mxfp8, f8_e4m3]]
  - name: "{kind} to {format} 12288x3584"
    form: "{format}"
    kind: "{kind}"
    src: 12288x3584:bf16:ab
    dst: "12288x3584:{dtype}:ab"
    attr: {scales: {dst: {axes: [0, 1], groups: [1, "{group}"], dtype: "{scale}", dynamic: "{rule}"}}}
    vary:
      kind: [reorder, layer_normalization]
      format, dtype, group, scale, rule:
        - [mxfp4, f4_e2m1, 32, e8m0, ceil]
        - [nvfp4, f4_e2m1, 16, f8_e4m3, amax]
        - [int4, s4, 128, bf16, amax]
        - [mxfp8, f8_e4m3, 32, e8m0, ceil]
        - [fp8, f8_e4m3, 3584, f32, amax]
