"""Where a grid's or a flow's samples fall, and what the padding modes make of that.

A position is first split into a whole and a fraction. The rest is in integers, so it is exact, and
alike in every compiler.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim

from jaxdeform._runtime.op import Spec
from jaxdeform._sampling.sampler import FAR, Axis, Sampler, bounded, split
from jaxdeform._shapes.indexing import Shape, every, unravel

PaddingMode = Literal["zeros", "border", "reflection", "wrap"]


@dataclasses.dataclass(frozen=True)
class GridSampler(Sampler):
    """Coordinates run from -1 to 1 between the outer pixels' edges, or their centres.

    Or they are in pixels: from the first, or for a flow from the output's own.
    """

    padding_mode: PaddingMode
    align_corners: bool
    units: Literal["normalized", "pixels", "flow"]
    fill_value: float = 0.0
    margin: int = 0  # of padding that is written out, and counted in `levels`

    x_first = True

    @property
    def fill(self) -> float:
        return self.fill_value

    @property
    def folds(self) -> bool:
        """The other rules move the position, and leave no corner outside that has any weight."""
        wide = self.span > 2 and self.padding_mode != "zeros"
        return (wide or self.padding_mode == "wrap") and self.span > 1 and not self.margin

    def fold(self, index: Array, size: int) -> Array:
        if self.padding_mode == "wrap":
            return _modulo(index, size)
        if self.padding_mode == "reflection":
            index = _modulo(index, self._period(size))
            index = jnp.where(index < size, index, self._mirror(size) - index)
        return jnp.clip(index, 0, size - 1)

    def unfolded(self) -> "GridSampler":
        margin = self.span - 1 if self.folds else 0
        padded = tuple(size + 2 * margin for size in self.levels[0])
        return dataclasses.replace(self, levels=(padded,), margin=margin)

    def fold_gradient(self, padded: Array) -> Array:
        """From the `(images, pixels, 1, depth)` gradient to that image, the gradient to this."""
        mirror = "reflect" if self.align_corners else "symmetric"
        mode = {"border": "edge", "reflection": mirror, "wrap": "wrap"}[self.padding_mode]
        margins = [(0, 0), *[(self.span - 1,) * 2] * self.rank, (0, 0)]
        image = Spec((len(padded), *self.levels[0], padded.shape[-1]), padded.dtype)

        def pad(x: Array) -> Array:
            return jnp.pad(x, margins, mode).reshape(padded.shape)

        return jax.linear_transpose(pad, image)(padded)[0]

    def place(self, query: Array, point: Array, coordinates: Sequence[Array]) -> list[Axis]:
        image: Shape = tuple(size - 2 * self.margin for size in self.levels[0])
        axes = list(map(self._position, coordinates, image))
        if self.units == "flow":
            _, *own = unravel(query, (-1, *image))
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
            axis = self._reflect(axis)
        if self.padding_mode in ("border", "reflection") and self.span <= 2:
            axis = _clamp(axis)
        low, fraction, slope, _ = axis
        if self.span == 1:
            up = (fraction > 0.5) | ((fraction == 0.5) & ((low & 1) == 1))
            low, fraction, slope = jnp.where(up, low + 1, low), 0 * fraction, 0.0  # NaN stays
        if self.padding_mode == "wrap":
            low = _modulo(low, size)
        elif self.padding_mode == "border" and self.span > 2:
            low = jnp.clip(low, -2, size)  # beyond which all four pixels are the outermost
        if self.padding_mode != "zeros":
            low = jnp.where(fraction == fraction, low, position.low)  # NaN stays far outside
        if shift := self.margin - (self.span - 1) // 2:
            low += shift
        return Axis(low, fraction, slope, size + 2 * self.margin)

    def _reflect(self, axis: Axis) -> Axis:
        """To within a pixel of the image."""
        low, size = _modulo(axis.low, self._period(axis.size)), axis.size
        kept, rest = low < size - self.align_corners, 1 - axis.fraction
        whole = rest == 1
        mirrored = self._mirror(size) - low - (~whole).astype(low.dtype)
        return Axis(
            jnp.where(kept, low, mirrored),
            jnp.where(kept, axis.fraction, jnp.where(whole, 0, rest)),
            jnp.where(kept, axis.slope, -axis.slope).astype(rest.dtype),
            size,
        )

    def _period(self, size: Any) -> Any:
        return 2 * max_dim(size - self.align_corners, 1)

    def _mirror(self, size: Any) -> Any:
        """A position past the image and its reflection add up to this."""
        return self._period(size) - (not self.align_corners)


def _clamp(axis: Axis) -> Axis:
    """The slope is zero on the outer pixels' centres too."""
    low, fraction, slope, size = axis
    inside = ((low > 0) | ((low == 0) & (fraction > 0))) & (low < size - 1)
    # XLA makes a product with `inside` into a choice of zero, which would lose a NaN.
    held = 0 * fraction
    fraction, slope = jnp.where(inside, fraction, held), jnp.where(inside, slope, held)
    return Axis(jnp.clip(low, 0, size - 1), fraction, slope, size)


def _modulo(index: Array, size: Any) -> Array:
    rest = lax.rem(index, jnp.asarray(size, index.dtype))
    return jnp.where(rest < 0, rest + size, rest)
