"""Local response normalization, forward and backward: the catch-all, an unrolled kernel and a sliding window."""

import contextlib
from collections.abc import Iterator

import numpy

import prims
from prims import codegen
from prims.codegen import ABSENT

from ..common.catch_all import CatchAll, launch_per_output
from ..common.hardware import SECTOR_BYTES, VECTOR_BYTES
from ..common.instanced import Instanced
from ..common.integers import ceil_div, divisors, ints
from .grid import LIMIT, images
from .register_tile import Period, RegisterTile, Stencil, Unrolled, axes, require_loadable

_MIN_K = 2.0**-126  # so that the base of the power is a normal number
_MAX_RADIUS = 4
_MAX_TILED_RADIUS = 2
_MAX_THREADS = 256
_RING_WORDS = 64  # the registers that a thread has for the rows that it keeps
_BLOCKS_PER_SM = 4  # an image is cut into bands until there are this many
_MIN_BAND = 4  # in reaches of the window, which a band reads again above and below


class Lrn(CatchAll):
    name = "generic:lrn"
    kind = "lrn"

    def init(self, op: prims.Lrn, attr: prims.Attr, target: prims.Target) -> prims.Plan:
        problem = codegen.Problem(op, attr)
        output = problem.descs[op.result]
        parameters: dict[str, codegen.Parameter] = {
            "Src": problem.input("src"),
            "DiffDst": ABSENT if op.is_forward else problem.input("diff_dst"),
            "Epilogue": problem.epilogue(),
            "Outputs": codegen.space(output),
            "radius": numpy.int64(min(op.radius, max(output.dims))),
            "coefficient": op.constant(op.coefficient),
            "beta": op.constant(op.beta),
            "k": op.constant(op.k),
        }
        window = {"kFirstAxis": op.axes.start, "kLastAxis": op.axes.stop - 1}
        launch = launch_per_output("stencil/lrn.cu", "lrn", output, target, parameters, **window)
        return prims.Plan([launch], problem.descs)


class LrnUnrolled(Unrolled):
    """Over a small window, on register tiles."""

    name = "generic:lrn_patches"
    kind = "lrn"

    def stencil(self, op: prims.Lrn, problem: codegen.Problem) -> Stencil:
        _require_usual(op)
        is_bare = not (problem.attr.operands() or problem.attr.scales or problem.attr.zero_points)
        if op.alg == "across_channels" and op.src.ndim > 3 and is_bare:
            with contextlib.suppress(prims.InvalidArguments):  # the image as one long row holds longer vectors
                rows = {name: problem.descs[name].reshape(*op.src.dims[:2], -1) for name in op.tensors()}
                op = op.replace(**{"dst": None, "dst_dtype": None, **rows})
                problem = codegen.Problem(op, problem.attr)
        reaches = {"src": 1} if op.is_forward else {"src": 2, "diff_dst": 1}
        periods = {
            name: [Period(reads=range(-reach * radius, reach * radius + 1)) for radius in _radii(op)]
            for name, reach in reaches.items()
        }
        return Stencil(problem, periods)

    def arguments(
        self, op: prims.Lrn, tile: RegisterTile
    ) -> tuple[dict[str, codegen.Parameter], dict[str, codegen.Constant]]:
        return {
            "Src": tile.loader("src"),
            "DiffDst": ABSENT if op.is_forward else tile.loader("diff_dst"),
            "lrn": _constants(op),
        }, {"Radii": axes(_radii(op))}

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for prop, tag in (("forward_inference", "nhwc"), ("backward_data", "nchw")):
            yield prims.Lrn(prims.MemoryDesc((8, 64, 56, 56), "f16", tag), prop=prop), prims.Attr()


def _require_usual(op: prims.Lrn) -> None:
    is_usual = op.k >= _MIN_K and op.alpha >= 0 and op.beta > 0
    prims.require(is_usual, "needs k > 0, alpha >= 0 and beta > 0, not {}, {} and {}", op.k, op.alpha, op.beta)


def _constants(op: prims.Lrn) -> numpy.ndarray:
    """The struct `Lrn`."""
    return numpy.array([op.constant(value) for value in (op.coefficient, op.beta, op.k)])


def _radii(op: prims.Lrn) -> list[int]:
    return [op.radius * (axis in op.axes) for axis in range(op.src.ndim)]


class LrnSliding(Instanced):
    """Within a channel as a sliding window, whose threads move down the image's columns."""

    name = "generic:lrn_sliding"
    kind = "lrn"
    attrs = ("post_ops", "scales", "zero_points", "deterministic")

    def instances(self, op: prims.Lrn, attr: prims.Attr, target: prims.Target) -> Iterator[prims.Plan]:
        prims.require(op.alg == "within_channel" and op.src.ndim == 4, "its window is no square of pixels")
        prims.require(1 <= op.radius <= _MAX_RADIUS, "its radius is {}, and not 1 to {}", op.radius, _MAX_RADIUS)
        _require_usual(op)
        problem = codegen.Problem(op, attr)
        output, names = problem.descs[op.result], ["src"] if op.is_forward else ["src", "diff_dst"]
        prims.require(output.is_plain and output.dtype.bits >= 8, "{} is blocked or packed: {}", op.result, output)
        for name in names:
            require_loadable(problem, name)

        has_row_vectors = codegen.holds_vectors(output, codegen.Runs(3, VECTOR_BYTES // output.dtype.itemsize))
        is_tiled = op.is_forward and has_row_vectors and op.radius <= _MAX_TILED_RADIUS
        prims.require(not is_tiled, "register tiles are quicker on rows of whole vectors")

        # Backward, it also keeps the window's terms and half as many rows of the direct gradient.
        rows = 2 * op.radius + 1 if op.is_forward else 5 * op.radius + 3
        words, descs = rows * op.real_dtype().itemsize // 4, [problem.descs[name] for name in names]
        sizes = [size for size in (8, 4, 2) if size * words <= _RING_WORDS and output.dims[1] % size == 0]
        sizes = [size for size in sizes if all(size * desc.dtype.itemsize <= VECTOR_BYTES for desc in descs)]
        vectors = [size for size in sizes if all(codegen.holds_vectors(desc, codegen.Runs(1, size)) for desc in descs)]
        for size in vectors[:2] or [size for size in sizes if size <= (4 if op.is_forward else 2)] or [1]:
            launch = _launch_sliding(op, problem, size, bool(vectors), target)
            yield prims.Plan([launch], problem.descs, name=f"{size}_channels")

    def examples(self, target: prims.Target) -> Iterator[tuple[prims.Operation, prims.Attr]]:
        for prop, tag in (("forward_inference", "nchw"), ("backward_data", "nhwc")):
            yield prims.Lrn(prims.MemoryDesc((8, 64, 55, 55), "f16", tag), "within_channel", prop=prop), prims.Attr()


def _launch_sliding(
    op: prims.Lrn, problem: codegen.Problem, size: int, has_vectors: bool, target: prims.Target
) -> prims.Launch:
    src, reach = problem.descs["src"], op.radius * (1 if op.is_forward else 2)
    batch, channels, height, width = src.dims
    is_channels_last, count = src.axis_order[-1] == 1, channels // size

    # A block spans the image's width if it can, and otherwise a strip with a halo. Channels-last, it reads sectors.
    least = min(count, 8, max(1, SECTOR_BYTES // (size * src.dtype.itemsize))) if is_channels_last else 1
    halo = 0 if width * least <= _MAX_THREADS else reach
    strips = ceil_div(width, _MAX_THREADS // least - 2 * halo)
    columns = ceil_div(width, strips) + 2 * halo
    vectors = min(count, _MAX_THREADS // columns // least * least)
    chunks = ceil_div(count, vectors)

    wanted = ceil_div(_BLOCKS_PER_SM * target.sm_count, batch * chunks * strips)
    band_rows = max(ceil_div(height, wanted), _MIN_BAND * reach)
    bands = ceil_div(height, band_rows)
    blocks = batch * chunks * strips * bands
    prims.require(blocks < LIMIT, "it counts in 32 bits, but {} takes {} blocks", src, blocks)

    modes = divisors(chunks, strips, bands, vectors if is_channels_last else columns)
    width_of_loads = size if has_vectors else 1
    parameters: dict[str, codegen.Parameter] = {
        "Src": images("src", src, width_of_loads),
        "DiffDst": ABSENT if op.is_forward else images("diff_dst", problem.descs["diff_dst"], width_of_loads),
        "lrn": _constants(op),
        "Epilogue": problem.epilogue(runs=codegen.Runs(1, size)),
        "grid": ints([*modes, is_channels_last, vectors, columns, halo, band_rows]),
    }
    constants = {"kRadius": op.radius, "kVectorSize": size, "kHasVectors": has_vectors}
    constants |= {"kMaxThreads": _MAX_THREADS, "kBlocksPerSm": 3 if size <= 2 and op.radius <= 2 else 2}
    file, threads, early = "stencil/lrn_sliding.cu", columns * vectors, target.starts_early
    return codegen.launch(file, "lrn_sliding", blocks, threads, parameters, constants, early_start=early)
