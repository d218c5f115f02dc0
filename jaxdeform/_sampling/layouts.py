"""Where a sample's row of channels is in an op's output, and so in its cotangent."""

import dataclasses
from typing import Protocol

from jax import Array

from jaxdeform._mosaic.memory import masked
from jaxdeform._sampling.samples import Place, Points
from jaxdeform._shapes.indexing import Shape, ravel, split_index


class Layout(Protocol):
    def contiguous(self, depth: int) -> int:
        """How many of a row's `depth` channels are side by side."""

    def row(self, sample: Place, width: int) -> Array:
        """Where a sample's row starts, in vectors of `width` channels."""

    def offset(self, points: Points, vector: Array, width: int) -> Array:
        """How far a row's `vector`-th vector is from its start."""


@dataclasses.dataclass(frozen=True)
class Columns:
    """A row for each sample, as in im2col: `(images, queries, sections, points, section)`.

    All the channels are one section, or each group of them is a whole number of sections.
    """

    channels: int
    sections: int = 1

    @property
    def section(self) -> int:
        return self.channels // self.sections

    def shape(self, points: Points) -> Shape:
        images, queries, _, taps = points.shape
        return images, queries, self.sections, taps, self.section

    def contiguous(self, depth: int) -> int:
        return min(self.section, depth)

    def row(self, sample: Place, width: int) -> Array:
        _, queries, groups, taps = sample.shape
        depth = self.channels // groups
        group_stride = depth if self.sections == 1 else depth * taps
        index = (
            (sample.image * queries + sample.query) * (taps * self.channels // width)
            + sample.group * (group_stride // width)
            + sample.point * (self.section // width)
        )
        return masked(index, sample.valid)

    def offset(self, points: Points, vector: Array, width: int) -> Array:
        _, _, groups, taps = points.shape
        if self.sections <= groups:
            return vector
        section, within = split_index(vector, self.section // width)
        return section * (taps * self.section // width) + within


@dataclasses.dataclass(frozen=True)
class Sums:
    """One row for all the points of a query's group: `(images, queries, groups, depth)`."""

    depth: int

    def contiguous(self, depth: int) -> int:
        return depth

    def row(self, sample: Place, width: int) -> Array:
        row = ravel((sample.image, sample.query, sample.group), sample.shape[:3])
        return masked(row * (self.depth // width), sample.valid)

    def offset(self, points: Points, vector: Array, width: int) -> Array:
        return vector
