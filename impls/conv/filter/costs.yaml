# The constants of the tiled filter's cost model, in cycles of one scheduler. On an H100 it is within 20% on large
# filters of 3 to 1331 taps.
clock_mhz: 1755
load: 6  # an element's way from global to shared memory
store: 6  # and an output's way back
row: 4  # the branch and the addresses of a row of taps
start: 150  # finding the tile
latency: 1500  # of a plane's loads
dram_rate: 12.5  # bytes a cycle, for each SM
halo: 0.1  # what reading a halo again from L2 costs, against DRAM
overlap: 3  # the order of the norm that joins the limits
