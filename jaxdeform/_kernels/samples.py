"""What the sampling kernels share: reading a sample, blending its corners, its gradients."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxdeform._kernels import lanes
from jaxdeform._kernels.lanes import Ref
from jaxdeform._kernels.teams import Team, only, put_numbers, scaled, take_numbers
from jaxdeform._sampling.sampler import Sampler, Stencil
from jaxdeform._shapes.indexing import Shape, ravel, total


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

    def are_sparse(self, sampler: Sampler) -> bool:
        """Whether there are only a few samples a cell, as in a decoder or under a stride."""
        return self.shape[1] * self.shape[3] < 4 * sampler.cells

    def has(self, image: Array, query: Array, group: Array, point: Array) -> Array:
        return (image < self.shape[0]) & (group < self.shape[2]) & (point < self.shape[3])

    def take(self, *place: Array) -> list[Array]:
        """Inside a kernel, a sample's coordinates and then any weight."""
        valid, index = self.has(*place), ravel(place, self.shape)
        numbers = take_numbers(self.coordinates, valid, index, self.coordinates.shape[-1])
        if self.weights is not None:
            numbers += take_numbers(self.weights, valid, index, 1)
        return numbers

    def gradient_types(self) -> "Points":
        return jax.tree.map(jax.ShapeDtypeStruct.like, self._replace(first=None))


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
        *place: Array,
        numbers: Sequence[Array] | None = None,
    ) -> "Sample":
        """At an image, query, group and point. `numbers` are from `points.take`, if read ahead."""
        image, query, group, point = place
        valid, numbers = points.has(*place), numbers or points.take(*place)
        weight = 1.0 if points.weights is None else numbers[-1]
        first = 0 if points.first is None else lanes.take(points.first, lanes.iota() * 0)
        stencil = sampler.locate(first + query, point, numbers[: sampler.rank])
        return cls(sampler, points.shape, image, query, group, point, valid, stencil, weight)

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

    def put_gradients(self, out: Points, dots: Sequence[Array]) -> None:
        """Writes the sample's gradients, from the dot product of its cotangent with each corner."""

        def combine(factors: Sequence[Array]) -> Array:
            return total(map(operator.mul, dots, factors))

        index = ravel((self.image, self.query, self.group, self.point), self.shape)
        slopes = [combine(self.stencil.slopes(a, self.weight)) for a in range(self.sampler.rank)]
        put_numbers(out.coordinates, self.valid, index, self.sampler.reorder(slopes))
        if out.weights is not None:
            put_numbers(out.weights, self.valid, index, [combine(self.stencil.weights())])


def take_corners(x: Ref, team: Team, corners: Sequence[Array], column: Array) -> list[Array]:
    """In a decoder the rest of a corner's line belongs to other heads, which read elsewhere."""
    return [team.take(x, corner + column, column, prefetch=False) for corner in corners]


def blend(values: Sequence[Array], weights: Sequence[Array]) -> Array:
    return total(map(scaled, values, weights))
