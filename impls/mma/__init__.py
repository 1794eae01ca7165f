"""Matrix-core kernels: one tiled contraction over an atom, which is mma.sync, MFMA or WMMA."""
