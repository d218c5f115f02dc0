"""What the sampling kernels share: reading a sample, blending its corners, finding its row."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxdeform._indexing import Shape, ravel, split_index
from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.teams import Team, only, scaled, take_numbers, total
from jaxdeform._sampler import Sampler, Stencil


class Points(NamedTuple):
    """The samples of a launch: arrays outside a kernel, refs inside."""

    coordinates: Any  # (images, queries, groups, points, rank)
    weights: Any  # (images, queries, groups, points), or None for ones
    first: Any = None  # (1,): the first query's number, if these are a band of an image's queries

    @property
    def shape(self) -> Shape:
        return self.coordinates.shape[:-1]

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Sample:
    """The sample that a lane looks after. One past the end reads and writes nothing."""

    sampler: Sampler
    shape: Shape
    image: Array
    query: Array
    group: Array
    point: Array
    valid: Array
    stencil: Stencil
    weight: Array | float

    @classmethod
    def read(
        cls,
        sampler: Sampler,
        points: Points,
        image: Array,
        query: Array,
        group: Array,
        point: Array,
    ) -> "Sample":
        shape, rank = points.shape, points.coordinates.shape[-1]
        valid = (image < shape[0]) & (group < shape[2])
        index = ravel((image, query, group, point), shape)
        coordinates = take_numbers(points.coordinates, valid, index, rank)
        weight: Array | float = 1.0
        if points.weights is not None:
            (weight,) = take_numbers(points.weights, valid, index, 1)
        first = 0 if points.first is None else lanes.take(points.first, lanes.iota() * 0)
        stencil = sampler.locate(first + query, point, coordinates)
        return cls(sampler, shape, image, query, group, point, valid, stencil, weight)

    def corners(self, vectors: int) -> list[Array]:
        """Where each corner's row starts, in an `(images, pixels, groups, vectors)` array."""
        groups = self.shape[2]
        plane = (self.image * (self.sampler.pixels * groups) + self.group) * vectors
        return [
            only(self.valid & inside, plane + pixel * (groups * vectors))
            for pixel, inside in self.stencil.pixels()
        ]

    def weights(self) -> list[Array]:
        return self.stencil.weights(self.weight)


@dataclasses.dataclass(frozen=True)
class Columns:
    """Samples laid out as `(images, queries, blocks, points, channels / blocks)`.

    There is one block, or a whole number of them for each group of channels.
    """

    channels: int
    blocks: int

    @property
    def block(self) -> int:
        return self.channels // self.blocks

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


def take_corners(x: Ref, team: Team, corners: Sequence[Array], column: Array) -> list[Array]:
    return [team.take(x, corner + column, column) for corner in corners]


def blend(values: Sequence[Array], weights: Sequence[Array]) -> Array:
    return total(map(scaled, values, weights))
