# The backward pass of cases from `attention_packed` and `attention_windows`.
version: 1
cases:
  - name: llama3_8b 16384 tokens, 16 sequences
    kind: sdpa
    prop: backward
    queries: 16384x32x128:bf16
    keys: 16384x8x128:bf16
    values: 16384x8x128:bf16
    cu_seqlens_q: 17:s32
    cu_seqlens_k: 17:s32
    max_seqlen_q: 4096
    max_seqlen_k: 4096
    causal: bottom_right
  - name: llama3.2_1b 16384 tokens, 16 sequences
    kind: sdpa
    prop: backward
    queries: 16384x32x64:bf16
    keys: 16384x8x64:bf16
    values: 16384x8x64:bf16
    cu_seqlens_q: 17:s32
    cu_seqlens_k: 17:s32
    max_seqlen_q: 4096
    max_seqlen_k: 4096
    causal: bottom_right
  - name: bert_large 32768 tokens, 160 sequences
    kind: sdpa
    prop: backward
    queries: 32768x16x64:bf16
    keys: 32768x16x64:bf16
    values: 32768x16x64:bf16
    cu_seqlens_q: 161:s32
    cu_seqlens_k: 161:s32
    max_seqlen_q: 512
    max_seqlen_k: 512
  - name: gemma3_27b 16384 tokens, 8 sequences
    kind: sdpa
    prop: backward
    queries: 16384x32x128:bf16
    keys: 16384x16x128:bf16
    values: 16384x16x128:bf16
    cu_seqlens_q: 9:s32
    cu_seqlens_k: 9:s32
    max_seqlen_q: 8192
    max_seqlen_k: 8192
    causal: bottom_right
    window_size: [1023, 0]
  - name: gemma2_27b 16384 tokens, 16 sequences
    kind: sdpa
    prop: backward
    queries: 16384x32x128:bf16
    keys: 16384x16x128:bf16
    values: 16384x16x128:bf16
    cu_seqlens_q: 17:s32
    cu_seqlens_k: 17:s32
    max_seqlen_q: 4096
    max_seqlen_k: 4096
    causal: bottom_right
    softcap: 50
  - name: gpt_oss_window 16384 tokens, 16 sequences
    kind: sdpa
    prop: backward
    queries: 16384x64x64:bf16
    keys: 16384x8x64:bf16
    values: 16384x8x64:bf16
    cu_seqlens_q: 17:s32
    cu_seqlens_k: 17:s32
    max_seqlen_q: 4096
    max_seqlen_k: 4096
    causal: bottom_right
    window_size: [127, 0]
    sinks: 64:f32
