"""`grid_sample`'s operands, as the sampling kernels take them."""

import dataclasses
import math
from typing import Any

from jax import Array

from jaxdeform._ops.grid_sample.config import select
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.config import Config
from jaxdeform._sampling.op import GatheringOp
from jaxdeform._sampling.positions import GridSampler
from jaxdeform._sampling.samples import Points
from jaxdeform._shapes.indexing import Shape


@dataclasses.dataclass(frozen=True)
class GridSample(GatheringOp):
    sampler: GridSampler

    name = "grid_sample"

    def arrange(self, x: Array, coordinates: Array, weights: Any = None) -> tuple[Array, Points]:
        rank = self.sampler.rank
        batch, queries = x.shape[: -rank - 1], math.prod(coordinates.shape[-rank - 1 : -1])
        x = x.reshape(*batch, self.sampler.pixels, 1, -1)
        return x, Points(coordinates.reshape(*batch, queries, 1, 1, rank), None)

    def output_shape(self, x: Array, coordinates: Array, *_: Array) -> Shape:
        return *coordinates.shape[:-1], x.shape[-1]

    def select_arranged(self, x: Spec, points: Points, device: Device) -> Config:
        return select(self.sampler, x, points, device)
