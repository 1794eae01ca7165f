# The constants of sm90_cost.py, for each table of tiles. Times are in cycles.

grouped: &plain
  multiply: 2.0     # of a k-tile, for each 64 of wgmma's M and each one of its N
  narrow: 64.0      # an N below this takes as long, since A must still be read
  promote: 0.0      # more for each 64 of M
  ingest: 2.0       # for each row or column of a stage that reaches an SM
  l2: 3.0           # and for each that it fetches from L2 itself
  each_tile: 900.0  # an epilogue, beyond
  store: 0.07       # this for each accumulator
  dram_bytes: 3.0e+6  # in a microsecond
  overlap: 6.0      # the order of the norm in which limits combine
  clock_mhz: 1600
grouped_promoted: {<<: *plain, promote: 40.0}
grouped_gated: {<<: *plain, store: 0.1}
