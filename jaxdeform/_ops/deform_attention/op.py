"""`deform_attention`'s operands, as the sampling kernels take them."""

import dataclasses
import math
from typing import Any

from jax import Array

from jaxdeform._sampling.op import SummingOp
from jaxdeform._sampling.positions import LevelSampler
from jaxdeform._sampling.samples import Points
from jaxdeform._shapes.indexing import Shape


@dataclasses.dataclass(frozen=True)
class DeformAttention(SummingOp):
    sampler: LevelSampler

    name = "deform_attention"

    def arrange(self, x: Array, coordinates: Array, weights: Any = None) -> tuple[Array, Points]:
        shape = (*weights.shape[: x.ndim - 1], sum(self.sampler.points))
        return x, Points(coordinates.reshape(*shape, 2), weights.reshape(shape))

    def output_shape(self, x: Array, coordinates: Array, *_: Array) -> Shape:
        return coordinates.shape[0], math.prod(x.shape[1:])
