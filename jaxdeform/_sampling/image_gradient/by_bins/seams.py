"""Adds up the pixels that several tiles reach, from what each of them left in float32.

    partial  (tiles, images, groups, slots, depth)
    result   (images, pixels, groups, depth), whose other pixels are already there

A thread owns one vector of a pixel on a tile's low side. A block has nothing in common.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import grid, memory
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._sampling.image_gradient.by_bins.tiles import CellTiles
from jaxdeform._shapes.indexing import Shape, every, pick, ravel, starts, total, unravel


@dataclasses.dataclass(frozen=True)
class Seams:
    """A tile has a slot for each pixel of its two faces across each axis that has seams."""

    tiles: CellTiles

    @property
    def slots(self) -> int:
        return sum(map(math.prod, self._faces(self.tiles.reach, 2)))

    def slot(self, local: Sequence[Array]) -> Array:
        """That of a pixel which a tile reaches, negative if it is on no seam."""
        halo, faces, slot = self.tiles.halo, self._faces(self.tiles.reach, 2), local[0] * 0 - 1
        for axis, face, first in zip(self._axes, faces, _firsts(faces), strict=False):
            i, edge = local[axis], self.tiles.edges[axis]
            place = _replace(local, axis, jnp.where(i < halo, i, i - edge + halo))
            slot = jnp.where((i < halo) | (i >= edge), first + ravel(place, face), slot)
        return slot

    def join(self, partial: Array, result: Array, width: int, warpgroups: int) -> Array:
        tiles, axes, faces = self.tiles, self._axes, self._faces(self.tiles.edges, 1)
        (images, _, groups, depth), firsts = result.shape, _firsts(faces)
        vectors = depth // width
        items = images, tiles.count, firsts[-1], groups, vectors

        def sum_seams(thread: Array, partial: Ref, out: Ref) -> None:
            image, tile, item, group, vector = unravel(thread, items)
            places = map(unravel, [item - first for first in firsts], faces)
            local = [pick(item, firsts, on_each) for on_each in zip(*places, strict=True)]
            low, (pixel, inside) = [i < tiles.halo for i in local], tiles.pixel(tile, local)
            # A pixel on two faces is left to the first.
            once = [~low[axis] | (item < end) for axis, end in zip(axes, firsts[1:], strict=True)]
            valid = every([image < images, inside, *once])

            def from_tile_before(steps: Sequence[int]) -> Array:
                theirs = [
                    i + s * edge for i, s, edge in zip(local, steps, tiles.edges, strict=True)
                ]
                place = tile - ravel(steps, tiles.grid), image, group, self.slot(theirs), vector
                index = ravel(place, (*partial.shape[:-1], vectors))
                reaches = every([valid, *itertools.compress(low, steps)])
                return memory.load(partial, masked(index, reaches), width)

            steps = [(0, 1) if axis in axes else (0,) for axis in range(len(local))]
            values = total(map(from_tile_before, itertools.product(*steps)))
            index = ravel((image, pixel, group, vector), (*out.shape[:-1], vectors))
            memory.store(out, index, values, where=valid)

        threads = math.prod(items)
        return grid.run(sum_seams, (partial,), result, threads=threads, warpgroups=warpgroups)

    @property
    def _axes(self) -> list[int]:
        return [a for a, count in enumerate(self.tiles.grid) if self.tiles.halo and count > 1]

    def _faces(self, box: Shape, sides: int) -> list[Shape]:
        return [_replace(box, axis, sides * self.tiles.halo) for axis in self._axes]


def _firsts(faces: Sequence[Shape]) -> list[int]:
    return starts(list(map(math.prod, faces)))


def _replace(values: Sequence[Any], axis: int, value: Any) -> tuple[Any, ...]:
    return *values[:axis], value, *values[axis + 1 :]
