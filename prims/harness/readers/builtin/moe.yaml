# Whole expert layers, from decoding one token to a long prompt. A token's experts are any k different ones.
version: 1
cases:
  - name: "{model}, {tokens} tokens"
    kind: moe
    src: "{tokens}x{channels}:bf16"
    weights_gate: "{experts}x{channels}x{hidden}:bf16:any"
    weights_up: "{experts}x{channels}x{hidden}:bf16:any"
    weights_down: "{experts}x{hidden}x{channels}:bf16:any"
    expert_ids: "{tokens}x{k}:s32"
    expert_weights: "{tokens}x{k}:f32"
    vary:
      model, tokens, experts, k, channels, hidden:
        - [OLMoE, 1, 64, 8, 2048, 1024]
        - [Qwen3-30B, 4, 128, 8, 2048, 768]
        - [DeepSeek-V2-Lite, 64, 64, 6, 2048, 1408]
        - [gpt-oss-20b, 1024, 32, 4, 2880, 2880]
        - [OLMoE, 4096, 64, 8, 2048, 1024]
        - [Qwen3-30B, 8192, 128, 8, 2048, 768]
