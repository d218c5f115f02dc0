"""A thread's places in an array, some of which a tile that is rounded up may lack."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import memory, registers
from jaxdeform._mosaic.memory import Ref
from jaxdeform._ops.depthwise_conv.sliding import Progression
from jaxdeform._shapes.indexing import Index, Shape, every, ravel, within

Accumulators = dict[Shape, Array]


def add_product(total: Array, a: Array, b: Array, exists: Any) -> Array:
    """Tiles are rounded up with zeros, but zero times an infinite pixel would not be zero."""
    if exists is True:
        return total + a * b
    return jnp.where(registers.pack([exists] * total.shape[1]), total + a * b, total)


class View:
    """A thread's places in an `(images, *axes, channels)` ref, numbered along each axis."""

    def __init__(
        self, ref: Ref, width: int, image: Index, axes: Sequence[Progression], vector: Array
    ):
        self._ref, self._width, self._axes = ref, width, axes
        self._shape = (*ref.shape[:-1], ref.shape[-1] // width)
        self._start = ravel((image, *(axis.first for axis in axes), vector), self._shape)
        self._exists = registers.zeros(dtype=jnp.int32) + image < ref.shape[0]
        self._within = functools.cache(
            lambda axis, i: within(axes[axis].first + i * axes[axis].step, axes[axis].size)
        )

    def has(self, place: Shape) -> Array:
        return every([self._exists, *itertools.starmap(self._within, enumerate(place))])

    def read(self, place: Shape) -> Array:
        return memory.load(self._ref, self._start, self._width, **self._at(place))

    def load(self, place: Shape) -> Array:
        """In float32."""
        return registers.widen(self.read(place))

    def prefetch(self) -> None:
        """The first place."""
        exists = self.has((0,) * len(self._axes))
        memory.prefetch(self._ref, memory.masked(self._start, exists), self._width)

    def store(self, place: Shape, values: Array) -> None:
        memory.store(self._ref, self._start, values, **self._at(place))

    def _at(self, place: Shape) -> dict[str, Any]:
        distances = [i * axis.step for i, axis in zip(place, self._axes, strict=True)]
        return {"offset": ravel((0, *distances, 0), self._shape), "where": self.has(place)}
