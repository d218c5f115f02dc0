"""`Resample`, for coordinates as SciPy has them: an array for each axis."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._runtime.queries import Queries
from jaxdeform._sampling.resample import Resample
from jaxdeform._sampling.samples import ByAxis, Points
from jaxdeform._shapes.indexing import Shape


@dataclasses.dataclass(frozen=True)
class MapCoordinates(Resample):
    """Its coordinates are `(rank, queries)`. The kernels read them so, which saves a copy."""

    def arrange(self, x: Array, coordinates: Array, weights: Any = None) -> tuple[Array, Points]:
        image = x.reshape(*coordinates.shape[:-2], self.sampler.pixels, 1, -1)
        return image, Points(coordinates[..., None, None], None, order=ByAxis())

    def output_shape(self, x: Array, coordinates: Array, *_: Array) -> Shape:
        return coordinates.shape[-1], x.shape[-1]

    def queries(self, *operands: Array) -> Queries:
        x, coordinates = operands
        # Not a transposition, so that XLA can read each axis where it lies.
        return Resample(self.sampler).queries(x, jnp.stack(jnp.unstack(coordinates), -1))
