"""How a thread's tile of a sliding-window sum maps to pixels and taps, along one axis.

Whatever the stride and dilation, and in either direction, a tile is laid out so that it looks like
a plain strided correlation: its target `j` and its tap `u` meet at its source `j * stride + u`.
Targets are spaced to make that so, and neighbours in a tile then share most of their sources.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdeform._shapes.indexing import Index, cdiv, even_size, split_index
from jaxdeform._shapes.window import Window


class Progression(NamedTuple):
    """Evenly spaced indices into an axis of `size`, some of which may be outside it."""

    first: Any
    step: int
    size: int


@dataclasses.dataclass(frozen=True)
class Slide:
    """Targets are a window's outputs or, `transposed`, its image's pixels; sources the other."""

    window: Window
    axis: int
    transposed: bool
    most_targets: int
    most_taps: int

    @property
    def tile(self) -> int:
        """The targets of a thread."""
        return even_size(cdiv(self._sizes[0], self._spacing), self.most_targets)

    @property
    def tiles(self) -> int:
        return cdiv(self._sizes[0], self._spacing * self.tile) * self._phases

    @property
    def segment(self) -> int:
        """The taps that are unrolled. A loop runs over the `segments`."""
        return even_size(self._taps, self.most_taps)

    @property
    def segments(self) -> int:
        return cdiv(self._taps, self.segment)

    @property
    def stride(self) -> int:
        return 1 if self.transposed else self.window.strides[self.axis] // self._common

    def target_always_exists(self, j: int) -> bool:
        """Whether target `j` is within the axis in every tile."""
        last_period = self.tiles // self._phases - 1
        return (last_period * self.tile + j) * self._spacing + self._phases <= self._sizes[0]

    def tap_always_exists(self, u: int) -> bool:
        """Whether tap `u` is within the window for every tile and segment."""
        if (self.segments - 1) * self.segment + u >= self._taps:
            return False
        if not self.transposed:
            return True
        whole_periods = self.window.size[self.axis] % self.window.strides[self.axis] == 0
        return self._common == 1 and (u > 0 or whole_periods)

    def indices(self, tile: Array, segment: Index) -> tuple[Progression, Progression, Progression]:
        """The targets, the sources and the taps of one segment of a tile."""
        window, axis = self.window, self.axis
        period, phase = split_index(tile, self._phases)
        target = period * (self.tile * self._spacing) + phase
        tap: Index
        if self.transposed:
            source, tap = window.cover(axis, target, segment * self.segment)
            steps = window.dilation[axis] // self._common, -window.strides[axis] // self._common
        else:
            tap = segment * self.segment
            source, steps = window.position(axis, target, tap), (window.dilation[axis], 1)
        return (
            Progression(target, self._spacing, self._sizes[0]),
            Progression(source, steps[0], self._sizes[1]),
            Progression(tap, steps[1], window.size[axis]),
        )

    def live_segments(self, tile: Array) -> tuple[Array, Array]:
        """The first and the end of the segments that have a source within the axis."""
        first, step, size = self.indices(tile, 0)[1]
        last = first + ((self.tile - 1) * self.stride + self.segment - 1) * step

        def segments_to(distance: Array) -> Array:
            rounded_up = jnp.maximum(distance + (step * self.segment - 1), 0)
            return jnp.minimum(split_index(rounded_up, step * self.segment)[0], self.segments)

        return segments_to(-last), segments_to(size - first)

    @property
    def _sizes(self) -> tuple[int, int]:
        output, image = self.window.output[self.axis], self.window.image[self.axis]
        return (image, output) if self.transposed else (output, image)

    @property
    def _taps(self) -> int:
        return self.window.covers(self.axis) if self.transposed else self.window.size[self.axis]

    @property
    def _common(self) -> int:
        return math.gcd(self.window.strides[self.axis], self.window.dilation[self.axis])

    @property
    def _spacing(self) -> int:
        spacing = self.window.dilation[self.axis] // self._common
        return spacing * self.window.strides[self.axis] if self.transposed else spacing

    @property
    def _phases(self) -> int:
        return min(self._spacing, self._sizes[0])
