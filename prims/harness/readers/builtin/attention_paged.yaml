# Decoding from scattered pages of 16. Lengths fall geometrically from the longest allowed, at the rate that fills the tensors.
version: 1
cases:
  - name: llama3_8b 131072 tokens, 64 sequences
    kind: sdpa
    queries: 64x32x1x128:bf16:acbd
    keys: 8192x8x16x128:bf16:acbd
    values: 8192x8x16x128:bf16:acbd
    page_table: 64x512:s32
    seqlens_k: 64:s32
  - name: llama3_8b 262144 tokens, 4 sequences
    kind: sdpa
    queries: 4x32x1x128:bf16:acbd
    keys: 16384x8x16x128:bf16:acbd
    values: 16384x8x16x128:bf16:acbd
    page_table: 4x8192:s32
    seqlens_k: 4:s32
  - name: llama3_70b_tp4 262144 tokens, 256 sequences
    kind: sdpa
    queries: 256x16x1x128:bf16:acbd
    keys: 16384x2x16x128:bf16:acbd
    values: 16384x2x16x128:bf16:acbd
    page_table: 256x256:s32
    seqlens_k: 256:s32
  - name: qwen2.5_7b 32768 tokens, 16 sequences
    kind: sdpa
    queries: 16x28x1x128:bf16:acbd
    keys: 2048x4x16x128:bf16:acbd
    values: 2048x4x16x128:bf16:acbd
    page_table: 16x512:s32
    seqlens_k: 16:s32
  - name: llama3.2_1b 262144 tokens, 128 sequences
    kind: sdpa
    queries: 128x32x1x64:bf16:acbd
    keys: 16384x8x16x64:bf16:acbd
    values: 16384x8x16x64:bf16:acbd
    page_table: 128x512:s32
    seqlens_k: 128:s32
  - name: llama3.2_1b 1024 tokens, 1 sequence
    kind: sdpa
    queries: 1x32x1x64:bf16:acbd
    keys: 64x8x16x64:bf16:acbd
    values: 64x8x16x64:bf16:acbd
    page_table: 1x64:s32
    seqlens_k: 1:s32
