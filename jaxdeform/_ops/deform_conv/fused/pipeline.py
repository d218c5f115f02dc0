"""Stages of shared memory, which TMA fills with tiles for all of a block's warpgroups to read."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxdeform._mosaic import wgmma
from jaxdeform._mosaic.memory import Ref


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Tiles `source(0)` to `source(count - 1)`. The first warpgroup is also the producer."""

    source: Callable[[Array], Ref]
    count: int
    warpgroup: Array
    stages: Ref
    full: Ref
    empty: Ref

    @staticmethod
    def scratch(stages: int, columns: int, dtype: DTypeLike, warpgroups: int) -> list[Any]:
        """The types of the last three fields."""
        return [
            wgmma.shared((stages, wgmma.TILE, columns), dtype),
            plgpu.Barrier(num_barriers=stages),
            plgpu.Barrier(num_arrivals=warpgroups, num_barriers=stages),
        ]

    def start(self) -> None:
        @pl.when(self.warpgroup == 0)
        def _() -> None:
            for i in range(min(self.stages.shape[0], self.count)):
                self._fetch(jnp.int32(i))

    def wait(self, i: Array) -> Ref:
        plgpu.barrier_wait(self._stage(self.full, i))
        return self._stage(self.stages, i)

    def release(self, i: Array) -> None:
        """Says that this warpgroup's products with tile `i` are done. `i` may be -1."""

        @pl.when((i >= 0) & (i + self.stages.shape[0] < self.count))
        def refill() -> None:
            plgpu.barrier_arrive(self._stage(self.empty, i))

            @pl.when(self.warpgroup == 0)
            def _() -> None:
                plgpu.barrier_wait(self._stage(self.empty, i))
                self._fetch(i + self.stages.shape[0])

    def _fetch(self, i: Array) -> None:
        source = self.source(i)
        plgpu.copy_gmem_to_smem(source, self._stage(self.stages, i), self._stage(self.full, i))

    def _stage(self, ref: Ref, i: Array) -> Ref:
        return ref.at[lax.rem(i, self.stages.shape[0])]
