"""What the halo kernels' planners share: a coordinate descent over tiles, on the cost model."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import prims
from prims import codegen
from prims.dispatch.plan import Value
from prims.memory import dtypes

from ...common.cost import Named
from ...common.integers import ceil_div, round_up
from ...common.mma_atoms import Atom
from ..wgrad_split_k import SPARE_BYTES
from . import cost, geometry
from .cost import Costs, Footprint, Grid, Work
from .geometry import Bundling, Extents, NarrowAtom
from .input_tile import HaloTile, Image

_MAX_WASTE = 1.15


class AnyTile(Named, Protocol):
    @property
    def extents(self) -> Extents: ...
    @property
    def bundles(self) -> int: ...
    @property
    def stages(self) -> int: ...


Tile = TypeVar("Tile", bound=AnyTile)
Point = tuple[int, ...]  # of the search space: an index into each parameter's values


class Variant(NamedTuple):
    """What a kernel takes for granted beyond a problem's types and layouts."""

    is_exact: bool  # as in `SizeClass`
    stored_columns: int  # a power of two that divides the result's rows, if it is channels-first
    has_steps: bool  # its epilogue does arithmetic


class HaloPlanner(Generic[Tile]):
    """One problem, apart from its tile. A bundle has at most `max_outputs` channels of a layer without groups."""

    OUTPUTS: Sequence[int]  # the values of `max_outputs` to try, the best first

    bundling: Bundling
    image: Image  # the one that the window slides over

    def __init__(self, problem: codegen.Problem, target: prims.Target, variant: Variant, max_outputs: int) -> None:
        assert isinstance(problem.op, prims.Convolution)
        self.problem, self.op, self.target, self.atom = problem, problem.op, target, NarrowAtom.of(target)
        self.variant = variant
        self._bytes = sum([problem.descs[name].nbytes for name in self.op.tensors()])
        self._halo_tiles: dict[tuple[Image, Extents, int], HaloTile] = {}
        self._workloads: dict[Tile, tuple[Work, Grid, int] | None] = {}

    def search_space(self) -> Sequence[Sequence[Any]]:
        """The values that each parameter can take. The first ones make the tile that is most likely to fit."""
        raise NotImplementedError

    def tile(self, values: Sequence[Any]) -> Tile:
        """The tile for one value of each parameter."""
        raise NotImplementedError

    def footprint(self, tile: Tile) -> Footprint:
        raise NotImplementedError

    def work(self, tile: Tile, block: Footprint) -> Work:
        raise NotImplementedError

    def scratch_bytes(self, tile: Tile, grid: Grid) -> int:
        raise NotImplementedError

    def plan(self, tile: Tile) -> prims.Plan:
        raise NotImplementedError

    def blocks_per_sm(self, tile: Tile, block: Footprint) -> int:
        return cost.blocks_per_sm(block, self.target)

    def grid(self, tile: Tile, block: Footprint) -> Grid:
        tiles = math.prod(geometry.tile_counts(self.image.axes, tile.extents))
        slices = ceil_div(self.bundling.bundles, tile.bundles)
        return cost.grid(slices, tiles, self.blocks_per_sm(tile, block), self.target)

    def fits(self, tile: Tile, block: Footprint) -> bool:
        grid = self.grid(tile, block)
        return grid.blocks_per_sm > 0 and self.scratch_bytes(tile, grid) < min(2 * self._bytes + SPARE_BYTES, 2**32)

    def estimate_us(self, tile: Tile, costs: Costs) -> float:
        """Infinite if the tile does not fit."""
        if tile not in self._workloads:
            fits = self.fits(tile, block := self.footprint(tile))
            self._workloads[tile] = (self.work(tile, block), self.grid(tile, block), block.warps) if fits else None
        workload = self._workloads[tile]
        return cost.estimate_us(*workload, self._bytes, self.target, costs) if workload else math.inf

    def search(self) -> list[Tile]:
        """Those that fit of the tiles that the search meets, the fastest first.

        There are a thousand or more, so from three starts it changes one parameter while that helps, and from the best
        of those also two together, each to a neighbouring value.
        """
        space, model = self.search_space(), cost.MODEL.on(self.target)

        @functools.cache
        def time(point: Point) -> float:
            return self.estimate_us(self.tile(list(map(operator.getitem, space, point))), model.constants())

        def neighbours(point: Point, steps: Sequence[int] = (-1, 1)) -> list[Point]:
            moves = [(i, index + step) for i, index in enumerate(point) for step in steps]
            return [(*point[:i], index, *point[i + 1 :]) for i, index in moves if 0 <= index < len(space[i])]

        def descend(point: Point) -> Point:
            while (best := min([point, *neighbours(point, range(-4, 5))], key=time)) != point:
                point = best
            return point

        starts = [tuple([len(values) * thirds // 3 for values in space]) for thirds in range(3)]
        best, last = min(map(descend, starts), key=time), None
        while best != last:
            best, last = descend(min([best, *itertools.chain(*map(neighbours, neighbours(best)))], key=time)), best
        return model.rank(self._workloads, self.estimate_us)

    def halo(self, image: Image, tile: Tile) -> HaloTile:
        key = image, tile.extents, 1 if image is self.image and self.bundling.shares_inputs else tile.bundles
        if key not in self._halo_tiles:
            self._halo_tiles[key] = HaloTile(image, tile.extents, image.chunks * key[2])
        return self._halo_tiles[key]

    def extents(self, axis: int, choices: Iterable[int], count: int) -> list[int]:
        """The `count` largest of `choices` that cut an axis with little waste. Sevens are for exact sizes."""
        positions = self.image.axes[axis].positions
        covered = {n: round_up(positions, n) for n in choices if n % 7 or self.variant.is_exact or positions == n}
        return [extent for extent in covered if covered[extent] <= _MAX_WASTE * min(covered.values())][-count:]

    def bundle_counts(self) -> list[int]:
        """For a block of 16, 32 or 64 channels."""
        bundles, inputs, outputs, shares_inputs = self.bundling
        widest = outputs if shares_inputs else max(inputs, outputs)
        return sorted({min(bundles, max(1, channels // widest)) for channels in (16, 32, 64)})

    def declarations(self, tile: Tile) -> dict[str, codegen.Constant]:
        """Those that both kernels have."""
        image, dtype = self.image, self.image.desc.dtype if self.image.desc.dtype.is_float else dtypes.f16
        return {
            "T": dtype,
            "Atom": codegen.Type(Atom(self.target.features.matrix_cores).spelling(dtype, dtype, geometry.ATOM_ROWS)),
            "Filter": geometry.filter_piece(self.op),
            **geometry.per_axis("kTile", tile.extents),
            "kStepY": image.axes[1].step,
            "kStepZ": image.axes[2].step,
            "kBundles": tile.bundles,
            "kStages": tile.stages,
            "kBlocksPerSm": self.blocks_per_sm(tile, self.footprint(tile)),
            "kChunks": image.chunks,
            "kOutputs": self.bundling.outputs,
            "kSharesInputs": self.bundling.shares_inputs,
        }

    def launch(self, source: str, entry: str, tile: Tile, arguments: Sequence[Value]) -> prims.Launch:
        grid, target = self.grid(tile, block := self.footprint(tile)), self.target
        launch = prims.Launch(source, entry, grid[:2], block.warps * target.lanes, arguments, block.shared_bytes)
        return launch._replace(early_start=target.starts_early)
