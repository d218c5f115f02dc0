"""From boxes to the table of their bins, in `jax.numpy`, which finds its own gradients."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdeform._ops.roi_align.bins import HUGE, Bin, Samples
from jaxdeform._shapes.indexing import Shape, within

# The feature pyramid paper's rule: a box of this side reads this level, and each doubling the next.
_CANONICAL_SIDE, _CANONICAL_LEVEL = 224, 4


def level_of_map(scale: float) -> int:
    return round(-math.log2(scale))


@dataclasses.dataclass(frozen=True)
class Binning:
    """The options of `roi_align`, and the size of each map."""

    output_size: Shape
    sizes: tuple[Shape, ...]
    scales: tuple[float, ...]
    sampling_ratio: int | None
    aligned: bool
    offset_scale: float

    def table(
        self, boxes: Array, levels: Array | None, offset: Array | None, images: Any = 0
    ) -> Array:
        """`(..., R, bins, COLUMNS)`. `images` says which of an example's images each box is on."""
        wide = any(a is not None and a.dtype == jnp.float64 for a in (boxes, offset))
        dtype = jnp.float64 if wide else jnp.float32
        x1, y1, x2, y2 = jnp.unstack(boxes.astype(dtype)[..., None, None, :], axis=-1)
        level = self._level((x2 - x1) * (y2 - y1)) if levels is None else levels[..., None, None]
        shape = *boxes.shape[:-1], *self.output_size
        dy, dx = (None, None) if offset is None else jnp.unstack(offset.astype(dtype), axis=-1)

        known = within(level, len(self.scales)) & (images >= 0)
        for number in x1, y1, x2, y2, dy, dx:
            known = known if number is None else known & ~jnp.isnan(number)
        y, rows = self._samples(0, shape, level, known, y1, y2, dy)
        x, columns = self._samples(1, shape, level, known, x1, x2, dx)
        weight = jnp.where(known, 1 / rows / columns, jnp.nan)
        source = jnp.where(known, images * len(self.scales) + level, 0)
        zeros = jnp.zeros_like(y.first + x.first)
        table = jnp.stack([zeros + n.astype(dtype) for n in Bin(y, x, weight, source).row()], -1)
        return table.reshape(*shape[:-2], math.prod(self.output_size), table.shape[-1])

    def _level(self, area: Array) -> Array:
        """The coarsest map whose level the box reaches, or else the finest."""
        finest, *others = sorted(range(len(self.scales)), key=lambda i: -self.scales[i])
        level = jnp.full_like(area, finest, jnp.int32)
        for i in others:
            side = _CANONICAL_SIDE * 2 ** (level_of_map(self.scales[i]) - _CANONICAL_LEVEL - 1e-6)
            level = jnp.where(area >= side**2, i, level)
        return level

    def _samples(
        self,
        axis: int,
        shape: Shape,
        level: Array,
        known: Array,
        low: Array,
        high: Array,
        offset: Array | None,
    ) -> tuple[Samples, Array]:
        """Along one axis: each bin's samples that may reach the map, and how many it averages."""

        def on_level(values: Sequence[Any]) -> Array:
            picked = jnp.asarray(values[0], low.dtype)
            for i, value in enumerate(values[1:], start=1):
                picked = jnp.where(level == i, jnp.asarray(value, low.dtype), picked)
            return picked

        def finite(number: Array) -> Array:
            return jnp.clip(jnp.where(known, number, 0), -HUGE, HUGE)

        bins, scale = self.output_size[axis], on_level(self.scales)
        start, end = (finite(side * scale) - self.aligned / 2 for side in (low, high))
        extent = end - start if self.aligned else jnp.where(end - start < 1, 1, end - start)
        if offset is not None:
            start += finite(finite(offset * self.offset_scale) * extent)

        count = jnp.where(known, self.sampling_ratio or _ceil_divide(extent, bins), 0)
        count = lax.stop_gradient(count.astype(extent.dtype))
        averaged = jnp.maximum(count, 1)
        step = _divide(extent, bins * averaged)
        # An inverted box has the same samples, from the other end.
        index = lax.broadcasted_iota(step.dtype, shape, len(shape) - 2 + axis) * averaged
        first = start + (index + jnp.where(step < 0, averaged - 0.5, 0.5)) * step
        samples = Samples(first, jnp.where(step < 0, -step, step), count)
        if self.sampling_ratio is None:
            samples = _on_the_map(samples, on_level([size[axis] for size in self.sizes]))
        return samples, averaged


def _on_the_map(samples: Samples, size: Array) -> Samples:
    """Drops adaptive samples outside, so a huge box has no more than one that covers the map."""
    begin, end = lax.stop_gradient(samples.between(-1, size))
    skipped = jnp.ceil(begin)
    # They are over half a pixel apart. That bounds them even where float32 cannot count them.
    count = jnp.clip(jnp.floor(end) - skipped, 0, 2 * size + 4)
    return Samples(samples.first + skipped * samples.step, samples.step, count)


def _ceil_divide(extent: Array, bins: int) -> Array:
    """Exactly, though XLA divides by a constant through its reciprocal. It is not negative."""
    nearest = jnp.round(extent / bins)
    return jnp.maximum(jnp.where(nearest * bins < extent, nearest + 1, nearest), 0)


def _divide(a: Array, b: Array) -> Array:
    """With a step of Newton's, which makes a GPU's quotient exact where it is a short number.

    Samples of a box with whole sides then land on the map's edge, not just past it.
    """
    quotient = a / b
    return quotient + lax.stop_gradient((a - quotient * b) / b)
