"""A stable radix sort of indices by their rows, with the start of each row's segment."""

from typing import NamedTuple

import prims
from prims import codegen
from prims.dispatch.plan import SCRATCH_ALIGNMENT

from ..common.catch_all import BLOCK
from ..common.integers import ceil_div, ints, round_up

_DIGIT_BITS = 8  # kDigits of "indexing/radix_sort.cu" is its block
_MAX_SORT_BLOCKS = 256  # each reads the counts of all the others


class Sort(NamedTuple):
    """Its launches use the scratchpad from its start."""

    launches: list[prims.Launch]
    ordered: prims.Scratch  # a `SortedIndex` for each index
    starts: prims.Scratch  # a u32 for each row, and one more
    scratchpad_bytes: int


def sort(indices: codegen.Piece, count: int, rows: int, target: prims.Target) -> Sort:
    prims.require(max(count, rows) < 2**30, "it sorts in 32 bits, but has {} indices of {} rows", count, rows)
    places, end = [], 0
    for nbytes in (8 * count, 8 * count, 4 * _MAX_SORT_BLOCKS << _DIGIT_BITS, 4 * (rows + 1)):
        places.append(prims.Scratch(end))
        end += round_up(nbytes, SCRATCH_ALIGNMENT)
    ordered, spare, counts, starts = places

    launches, share = [], round_up(ceil_div(count, _MAX_SORT_BLOCKS), 2**_DIGIT_BITS)
    for shift in range(0, rows.bit_length(), _DIGIT_BITS):
        parameters: dict[str, codegen.Parameter] = {"Indices": indices, "from": ordered, "to": spare}
        parameters |= {"counts": counts, "share": ints([share]), "shift": ints([shift])}
        for moves in (False, True):
            constants, grid = {"kIsFirst": shift == 0, "kMoves": moves}, ceil_div(count, share)
            launches.append(
                codegen.launch("indexing/radix_sort.cu", "radix_sort", grid, 2**_DIGIT_BITS, parameters, constants)
            )
        ordered, spare = spare, ordered
    parameters = {"sorted": ordered, "starts": starts, "count": ints([count]), "rows": ints([rows])}
    launches.append(
        codegen.launch("indexing/segment_starts.cu", "segment_starts", rows // BLOCK + 1, BLOCK, parameters)
    )
    return Sort([launch._replace(early_start=target.starts_early) for launch in launches], ordered, starts, end)
