"""One sample, inside a kernel: its coordinates, its corners, and its gradients."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxdeform._mosaic import memory, registers
from jaxdeform._mosaic.memory import Ref, masked
from jaxdeform._mosaic.subwarp import Subwarp
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.sampler import Sampler, Stencil
from jaxdeform._shapes.indexing import Index, Shape, ravel, total


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SharedBy:
    images: int


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ByAxis:
    """Coordinates that are `(images, rank, queries, groups, points)`."""


class Points(NamedTuple):
    """The samples of a launch: types in a `select`, arrays outside a kernel, and refs inside."""

    coordinates: Any  # (images, queries, groups, points, rank)
    weights: Any  # (images, queries, groups, points), or None for ones
    first: Any = None  # (1,): the first query's number, if these are a chunk of an image's queries
    shared: SharedBy | None = None  # if the arrays are one image's, and stand for all of them
    order: ByAxis | None = None  # unless each sample's coordinates are side by side

    @property
    def shape(self) -> Shape:
        stored = self.coordinates.shape
        images, *rest = (stored[0], *stored[2:]) if self.order else stored[:-1]
        return self.shared.images if self.shared else images, *rest

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    def has(self, image: Array, query: Array, group: Array, point: Array) -> Array:
        return (image < self.shape[0]) & (group < self.shape[2]) & (point < self.shape[3])

    def load(self, *place: Array, prefetch: bool = True) -> list[Array]:
        """Inside a kernel, a sample's coordinates and then any weight."""
        valid = self.has(*place)
        stored: Sequence[Index] = (0, *place[1:]) if self.shared else place
        rows, length = self._rows(stored)
        load = functools.partial(memory.load_row, valid=valid, prefetch=prefetch)
        numbers = [number for row in rows for number in load(self.coordinates, row, length)]
        if self.weights is not None:
            numbers += load(self.weights, ravel(stored, self.shape), 1)
        return numbers

    def store_coordinates(self, place: Sequence[Array], numbers: list[Array], valid: Array) -> None:
        rows, length = self._rows(place)
        for i, row in enumerate(rows):
            memory.store_row(self.coordinates, row, numbers[i * length : (i + 1) * length], valid)

    def gradient_types(self) -> "Points":
        """Each image has its own."""
        arrays = Points(self.coordinates, self.weights, order=self.order)
        return jax.tree.map(lambda a: Spec((self.shape[0], *a.shape[1:]), a.dtype), arrays)

    def _rows(self, place: Sequence[Index]) -> tuple[list[Array], int]:
        """The rows that hold a sample's coordinates, and their length."""
        stored = self.coordinates.shape
        if not self.order:
            return [ravel(place, self.shape)], stored[-1]
        return [ravel((place[0], axis, *place[1:]), stored) for axis in range(stored[1])], 1


@dataclasses.dataclass(frozen=True)
class Place:
    """Which of the points a sample is. One past the end loads and stores nothing."""

    shape: Shape
    image: Array
    query: Array
    group: Array
    point: Array
    valid: Array


@dataclasses.dataclass(frozen=True)
class Sample(Place):
    """The sample that a thread owns."""

    sampler: Sampler
    stencil: Stencil
    weight: Array | float

    @classmethod
    def at(
        cls,
        sampler: Sampler,
        points: Points,
        *place: Array,
        numbers: Sequence[Array] | None = None,
    ) -> "Sample":
        """At an image, query, group and point. `numbers` are from `points.load`, if prefetched."""
        image, query, group, point = place
        valid, numbers = points.has(*place), numbers or points.load(*place)
        weight = 1.0 if points.weights is None else numbers[-1]
        first: Any = 0
        if points.first is not None:
            first = memory.load(points.first, registers.thread_index() * 0)
        stencil = sampler.locate(first + query, point, numbers[: sampler.rank])
        return cls(points.shape, image, query, group, point, valid, sampler, stencil, weight)

    def corners(self, vectors: int) -> list[Array]:
        """Where each corner's row starts, in an `(images, pixels, groups, vectors)` array."""
        groups = self.shape[2]
        plane = (self.image * (self.sampler.pixels * groups) + self.group) * vectors
        return [
            masked(valid=self.valid & inside, index=plane + pixel * (groups * vectors))
            for pixel, inside in self.stencil.pixels()
        ]

    def coefficients(self) -> list[Array]:
        """What each corner is multiplied by, the sample's weight included."""
        return self.stencil.coefficients(self.weight)

    def store_gradients(self, out: Points, dots: Sequence[Array]) -> None:
        """Stores the sample's gradients, from the dot product of its cotangent with each corner.

        One more dot, with ones, is for the corners that read the sampler's `fill`.
        """

        def combine(factors: Sequence[Array]) -> Array:
            return total(map(operator.mul, dots, factors))

        place = self.image, self.query, self.group, self.point
        slopes = [combine(self.stencil.slopes(a, self.weight)) for a in range(self.sampler.rank)]
        for axis, dot in itertools.product(range(len(slopes)), dots[len(self.stencil.corners) :]):
            slopes[axis] += dot * self.stencil.filling_slope(self.sampler.fill, axis)
        out.store_coordinates(place, self.sampler.reorder(slopes), self.valid)
        if out.weights is not None:
            gradient = combine(self.stencil.coefficients())
            memory.store_row(out.weights, ravel(place, self.shape), [gradient], self.valid)


def load_corners(x: Ref, subwarp: Subwarp, corners: Sequence[Array], vector: Array) -> list[Array]:
    """In a decoder the rest of a corner's cache line is other heads', which sample elsewhere."""
    return [subwarp.load(x, corner + vector, vector, prefetch=False) for corner in corners]


def blend(values: Sequence[Array], coefficients: Sequence[Array]) -> Array:
    return total(map(registers.scale, values, coefficients))
