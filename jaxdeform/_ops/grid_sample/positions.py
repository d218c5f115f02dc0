"""Where a grid's or a flow's samples fall, and what the padding modes make of that.

A position is first split into a whole and a fraction. The rest is in integers, so it is exact, and
alike in every compiler.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from jaxdeform._sampling.padding import PaddedSampler, modulo
from jaxdeform._sampling.sampler import FAR, Axis, bounded, split
from jaxdeform._shapes.indexing import every, unravel


@dataclasses.dataclass(frozen=True)
class GridSampler(PaddedSampler):
    """Coordinates run from -1 to 1 between the outer pixels' edges, or their centres.

    Or they are in pixels: from the first, or for a flow from the output's own.
    """

    units: Literal["normalized", "pixels", "flow"]

    x_first = True

    @property
    def op_name(self) -> str:  # type: ignore[override]
        return "warp" if self.units == "flow" else "grid_sample"

    @property
    def folds(self) -> bool:
        """The other rules move the position, and leave no corner outside that has any weight."""
        wide = self.span > 2 and self.padding_mode != "zeros"
        return (wide or self.padding_mode == "wrap") and self.span > 1 and not self.margin

    def place(self, query: Array, point: Array, coordinates: Sequence[Array]) -> list[Axis]:
        axes = list(map(self._position, coordinates, self.image))
        if self.units == "flow":
            _, *own = unravel(query, (-1, *self.image))
            axes = [axis._replace(low=axis.low + i) for axis, i in zip(axes, own, strict=True)]
        return list(map(self._first_corner, axes))

    def _position(self, coordinate: Array, size: int) -> Axis:
        slope: Any = 1.0
        if self.units != "normalized":
            steps = [bounded(coordinate)]
        elif self.align_corners:  # in torch's order, so that near-ties round as they do there
            slope = (size - 1) / 2  # which may be zero, and must not meet an infinity
            steps = [from_edge := bounded(coordinate + 1), bounded(from_edge * slope)]
        else:
            slope = size / 2
            steps = [from_edge := bounded((coordinate + 1) * slope), from_edge - 0.5]
        if self.padding_mode != "zeros":
            # A position that has been bounded reads the image, but no longer moves.
            moves = every(abs(step) < FAR for step in steps)
            slope = jnp.where(moves, jnp.asarray(slope, coordinate.dtype), 0 * steps[-1])
        return Axis(*split(steps[-1]), slope, size)

    def _first_corner(self, position: Axis) -> Axis:
        axis, size = position, position.size
        if self.padding_mode == "reflection":
            axis = self.reflect(axis)
        if self.padding_mode in ("border", "reflection") and self.span <= 2:
            axis = _clamp(axis)
        low, fraction, slope, _ = axis
        if self.span == 1:
            up = (fraction > 0.5) | ((fraction == 0.5) & ((low & 1) == 1))
            low, fraction, slope = jnp.where(up, low + 1, low), 0 * fraction, 0.0  # NaN stays
        if self.padding_mode == "wrap":
            low = modulo(low, size)
        elif self.padding_mode == "border" and self.span > 2:
            low = jnp.clip(low, -2, size)  # beyond which all four pixels are the outermost
        if self.padding_mode != "zeros":
            low = jnp.where(fraction == fraction, low, position.low)  # NaN stays far outside
        if shift := self.margin - (self.span - 1) // 2:
            low += shift
        return Axis(low, fraction, slope, size + 2 * self.margin)


def _clamp(axis: Axis) -> Axis:
    """The slope is zero on the outer pixels' centres too."""
    low, fraction, slope, size = axis
    inside = ((low > 0) | ((low == 0) & (fraction > 0))) & (low < size - 1)
    # XLA makes a product with `inside` into a choice of zero, which would lose a NaN.
    held = 0 * fraction
    fraction, slope = jnp.where(inside, fraction, held), jnp.where(inside, slope, held)
    return Axis(jnp.clip(low, 0, size - 1), fraction, slope, size)
