"""Where a sample's row of channels is in an op's output, and so in its cotangent."""

import dataclasses
import math

from jax import Array

from jaxdeform._kernels import lanes, tiles
from jaxdeform._kernels.samples import Points, Sample
from jaxdeform._kernels.teams import Team, only, vector_width
from jaxdeform._shapes.indexing import Index, Shape, cdiv, ravel, split_index


@dataclasses.dataclass(frozen=True)
class Columns:
    """A row for each sample: `(images, queries, blocks, points, channels / blocks)`.

    There is one block, or a whole number of them for each group of channels.
    """

    channels: int
    blocks: int

    @property
    def block(self) -> int:
        return self.channels // self.blocks

    def together(self, x: Array) -> int:
        """How many of a row's channels are side by side."""
        return min(self.block, x.shape[-1])

    def shape(self, points: Points) -> Shape:
        images, queries, _, taps = points.shape
        return images, queries, self.blocks, taps, self.block

    def row(self, sample: Sample, width: int) -> Array:
        """Where a sample's row starts, in vectors of `width` channels."""
        _, queries, groups, taps = sample.shape
        depth = self.channels // groups
        group_step = depth if self.blocks == 1 else depth * taps
        return only(
            sample.valid,
            (sample.image * queries + sample.query) * (taps * self.channels // width)
            + sample.group * (group_step // width)
            + sample.point * (self.block // width),
        )

    def offset(self, points: Points, column: Array, width: int) -> Array:
        """How far a row's `column`-th vector is from its start."""
        _, _, groups, taps = points.shape
        if self.blocks <= groups:
            return column
        block, within = split_index(column, self.block // width)
        return block * (taps * self.block // width) + within


@dataclasses.dataclass(frozen=True)
class Sums:
    """One row for all the points of a query's group: `(images, queries, groups, depth)`."""

    depth: int

    def together(self, x: Array) -> int:
        return self.depth

    def row(self, sample: Sample, width: int) -> Array:
        row = ravel((sample.image, sample.query, sample.group), sample.shape[:3])
        return only(sample.valid, row * (self.depth // width))

    def offset(self, points: Points, column: Array, width: int) -> Array:
        return column


@dataclasses.dataclass(frozen=True)
class Planes:
    """Rows cut into chunks of 64 channels: `(groups, chunks, points, images, queries, 64)`."""

    depth: int

    @property
    def chunks(self) -> int:
        return cdiv(self.depth, tiles.SIZE)

    def together(self, x: Array) -> int:
        return math.gcd(self.depth, tiles.SIZE)

    def row(self, sample: Sample, width: int) -> Array:
        return only(sample.valid, self.index(sample, 0) * (tiles.SIZE // width))

    def index(self, sample: Sample, chunk: Index) -> Array:
        """A chunk's place among all of them."""
        images, queries, groups, taps = sample.shape
        place = sample.group, chunk, sample.point, sample.image, sample.query
        return ravel(place, (groups, self.chunks, taps, images, queries))

    def offset(self, points: Points, column: Array, width: int) -> Array:
        images, queries, _, taps = points.shape
        chunk, within = split_index(column, tiles.SIZE // width)
        return chunk * (taps * images * queries * (tiles.SIZE // width)) + within


Layout = Columns | Sums | Planes


def team_for(layout: Layout, x: Array) -> Team:
    """The team for rows of `x`, which is `(images, pixels, groups, depth)`."""
    together = layout.together(x)
    # A few channels, such as RGB, go to one lane even if they take several accesses.
    few = together * x.dtype.itemsize <= lanes.VECTOR_BYTES
    return Team.covering(x.shape[-1], together if few else vector_width(x.dtype, together))
