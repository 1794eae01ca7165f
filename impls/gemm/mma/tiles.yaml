# The instance tables. A row is [M, N, bytes of K, warps along M, warps along N, stages of shared memory].
#
#   family      the atoms that the table is for
#   size        of the atom's MMA tile
#   packed      B is preshuffled and goes straight to registers
#   prefetch    k-tiles that wait in registers, where loads pass through them (1 unless given)
#   min_vector  the fewest elements of A that one access must be able to load
#   plain       it fills a thread's registers, and so takes only matrices of 16-bit values in whole vectors
#   options     for the compiler

sync:
  family: sync
  size: 16
  tiles:
    - [128, 256, 64, 2, 4, 4]
    - [256, 128, 64, 4, 2, 4]
    - [192, 128, 128, 4, 2, 4]
    - [128, 192, 128, 2, 4, 4]
    - [96, 256, 128, 2, 4, 4]
    - [128, 128, 128, 2, 2, 3]
    - [96, 128, 128, 2, 2, 4]
    - [128, 96, 128, 2, 2, 4]
    - [256, 64, 64, 4, 1, 4]
    - [128, 64, 128, 2, 2, 3]
    - [64, 128, 128, 2, 2, 3]
    - [64, 64, 128, 2, 2, 4]
    - [256, 32, 64, 4, 1, 4]
    - [128, 16, 64, 4, 1, 4]
    - [32, 64, 128, 2, 2, 5]
    - [16, 64, 256, 1, 4, 4]
    - [32, 32, 64, 2, 2, 4]

sync_plain:
  family: sync
  size: 16
  plain: true
  tiles:
    - [160, 256, 128, 2, 4, 3]

sync_staged_plain:
  family: sync_staged
  size: 16
  plain: true
  tiles:
    - [128, 256, 64, 2, 4, 2]
    - [128, 128, 64, 2, 2, 2]

sync_staged:
  family: sync_staged
  size: 16
  tiles:
    - [128, 192, 64, 2, 4, 2]
    - [192, 128, 64, 4, 2, 2]
    - [128, 96, 64, 2, 2, 2]
    - [128, 128, 64, 2, 4, 2]
    - [128, 64, 64, 2, 2, 2]
    - [64, 128, 64, 2, 2, 2]
    - [64, 64, 128, 2, 2, 2]
    - [128, 32, 64, 4, 1, 2]
    - [128, 16, 64, 4, 1, 2]
    - [32, 64, 128, 2, 2, 2]
    - [16, 64, 128, 1, 4, 2]
    - [32, 32, 64, 2, 2, 2]

sync_f64:
  family: sync_f64
  size: 16
  tiles:
    - [128, 128, 128, 2, 4, 4]
    - [128, 64, 128, 2, 2, 4]
    - [64, 64, 128, 2, 2, 4]
    - [128, 16, 128, 4, 1, 3]
    - [16, 64, 128, 1, 4, 4]
    - [32, 32, 128, 2, 2, 4]

xdl_f64:
  family: xdl_f64
  size: 16
  tiles:
    - [128, 128, 128, 2, 2, 2]
    - [64, 64, 128, 2, 2, 2]
    - [64, 16, 128, 4, 1, 2]
    - [16, 64, 128, 1, 4, 2]
    - [32, 32, 128, 2, 2, 2]

xdl_32_32:
  family: xdl
  size: 32
  tiles:
    - [256, 128, 64, 2, 2, 2]
    - [128, 256, 64, 2, 2, 2]
    - [128, 128, 128, 2, 2, 2]
    - [128, 128, 128, 2, 2, 1]
    - [128, 64, 128, 2, 2, 1]
    - [64, 128, 128, 2, 2, 1]
    - [64, 64, 128, 2, 2, 2]
    - [64, 32, 64, 2, 1, 2]

xdl_16_16:
  family: xdl
  size: 16
  tiles:
    - [16, 64, 128, 1, 2, 2]
    - [64, 16, 128, 2, 1, 2]
    - [32, 32, 128, 2, 2, 2]

xdl_optimized_loads:
  family: xdl
  size: 16
  min_vector: 4
  tiles:
    - [128, 32, 128, 4, 1, 1]
    - [64, 16, 128, 4, 1, 2]

wmma:
  family: wmma
  size: 16
  tiles:
    - [128, 128, 64, 2, 4, 2]
    - [128, 64, 64, 4, 2, 2]
    - [64, 128, 64, 2, 4, 2]
    - [64, 64, 64, 2, 2, 2]
    - [128, 32, 64, 4, 1, 2]
    - [64, 16, 64, 4, 1, 2]
    - [16, 64, 128, 1, 4, 2]
    - [32, 32, 64, 2, 2, 2]

wp_v1:
  family: xdl
  size: 16
  packed: true
  options: &reverse_allocation [-mllvm, -greedy-reverse-local-assignment=1]
  tiles: &small_m
    - [32, 128, 128, 1, 4, 1]  # p1
    - [64, 128, 128, 1, 4, 1]
    - [32, 128, 256, 1, 4, 1]  # p2
    - [32, 128, 512, 1, 4, 1]
    - [32, 256, 256, 1, 4, 1]  # p3
    - [64, 256, 256, 1, 4, 1]
    - [16, 64, 512, 1, 4, 1]  # p4
    - [16, 64, 256, 1, 4, 1]  # p5
    - [16, 128, 256, 1, 4, 1]

wp_v2:
  family: xdl
  size: 16
  packed: true
  stages: 2
  prefetch: 3
  options: *reverse_allocation
  tiles: *small_m

wp_mfma16x16_compute:
  family: xdl
  size: 16
  packed: true
  options: *reverse_allocation
  tiles:
    - [256, 128, 128, 2, 2, 2]
    - [224, 128, 128, 2, 2, 2]
    - [192, 256, 128, 2, 4, 2]
    - [160, 128, 128, 2, 2, 2]
    - [128, 256, 128, 1, 4, 2]
    - [128, 128, 128, 1, 4, 2]
    - [128, 64, 128, 2, 2, 2]

wp_mfma32x32:
  family: xdl
  size: 32
  packed: true
  options: *reverse_allocation
  tiles:
    - [32, 128, 128, 1, 4, 1]
    - [64, 128, 256, 1, 4, 1]

wp_compute:
  family: xdl
  size: 32
  packed: true
  options: *reverse_allocation
  tiles:
    - [256, 128, 128, 2, 2, 2]
    - [192, 256, 128, 1, 4, 2]
    - [128, 256, 128, 1, 4, 2]
    - [128, 128, 128, 1, 4, 2]
