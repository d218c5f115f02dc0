"""The maps in tiles of a few pixels, and the boxes that reach each."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import memory
from jaxdeform._mosaic.memory import Ref
from jaxdeform._mosaic.ptx import WARP
from jaxdeform._ops.roi_align.bins import HUGE, Bin
from jaxdeform._shapes.indexing import Shape, cdiv, pick, split_index, starts, unravel


class MapTile(NamedTuple):
    level: Array
    image: Array  # of its example
    source: Array  # as a bin names its map
    corner: Sequence[Array]  # its first pixel
    map_size: Sequence[Array]


class Outline(NamedTuple):
    """The rectangle around a box's samples."""

    top: Array
    left: Array
    bottom: Array
    right: Array
    source: Array
    cost: Array  # about how many trips to memory it takes a tile that it reaches


@dataclasses.dataclass(frozen=True)
class MapTiles:
    """One example's tiles are numbered level by level, then image by image and row by row."""

    shape: Shape
    images: int
    sizes: tuple[Shape, ...]
    wanted: tuple[bool, ...]  # a level whose gradient is not has no tiles

    @property
    def count(self) -> int:
        return self._firsts[-1]

    def at(self, number: Array) -> MapTile:
        def on_level(values: Sequence[int]) -> Array:
            return pick(number, self._firsts, [0 * number + value for value in values])

        grid = [on_level(counts) for counts in zip(*self._grids, strict=True)]
        image, *place = unravel(number - on_level(self._firsts[:-1]), (self.images, *grid))
        level = on_level(range(len(self.sizes)))
        corner = [index * side for index, side in zip(place, self.shape, strict=True)]
        map_size = [on_level(sizes) for sizes in zip(*self.sizes, strict=True)]
        return MapTile(level, image, image * len(self.sizes) + level, corner, map_size)

    def reach(self, tile: MapTile, axis: int) -> tuple[Array, Array]:
        """The positions between which a sample may read the tile."""
        first = tile.corner[axis].astype(jnp.float32)
        return first - 1, first + self.shape[axis]

    def outlines(self, table: Array) -> Array:
        """A row for each box's `Outline`, in XLA. One with no samples reaches no tile."""
        bins = Bin.of(jnp.unstack(table, axis=-1))
        any_samples = (bins.y.length > 0) & (bins.x.length > 0)
        lows = [jnp.where(any_samples, s.first, HUGE).min(-1) for s in (bins.y, bins.x)]
        highs = [
            jnp.where(any_samples, s.position(s.length - 1), -HUGE).max(-1)
            for s in (bins.y, bins.x)
        ]
        shares = [
            (side + 1) / jnp.maximum(high - low, side + 1)
            for side, low, high in zip(self.shape, lows, highs, strict=True)
        ]
        cost = cdiv(table.shape[2], WARP) + table.shape[2] * shares[0] * shares[1]
        return jnp.stack([*lows, *highs, bins.source.max(-1).astype(cost.dtype), cost], -1)

    def cost(self, tile: MapTile, outlines: Ref, example: Array, box: Array) -> Array:
        """What a box costs a tile: zero unless it reaches it, or if it is past the last."""
        boxes = outlines.shape[1]
        valid = (box < boxes) & (example < outlines.shape[0])
        row = memory.load_row(outlines, example * boxes + box, len(Outline._fields), valid)
        outline = Outline(*row)
        (top, bottom), (left, right) = self.reach(tile, 0), self.reach(tile, 1)
        reaches = outline.source.astype(jnp.int32) == tile.source
        reaches &= (outline.bottom >= top) & (outline.top <= bottom)
        reaches &= (outline.right >= left) & (outline.left <= right)
        return jnp.where(reaches, outline.cost, 0)

    def example_and_tile(self, number: Array) -> tuple[Array, MapTile]:
        """For a tile that is counted through all examples."""
        example, number = split_index(number, self.count)
        return example, self.at(number)

    @property
    def _grids(self) -> list[Shape]:
        return [tuple(map(cdiv, size, self.shape)) for size in self.sizes]

    @property
    def _firsts(self) -> list[int]:
        levels = zip(self._grids, self.wanted, strict=True)
        return starts([self.images * math.prod(grid) * wanted for grid, wanted in levels])
