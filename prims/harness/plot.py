"""A chart of a benchmark's results."""

import io
from collections.abc import Sequence
from pathlib import Path

from prims.errors import EngineError, unknown
from prims.files import require_writable, write_atomically
from prims.harness.results import Result
from prims.harness.text import printable, shortened

_FORMATS = (".png", ".svg", ".pdf")
_SERIES = (("us", "prims", "o", "#0072b2"), ("peer_us", "peer", "x", "#d55e00"), ("floor_us", "floor", "|", "#555555"))
_ROW_INCHES, _MOST_INCHES = 0.22, 200
_LONGEST_LABEL = 200  # characters; the picture widens to hold them


def require_drawable(path: Path) -> None:
    """Fails now, not after a long run."""
    if path.suffix.lower() not in _FORMATS:
        raise unknown("plot format", path.suffix, _FORMATS)
    require_writable(path)
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise EngineError("a plot needs matplotlib: run `pip install matplotlib`") from None


def draw(path: Path, title: str, results: Sequence[Result]) -> None:
    """A row for each timed result, with our time, the peer's and the floor on a logarithmic axis."""
    from matplotlib.figure import Figure

    timed = [result for result in results if result.us and result.status == "passed"]
    figure = Figure(figsize=(9, min(_MOST_INCHES, 1 + _ROW_INCHES * len(timed))))
    axes = figure.subplots()
    for field, label, marker, color in _SERIES:
        if points := [(us, row) for row, result in enumerate(timed) if (us := getattr(result, field))]:
            axes.scatter(*zip(*points, strict=True), label=label, marker=marker, color=color, zorder=2)
    labels = [f"{r.case}  {r.impl}" + (f"  {r.speed_up:.2f}x" if r.speed_up else "") for r in timed]
    labels = [printable(shortened(label, _LONGEST_LABEL)) for label in labels]
    axes.set_yticks(range(len(timed)), labels, fontsize=8, parse_math=False, usetex=False)
    axes.set(xscale="log", xlabel="microseconds", ylim=(max(len(timed), 1) - 0.5, -0.5))
    axes.set_title(title, parse_math=False, usetex=False)
    axes.grid(color="#e5e5e5")
    if timed:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix.lower()[1:], bbox_inches="tight")
    write_atomically(path, image.getvalue())
