"""The op behind `grid_sample`, `warp` and `map_coordinates`: one sample of an image a query."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._runtime.op import Spec, widen
from jaxdeform._runtime.queries import Chunk, Queries
from jaxdeform._runtime.sharding import left_to_xla
from jaxdeform._sampling import reference
from jaxdeform._sampling.op import GatheringOp
from jaxdeform._sampling.padding import PaddedSampler
from jaxdeform._sampling.samples import Points, SharedBy
from jaxdeform._sampling.scatter.kernels import scatter
from jaxdeform._shapes.indexing import Shape


@dataclasses.dataclass(frozen=True)
class Resample(GatheringOp):
    """The kernels also take a batch of one grid, for all the images."""

    sampler: PaddedSampler

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.sampler.op_name

    @property
    def linear(self) -> Sequence[Sequence[int]]:
        return [] if self.sampler.fill else [(0,)]

    def why_no_kernels(self, first: Spec) -> str | None:
        """A thread holds an index and a weight for each of a sample's corners."""
        if (rank := self.sampler.rank) <= 3 and self._is_unrolled:
            return None
        return f"{self.name} has none for order {self.sampler.span - 1} in {rank} dimensions"

    def arrange(self, x: Array, coordinates: Array, weights: Any = None) -> tuple[Array, Points]:
        rank = self.sampler.rank
        batch = x.shape[: -rank - 1]
        grids, queries = coordinates.shape[: len(batch)], coordinates.shape[len(batch) : -1]
        coordinates = coordinates.reshape(*grids, math.prod(queries), 1, 1, rank)
        points = Points(coordinates, None, shared=None if grids == batch else SharedBy(len(x)))
        return x.reshape(*batch, self.sampler.pixels, 1, -1), points

    def output_shape(self, x: Array, coordinates: Array, *_: Array) -> Shape:
        return *coordinates.shape[:-1], x.shape[-1]

    def queries(self, *operands: Array) -> Queries:
        queries = super().queries(*operands)
        if self._is_unrolled:
            return queries

        def rows(image: Array, points: Points, chunk: Chunk) -> Array:
            samples = reference.sample_by_rows(self.sampler, image, chunk, points.coordinates)
            return samples.astype(operands[0].dtype)

        return queries._replace(rows=rows)

    @property
    def _is_unrolled(self) -> bool:
        return self.sampler.span**self.sampler.rank <= reference.MOST_UNROLLED_CORNERS

    def values(self, x: Array, coordinates: Array) -> Queries:
        """`queries`, for `values_on_cpu`."""

        def rows(image: Array, points: Points, chunk: Chunk) -> Array:
            return reference.values(self.sampler, image, chunk, points.coordinates).astype(x.dtype)

        scratch = reference.values_scratch(self.sampler)
        return self.queries(x, coordinates)._replace(rows=rows, scratch=scratch)

    def values_on_cpu(self, batch_axes: int, *operands: Array) -> list[Array]:
        if not self._is_unrolled:
            return self.on_xla(batch_axes, *operands)
        return self.values_by(self.values, batch_axes, *operands)

    def image_gradient(self, config: Any, x: Array, points: Points, dy: Array) -> Array:
        """The kernels find that to a padded image, and XLA folds the padding back in."""
        if not self.sampler.folds:
            return super().image_gradient(config, x, points, dy)
        unfolded = self.sampler.unfolded()
        like = Spec((len(x), unfolded.pixels, *x.shape[2:]), jnp.float32)
        padded = scatter(config, like, points, self.layout(x), dy)
        return self.sampler.fold_gradient(padded)


def add_fill(sampler: PaddedSampler, y: Array, grid: Array, fill: Array, batch_axes: int) -> Array:
    """Adds, to samples that read zeros outside, `fill` times the weight that they have there."""

    def filled(y: Array, grid: Array, fill: Array) -> list[Array]:
        dtype = jnp.result_type(widen(y), widen(grid))
        output = grid.shape[batch_axes:-1]
        query = lax.iota(jnp.int32, math.prod(output)).reshape(output)
        query = jnp.broadcast_to(query, grid.shape[:-1])
        outside = reference.locate(sampler, query, query, grid.astype(dtype)).filling(1.0)[
            ..., None
        ]
        fill = lax.broadcast_to_rank(fill.astype(dtype), y.ndim)
        # As in the kernels, a fill that is not finite reaches no sample that has no weight outside.
        finite = jnp.isfinite(fill)
        share = outside * jnp.where(finite, fill, 0) + jnp.where(~finite & (outside != 0), fill, 0)
        return [(y.astype(dtype) + share).astype(y.dtype)]

    return left_to_xla(filled, [y, grid, fill], batch_axes)[0]
