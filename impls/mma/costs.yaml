# The cost model's constants for each family of atoms, in clock cycles and for one multiprocessor.
#
#   multiply       products a cycle, times the bytes of an element
#   shared         bytes a cycle through shared memory
#   l2             bytes a cycle from L2
#   memory         bytes a cycle from device memory, for each multiprocessor that the card has
#   latency        of a load that misses
#   barrier        what a tile of the sum costs a block that has nothing else to run meanwhile
#   start          a block's way to its first multiplication
#   drain          for each output of a block
#   launch         of one more kernel
#   registers      the 32-bit registers of the multiprocessor

sync: {multiply: 2900, shared: 128, l2: 40, memory: 12, latency: 1000, barrier: 120, start: 2500, drain: 0.15, launch: 4500, registers: 65536}
xdl: {multiply: 2048, shared: 128, l2: 40, memory: 8, latency: 1200, barrier: 150, start: 2500, drain: 0.15, launch: 6000, registers: 131072}
wmma: {multiply: 512, shared: 128, l2: 24, memory: 4, latency: 1000, barrier: 100, start: 2000, drain: 0.15, launch: 6000, registers: 49152}
