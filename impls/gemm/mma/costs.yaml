# The constants of cost.py's estimate for each family of atoms, in clock cycles and for one SM.
#
# `sync` is a least-squares fit to `prims bench gemm conv_sample conv3d_bwd_data --impl 'mma:*' --all-impls` in f16 on
# an H100 SXM, with `barrier` and `exposed` set for the least regret on 61 layers. The other rows are
# estimates that no measurement has confirmed.

sync:
  clock_mhz: 1750
  multiply: 3290  # multiply-adds a cycle, times the bytes of an element
  shared: 270  # bytes a cycle through shared memory, as far as they delay the MMAs
  l2: 51  # bytes a cycle from L2
  memory: 10.9  # bytes a cycle from DRAM, for each SM that the GPU has
  carries: 6  # what a warp spends in each k-tile on a k of several submodes
  barrier: 180  # what a k-tile stalls for, at least
  latency: 900  # of a load
  start: 2700  # a block's way to its first MMA
  store: 0.14  # the epilogue, for each output of a block
  exposed: 0.6  # the share of those two that still counts beside another block on the SM
  launch: 4500  # of one more kernel
  overlap: 4  # limits that overlap combine as a norm of this order

sync_staged:
  {clock_mhz: 1590, multiply: 1024, shared: 135, l2: 20, memory: 4, carries: 12, barrier: 100, latency: 700,
   start: 2500, store: 0.28, exposed: 1, launch: 5000, overlap: 4}

sync_f64:
  {clock_mhz: 1750, multiply: 1000, shared: 540, l2: 51, memory: 10.9, carries: 6, barrier: 80, latency: 900,
   start: 2700, store: 0.28, exposed: 1, launch: 4500, overlap: 4}

xdl_f64:
  {clock_mhz: 1750, multiply: 1024, shared: 270, l2: 32, memory: 7, carries: 24, barrier: 150, latency: 1200,
   start: 3000, store: 0.28, exposed: 1, launch: 6000, overlap: 4}

xdl:
  {clock_mhz: 1750, multiply: 2048, shared: 270, l2: 32, memory: 7, carries: 24, barrier: 150, latency: 1200,
   start: 3000, store: 0.14, exposed: 1, launch: 6000, overlap: 4}

wmma:
  {clock_mhz: 1750, multiply: 512, shared: 135, l2: 24, memory: 4, carries: 12, barrier: 100, latency: 1000,
   start: 2500, store: 0.28, exposed: 1, launch: 6000, overlap: 4}
