# The small kinds around a language model's layers, at the sizes of published models.
version: 1
cases:
  - name: "cross_entropy {rows}x{vocabulary}"
    kind: cross_entropy
    logits: "{rows}x{vocabulary}:bf16"
    labels: "{rows}:s64"
    vary:
      rows, vocabulary: [[8192, 50257], [4096, 128256]]
  - name: "cross_entropy with gradient {rows}x{vocabulary}"
    kind: cross_entropy
    prop: backward_data
    logits: "{rows}x{vocabulary}:bf16"
    labels: "{rows}:s64"
    loss: "{rows}:f32"
    vary:
      rows, vocabulary: [[8192, 32000], [4096, 128256], [2048, 151936]]
  - name: "rope {tokens}x{heads}x{size}"
    kind: rope
    src: "{tokens}x{heads}x{size}:bf16"
    cos: "8192x{pairs}:f32"
    sin: "8192x{pairs}:f32"
    positions: "{tokens}:s64"
    vary:
      tokens, heads, size, pairs: [[64, 40, 128, 64], [8192, 40, 128, 64]]
  - {name: "rope 4x2048x40x64", kind: rope, src: "4x2048x40x64:bf16", cos: "2048x32:bf16", sin: "2048x32:bf16"}
  - name: "top_k {k} of {shape}"
    kind: top_k
    src: "{shape}"
    k: "{k}"
    vary:
      shape, k: [["8192x128:f32", 8], ["32x128256:f32", 50], ["256x151936:bf16", 20], ["64x65536:f32", 2048]]
  - name: "sample {logits}"
    kind: sample
    logits: "{logits}"
    seed: scalar:s64
    temperature: scalar:f32
    vary:
      logits: ["64x128256:f32"]
  - name: "sample top_p {logits}"
    kind: sample
    logits: "{logits}"
    seed: scalar:s64
    temperature: scalar:f32
    top_p: scalar:f32
    vary:
      logits: ["1x151936:f32", "256x128256:f32"]
  - name: "sample top_k top_p {logits}"
    kind: sample
    logits: "{logits}"
    seed: scalar:s64
    temperature: scalar:f32
    top_k: scalar:s32
    top_p: scalar:f32
    vary:
      logits: ["1x128256:f32", "128x151936:bf16"]
  - name: "gather {prop}"
    kind: gather
    prop: "{prop}"
    src: 128256x4096:bf16
    indices: 4x2048:s64
    vary:
      prop: [forward_inference, backward_data]
  - name: "scatter {tokens}"
    kind: scatter
    src: "{tokens}x8x128:bf16"
    indices: "{tokens}:s64"
    dst: 65536x8x128:bf16
    vary:
      tokens: [128, 8192]
