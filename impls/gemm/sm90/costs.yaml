# The constants of cost.py's estimate, in microseconds. Those that depend on the tile are for 128 x 256.
# Each of the first four rows is fitted on an H100 SXM to the times of every instance on 50 to 160 shapes.
matmul:  # of 8-bit types, and bf16x6
  splits: [2, 4, 6, 8]  # the sizes of cluster split-K
  multiply: 0.642  # one stage on the tensor cores
  narrow: 0  # wgmma takes as long as this N and half its own, where reading the M side is the limit
  handover: 0.027  # more, if one warpgroup issues alone
  promote: 0.064  # and more, if it also waits for each k-tile to promote it
  issue: 0.058  # the least that a stage takes
  ingest: 0  # one stage's operands entering an SM
  im2col: [0, 0]  # more, for those that TMA im2col loads: of up to two spatial dims, of three
  l2: 0.481  # and leaving L2 for all SMs at once
  multicast: [0.853, 1.18]  # times an operand's part of that if it is multicast: the larger operand's, the smaller's
  fill: 0.889  # the first operands arriving
  late_start: 0.583  # if the grid takes over half the SMs, so that PDL cannot start it beside its predecessor
  each_tile: 0  # finding a work tile and its operands
  store: 1.18  # the epilogue, which ping-pong hides for all but the last tile
  aux: 1.6  # times as long with an auxiliary load
  staged: 2.7  # times as long through a staging tile,
  swapped: 1  # and again if the tile is swapped,
  elements: 1  # and again if it cannot store vectors
  cluster_block: 0.156  # the reduction of cluster split-K: for each block,
  cluster_tile: 4.84  # and for the tile
  workspace_launch: 0  # that of workspace split-K: the second kernel,
  workspace_tile: 0  # and the tile
  dram_bytes: 5.7e+6  # in a microsecond; above the real rate, because the norm below overstates
  overlap: 2.9  # limits that overlap combine as a norm of this order
  overhang: 0  # each row or column past the end that TMA fills in a stage
  aspect: 1  # the rows' operand counts as the larger until there are this many times as many columns
  large: 0  # how much slower a tile multiplies for each 128 x 256 beyond the first, with its fewer stages
  work: 0.15  # each further instruction for each value of a packed store's epilogue. Ping-pong does not hide those,
  exposed: 1.3  # but without it they take this many times as long
  later_tile: 0  # the least that a block's later tiles take, however short their K

# Matmul in f16, bf16 and tf32. Most of its shapes have under 1024 rows, and a K of 2048 or more. The fit is
# to the default choice's time. `elements` is under 1 because ping-pong hides little of those stores.
matmul_float: {
  splits: [2, 3, 4, 5, 6, 8], multiply: 0.519, narrow: 27, handover: 0.0132, promote: 0, issue: 0.00678, ingest: 0.0114,
  im2col: [0, 0], l2: 0.463, multicast: [0.862, 1.28], fill: 0.0507, late_start: 0.573, each_tile: 0.0058,
  store: 1.29, aux: 1.6, staged: 2.7, swapped: 1, elements: 0.3145, cluster_block: 0.00774, cluster_tile: 4.94,
  workspace_launch: 0.648, workspace_tile: 5.69, dram_bytes: 4.02e+6, overlap: 1.35,
  overhang: 0.000432, aspect: 4, large: 0.499, work: 0.15, exposed: 1.3, later_tile: 0.6,
}

conv: {
  splits: [2, 3, 4, 6, 8], multiply: 0.652, narrow: 40, handover: 0.001, promote: 0.014, issue: 0.133, ingest: 0.186,
  im2col: [0.259, 0.832], l2: 0.681, multicast: [0.323, 1.01], fill: 0.406, late_start: 0.71, each_tile: 0.331,
  store: 1.11, aux: 1.2, staged: 3.78, swapped: 1.28, elements: 2.75, cluster_block: 0.232, cluster_tile: 2.23,
  workspace_launch: 0, workspace_tile: 0, dram_bytes: 3.4e+6, overlap: 3.65, overhang: 0, aspect: 1, large: 0,
  work: 0.15, exposed: 1.3, later_tile: 0,
}

# Its K is so long that no shape shows the slowdowns of the stores, which are those above.
conv_weights: {
  splits: [2, 3, 4, 6, 8], multiply: 0.495, narrow: 14, handover: 0.026, promote: 0.046, issue: 0.05, ingest: 0,
  im2col: [0.203, 0.203], l2: 0.406, multicast: [1.29, 1.89], fill: 1.86, late_start: 0.444, each_tile: 0.34,
  store: 0.553, aux: 1.2, staged: 3.78, swapped: 1.28, elements: 2.75, cluster_block: 0.006, cluster_tile: 5.34,
  workspace_launch: 0.094, workspace_tile: 7.17, dram_bytes: 3.08e+6, overlap: 1.78, overhang: 0, aspect: 1, large: 0,
  work: 0.15, exposed: 1.3, later_tile: 0,
}

# repack.py's estimate of whether bf16x6 beats the CUDA cores.
bf16x6:
  launches: 7  # the repack, the GEMM and its fallback
  simt_launch: 2
  dram_bytes: 2.5e+6  # in a microsecond
  bf16_operations: 6.0e+8
  simt_operations: 2.8e+7

# And of whether a copy for wgmma beats mma.sync on MN-major tf32 operands. The rates are those of 4096 cubed.
tf32: {launch: 2, dram_bytes: 2.5e+6, mma_sync_operations: 1.75e+8, wgmma_operations: 4.0e+8}
