# A CSR matrix times a dense one, at densities of 1% and 10%. The entries are uniform.
version: 1
cases:
  - name: "{dtype} {m}x{k}x{n}, {density}"
    kind: sparse_matmul
    src: "{count}:{dtype}"
    weights: "{k}x{n}:{dtype}"
    rows: "{pointers}:s32"
    columns: "{count}:s32"
    shape: ["{m}", "{k}"]
    vary:
      dtype: [f32, f16]
      m, pointers, k, n, density, count:
        - [4096, 4097, 4096, 512, 1%, 167772]
        - [4096, 4097, 4096, 512, 10%, 1677722]
        - [8192, 8193, 2048, 128, 1%, 167772]
        - [8192, 8193, 2048, 128, 10%, 1677722]
        - [16384, 16385, 16384, 64, 1%, 2684355]
        - [1024, 1025, 4096, 2048, 10%, 419430]
        - [8192, 8193, 8192, 1, 10%, 6710886]
        - [12288, 12289, 3072, 256, 1%, 377487]
        - [12288, 12289, 3072, 256, 10%, 3774874]
        - [3000, 3001, 10000, 1000, 1%, 300000]
        - [3000, 3001, 10000, 1000, 10%, 3000000]
