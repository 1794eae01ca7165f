"""Times `prims.signal` and `prims.ndimage` against the fastest of cupyx.scipy's direct and FFT forms.

    python examples/filter_time.py
    python examples/filter_time.py --dtype c8 --rank 2 --size 3000

A time is that of a call in a loop, so on small inputs it is the host's. Each form's result is first compared with ours.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import prims

TAPS = {1: (3, 15, 63, 255), 2: (3, 7, 15, 31), 3: (3, 5, 11)}
SIDES = {1: (100_000, 16_000_000), 2: (512, 4096), 3: (64, 256)}
SECONDS = 0.002  # of a round of calls

Form = Callable[[], Any]


class Row(NamedTuple):
    name: str
    forms: dict[str, Form]  # ours first


def rows(dtype: str, rank: int, side: int, taps: int) -> Iterator[Row]:
    import cupy
    from cupyx.scipy import ndimage, signal

    def draw(size: int) -> Any:
        parts = cupy.random.default_rng(size).standard_normal((2, *[size] * rank))
        return (parts[0] + 1j * parts[1] if cupy.dtype(dtype).kind == "c" else parts[0]).astype(dtype)

    x, w = draw(side), draw(taps)
    name = f"{x.dtype.name:<9} {'x'.join([str(side)] * rank):>11} {taps:>3} taps"
    forms = {
        "prims": lambda: prims.signal.convolve(x, w, "same"),
        "direct": lambda: signal.convolve(x, w, "same", "direct"),
        "ndimage": lambda: ndimage.convolve(x, w, mode="constant"),
        "fft": lambda: signal.fftconvolve(x, w, "same"),
        "overlap-add": lambda: signal.oaconvolve(x, w, "same"),
    }
    yield Row(f"signal  {name}", forms)
    forms = {
        "prims": lambda: prims.ndimage.convolve(x, w),
        "direct": lambda: ndimage.convolve(x, w),
        "fft": lambda: signal.fftconvolve(cupy.pad(x, taps // 2, "symmetric"), w, "valid"),
        "overlap-add": lambda: signal.oaconvolve(cupy.pad(x, taps // 2, "symmetric"), w, "valid"),
    }
    yield Row(f"ndimage {name}", forms)


def compare(row: Row) -> None:
    """It also compiles every kernel, and plans every FFT."""
    ours = row.forms["prims"]()
    for name, form in row.forms.items():
        if not (error := float(abs(form() - ours).max() / abs(ours).max())) < 1e-4:
            sys.exit(f"{row.name}: {name} differs from ours by {error:.3g} of the largest value")


def microseconds(form: Form, best_so_far: float) -> float:
    """The best of three rounds. A form that one call shows to be far behind gets no more."""
    engine = prims.Engine("gpu")

    def seconds(calls: int) -> float:
        engine.synchronize()
        began = perf_counter()
        for _ in range(calls):
            form()
        engine.synchronize()
        return (perf_counter() - began) / calls

    once = seconds(1)
    if once * 1e6 > 2 * best_so_far + 100:
        return once * 1e6
    return min(seconds(max(3, round(SECONDS / once))) for _ in range(3)) * 1e6


def measure(row: Row) -> float:
    """Prints the row, and returns the fastest peer's time over ours."""
    ours, peers = microseconds(row.forms["prims"], float("inf")), dict[str, float]()
    for name in list(row.forms)[1:]:
        peers[name] = microseconds(row.forms[name], min(peers.values(), default=float("inf")))
    best = min(peers, key=peers.__getitem__)
    print(f"{row.name} {ours:9.1f} us  {best:<11} {peers[best]:9.1f} us {peers[best] / ours:6.2f}", flush=True)
    return peers[best] / ours


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", nargs="+", default=["f4", "f8", "c8"], help="NumPy's names")
    parser.add_argument("--rank", nargs="+", type=int, choices=TAPS, default=list(TAPS))
    parser.add_argument("--size", nargs="+", type=int, help="of each axis of the input")
    parser.add_argument("--taps", nargs="+", type=int, help="on each axis; odd")
    options = parser.parse_args(arguments)
    if reason := prims.Engine.why_no_gpu():
        sys.exit(f"filter_time.py needs a GPU: {reason}")

    ratios = []
    for dtype in options.dtype:
        for rank in options.rank:
            for side in options.size or SIDES[rank]:
                for taps in options.taps or TAPS[rank]:
                    for row in rows(dtype, rank, side, taps):
                        compare(row)
                        ratios.append(measure(row))
    print(f"peer time over ours: geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
