"""Where samples fall that a window or a pyramid places."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, get_args

import jax.numpy as jnp
from jax import Array

from jaxdeform._mosaic import floats
from jaxdeform._sampling.interpolation import LINEAR, NEAREST
from jaxdeform._sampling.sampler import Axis, Border, Sampler, bounded, split
from jaxdeform._shapes import checks
from jaxdeform._shapes.forms import exceeds
from jaxdeform._shapes.indexing import Shape, pick, starts, unravel
from jaxdeform._shapes.window import Window


@dataclasses.dataclass(frozen=True)
class WindowSampler(Sampler):
    """Coordinates are offsets in pixels from the taps of a sliding window."""

    window: Window
    scale: float  # stretches the taps and their offsets about the window's centre
    remove_center: bool

    @classmethod
    def over(
        cls, window: Window, border: Border, scale: float = 1.0, remove_center: bool = False
    ) -> "WindowSampler":
        checks.one_of("border", border, get_args(Border))
        remove_center = checks.flag("remove_center", remove_center)
        if remove_center and (window.taps % 2 == 0 or window.taps == 1):
            raise ValueError(
                f"remove_center needs odd sizes and more than one tap, but kernel_size is "
                f"{window.size}."
            )
        if exceeds(math.prod(window.output), 2**31 - 1):
            raise ValueError(f"An output must have fewer than 2**31 pixels, not {window.output}.")
        scale = checks.number("offset_scale", scale)
        return cls((window.image,), border, LINEAR, window, scale, remove_center)

    @property
    def points(self) -> int:
        return self.window.taps - self.remove_center

    def place(self, query: Array, point: Array, coordinates: Sequence[Array]) -> list[Axis]:
        window = self.window
        if self.remove_center:
            point = jnp.where(point >= window.taps // 2, point + 1, point)
        outputs, taps = unravel(query, window.output), unravel(point, window.size)
        axes = []
        for axis, offset in enumerate(coordinates):
            offset = bounded(offset)
            if self.scale != 1:
                from_centre = taps[axis] * window.dilation[axis] - window.centre[axis]
                stretch = (self.scale - 1) * from_centre.astype(offset.dtype)
                offset = bounded(bounded(self.scale * offset) + bounded(stretch))
            # Split before adding the pixel's index, which would cost the fraction its low bits.
            whole, fraction = split(offset)
            low = whole + window.position(axis, outputs[axis], taps[axis])
            axes.append(Axis(low, fraction, self.scale, window.image[axis]))
        return axes


@dataclasses.dataclass(frozen=True)
class LevelSampler(Sampler):
    """Coordinates run from 0 to 1 between the outer edges of a level."""

    points: tuple[int, ...]  # on each level

    x_first = True

    @classmethod
    def of(
        cls, levels: tuple[Shape, ...], border: Border, method: str, points: Shape
    ) -> "LevelSampler":
        return cls(levels, border, LINEAR if method == "bilinear" else NEAREST, points)

    def on_level(self, point: Array, values: Sequence[Any]) -> Any:
        return pick(point, starts(self.points), values)

    def place(self, query: Array, point: Array, coordinates: Sequence[Array]) -> list[Axis]:
        axes = []
        for location, sizes in zip(coordinates, zip(*self.levels, strict=True), strict=True):
            size = self.on_level(point, sizes)
            scale = jnp.asarray(size, location.dtype)
            if self.span > 1:
                axes.append(Axis(*split(bounded(location * scale) - 0.5), scale, size))
            else:
                low, fraction = split(floats.clip(bounded(location * scale) + 0.5, 0, scale - 1))
                axes.append(Axis(low, 0 * fraction, 0.0, size))  # which keeps a NaN
        return axes
