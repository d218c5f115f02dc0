"""`roi_align`'s passes, from the table of bins on."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._ops.roi_align import reference
from jaxdeform._ops.roi_align.bins import SOURCE, MapSampler
from jaxdeform._ops.roi_align.config import Config, merges_batch, select, select_steps
from jaxdeform._ops.roi_align.map_gradient.kernels import map_gradients
from jaxdeform._ops.roi_align.pooling import pool
from jaxdeform._ops.roi_align.reference import Steps
from jaxdeform._ops.roi_align.table_gradient import table_gradient
from jaxdeform._runtime.device import Device
from jaxdeform._runtime.op import AsIfLarge, Op, Spec
from jaxdeform._runtime.sharding import by_device_count


@dataclasses.dataclass(frozen=True)
class PoolBins(Op):
    """Operands are the table, and then each level's `(images, H, W, C)`."""

    levels: int
    adaptive: bool  # whether a bin's samples grow with its box

    name = "roi_align"
    gathers = True

    @property
    def linear(self) -> Sequence[Sequence[int]]:
        return [range(1, 1 + self.levels)]

    def reference(self, table: Array, *maps: Array) -> list[Array]:
        samplers, pixels = _flatten(0, maps)
        return [reference.pool(samplers, Steps(1), table, *pixels)]

    def on_xla(
        self, batch_axes: int, *operands: Array, form: AsIfLarge | None = None
    ) -> list[Array]:
        """The definition, in steps of a size that suits the platform."""
        in_steps = functools.partial(_in_steps, form)
        if not merges_batch(self.adaptive, operands[0], operands[1:]):
            return in_steps(*operands)
        # Merging would gather a batch that is sharded.
        merged = functools.partial(_merged, in_steps)
        return list(by_device_count(*operands, one=merged, several=in_steps))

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


def _in_steps(form: AsIfLarge | None, table: Array, *maps: Array) -> list[Array]:
    """Each example takes as many steps as the one with the most samples."""
    # Outside the checkpoint: XLA's CPU code copies what is reshaped on both sides of one.
    samplers, pixels = _flatten(table.ndim - 3, maps)

    def in_steps(steps: Steps) -> Callable[..., Any]:
        function: Any = functools.partial(reference.pool, samplers, steps)
        for _ in table.shape[:-3]:
            function = jax.vmap(function)
        return function

    cpu, elsewhere = select_steps(table, maps[0])
    cpu = Steps(form.queries, form.on_cpu) if form else cpu
    either = functools.partial(
        lax.platform_dependent, cpu=in_steps(cpu), default=in_steps(elsewhere)
    )
    return [jax.checkpoint(either)(table, *pixels)]


def _merged(pool: Callable[..., list[Array]], table: Array, *maps: Array) -> list[Array]:
    """Pools the batch as one example, which has all of its images and boxes."""
    *batch, _, bins, columns = table.shape
    rows = table.reshape(math.prod(batch), -1, columns)
    first = lax.broadcasted_iota(rows.dtype, rows.shape, 0) * (maps[0].shape[-4] * len(maps))
    rows += jnp.where(lax.broadcasted_iota(jnp.int32, rows.shape, 2) == SOURCE, first, 0)
    (y,) = pool(rows.reshape(-1, bins, columns), *(lax.collapse(x, 0, -3) for x in maps))
    return [y.reshape(*table.shape[:-1], y.shape[-1])]


def _flatten(batch_axes: int, maps: Sequence[Array]) -> tuple[list[MapSampler], list[Array]]:
    """Each map's sampler, and the map as `(..., pixels, C)`."""
    samplers = [MapSampler.of(Spec(x.shape[batch_axes:], x.dtype)) for x in maps]
    return samplers, [lax.collapse(x, batch_axes, -1) for x in maps]
