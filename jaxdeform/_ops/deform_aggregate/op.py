"""`deform_aggregate`'s operands, as the sampling kernels take them."""

import dataclasses
from typing import Any

from jax import Array

from jaxdeform._sampling.op import SummingOp, arrange_window
from jaxdeform._sampling.positions import WindowSampler
from jaxdeform._sampling.samples import Points
from jaxdeform._shapes.indexing import Shape


@dataclasses.dataclass(frozen=True)
class DeformAggregate(SummingOp):
    sampler: WindowSampler

    name = "deform_aggregate"

    def arrange(self, x: Array, coordinates: Array, weights: Any = None) -> tuple[Array, Points]:
        return arrange_window(self.sampler, x, coordinates, weights)

    def output_shape(self, x: Array, coordinates: Array, *_: Array) -> Shape:
        return *self.sampler.window.output, x.shape[-1]
