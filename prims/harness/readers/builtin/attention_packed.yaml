# Prefill of packed batches. Lengths fall geometrically from the longest allowed, at the rate that fills the tensors.
version: 1
cases:
  - name: llama3_8b 16384 tokens, 16 sequences
    kind: sdpa
    queries: 16384x32x128:bf16
    keys: 16384x8x128:bf16
    values: 16384x8x128:bf16
    cu_seqlens_q: 17:s32
    cu_seqlens_k: 17:s32
    max_seqlen_q: 4096
    max_seqlen_k: 4096
    causal: bottom_right
  - name: llama3_70b_tp4 32768 tokens, 8 sequences
    kind: sdpa
    queries: 32768x16x128:bf16
    keys: 32768x2x128:bf16
    values: 32768x2x128:bf16
    cu_seqlens_q: 9:s32
    cu_seqlens_k: 9:s32
    max_seqlen_q: 16384
    max_seqlen_k: 16384
    causal: bottom_right
  - name: qwen2.5_7b 16384 tokens, 64 sequences
    kind: sdpa
    queries: 16384x28x128:bf16
    keys: 16384x4x128:bf16
    values: 16384x4x128:bf16
    cu_seqlens_q: 65:s32
    cu_seqlens_k: 65:s32
    max_seqlen_q: 1024
    max_seqlen_k: 1024
    causal: bottom_right
  - name: llama3.2_1b 16384 tokens, 16 sequences
    kind: sdpa
    queries: 16384x32x64:bf16
    keys: 16384x8x64:bf16
    values: 16384x8x64:bf16
    cu_seqlens_q: 17:s32
    cu_seqlens_k: 17:s32
    max_seqlen_q: 4096
    max_seqlen_k: 4096
    causal: bottom_right
  - name: deepseek_v3_tp8 16384 tokens, 12 sequences
    kind: sdpa
    queries: 16384x16x192:bf16
    keys: 16384x16x192:bf16
    values: 16384x16x128:bf16
    cu_seqlens_q: 13:s32
    cu_seqlens_k: 13:s32
    max_seqlen_q: 4096
    max_seqlen_k: 4096
    causal: bottom_right
  - name: bert_large 32768 tokens, 160 sequences
    kind: sdpa
    queries: 32768x16x64:bf16
    keys: 32768x16x64:bf16
    values: 32768x16x64:bf16
    cu_seqlens_q: 161:s32
    cu_seqlens_k: 161:s32
    max_seqlen_q: 512
    max_seqlen_k: 512
