"""The frame of every analytical cost model: wave quantization, overlapping limits, and ranking by microseconds.

A model is a YAML table of constants, a NamedTuple that lists them, and a pure function
`estimate_us(candidate, constants)`. A table that counts cycles also has `clock_mhz`, which the estimate divides by.

`prims calibrate` refits a model that ranks through `MODEL.on(target)` and is listed in prims/tuning/subjects.py. It
varies the constants that are annotated `float` or `tuple[float, ...]`, and finds a candidate's instance by the words
of its `name`.
"""

from typing import Any

import numpy

from prims.dispatch.cost_model import CostModel, Named

__all__ = ["ROW_COUNTS", "CostModel", "Named", "overlapped", "shortlist", "waves"]

# Those that a matmul's layer meets: four to an octave, as far as tiles tell them apart, and decoding's more often.
ROW_COUNTS = (16, 16, 16, 32, 32, 48, *[step << power for power in range(8) for step in (64, 80, 96, 112)])


def waves(blocks: Any, slots: Any) -> Any:
    """Wave quantization: the rounds in which `slots` at a time run all the blocks. It takes arrays too."""
    return -(-blocks // slots)


def overlapped(*limits: Any, order: float) -> Any:
    """The time under limits that apply side by side, as their p-norm. It takes arrays too.

    That is the longest of them, and more where several take about as long and so get in each other's way.
    """
    return sum([limit**order for limit in limits]) ** (1 / order)


def shortlist(times: numpy.ndarray, most: int) -> list[int]:
    """The few kernels that serve a layer best, since it waits for each one that it meets to compile.

    `times` has a row for each of the layer's sizes, and a column for each kernel. Of those that are best somewhere,
    the one that is missed least goes, until `most` are left.
    """
    logs = numpy.log(times)
    kept = sorted(set(logs.argmin(1).tolist()))
    while len(kept) > most:
        best, second = numpy.sort(logs[:, kept])[:, :2].T
        kept.pop(numpy.bincount(logs[:, kept].argmin(1), (second - best) ** 2, len(kept)).argmin())
    return kept
