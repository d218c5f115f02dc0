"""The layout in which the fused backward kernel writes the columns' cotangent."""

import dataclasses
import math

from jax import Array

from jaxdeform._mosaic.memory import masked
from jaxdeform._sampling.samples import Points, Sample
from jaxdeform._shapes.indexing import Index, cdiv, ravel, split_index


@dataclasses.dataclass(frozen=True)
class Planes:
    """A `Layout` with a plane for each step: `(groups, tiles, taps, images, queries, tile)`."""

    depth: int
    tile: int  # channels

    @property
    def tiles(self) -> int:
        return cdiv(self.depth, self.tile)

    def contiguous(self, depth: int) -> int:
        return math.gcd(depth, self.tile)

    def row(self, sample: Sample, width: int) -> Array:
        return masked(self.index(sample, 0) * (self.tile // width), sample.valid)

    def offset(self, points: Points, vector: Array, width: int) -> Array:
        images, queries, _, taps = points.shape
        tile, within = split_index(vector, self.tile // width)
        return tile * (taps * images * queries * (self.tile // width)) + within

    def index(self, sample: Sample, tile: Index) -> Array:
        """The place of one tile of a sample's channels, among all of them."""
        images, queries, groups, taps = sample.shape
        place = sample.group, tile, sample.point, sample.image, sample.query
        return ravel(place, (groups, self.tiles, taps, images, queries))
