# Packed prefill with sliding windows, soft caps and sinks. Lengths fall geometrically from the longest allowed, at the rate
# that fills the tensors.
version: 1
cases:
  - name: mistral_7b 32768 tokens, 6 sequences
    kind: sdpa
    queries: 32768x32x128:bf16
    keys: 32768x8x128:bf16
    values: 32768x8x128:bf16
    cu_seqlens_q: 7:s32
    cu_seqlens_k: 7:s32
    max_seqlen_q: 16384
    max_seqlen_k: 16384
    causal: bottom_right
    window_size: [4095, 0]
  - name: gemma3_27b 16384 tokens, 8 sequences
    kind: sdpa
    queries: 16384x32x128:bf16
    keys: 16384x16x128:bf16
    values: 16384x16x128:bf16
    cu_seqlens_q: 9:s32
    cu_seqlens_k: 9:s32
    max_seqlen_q: 8192
    max_seqlen_k: 8192
    causal: bottom_right
    window_size: [1023, 0]
  - name: gemma2_9b 16384 tokens, 8 sequences
    kind: sdpa
    queries: 16384x16x256:bf16
    keys: 16384x8x256:bf16
    values: 16384x8x256:bf16
    cu_seqlens_q: 9:s32
    cu_seqlens_k: 9:s32
    max_seqlen_q: 8192
    max_seqlen_k: 8192
    causal: bottom_right
    window_size: [4095, 0]
    softcap: 50
  - name: gemma2_27b 16384 tokens, 16 sequences
    kind: sdpa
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
  - name: gpt_oss_full 16384 tokens, 16 sequences
    kind: sdpa
    queries: 16384x64x64:bf16
    keys: 16384x8x64:bf16
    values: 16384x8x64:bf16
    cu_seqlens_q: 17:s32
    cu_seqlens_k: 17:s32
    max_seqlen_q: 4096
    max_seqlen_k: 4096
    causal: bottom_right
    sinks: 64:f32
