# Decoding from an fp8 cache, in the shapes of `attention_paged`, and from MLA's, whose values are the keys' first columns.
version: 1
cases:
  - name: llama3_8b fp8 131072 tokens, 64 sequences
    kind: sdpa
    queries: 64x32x1x128:bf16:acbd
    keys: 8192x8x16x128:f8_e4m3:acbd
    values: 8192x8x16x128:f8_e4m3:acbd
    page_table: 64x512:s32
    seqlens_k: 64:s32
    attr: {scales: {keys: {}, values: {}}}
  - name: llama3_8b fp8 262144 tokens, 4 sequences
    kind: sdpa
    queries: 4x32x1x128:bf16:acbd
    keys: 16384x8x16x128:f8_e4m3:acbd
    values: 16384x8x16x128:f8_e4m3:acbd
    page_table: 4x8192:s32
    seqlens_k: 4:s32
    attr: {scales: {keys: {}, values: {}}}
  - name: llama3_70b_tp4 fp8 262144 tokens, 256 sequences
    kind: sdpa
    queries: 256x16x1x128:bf16:acbd
    keys: 16384x2x16x128:f8_e4m3:acbd
    values: 16384x2x16x128:f8_e4m3:acbd
    page_table: 256x256:s32
    seqlens_k: 256:s32
    attr: {scales: {keys: {}, values: {}}}
  - name: deepseek_v3_tp8 262144 tokens, 64 sequences
    kind: sdpa
    queries: 64x16x1x576:bf16:acbd
    keys: 4096x1x64x576:bf16:acbd
    values: 4096x1x64x512:bf16:strides=36864,576,576,1
    page_table: 64x256:s32
    seqlens_k: 64:s32
    scale: 0.1352
  - name: kimi_k2 262144 tokens, 32 sequences
    kind: sdpa
    queries: 32x64x1x576:bf16:acbd
    keys: 4096x1x64x576:bf16:acbd
    values: 4096x1x64x512:bf16:strides=36864,576,576,1
    page_table: 32x512:s32
    seqlens_k: 32:s32
    scale: 0.1352
  - name: deepseek_v3 524288 tokens, 128 sequences
    kind: sdpa
    queries: 128x128x1x576:bf16:acbd
    keys: 8192x1x64x576:bf16:acbd
    values: 8192x1x64x512:bf16:strides=36864,576,576,1
    page_table: 128x256:s32
    seqlens_k: 128:s32
    scale: 0.1352
