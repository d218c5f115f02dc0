"""A ring of shared memory, through which tiles come for all of a block's warpgroups to read."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxdeform._kernels import tiles
from jaxdeform._kernels.lanes import Ref

_STAGES = 3


@dataclasses.dataclass(frozen=True)
class Stream:
    """Tiles `source(0)` to `source(count - 1)`. The first warpgroup asks for them."""

    source: Callable[[Array], Ref]
    count: int
    warpgroup: Array
    ring: Ref
    arrived: Ref
    used: Ref

    @staticmethod
    def scratch(columns: int, dtype: DTypeLike, warpgroups: int) -> list[Any]:
        """The types of the last three fields."""
        return [
            tiles.shared((_STAGES, tiles.SIZE, columns), dtype),
            plgpu.Barrier(num_barriers=_STAGES),
            plgpu.Barrier(num_arrivals=warpgroups, num_barriers=_STAGES),
        ]

    def start(self) -> None:
        @pl.when(self.warpgroup == 0)
        def _() -> None:
            for i in range(min(_STAGES, self.count)):
                self._fetch(jnp.int32(i))

    def wait(self, i: Array) -> Ref:
        plgpu.barrier_wait(self.arrived.at[_slot(i)])
        return self.ring.at[_slot(i)]

    def release(self, i: Array) -> None:
        """Says that this warpgroup's products with tile `i` are done. `i` may be -1."""

        @pl.when((i >= 0) & (i + _STAGES < self.count))
        def refill() -> None:
            plgpu.barrier_arrive(self.used.at[_slot(i)])

            @pl.when(self.warpgroup == 0)
            def _() -> None:
                plgpu.barrier_wait(self.used.at[_slot(i)])
                self._fetch(i + _STAGES)

    def _fetch(self, i: Array) -> None:
        plgpu.copy_gmem_to_smem(self.source(i), self.ring.at[_slot(i)], self.arrived.at[_slot(i)])


def _slot(i: Array) -> Array:
    return lax.rem(i, _STAGES)
