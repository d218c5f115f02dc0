"""`roi_align`'s passes, from the table of bins on."""

import dataclasses
from collections.abc import Sequence

from jax import Array

from jaxdeform._ops.roi_align import reference
from jaxdeform._ops.roi_align.config import Config, select
from jaxdeform._ops.roi_align.map_gradient.kernels import map_gradients
from jaxdeform._ops.roi_align.pooling import pool
from jaxdeform._ops.roi_align.table_gradient import table_gradient
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import Op, Spec


@dataclasses.dataclass(frozen=True)
class PoolBins(Op):
    """Operands are the table, and then each level's `(images, H, W, C)`."""

    levels: int

    name = "roi_align"
    gathers = True

    @property
    def linear(self) -> Sequence[Sequence[int]]:
        return [range(1, 1 + self.levels)]

    def reference(self, table: Array, *maps: Array) -> list[Array]:
        return [reference.pool(table, maps)]

    def select(self, operands: Sequence[Spec], wanted: Sequence[bool], device: Device) -> Config:
        return select(operands[0], operands[1])

    def forward(self, config: Config, table: Array, *maps: Array) -> list[Array]:
        return [pool(config.pooling, table, maps)]

    def backward(
        self,
        config: Config,
        wanted: Sequence[bool],
        operands: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> list[Array | None]:
        (table, *maps), (dy,) = operands, cotangents
        dtable = table_gradient(config.table_gradient, table, maps, dy) if wanted[0] else None
        dmaps = {}
        if any(wanted[1:]):
            dmaps = map_gradients(config.map_gradient, table, maps, wanted[1:], dy)
        return [dtable, *map(dmaps.get, range(self.levels))]
