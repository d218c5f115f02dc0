"""The operands of `grid_sample` and `warp`, as the sampling kernels take them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._ops.grid_sample.positions import GridSampler
from jaxdeform._runtime.op import Spec
from jaxdeform._runtime.queries import Chunk, Queries
from jaxdeform._sampling import reference
from jaxdeform._sampling.image_gradient import image_gradient
from jaxdeform._sampling.op import GatheringOp
from jaxdeform._sampling.samples import Points, SharedBy
from jaxdeform._shapes.indexing import Shape


@dataclasses.dataclass(frozen=True)
class GridSample(GatheringOp):
    """The kernels also take a batch of one grid, for all the images."""

    sampler: GridSampler

    @property
    def name(self) -> str:  # type: ignore[override]
        return "warp" if self.sampler.units == "flow" else "grid_sample"

    @property
    def linear(self) -> Sequence[Sequence[int]]:
        return [] if self.sampler.fill else [(0,)]

    def arrange(self, x: Array, coordinates: Array, weights: Any = None) -> tuple[Array, Points]:
        rank = self.sampler.rank
        batch = x.shape[: -rank - 1]
        grids, queries = coordinates.shape[: len(batch)], coordinates.shape[len(batch) : -1]
        coordinates = coordinates.reshape(*grids, math.prod(queries), 1, 1, rank)
        points = Points(coordinates, None, shared=None if grids == batch else SharedBy(len(x)))
        return x.reshape(*batch, self.sampler.pixels, 1, -1), points

    def output_shape(self, x: Array, coordinates: Array, *_: Array) -> Shape:
        return *coordinates.shape[:-1], x.shape[-1]

    def values(self, x: Array, coordinates: Array) -> Queries:
        """`queries`, for `values_on_cpu`."""

        def rows(image: Array, points: Points, chunk: Chunk) -> Array:
            return reference.values(self.sampler, image, chunk, points.coordinates).astype(x.dtype)

        scratch = reference.values_scratch(self.sampler)
        return self.queries(x, coordinates)._replace(rows=rows, scratch=scratch)

    def values_on_cpu(self, batch_axes: int, *operands: Array) -> list[Array]:
        return self.values_by(self.values, batch_axes, *operands)

    def image_gradient(self, config: Any, x: Array, points: Points, dy: Array) -> Array:
        """The kernels find that to a padded image, and XLA folds the padding back in."""
        if not self.sampler.folds:
            return super().image_gradient(config, x, points, dy)
        unfolded = self.sampler.unfolded()
        like = Spec((len(x), unfolded.pixels, *x.shape[2:]), jnp.float32)
        padded = image_gradient(config, unfolded, like, points, self.layout(x), dy)
        return self.sampler.fold_gradient(padded)
