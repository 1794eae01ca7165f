# The tiles of mma:quantized. A block computes `tokens` x `columns` outputs. Its warps share the columns `warps_n` ways
# and each tile's `depth` `warps_k` ways. `blocks` of them fit on an SM, and the ring is as long as that allows: with
# two, the next kernel's block can start beside this one's. `warm` is the KiB of weights that it then fetches ahead.
#
# Default dispatch chooses among the rows without `spare`. The others are there for the tuner.

- {tokens: [8, 16], columns: 128, warps_n: 2, warps_k: 4, depth: 256, blocks: 2, warm: 64}
- {tokens: [8, 16], columns: 32, warps_n: 1, warps_k: 8, depth: 512, blocks: 2, warm: 64}
- {tokens: [32], columns: 128, warps_n: 2, warps_k: 4, depth: 256, blocks: 1, warm: 64}
- {tokens: [32], columns: 64, warps_n: 2, warps_k: 4, depth: 256, blocks: 1, warm: 64}
- {tokens: [64], columns: 128, warps_n: 4, warps_k: 2, depth: 128, blocks: 1, warm: 32}
- {tokens: [64], columns: 256, warps_n: 8, warps_k: 1, depth: 128, blocks: 1, warm: 32}

- {tokens: [16], columns: 128, warps_n: 2, warps_k: 4, depth: 256, blocks: 2, warm: 0, spare: true}
- {tokens: [16], columns: 128, warps_n: 2, warps_k: 4, depth: 256, blocks: 2, warm: 128, spare: true}
- {tokens: [8, 16], columns: 128, warps_n: 2, warps_k: 4, depth: 256, blocks: 1, warm: 64, spare: true}
- {tokens: [16], columns: 128, warps_n: 4, warps_k: 2, depth: 256, blocks: 2, warm: 64, spare: true}
- {tokens: [16], columns: 128, warps_n: 2, warps_k: 4, depth: 512, blocks: 1, warm: 64, spare: true}
- {tokens: [16], columns: 128, warps_n: 4, warps_k: 4, depth: 512, blocks: 1, warm: 64, spare: true}
- {tokens: [16], columns: 128, warps_n: 2, warps_k: 8, depth: 512, blocks: 1, warm: 64, spare: true}
- {tokens: [8], columns: 32, warps_n: 1, warps_k: 8, depth: 1024, blocks: 2, warm: 64, spare: true}
- {tokens: [16], columns: 128, warps_n: 4, warps_k: 2, depth: 128, blocks: 2, warm: 64, spare: true}
- {tokens: [16], columns: 128, warps_n: 4, warps_k: 2, depth: 256, blocks: 2, warm: 128, spare: true}
- {tokens: [8], columns: 32, warps_n: 1, warps_k: 8, depth: 1024, blocks: 1, warm: 64, spare: true}
- {tokens: [8], columns: 32, warps_n: 1, warps_k: 16, depth: 2048, blocks: 1, warm: 64, spare: true}
- {tokens: [64], columns: 64, warps_n: 2, warps_k: 4, depth: 256, blocks: 1, warm: 32, spare: true}
- {tokens: [64], columns: 128, warps_n: 4, warps_k: 2, depth: 256, blocks: 1, warm: 32, spare: true}
