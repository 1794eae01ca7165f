# hopper:quantized: its tiles, whose fields are those of `GemmTile`, and the constants of sm90_cost.py's estimate.
# `m` counts columns of the weights, and `n` tokens. A server meets every M, so the tables are kept short.
# The sizes between the powers of two fill the last wave, where a narrow layer has only one or two.
# On an H100, multicast gains nothing at 128 tokens and loses below, and two blocks on an SM gain nothing.

# Where the scales multiply the weights, or wait for the epilogue.
rounded_tiles:
  - {m: 128, n: 256, multicast: n}
  - {m: 128, n: 192, multicast: n}
  - {m: 128, n: 160, multicast: n}
  - {m: 128, n: 128}
  - {m: 128, n: 96}
  - {m: 128, n: 80}
  - {m: 128, n: 64}
  - {m: 128, n: 32}
  - {m: 128, n: 128, cluster_split_k: true}
  - {m: 128, n: 112, cluster_split_k: true}
  - {m: 128, n: 64, cluster_split_k: true}
  - {m: 128, n: 32, cluster_split_k: true}

# For 8-bit activations with scales along K, which multiply a second set of accumulators.
promoted_tiles:
  - {m: 128, n: 128}
  - {m: 128, n: 96}
  - {m: 128, n: 80}
  - {m: 128, n: 64}
  - {m: 128, n: 32}
  - {m: 128, n: 128, cluster_split_k: true}
  - {m: 128, n: 112, cluster_split_k: true}
  - {m: 128, n: 64, cluster_split_k: true}
  - {m: 128, n: 32, cluster_split_k: true}
  - {m: 128, n: 16, cluster_split_k: true}

# In microseconds, from an H100 SXM's times on 30 problems. Those that depend on the tile are for 128 x 256, and those
# of the mainloop for 128 of K.
rounded:
  splits: [2, 3, 4, 6, 8]  # the sizes of cluster split-K
  multiply: 1.25  # on the tensor cores
  stage: 0.41  # the least that loading and dequantizing take
  dram_bytes: 4.0e+6  # in a microsecond; above the real rate, because the norm below overstates
  fill: 2.0  # the first operands arriving
  store: 1.5  # the epilogue
  cluster: 0.9  # the reduction of cluster split-K: once,
  cluster_block: 0.15  # for each block,
  cluster_tile: 4.5  # and for the tile
  overlap: 3.0  # limits that overlap combine as a norm of this order

# The same with promotion, on widened activations and on the integer wgmma.
promoted: {
  splits: [2, 3, 4, 6, 8], multiply: 1.6, stage: 0.45, dram_bytes: 4.0e+6, fill: 3.5, store: 1.5,
  cluster: 0.9, cluster_block: 0.15, cluster_tile: 4.5, overlap: 3.0,
}
integer: {
  splits: [2, 3, 4, 6, 8], multiply: 1.3, stage: 0.38, dram_bytes: 4.0e+6, fill: 2.5, store: 1.5,
  cluster: 0.9, cluster_block: 0.15, cluster_tile: 4.5, overlap: 3.0,
}
