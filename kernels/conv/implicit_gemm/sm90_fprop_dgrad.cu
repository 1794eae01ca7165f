// fprop and dgrad on Hopper, as an implicit GEMM with TMA im2col. One side is the positions of the window on all
// images, the other a group's channels, and the batch is the groups.
//
// Generated: kChannelsFirst, if pixels are adjacent in the result, and so play the columns.
#include "conv/implicit_gemm/sm90_output_pixels.cuh"
#include "gemm/sm90/mainloop.cuh"

struct Result {
    Destination destination;
    OutputPixels pixels;

    PRIMS_INLINE Coordinates<3> box(const WorkTile& at) const { return {at.column, at.row, at.batch}; }

    PRIMS_INLINE auto index(const WorkTile& tile, u32 row, u32 column) const {
        return pixels.index(tile.phase(), tile.batch, kChannelsFirst ? column : row, kChannelsFirst ? row : column);
    }

    PRIMS_INLINE bool is_hole(const WorkTile& tile, u32 row, u32 column) const {
        return pixels.is_hole(tile.phase(), kChannelsFirst ? column : row);
    }
};

#define PRIMS_ENTRY prims_conv
#include "gemm/sm90/entry.cuh"
