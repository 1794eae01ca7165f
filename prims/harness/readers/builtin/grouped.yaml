# The experts' projections of recent models. Each row falls in any group alike, as a balanced router has it.
version: 1
cases:
  - name: "bf16 {model} {rows} rows, {groups}x{k}x{n}"
    form: bf16
    kind: grouped_matmul
    src: "{rows}x{k}:bf16:ab"
    weights: "{groups}x{k}x{n}:bf16:any"
    offsets: "{groups}:s32"
    vary: &shapes
      model, rows, groups, k, n:
        - [Qwen3-30B up, 32768, 128, 2048, 1536]
        - [OLMoE down, 32768, 64, 1024, 2048]
        - [gpt-oss-20b up, 16384, 32, 2880, 5760]
        - [DeepSeek-V3 up, 4096, 16, 7168, 4096]
        - [Mixtral down, 4096, 8, 14336, 4096]
        - [DeepSeek-V2-Lite up, 192, 64, 2048, 2816]
  - name: "f8_e4m3 {model} {rows} rows, {groups}x{k}x{n}"
    form: f8_e4m3
    kind: grouped_matmul
    src: "{rows}x{k}:f8_e4m3:ab"
    weights: "{groups}x{k}x{n}:f8_e4m3:any"
    offsets: "{groups}:s32"
    dst_dtype: bf16
    attr: {scales: {src: {axes: [0]}, weights: {axes: [0, 2]}}}
    vary: *shapes
  - name: bf16 Qwen3-30B up, gradient of src
    form: backward
    kind: grouped_matmul
    src: 32768x1536:bf16:ab
    weights: 128x1536x2048:bf16:abc
    offsets: 128:s32
  - name: bf16 Qwen3-30B up, gradient of the weights
    form: backward
    kind: grouped_matmul
    src: 1536x32768:bf16:ba
    weights: 32768x2048:bf16:ab
    offsets: 128:s32
