"""Where `map_coordinates` samples, under each of SciPy's modes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jax.core import max_dim

from jaxdeform._sampling.interpolation import LINEAR, NEAREST, BSpline
from jaxdeform._sampling.padding import PaddedSampler, PaddingMode, modulo
from jaxdeform._sampling.sampler import FAR, Axis, bounded, split
from jaxdeform._shapes.forms import exceeds
from jaxdeform._shapes.indexing import Shape

Mode = Literal[
    "constant", "grid-constant", "nearest", "reflect", "grid-mirror", "mirror", "wrap", "grid-wrap"
]
# What lies around the array, and whether a reflection turns at the outer pixels' centres.
# "constant" and "wrap" keep positions between those centres, so only a spline's ends read outside.
_PADDING: dict[Mode, tuple[PaddingMode, bool]] = {
    "constant": ("reflection", True),
    "grid-constant": ("zeros", False),
    "nearest": ("border", False),
    "reflect": ("reflection", False),
    "grid-mirror": ("reflection", False),
    "mirror": ("reflection", True),
    "wrap": ("reflection", True),
    "grid-wrap": ("wrap", False),
}


@dataclasses.dataclass(frozen=True)
class SplineSampler(PaddedSampler):
    """Coordinates are in pixels, in the order of the axes."""

    joins_ends: bool  # "wrap", in which the last pixel and the first are one position
    stays_inside: bool  # "constant" at order 1, in which only samples between the pixels count
    origin: int  # the pixel that has the coordinate 0, along each axis

    op_name = "map_coordinates"

    @classmethod
    def of(cls, shape: Shape, order: int, mode: Mode, origin: int) -> "SplineSampler":
        interpolation = BSpline(order) if order > 1 else (NEAREST, LINEAR)[order]
        inside = mode == "constant" and order == 1
        padding = _PADDING["grid-constant" if inside else mode]
        return cls((shape,), "zeros", interpolation, *padding, mode == "wrap", inside, origin)

    @property
    def folds(self) -> bool:
        return self.padding_mode != "zeros" and self.span > 1 and not self.margin

    @property
    def reads_only_inside(self) -> bool:
        return self.folds or self.stays_inside

    def fold(self, index: Array, size: Any) -> Array:
        """A corner is less than `span` outside, so on a longer axis it needs no division."""
        if self.padding_mode == "border" or not exceeds(size, self.span):
            return super().fold(index, size)
        before, after = index + size, index - size
        if self.padding_mode == "reflection":
            before, after = self.align_corners - 1 - index, self.mirror(size) - index
        return jnp.where(index < 0, before, jnp.where(index < size, index, after))

    def place(self, query: Array, point: Array, coordinates: Sequence[Array]) -> list[Axis]:
        return list(map(self._first_corner, map(self._position, coordinates, self.image)))

    def _position(self, coordinate: Array, size: int) -> Axis:
        low, fraction = split(position := bounded(coordinate))
        # A position that has been bounded no longer moves.
        slope = jnp.where(abs(position) < FAR, jnp.ones_like(position), 0 * position)
        low += self.origin
        if self.joins_ends:
            last, whole = size - 1, fraction == 0
            wrapped = modulo(low, max_dim(last, 1))
            wrapped = jnp.where((wrapped == 0) & whole & (low < 0), wrapped + last, wrapped)
            low = jnp.where((low == last) & whole, low, wrapped)
        if self.stays_inside:  # so the last pixel takes the slope that leads up to it
            ends = (low == size - 1) & (fraction == 0)
            low, fraction = jnp.where(ends, low - 1, low), jnp.where(ends, fraction + 1, fraction)
            slope = jnp.where(low < 0, 0 * slope, slope)
        return Axis(low, fraction, slope, size)

    def _first_corner(self, position: Axis) -> Axis:
        reflects = self.padding_mode == "reflection"
        low, fraction, slope, size = self.reflect(position) if reflects else position
        if reflects and not exceeds(size, 1):  # `reflect` gives one pixel a period of two
            low = jnp.minimum(low, size - 1)
        if self.span == 1:
            low, fraction, slope = self._nearest(position), 0 * fraction, 0.0  # NaN stays
        elif self.span % 2:  # such a spline is centred on the nearest pixel
            up = fraction >= 0.5
            low, fraction = (
                jnp.where(up, low + 1, low),
                jnp.where(up, fraction - 0.5, fraction + 0.5),
            )
        if self.padding_mode == "wrap":
            low = modulo(low, size)
        low -= (self.span - 1) // 2
        if self.padding_mode == "border":
            low = jnp.clip(low, 1 - self.span, size - 1)  # beyond which all are the outermost
        low = jnp.where(fraction == fraction, low + self.margin, int(FAR))
        return Axis(low, fraction, slope, size + 2 * self.margin)

    def _nearest(self, position: Axis) -> Array:
        """SciPy reflects a position first, and then rounds halves up."""
        low, fraction, _, size = position
        upright: Any = True
        if self.padding_mode == "reflection":
            turned_early = (low < 0).astype(low.dtype) * self.align_corners
            upright = modulo(low, self.period(size)) < size - turned_early
        low = jnp.where((fraction > 0.5) | ((fraction == 0.5) & upright), low + 1, low)
        return low if self.padding_mode == "zeros" else super().fold(low, size)
