# The constants of sm90_cost.py, for each table of tiles. Times are in cycles.
# The first two rows are fitted to times from an H100; the third is estimated from them.

grouped:
  multiply: 1.91    # of a k-tile, for each 64 of wgmma's M and each one of its N
  narrow: 67.2      # an N below this takes as long, since A must still be read
  promote: 0.0      # more for each 64 of M
  ingest: 2.65      # for each row or column of a stage that reaches an SM
  l2: 2.49          # and for each that it fetches from L2 itself
  each_tile: 462.0  # an epilogue, beyond
  store: 0.04       # this for each accumulator
  dram_bytes: 2.51e+6  # in a microsecond
  overlap: 6.93     # the order of the norm in which limits combine
  clock_mhz: 1600
grouped_promoted:
  {multiply: 2.09, narrow: 85.6, promote: 29.4, ingest: 1.4, l2: 1.91, each_tile: 1670.0,
   store: 0.092, dram_bytes: 2.79e+6, overlap: 3.75, clock_mhz: 1600}
grouped_gated:
  {multiply: 2.0, narrow: 64.0, promote: 0.0, ingest: 2.0, l2: 3.0, each_tile: 900.0,
   store: 0.1, dram_bytes: 3.0e+6, overlap: 6.0, clock_mhz: 1600}
