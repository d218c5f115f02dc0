"""The layout in which the fused backward kernel writes the columns' cotangent."""

import dataclasses
import math

from jax import Array

from jaxdeform._mosaic.memory import masked
from jaxdeform._sampling.samples import Place, Points
from jaxdeform._shapes.indexing import Index, cdiv, ravel, split_index


@dataclasses.dataclass(frozen=True)
class ByStep:
    """A `Layout` with a matrix for each step: `(groups, slabs, taps, images, queries, slab)`."""

    depth: int
    slab: int  # channels

    @property
    def slabs(self) -> int:
        return cdiv(self.depth, self.slab)

    def contiguous(self, depth: int) -> int:
        return math.gcd(depth, self.slab)

    def row(self, sample: Place, width: int) -> Array:
        return masked(self.index(sample, 0) * (self.slab // width), sample.valid)

    def offset(self, points: Points, vector: Array, width: int) -> Array:
        images, queries, _, taps = points.shape
        slab, within = split_index(vector, self.slab // width)
        return slab * (taps * images * queries * (self.slab // width)) + within

    def index(self, sample: Place, slab: Index) -> Array:
        """The place of one slab of a sample's channels, among all of them."""
        images, queries, groups, taps = sample.shape
        place = sample.group, slab, sample.point, sample.image, sample.query
        return ravel(place, (groups, self.slabs, taps, images, queries))
