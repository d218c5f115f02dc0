"""A bin: the mean of a lattice of samples on one map. Both implementations pool a table of them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import floats
from jaxdeform._sampling.interpolation import LINEAR
from jaxdeform._sampling.sampler import Axis, Sampler, Stencil, split
from jaxdeform._shapes.indexing import Index, split_index

COLUMNS = 8  # of the table
SOURCE = 7  # the column of a bin's `source`
HUGE = 1e30  # where positions stop, so that sums of a few stay finite
MOST_SAMPLES = 2_000_000_000  # of one image, so that an int32 can number them
_MARGIN = 0.125  # pixels: more than a position is rounded by


class Samples(NamedTuple):
    """A bin's evenly spaced samples along one axis, in the pixels of its map."""

    first: Array
    step: Array  # never negative
    length: Array  # how many

    def position(self, i: Array) -> Array:
        # The minimum keeps a compiler from fusing the two, so that every pass rounds alike.
        return self.first + floats.at_most(i.astype(self.step.dtype) * self.step, 16 * HUGE)

    def between(self, low: Any, high: Any) -> tuple[Array, Array]:
        """The samples from `low` to `high` are among `range(ceil(begin), floor(end))`."""
        per_pixel = 1 / floats.at_least(self.step, 1 / HUGE)
        count = self.length.astype(self.step.dtype)
        begin = (low - _MARGIN - self.first) * per_pixel
        end = (high + _MARGIN - self.first) * per_pixel + 1
        return floats.clip(begin, 0, count), floats.clip(end, 0, count)


class Bin(NamedTuple):
    y: Samples
    x: Samples
    weight: Array  # of each sample. NaN if its box, offset or level is invalid: it then has none.
    source: Array  # its map: `image * levels + level`

    def row(self) -> list[Array]:
        """Its numbers in the table. The first four have gradients."""
        y, x = self.y, self.x
        return [y.first, x.first, y.step, x.step, y.length, x.length, self.weight, self.source]

    @classmethod
    def of(cls, row: Sequence[Array]) -> "Bin":
        y, x = (Samples(row[i], row[2 + i], row[4 + i].astype(jnp.int32)) for i in (0, 1))
        return cls(y, x, row[6], row[7].astype(jnp.int32))

    def image_and_level(self, levels: int) -> tuple[Array, Array]:
        return split_index(self.source, levels)


def along(position: Array, size: Index) -> Axis:
    """A sample within a pixel of the map moves onto it. One further out reads nothing."""
    last = jnp.asarray(size - 1).astype(position.dtype)
    low, fraction = split(floats.clip(position, 0, last))
    reaches = (position >= -1) & (position <= last + 1)
    slope = ((position >= 0) & (position < last)).astype(position.dtype)
    return Axis(jnp.where(reaches, low, -2), fraction, slope, size)


@dataclasses.dataclass(frozen=True)
class MapSampler(Sampler):
    """For one level's maps. A query is an image's number, and its coordinates are positions."""

    images: int

    @classmethod
    def of(cls, maps: Any) -> "MapSampler":
        """For an array of `(..., H, W, C)`."""
        return cls((maps.shape[-3:-1],), "zeros", LINEAR, math.prod(maps.shape[:-3]))

    @property
    def pixels(self) -> int:
        return self.images * super().pixels

    def place(self, query: Array, point: Array, coordinates: Sequence[Array]) -> list[Axis]:
        return list(map(along, coordinates, self.levels[0]))

    def locate(self, query: Array, point: Array, coordinates: Sequence[Array]) -> Stencil:
        stencil = super().locate(query, point, coordinates)
        return dataclasses.replace(stencil, first_pixel=query * super().pixels)
